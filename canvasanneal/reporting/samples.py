"""A few of a run's logged groups, with the order in which their canvases were filled."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby, takewhile
from typing import Any, NamedTuple

import numpy as np

from canvasanneal.errors import InputError
from canvasanneal.reporting.runs import JsonObject, Run
from canvasanneal.reporting.text import printable, shortened
from canvasanneal.runs import upgrade
from canvasanneal.runs.folder import log_lines, log_records

_PLACES = 41
_MAX_TEXT, _MAX_ANSWER, _MAX_TOKEN, _MAX_POSITIONS = 4000, 200, 40, 1024
PADDING = "·"


class Cell(NamedTuple):
    text: str
    frame: int
    """0 for the teacher's tokens, then 1, 2, ... for the denoising steps that committed any."""


@dataclass(frozen=True)
class Sample:
    step: int | None
    """The step that sampled it, or None for a held-out example."""
    group: int | None
    category: str | None
    prompt: str
    gold: str | None
    completion: str
    extracted: str | None
    """The reply's answer: empty if it states none, and None if the run did not log it."""
    cut_off: bool
    reward: float | None
    parts: dict[str, float]
    logged: dict[str, str]
    advantage: float | None
    correct: bool | None
    """The verdict, or None if there is none."""
    error: str | None
    mask_ratio: float
    cells: Sequence[Cell]
    """The canvas's positions, or none if the run did not log tokens."""
    teacher_prefix: str
    positions_left_out: int

    @property
    def guided(self) -> bool:
        return self.mask_ratio < 1 or any(cell.frame == 0 for cell in self.cells)

    @property
    def frames(self) -> int:
        return max((cell.frame for cell in self.cells), default=0)


def read_samples(run: Run) -> list[Sample]:
    """Whole rounds from evenly spaced places in the log. A run without rollouts shows its last evaluation."""
    found = list(_spaced_rounds(run))
    held_out = (run.summary.get("eval_after") or {}).get("samples") or []
    samples = []
    for place, record in found or [(f"{run.path / 'summary.json'}", record) for record in held_out]:
        try:
            samples.append(_sample(record))
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise InputError(f"{place} holds a sample that cannot be read: {error!r}") from error
    return samples


def early_middle_late(samples: Sequence[Sample]) -> list[list[Sample]]:
    """Three guided groups, then three pure ones, chosen by step and with a mix's tasks in turn."""
    # The first release logged no `group`.
    same = groupby(samples, lambda sample: (sample.step, sample.group, sample.prompt, sample.mask_ratio))
    groups = [list(group) for _, group in same]
    chosen: list[list[Sample]] = []
    for guided in (True, False):
        kind = [group for group in groups if any(sample.guided for sample in group) == guided]
        for index in sorted({0, len(kind) // 2, len(kind) - 1}) if kind else ():
            shown = Counter(group[0].category for group in chosen)
            peers = [group for group in kind if group[0].step == kind[index][0].step]
            chosen.append(min([kind[index], *peers], key=lambda group: shown[group[0].category]))
    return chosen


def most_telling(samples: Sequence[Sample]) -> Sample | None:
    """The sample to draw: guided and correct if any is, with the teacher's share nearest to a third."""

    def distance(sample: Sample) -> tuple[bool, bool, float]:
        written = [cell for cell in sample.cells if cell.text != PADDING]
        share = sum(cell.frame == 0 for cell in written) / max(len(written), 1)
        return share == 0, not sample.correct, abs(share - 1 / 3)

    return min((sample for sample in samples if sample.frames), key=distance, default=None)


def _spaced_rounds(run: Run) -> Iterator[tuple[str, JsonObject]]:
    """The place and record of each sample of some rounds. A log is long, so no other line is parsed."""
    path = run.path / "samples.jsonl"
    numbered = log_lines(path)

    @cache
    def record(index: int) -> JsonObject | None:
        return next((found for _, found in log_records(path, numbered[index : index + 1])), None)

    def step(index: int) -> Any:
        return (record(index) or {}).get("step")

    def same_round(indices: range) -> Iterator[int]:
        return takewhile(lambda index: step(index) == step(indices[0]), indices)

    chosen: set[int] = set()
    for place in np.linspace(0, len(numbered) - 1, _PLACES).astype(int).tolist() if numbered else ():
        if place not in chosen:
            chosen.update(same_round(range(place, -1, -1)), same_round(range(place, len(numbered))))
    for index in sorted(chosen):
        if (found := record(index)) is not None:
            yield f"{path}:{numbered[index][0]}", found


def _sample(record: JsonObject) -> Sample:
    tokens, steps = record.get("tokens") or [], record.get("commit_step") or []
    if len(tokens) != len(steps):
        raise ValueError(f"{len(tokens)} tokens have {len(steps)} values of commit_step")
    completion, mask_ratio = record["completion"], record.get("mask_ratio")
    return Sample(
        step=int(record["step"]) if "step" in record else None,
        group=record.get("group"),
        category=_brief(record.get("category")),
        prompt=_shown(_prompt_text(record.get("prompt") or "")),
        gold=_brief(record.get("gold")),
        completion=_shown(completion),
        extracted=_brief(record["extracted"] or "") if "extracted" in record else None,
        cut_off=bool(record.get("cut_off")),
        reward=_number(record.get("reward")),
        parts={name: float(value) for name, value in (record.get("reward_parts") or {}).items()},
        logged={name: _brief(value) or "" for name, value in (record.get("logged") or {}).items()},
        advantage=_number(record.get("advantage")),
        correct=record.get("correct") if upgrade.sample_has_verdict(record) else None,
        error=_brief(record.get("error")),
        mask_ratio=1.0 if mask_ratio is None else float(mask_ratio),
        cells=_cells(tokens, steps, completion),
        teacher_prefix=_shown(record.get("teacher_prefix") or ""),
        positions_left_out=max(len(tokens) - _MAX_POSITIONS, 0),
    )


def _cells(tokens: Sequence[str], steps: Sequence[int], completion: str) -> list[Cell]:
    # Most of a canvas can be one end token over and over, which the completion stops short of.
    end = tokens[-1] if tokens and len(tokens[-1].strip()) > 2 and tokens[-1] not in completion else None
    frames = {step: frame for frame, step in enumerate(sorted({-1, *steps[:_MAX_POSITIONS]}))}
    return [
        Cell(PADDING if token == end else shortened(printable(token), _MAX_TOKEN), frames[step])
        for token, step in zip(tokens[:_MAX_POSITIONS], steps, strict=False)
    ]


def _prompt_text(prompt: Any) -> str:
    if not isinstance(prompt, list):
        return str(prompt)
    return "\n\n".join(f"{message.get('role')}: {message.get('content')}" for message in prompt)


def _number(value: float | None) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None


def _brief(value: Any) -> str | None:
    if value is None:
        return None
    return shortened(f"{value:.4g}" if isinstance(value, float) else str(value), _MAX_ANSWER)


def _shown(text: str) -> str:
    return printable(shortened(text, _MAX_TEXT))

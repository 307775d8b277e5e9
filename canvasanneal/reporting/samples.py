"""A few of a run's logged groups, with the order in which their canvases were filled."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, groupby, takewhile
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

_Written = list[tuple[str, int]]  # each position's token and commit step


class Cell(NamedTuple):
    text: str
    frame: int
    """0 for the teacher's tokens, then 1, 2, ... for the denoising steps that committed any."""


class Said(NamedTuple):
    """One message of an episode."""

    speaker: str
    """Its role, and a tool's name."""
    given: str
    """The beginning that the teacher wrote."""
    text: str
    """The rest."""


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
    transcript: Sequence[Said] = ()
    """An episode's messages after the prompt."""
    ending: str | None = None
    turn_starts: Sequence[int] = ()
    """The cells at which an episode's later turns begin."""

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
            samples.append(_sample(record, run.settings.get("sampling.length")))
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


def _sample(record: JsonObject, length: int | None) -> Sample:
    tokens, steps = record.get("tokens") or [], record.get("commit_step") or []
    if len(tokens) != len(steps):
        raise ValueError(f"{len(tokens)} tokens have {len(steps)} values of commit_step")
    completion, mask_ratio = record["completion"], record.get("mask_ratio")
    transcript = record.get("transcript") or []
    replies = [message["content"] for message in transcript if message["role"] == "assistant"]
    turns = (
        _turns(tokens, steps, replies, length) if replies and length else [_marked(tokens, steps, completion)]
    )
    sizes = [0, *accumulate(map(len, turns))]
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
        cells=_cells(turns),
        teacher_prefix=_shown(record.get("teacher_prefix") or ""),
        positions_left_out=max(sizes[-1] - _MAX_POSITIONS, 0),
        transcript=list(map(_said, transcript)),
        ending=_brief(record.get("ending")),
        turn_starts=sizes[1:-1],
    )


def _said(message: JsonObject) -> Said:
    speaker = " ".join(filter(None, (message["role"], message.get("name"))))
    text, given = message["content"], message.get("given") or 0
    return Said(printable(shortened(speaker, _MAX_ANSWER)), _shown(text[:given]), _shown(text[given:]))


def _marked(tokens: Sequence[str], steps: Sequence[int], text: str) -> _Written:
    # Most of a canvas can be one end token over and over, which its text stops short of.
    end = tokens[-1] if tokens and len(tokens[-1].strip()) > 2 and tokens[-1] not in text else None
    return [(PADDING if token == end else token, step) for token, step in zip(tokens, steps, strict=True)]


def _turns(
    tokens: Sequence[str], steps: Sequence[int], replies: Sequence[str], length: int
) -> list[_Written]:
    """The canvas of each reply. They lie end to end, and their padding would crowd out the later ones."""
    turns = []
    for start, reply in zip(range(0, len(tokens), length), replies, strict=False):
        turn = _marked(tokens[start : start + length], steps[start : start + length], reply)
        while len(turn) > 1 and turn[-2][0] == turn[-1][0] == PADDING:
            turn.pop()
        turns.append(turn)
    return turns


def _cells(turns: Sequence[_Written]) -> list[Cell]:
    """The turns' positions as one canvas, on which a turn is written after those before it."""
    timed = [
        (token, (turn, step) if step >= 0 else ()) for turn, each in enumerate(turns) for token, step in each
    ]
    shown = timed[:_MAX_POSITIONS]
    frames = {time: frame for frame, time in enumerate(sorted({(), *(time for _, time in shown)}))}
    return [Cell(shortened(printable(token), _MAX_TOKEN), frames[time]) for token, time in shown]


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

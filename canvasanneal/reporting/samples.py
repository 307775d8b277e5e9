"""A few of a run's logged completions, with the order in which their canvases were filled."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from canvasanneal.errors import InputError
from canvasanneal.reporting.runs import JsonObject, Run, lines, records
from canvasanneal.reporting.text import printable, shortened

_PLACES, _LINES_A_PLACE = 41, 4  # a round logs at most four lines
_MAX_TEXT, _MAX_TOKEN, _MAX_POSITIONS = 4000, 40, 1024
PADDING = "·"


class Cell(NamedTuple):
    text: str
    frame: int
    """0 for the teacher's tokens, then 1, 2, ... for the denoising steps that committed any."""


@dataclass(frozen=True)
class Sample:
    step: int | None
    """None for a held-out example."""
    prompt: str
    completion: str
    reward: float | None
    correct: bool
    mask_ratio: float
    cells: Sequence[Cell]
    """Empty if the run did not log tokens."""
    teacher_prefix: str
    positions_left_out: int

    @property
    def guided(self) -> bool:
        return self.mask_ratio < 1 or any(cell.frame == 0 for cell in self.cells)

    @property
    def frames(self) -> int:
        return max((cell.frame for cell in self.cells), default=0)

    @property
    def spelled_out(self) -> bool:
        """Whether the cells read as the completion does. Tokens that split a character do not."""
        return bool(self.cells) and "".join(cell.text for cell in self.cells).startswith(self.completion)


def read_samples(run: Run) -> list[Sample]:
    """From evenly spaced places in the log, in order. A run without rollouts shows its last evaluation."""
    path = run.path / "samples.jsonl"
    numbered = lines(path)
    starts = np.linspace(0, max(len(numbered) - _LINES_A_PLACE, 0), _PLACES).astype(int)
    chosen = dict(line for start in starts for line in numbered[start : start + _LINES_A_PLACE])
    found = [(f"{path}:{number}", record) for number, record in records(path, list(chosen.items()))]
    held_out = (run.summary.get("eval_after") or {}).get("samples") or []
    samples = []
    for place, record in found or [(f"{run.path / 'summary.json'}", record) for record in held_out]:
        try:
            samples.append(_sample(record))
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise InputError(f"{place} holds a sample that cannot be read: {error!r}") from error
    return samples


def early_middle_late(samples: Sequence[Sample]) -> list[Sample]:
    """Three guided samples, then three pure ones, chosen by step alone and not by how well they did."""
    chosen = []
    for guided in (True, False):
        kind = [sample for sample in samples if sample.guided == guided]
        chosen += [kind[index] for index in sorted({0, len(kind) // 2, len(kind) - 1}) if kind]
    return chosen


def most_telling(samples: Sequence[Sample]) -> Sample | None:
    """For a picture: guided and correct if any is, with the teacher's share nearest to a third."""

    def distance(sample: Sample) -> tuple[bool, bool, float]:
        written = [cell for cell in sample.cells if cell.text != PADDING]
        share = sum(cell.frame == 0 for cell in written) / max(len(written), 1)
        return share == 0, not sample.correct, abs(share - 1 / 3)

    return min((sample for sample in samples if sample.frames), key=distance, default=None)


def _sample(record: JsonObject) -> Sample:
    tokens, steps = record.get("tokens") or [], record.get("commit_step") or []
    if len(tokens) != len(steps):
        raise ValueError(f"{len(tokens)} tokens have {len(steps)} values of commit_step")
    completion, reward, mask_ratio = record["completion"], record.get("reward"), record.get("mask_ratio")
    return Sample(
        step=int(record["step"]) if "step" in record else None,
        prompt=_shown(_prompt_text(record.get("prompt") or "")),
        completion=_shown(completion),
        reward=float(reward) if reward is not None and math.isfinite(reward) else None,
        correct=bool(record.get("correct")),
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
    if isinstance(prompt, str):
        return prompt
    return "\n\n".join(f"{message.get('role')}: {message.get('content')}" for message in prompt)


def _shown(text: str) -> str:
    return printable(shortened(text, _MAX_TEXT))

"""The one record of a round, from the sampler to the checkpoint.

Shapes: B groups, G completions a group, T turns a completion, L canvas positions, C tokens of
context, U updates a round, V views an update. A completion's turns lie end to end, so N = T * L. What tools
return is only ever context.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from canvasanneal.rl.contexts import Contexts
from canvasanneal.tasks.base import Example
from canvasanneal.tasks.rewards.grading import Grade
from canvasanneal.writes import Writes

_NOT_YET = torch.empty(0)
_WRITES = "round/writes/"


@dataclass(frozen=True, kw_only=True)
class Start:
    """A group's starting point. Every rank works out the same ones."""

    example: Example
    prompt: Tensor
    opening: str = ""
    """The start of the reply, where the prompt holds it."""
    trace: Tensor
    """The teacher's tokens, cut to the canvas less `curriculum.reserve`. Empty if there are none."""
    turn_ends: tuple[int, ...] = ()
    """If the trace is a transcript's turns end to end, where each whole one ends."""
    canvas_N: Tensor
    """Blank, until the guidance has written it. A transcript's is as long as the trace and the reserve."""
    mask_ratio: float = 1.0
    round: int
    """Counted from 0."""
    slot: int
    """The group's place in its round."""
    key: int
    """Keys the sampler's noise."""
    progress: float
    """ρ = k / K at the round's first update."""
    is_last: bool = False
    """Whether the round feeds the curriculum's last step, or comes after it."""
    rng: np.random.Generator
    """The group's own draws, which are the same on every rank and after a restart."""


@dataclass(kw_only=True)
class Rollouts:
    """Each step of Algorithm 1 fills in further fields. Its tensors, on the CPU, are checkpointed."""

    starts: list[Start]
    tokens_BGN: Tensor
    commit_step_BGN: Tensor
    """The denoising step that filled each position; -1 where the teacher wrote."""
    logprobs_BGN: Tensor
    """The sampler's log-probabilities."""
    live_BGN: Tensor
    """The positions up to and including each turn's first end token."""
    counted_BGN: Tensor
    """False where the guidance or `objective.certainty` keeps a token out of the objective."""
    history_BGC: Tensor = _NOT_YET
    """The context of each completion's last turn, padded. By default its start's prompt."""
    context_BGT: Tensor = _NOT_YET
    """How much of that precedes each turn; -1 for a turn that was never reached."""
    entropy_BGN: Tensor = _NOT_YET
    """The entropy of the prediction that each token was drawn from. It is not checkpointed."""
    writes: dict[tuple[int, int, int], Writes] = field(default_factory=dict)
    """If the sampler rewrites tokens, the record of each turn that it wrote, by group, row and turn."""
    grading: Callable[[], list[list[Grade]]] | None = None
    """Waits for the rewards, which are being worked out beside the next forward passes."""
    grades: list[list[Grade]] = field(default_factory=list)
    attempts: list[list[tuple[bool, Grade]]] = field(default_factory=list)
    """Every completion that was sampled for each group, kept or not: whether it had help, and its grade."""
    rewards_BG: Tensor = _NOT_YET
    """NaN where a reward failed."""
    verdicts_BG: Tensor = _NOT_YET
    """1 where a completion is right, 0 where it is wrong, and NaN where the task did not say."""
    advantages_BGN: Tensor = _NOT_YET
    advantages_BG: Tensor = _NOT_YET
    old_BUVGN: Tensor = _NOT_YET
    """Scores under the rollout policy for every update but the first, whose own scores those are."""
    reference_BUVGN: Tensor = _NOT_YET
    """The reference's log-probabilities, which are empty without a KL penalty."""

    def __post_init__(self) -> None:
        if self.context_BGT.ndim == 1 and self.starts:
            prompts, size = [start.prompt.int() for start in self.starts], self.tokens_BGN.shape[1]
            self.history_BGC = pad_sequence(prompts, batch_first=True)[:, None].repeat(1, size, 1)
            self.context_BGT = torch.tensor(list(map(len, prompts)))[:, None, None].repeat(1, size, 1)

    @property
    def length(self) -> int:
        """L, the positions of one turn."""
        return self.tokens_BGN.shape[2] // self.context_BGT.shape[2]

    @property
    def teacher_BGN(self) -> Tensor:
        return self.commit_step_BGN < 0

    @property
    def correct_BG(self) -> Tensor:
        return self.verdicts_BG == 1

    def arrays(self, group: int) -> tuple[Contexts, np.ndarray, np.ndarray, np.ndarray]:
        """A group's contexts, tokens, commit steps and live positions, in NumPy as far as the device."""
        tokens, steps, live = (
            x[group].numpy() for x in (self.tokens_BGN, self.commit_step_BGN, self.live_BGN)
        )
        context_GT = self.context_BGT[group].numpy()
        history_GC = self.history_BGC[group, :, : max(1, context_GT.max())].numpy()
        return Contexts(history_GC, context_GT), tokens, steps, live

    def writes_of(self, group: int) -> dict[int, Writes]:
        """A group's records by turn, counted through the group."""
        turns = self.context_BGT.shape[2]
        return {g * turns + t: self.writes[b, g, t] for b, g, t in sorted(self.writes) if b == group}

    def graded(self) -> Self:
        """The round with its rewards, once they have come. All ranks call it together."""
        return self if self.grading is None else self.with_grades(self.grading())

    def with_grades(self, grades: list[list[Grade]]) -> Self:
        totals = [[math.nan if grade.error else grade.total for grade in group] for group in grades]
        verdicts = [[grade.correct if grade.judged else math.nan for grade in group] for group in grades]
        rewards_BG, verdicts_BG = (torch.tensor(x, dtype=torch.float64) for x in (totals, verdicts))
        attempts = [
            [(start.mask_ratio < 1 or hinted, grade) for hinted, grade in zip(hinted_G, group, strict=True)]
            for start, hinted_G, group in zip(
                self.starts, self.teacher_BGN.any(dim=2).tolist(), grades, strict=True
            )
        ]
        return replace(
            self,
            grading=None,
            grades=grades,
            attempts=attempts,
            rewards_BG=rewards_BG,
            verdicts_BG=verdicts_BG,
        )

    def put(self, place: tuple[int, int], source: "Rollouts", source_place: tuple[int, int]) -> None:
        """Replace the completion at (group, row) by one of `source`, with all its tokens counted."""
        self.match_turns(source)
        for name in (*_PADDING, "rewards_BG", "verdicts_BG"):
            getattr(self, name)[place] = getattr(source, name)[source_place]
        self.counted_BGN[place] = True
        (b, g), row = map(int, place), tuple(map(int, source_place))
        brought = {(b, g, key[2]): each for key, each in source.writes.items() if key[:2] == row}
        self.writes = {key: each for key, each in self.writes.items() if key[:2] != (b, g)} | brought
        self.grades[place[0]][place[1]] = source.grades[source_place[0]][source_place[1]]

    def match_turns(self, other: "Rollouts") -> None:
        """Pad both rounds with turns that were never reached, until their tensors have one shape."""
        for name, padding in _PADDING.items():
            longest = max(getattr(each, name).shape[-1] for each in (self, other))
            for each in (self, other):
                if lacking := longest - (values := getattr(each, name)).shape[-1]:
                    setattr(each, name, functional.pad(values, (0, lacking), value=padding))

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        yield from ((f"round/{name}", getattr(self, name)) for name in _STORED)
        for (b, g, t), writes in self.writes.items():
            parts = vars(writes).items()
            yield from ((f"{_WRITES}{b}/{g}/{t}/{name}", part) for name, part in parts if part is not None)

    @classmethod
    def restore(cls, starts: list[Start], stored: Callable[[str], Tensor], names: Iterable[str]) -> Self:
        """The round whose `tensors` are among those that are stored under `names`."""
        tensors: dict[str, Any] = {name: stored(f"round/{name}") for name in _STORED}
        parts: dict[tuple[int, int, int], dict[str, Tensor]] = {}
        for name in (name for name in names if name.startswith(_WRITES)):
            b, g, t, part = name.removeprefix(_WRITES).split("/")
            parts.setdefault((int(b), int(g), int(t)), {})[part] = stored(name)
        return cls(starts=starts, writes={key: Writes(**each) for key, each in parts.items()}, **tensors)


_STORED = [each.name for each in fields(Rollouts) if each.type is Tensor and each.name != "entropy_BGN"]
_PADDING = {
    **dict.fromkeys(("tokens_BGN", "commit_step_BGN", "logprobs_BGN", "entropy_BGN", "history_BGC"), 0),
    **dict.fromkeys(("live_BGN", "counted_BGN"), False),
    "context_BGT": -1,
}

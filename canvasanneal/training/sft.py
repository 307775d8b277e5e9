"""Supervised fine-tuning on traces and answers (Eq. 2).

A target is the solution, the end-of-turn token, and EOS up to the canvas's length. The padding is masked
and scored like text: that is how a diffusion model learns to stop. A block model's target ends with the
block of its end-of-turn token, and each block is masked at a rate of its own, given the clean ones before it.
Where a family's authors train with the next-token loss too, that is added over the reply.

In a transcript each of the assistant's turns is such a target, with all that came before it as its prompt.

Under uniform noise, as DiffusionGemma's authors train it, every position of a target is scored, half of the
replies are self-conditioned, and the next-token loss on the whole clean text, prompts included, is added.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from canvasanneal import distributed
from canvasanneal.errors import InputError, require
from canvasanneal.grouping import grouped
from canvasanneal.models.conversion import has_untrained_row
from canvasanneal.models.gemma import DiffusionGemma
from canvasanneal.models.policy import Policy
from canvasanneal.models.signals import Signals
from canvasanneal.prompts import Problem, encode_solutions, encode_transcript
from canvasanneal.rl.likelihood import live_positions
from canvasanneal.rl.noise import corrupt, draw_masks
from canvasanneal.runs.checkpoint import Checkpoint
from canvasanneal.tasks.base import Task
from canvasanneal.training.batching import my_micro_batches
from canvasanneal.training.config import OptimizerConfig, RunConfig
from canvasanneal.training.engines.base import Engine
from canvasanneal.training.keyed import Stream
from canvasanneal.training.observations import with_observations
from canvasanneal.training.order import Order
from canvasanneal.training.stage import Logs, Stage

_SELF_CONDITIONED = 0.5

logger = logging.getLogger(__name__)


class Reply(NamedTuple):
    start: int
    """The length of its prompt, which is the beginning of its demonstration's context."""
    target: Tensor


@dataclass(frozen=True)
class Demonstration:
    context: Tensor
    """All that comes before the last reply: the prompt, and any earlier turns with their results."""
    replies: list[Reply]
    forwards: list[int]
    """The tokens of each forward over it. A block model needs one, and a bidirectional one has one a turn."""
    subset: str = ""

    @property
    def tokens(self) -> int:
        return sum(self.forwards)


@dataclass(frozen=True)
class Noised:
    sequence: Tensor
    positions: Tensor
    """The masked positions of the sequence."""
    targets: Tensor
    rates: np.ndarray
    """The mask rate (diffusion time) of each position of the target."""
    weights: Tensor
    """The weight of each masked token in the batch's loss: under time weighting, the ELBO's 1 / t."""
    clean: Tensor
    forward: int
    """The number of its forward in the batch. Turns that have the same share their clean text."""
    tokens: int
    """The tokens of that whole forward."""
    causal: bool = False
    """Whether its positions are instead each predicted from the clean text before them."""
    is_conditioned: bool = False
    """Whether it is given the signals of a first pass."""


def demonstrations(
    problems: Sequence[Problem], task: Task, policy: Policy, length: int
) -> list[Demonstration]:
    """Solved problems as token ids. A solution longer than the canvas is kept whole."""
    assert policy.tokenizer is not None
    sources = groupby(problems, lambda problem: problem.example.subset)
    solved = [problem for label, source in sources for problem in _solved(list(source), task, label)]
    solved = with_observations(solved, task, policy.tokenizer)
    single = [problem for problem in solved if not _has_turns(problem)]
    solutions, result = iter(list(encode_solutions(single, task, policy.tokenizer))), []
    for problem in solved:
        if _has_turns(problem):
            context, (*earlier, last) = encode_transcript(problem, task, policy.tokenizer)
            solution = last.reply
        else:
            context, earlier, solution = problem.prompt, [], next(solutions)
        replies = []
        for turn in earlier:
            assert turn.following
            replies.append(_padded(len(context), turn.reply, policy, length))
            context = torch.cat(
                [context, turn.reply, torch.tensor([policy.end_of_turn_id]), turn.following.ids]
            )
        replies.append(_padded(len(context), solution, policy, length))
        ends = [start + len(target) for start, target in replies]
        require(
            max(ends) <= policy.max_length,
            f"{problem.example.source}: the prompt and solution have {max(ends)} "
            f"tokens, over the model's {policy.max_length}; shorten the trace or remove the example",
        )
        # A block model has one clean text and a masked copy of each reply, from the start of its block.
        masked = sum(len(target) for _, target in replies) + len(earlier) * (policy.block_size or 0)
        forwards = [ends[-1] + masked] if policy.block_size else ends
        result.append(Demonstration(context, replies, forwards, problem.example.subset))
    return result


def _has_turns(problem: Problem) -> bool:
    return bool(problem.example.transcript or problem.example.taught_messages)


def _padded(start: int, solution: Tensor, policy: Policy, length: int) -> Reply:
    needed = len(solution) + 1  # with its end-of-turn token
    end = policy.blocks.end(start, needed) if policy.block_size else start + max(length, needed)
    target = torch.full((end - start,), policy.eos_id)
    target[: len(solution)] = solution
    target[len(solution)] = policy.end_of_turn_id
    return Reply(start, target)


def _solved(problems: list[Problem], task: Task, label: str) -> list[Problem]:
    """The problems of one source that have a trace or a whole reply, or else all of them."""
    task = task.of(problems[0].example)
    solved = [each for each in problems if each.example.has_trace or task.reply(each.example)]
    if len(solved) < len(problems):
        action = "are left out of supervised training" if solved else "teach their answers alone"
        counted = f"{len(problems) - len(solved)} of {len(problems)} {label}".strip()
        logger.warning("%s examples have no trace, and %s", counted, action)
    return solved or problems


@dataclass
class Supervised(Stage):
    data: Sequence[Demonstration]
    skeleton: Policy
    run: RunConfig
    optimizer: OptimizerConfig
    steps: int
    batch_size: int
    time_weighting: bool = False
    label: str = "SFT"

    def __post_init__(self) -> None:
        if self.time_weighting:
            self.skeleton.require_mask("time_weighting", "set it to false")
        self._order = Order(Stream.SFT_ORDER, self.run.seed, [row.subset for row in self.data], self.run.task)

    def begin(self, engine: Engine, checkpoint: Checkpoint | None) -> None:
        """Choose the end token. An adapter leaves the head as it is, so the token needs a trained row."""
        if self.run.finetune != "lora":
            return
        usual = self.skeleton.end_of_turn_id
        with engine.whole_policy() as policy:
            end = next((end for end in (usual, *policy.stop_ids) if not has_untrained_row(policy, end)), None)
        if end is None:
            raise InputError(
                "the model's head has untrained rows for all its end tokens, so an adapter cannot teach it "
                "to stop: set finetune full, or start from the model's instruct version"
            )
        if end != usual:
            logger.warning(
                "The head's row for the end of a turn is untrained, so replies end with token %d", end
            )
            self.data = [_ending_with(row, usual, end) for row in self.data]

    def updates(self, engine: Engine, done: int) -> Iterator[Logs]:
        return (Logs(self.update(engine, step)) for step in range(done + 1, self.steps + 1))

    def update(self, engine: Engine, step: int) -> dict[str, float]:
        noised = (row for row in self.noised_batch(step) if len(row.positions))
        batch = list(grouped(noised, lambda row: row.forward).values())
        shares = my_micro_batches([rows[0].tokens for rows in batch], self.run.engine.micro_batch_tokens)
        micro_batches = [[row for slot in slots for row in batch[slot]] for slots in shares]
        signals: list[Signals | None] = [None] * len(shares)
        if not self.skeleton.has_mask:
            with (
                engine.whole_policy() as policy
            ):  # within the update, ZeRO-3 would need equal passes of all ranks
                signals = [first_pass(policy, rows) for rows in micro_batches]
        losses: list[Tensor] = []

        def loss(index: int, policy: Policy) -> Tensor:
            value = masked_cross_entropy(policy, micro_batches[index], signals[index])
            losses.append(value.detach())
            return value

        rate = self.optimizer.rate_at(step, self.steps)
        norm = engine.update([partial(loss, index) for index in range(len(shares))], rate)
        return {"loss": sum(distributed.gather(float(sum(losses)))), "grad_norm": norm, "learning_rate": rate}

    def noised_batch(self, step: int) -> list[Noised]:
        """Each reply of the step's examples, masked at random. Prompts and results are never masked.

        Examples weigh the same, and so do the tokens of one example's replies.
        """
        rng, size = Stream.SFT_MASK.rng(self.run.seed, step), self.skeleton.block_size
        batch: list[Noised] = []
        for index in self._order.batch(step - 1, self.batch_size):
            row, first = self.data[index], len(batch)
            if not self.skeleton.has_mask:
                batch += self._corrupted(row, first, rng)
                continue
            total = self.batch_size * sum(len(target) for _, target in row.replies)
            for turn, (start, target) in enumerate(row.replies):
                clean, part = torch.cat([row.context[:start], target]), 0 if size else turn
                masked_N, rate_N = draw_masks(len(target), size, rng)
                weight_N = 1 / (total * (rate_N if self.time_weighting else np.ones(len(target))))
                positions = torch.from_numpy(start + np.flatnonzero(masked_N))
                sequence = clean.index_fill(0, positions, self.skeleton.mask_id)
                weights = torch.from_numpy(weight_N[masked_N]).float()
                forward = first + part, row.forwards[part]
                batch.append(Noised(sequence, positions, clean[positions], rate_N, weights, clean, *forward))
                if weight := self.skeleton.next_token_weight:
                    batch.append(_next_tokens(batch[-1], start, self.skeleton.stop_ids, weight / total))
        return batch

    def _corrupted(self, row: Demonstration, forward: int, rng: np.random.Generator) -> list[Noised]:
        """An example's replies under uniform noise, and then its whole text, for the next-token loss."""
        model, rows = self.skeleton, []
        assert model.block_size
        total = self.batch_size * sum(len(target) for _, target in row.replies)
        for start, target in row.replies:
            noisy_N, rate_N = corrupt(target.numpy(), model.block_size, model.vocab_size, rng)
            sequence, clean = (
                torch.cat([row.context[:start], x]) for x in (torch.from_numpy(noisy_N), target)
            )
            positions, weights = start + torch.arange(len(target)), torch.full(target.shape, 1 / total)
            noised = Noised(sequence, positions, target, rate_N, weights, clean, forward, row.tokens)
            rows.append(replace(noised, is_conditioned=rng.random() < _SELF_CONDITIONED))
        positions = torch.arange(1, start + int(live_positions(target, model.stop_ids).sum()))
        weights = torch.ones(len(positions)) / (self.batch_size * len(positions))
        return [
            *rows,
            replace(noised, positions=positions, targets=clean[positions], weights=weights, causal=True),
        ]


def first_pass(policy: Policy, rows: Sequence[Noised]) -> Signals:
    """The self-conditioning signals of the rows that take them, from a pass with none and no gradient."""
    assert isinstance(policy, DiffusionGemma) and policy.block_size
    size, chosen = policy.block_size, [row for row in rows if row.is_conditioned]
    if not chosen:
        return [{} for _ in rows]
    sequences, positions = [row.sequence for row in chosen], [row.positions for row in chosen]
    starts = [len(row.clean) - len(row.rates) for row in chosen]
    batch = policy.pack(sequences, positions, [row.clean for row in chosen], starts=starts)
    blocks = iter(policy.redraw(batch, torch.zeros_like(batch.read_R), 1.0).embeddings.split(size))
    return [
        {first: next(blocks) for first in row.positions[::size].tolist() if row.is_conditioned}
        for row in rows
    ]


def _next_tokens(row: Noised, start: int, stop_ids: Sequence[int], weight: float) -> Noised:
    """The row's reply as far as its end token, to be predicted causally in the same forward."""
    positions = start + live_positions(row.clean[start:], stop_ids).nonzero()[:, 0]
    weights = torch.full(positions.shape, weight)
    return replace(row, positions=positions, targets=row.clean[positions], weights=weights, causal=True)


def _ending_with(row: Demonstration, usual: int, end: int) -> Demonstration:
    """The demonstration with another end token for its replies, which later turns read as in an episode."""
    ends = [start + target.tolist().index(usual) for start, target in row.replies[:-1]]
    replies = [Reply(start, target.masked_fill(target == usual, end)) for start, target in row.replies]
    return replace(row, replies=replies, context=row.context.index_fill(0, torch.tensor(ends).long(), end))


def masked_cross_entropy(policy: Policy, rows: Sequence[Noised], signals: Signals | None = None) -> Tensor:
    targets, weights = torch.cat([row.targets for row in rows]), torch.cat([row.weights for row in rows])
    sequences, positions = [row.sequence for row in rows], [row.positions for row in rows]
    starts = [len(row.clean) - len(row.rates) for row in rows]
    clean, causal = [row.clean for row in rows], [row.causal for row in rows]
    logprobs = policy(sequences, positions, targets, clean, causal=causal, starts=starts, signals=signals)
    return -(logprobs * weights.to(logprobs.device)).sum()

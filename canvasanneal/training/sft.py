"""Supervised fine-tuning on traces and answers (Eq. 2).

A target is the solution, the end-of-turn token, and EOS up to the canvas's length. The padding is masked
and scored like text: that is how a diffusion model learns to stop. A block model's target ends with the
block of its end-of-turn token, and each block is masked at a rate of its own, given the clean ones before it.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from canvasanneal import distributed
from canvasanneal.errors import InputError, require
from canvasanneal.models.blocks import whole_blocks
from canvasanneal.models.conversion import has_untrained_row
from canvasanneal.models.policy import Policy
from canvasanneal.prompts import Problem, encode_solutions
from canvasanneal.rl.noise import draw_masks
from canvasanneal.runs.checkpoint import Checkpoint
from canvasanneal.tasks.base import Task
from canvasanneal.training.batching import my_micro_batches
from canvasanneal.training.config import OptimizerConfig, RunConfig
from canvasanneal.training.engines.base import Engine
from canvasanneal.training.keyed import Stream
from canvasanneal.training.order import Order
from canvasanneal.training.stage import Logs, Stage

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Demonstration:
    prompt: Tensor
    target: Tensor
    tokens: int
    """The tokens that a forward over it takes."""
    subset: str = ""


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
    tokens: int


def demonstrations(
    problems: Sequence[Problem], task: Task, policy: Policy, length: int
) -> list[Demonstration]:
    """Solved problems as token ids. A solution longer than the canvas is kept whole."""
    assert policy.tokenizer is not None
    sources = groupby(problems, lambda problem: problem.example.subset)
    solved = [problem for label, source in sources for problem in _solved(list(source), task, label)]
    result = []
    solutions = list(encode_solutions(solved, task, policy.tokenizer))
    for problem, solution in zip(solved, solutions, strict=True):
        start, size = len(problem.prompt), policy.block_size
        needed = len(solution) + 1  # with its end-of-turn token
        end = whole_blocks(start + needed, size) if size else start + max(length, needed)
        target = torch.full((end - start,), policy.eos_id)
        target[: len(solution)] = solution
        target[len(solution)] = policy.end_of_turn_id
        require(
            end <= policy.max_length,
            f"{problem.example.source}: the prompt and solution have {end} "
            f"tokens, over the model's {policy.max_length}; shorten the trace or remove the example",
        )
        tokens = end + len(target) if size else end
        result.append(Demonstration(problem.prompt, target, tokens, problem.example.subset))
    return result


def _solved(problems: list[Problem], task: Task, label: str) -> list[Problem]:
    """The problems of one source that have a trace or a whole reply, or else all of them."""
    task = task.of(problems[0].example)
    solved = [each for each in problems if each.example.trace or task.reply(each.example)]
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
            self.data = [
                replace(row, target=row.target.masked_fill(row.target == usual, end)) for row in self.data
            ]

    def updates(self, engine: Engine, done: int) -> Iterator[Logs]:
        return (Logs(self.update(engine, step)) for step in range(done + 1, self.steps + 1))

    def update(self, engine: Engine, step: int) -> dict[str, float]:
        batch = [row for row in self.noised_batch(step) if len(row.positions)]
        losses: list[Tensor] = []

        def loss(slots: list[int], policy: Policy) -> Tensor:
            value = masked_cross_entropy(policy, [batch[slot] for slot in slots])
            losses.append(value.detach())
            return value

        rate = self.optimizer.rate_at(step, self.steps)
        micro_batches = my_micro_batches([row.tokens for row in batch], self.run.engine.micro_batch_tokens)
        norm = engine.update([partial(loss, slots) for slots in micro_batches], rate)
        return {"loss": sum(distributed.gather(float(sum(losses)))), "grad_norm": norm, "learning_rate": rate}

    def noised_batch(self, step: int) -> list[Noised]:
        """The step's examples with their targets masked at random. Prompts are never masked."""
        rng = Stream.SFT_MASK.rng(self.run.seed, step)
        batch = []
        for index in self._order.batch(step - 1, self.batch_size):
            row, size = self.data[index], self.skeleton.block_size
            length, clean = len(row.target), torch.cat([row.prompt, row.target])
            masked_N, rate_N = draw_masks(length, size, rng)
            weight_N = 1 / (self.batch_size * length * (rate_N if self.time_weighting else np.ones(length)))
            positions = torch.from_numpy(len(row.prompt) + np.flatnonzero(masked_N))
            sequence = clean.index_fill(0, positions, self.skeleton.mask_id)
            weights = torch.from_numpy(weight_N[masked_N]).float()
            batch.append(Noised(sequence, positions, clean[positions], rate_N, weights, clean, row.tokens))
        return batch


def masked_cross_entropy(policy: Policy, rows: Sequence[Noised]) -> Tensor:
    targets, weights = torch.cat([row.targets for row in rows]), torch.cat([row.weights for row in rows])
    sequences, positions = [row.sequence for row in rows], [row.positions for row in rows]
    logprobs = policy(sequences, positions, targets, [row.clean for row in rows])
    return -(logprobs * weights.to(logprobs.device)).sum()

"""From problems to rollouts: each round's groups, and their completions."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import partial
from itertools import chain

import torch

from canvasanneal import distributed
from canvasanneal.conversation import read_reply
from canvasanneal.errors import RunError
from canvasanneal.models.policy import Policy
from canvasanneal.prompts import Problem
from canvasanneal.rl.likelihood import before_certain_end, live_positions
from canvasanneal.rl.rollouts import Rollouts, Start
from canvasanneal.sampling.batcher import fit_settings, text_settings
from canvasanneal.sampling.budget import tokens_run
from canvasanneal.sampling.sampler import Samples, sample
from canvasanneal.tasks.rewards.functions import TrainerState
from canvasanneal.tasks.rewards.grading import Grader
from canvasanneal.training.config import TrainConfig
from canvasanneal.training.keyed import Stream
from canvasanneal.training.order import Order

_LONGEST_TOKEN = 256  # characters, so that no more of a trace is tokenised than a canvas could hold


@dataclass
class Actor:
    config: TrainConfig
    problems: Sequence[Problem]
    skeleton: Policy
    grader: Grader
    seconds: float = 0.0
    """Spent on sampling so far, on this rank."""

    def __post_init__(self) -> None:
        subsets = (problem.example.subset for problem in self.problems)
        self._order = Order(Stream.RL_ORDER, self.config.seed, subsets, self.config.task)

    def starts(self, number: int) -> list[Start]:
        """The groups of a round, on blank canvases."""
        config, length = self.config, self.config.sampling.length
        assert self.skeleton.tokenizer is not None
        order = self._order.batch(number, config.batch_size)
        problems = [self.problems[index] for index in order]
        texts = (problem.opening.rest(problem.example.trace or "") for problem in problems)
        traces = self.skeleton.tokenizer.encode_batch([text[: length * _LONGEST_TOKEN] for text in texts])
        return [
            Start(
                example=problem.example,
                prompt=problem.prompt,
                opening=problem.opening.text,
                trace=trace[: length - config.curriculum.reserve],
                canvas_N=torch.full((length,), self.skeleton.mask_id),
                round=number,
                slot=slot,
                key=number * len(problems) + slot,
                progress=config.progress(number),
                rng=Stream.CURRICULUM.rng(config.seed, number, slot),
            )
            for slot, (problem, trace) in enumerate(zip(problems, traces, strict=True))
        ]

    def my_share(self, starts: Sequence[Start]) -> list[Start]:
        """The groups that this rank grades and scores. They stay whole, since rewards may compare rows."""
        lengths = [len(start.prompt) + len(start.canvas_N) for start in starts]
        return [starts[slot] for slot in distributed.my_share(lengths)]

    def sample(
        self, policy: Policy, starts: Sequence[Start], group_size: int | None = None, together: bool = False
    ) -> Rollouts:
        """Completions of each start's canvas. Their grading begins at once.

        With `together`, every rank must call, each with its own starts or none. They share the rows of all,
        and each gets back its own groups.
        """
        assert policy.tokenizer is not None
        config, size = self.config, group_size or self.config.group_size
        done = starts[0].round * config.updates_per_round if starts else 0
        if together and distributed.size() > 1:
            samples = self._denoise_together(policy, starts, size)
        else:
            samples = self._denoise(policy, starts, size)
        openings = [start.opening for start in starts for _ in range(size)]
        given = (samples.commit_step < 0).cumprod(dim=1).sum(dim=1).tolist()
        grading = self.grader.submit(
            list(map(partial(read_reply, policy.tokenizer), openings, samples.tokens.tolist(), given)),
            [start.example for start in starts for _ in range(size)],
            list(map(policy.tokenizer.live_ids, samples.tokens)),
            TrainerState(done, config.steps),
        )
        tokens_BGN = samples.tokens.view(len(starts), size, config.sampling.length)
        logprobs_BGN, live_BGN = (
            samples.logprobs.view_as(tokens_BGN),
            live_positions(tokens_BGN, policy.stop_ids),
        )
        return Rollouts(
            starts=list(starts),
            tokens_BGN=tokens_BGN,
            commit_step_BGN=samples.commit_step.view_as(tokens_BGN),
            logprobs_BGN=logprobs_BGN,
            entropy_BGN=samples.entropy.view_as(tokens_BGN),
            live_BGN=live_BGN,
            counted_BGN=before_certain_end(logprobs_BGN, live_BGN, config.objective.certainty),
            grading=grading,
            dropped=[[] for _ in starts],
        )

    def gather(self, mine: Rollouts) -> Rollouts:
        """Every rank holds the whole round, so that any number of ranks can resume from it."""
        return Rollouts.join(distributed.gather(mine))

    def _denoise(
        self, policy: Policy, starts: Sequence[Start], size: int, rows: Sequence[int] | None = None
    ) -> Samples:
        config, began = self.config, time.perf_counter()
        try:
            samples = sample(
                policy,
                [start.prompt for start in starts],
                canvases=[start.canvas_N for start in starts],
                keys=[start.key for start in starts],
                group_size=size,
                seed=config.seed,
                rows=rows,
                hints=True,
                config=text_settings(policy, config.sampling),
            )
        except RunError as error:
            step = starts[0].round * config.updates_per_round + 1
            raise RunError(f"the rollouts of training step {step} failed: {error}") from error
        self.seconds += time.perf_counter() - began
        return samples

    def _denoise_together(self, policy: Policy, own: Sequence[Start], size: int) -> Samples:
        by_rank, rank = distributed.gather(list(own)), distributed.rank()
        starts, sampling = list(chain(*by_rank)), fit_settings(policy, self.config.sampling)
        costs = [tokens_run(policy, sampling, len(start.prompt), start.canvas_N) for start in starts]
        shares = distributed.deal_rows(costs, size, len(by_rank))
        parts = distributed.gather(self._denoise(policy, starts, size, shares[rank]))
        first = size * sum(map(len, by_rank[:rank]))
        mine = torch.tensor(list(chain(*shares))).argsort()[first : first + size * len(own)]
        return Samples(
            *(torch.cat([getattr(part, field.name) for part in parts])[mine] for field in fields(Samples))
        )

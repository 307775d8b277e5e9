"""The updates of a round: its scores under the old and reference policies, and each step's loss.

Shapes: B groups, G completions a group, N canvas positions, U updates a round, V views an update.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from canvasanneal import distributed
from canvasanneal.models.policy import Policy
from canvasanneal.rl.likelihood import View, view_logprobs
from canvasanneal.rl.objectives import get_objective
from canvasanneal.rl.objectives.parts import Maskable, Scores, even_weights
from canvasanneal.rl.rollouts import Rollouts
from canvasanneal.rl.views import Viewer
from canvasanneal.training.batching import frozen_logprobs, my_micro_batches
from canvasanneal.training.config import TrainConfig
from canvasanneal.training.engines.base import Engine
from canvasanneal.training.keyed import Stream


class _Piece(NamedTuple):
    """Some rows of a group, which one micro-batch scores."""

    group: int
    rows_G: np.ndarray
    views: list[View]
    is_lesson: bool
    """Whether it is for distillation, and not for the objective."""


class Learner:
    reference: Policy | None = None

    def __init__(self, config: TrainConfig, skeleton: Policy) -> None:
        self.config, self.block_size = config, skeleton.block_size
        self.objective = get_objective(config.objective.name)
        self.viewer = Viewer(
            self.objective, config.objective, skeleton.mask_id, config.sampling.block_length, self.block_size
        )

    def views(self, rollouts: Rollouts, group: int, step: int) -> list[View]:
        """How one group is scored at one update: the same for the current, old and reference policies."""
        return self.viewer.views(
            rollouts, group, Stream.VIEWS.rng(self.config.seed, step, rollouts.starts[group].slot)
        )

    def with_frozen_scores(self, policy: Policy, rollouts: Rollouts) -> Rollouts:
        """The old and reference scores, for all of the round's updates at once."""
        if not (groups := len(rollouts.starts)):
            return rollouts
        drawn, steps = cache(partial(self.views, rollouts)), self.config.steps_of(rollouts.starts[0].round)

        def under(model: Policy | None, steps: Sequence[int]) -> Tensor:
            if model is None or not steps:
                return torch.empty(groups, 0)
            views = [view for group in range(groups) for step in steps for view in drawn(group, step)]
            scores = torch.stack(frozen_logprobs(model, views, self.config.engine.micro_batch_tokens))
            return scores.unflatten(0, (groups, len(steps), -1))

        old = under(policy if self.objective.has_ratio else None, steps[1:])
        return replace(rollouts, old_BUVGN=old, reference_BUVGN=under(self.reference, steps))

    def update(self, engine: Engine, step: int, rollouts: Rollouts) -> dict[str, Any]:
        config, pieces, sums = self.config, list(self._pieces(rollouts, step)), [torch.zeros(4)]

        def loss(chosen: list[int], policy: Policy) -> Tensor:
            terms = self._terms(policy, step, rollouts, [pieces[index] for index in chosen])
            sums.append(terms.detach())
            return terms[0]

        rate = config.optimizer.rate_at(step, config.steps)
        costs = [self._cost(piece.views) for piece in pieces]
        micro_batches = my_micro_batches(costs, config.engine.micro_batch_tokens)
        norm = engine.update([partial(loss, chosen) for chosen in micro_batches], rate)

        mine = torch.stack([each.cpu() for each in sums]).sum(dim=0)
        value, kl, clipped, distillation = torch.stack(distributed.gather(mine)).sum(dim=0).tolist()
        return {
            "loss": value,
            "kl": kl if self.reference else None,
            "clip_fraction": clipped,
            **({"distillation_loss": distillation} if config.objective.distillation else {}),
            "grad_norm": norm,
            "learning_rate": rate,
        }

    def _pieces(self, rollouts: Rollouts, step: int) -> Iterator[_Piece]:
        # A group with tied rewards teaches nothing, unless the KL penalty or the teacher's tokens pull on it.
        pulled_B = rollouts.advantages_BG.any(dim=1) | (self.reference is not None)
        taught_B = rollouts.teacher_BGN.flatten(1).any(dim=1) & (self.config.objective.distillation > 0)
        for group, (pulled, taught) in enumerate(zip(pulled_B.tolist(), taught_B.tolist(), strict=True)):
            if pulled:
                yield from self._cut(group, self.views(rollouts, group, step), is_lesson=False)
            if taught:
                rng = Stream.DISTILLATION.rng(self.config.seed, step, group)
                yield from self._cut(group, [self.viewer.lesson(rollouts, group, rng)], is_lesson=True)

    def _cut(self, group: int, views: list[View], is_lesson: bool) -> Iterator[_Piece]:
        """The whole group if it fits a micro-batch. Rows that share their forwards always stay together."""
        row_G, budget = np.arange(self.config.group_size), self.config.engine.micro_batch_tokens
        if self._cost(views) <= budget:
            yield _Piece(group, row_G >= 0, views, is_lesson)
            return

        def piece(first: int, end: int) -> _Piece:
            rows_G = (row_G >= first) & (row_G < end)
            return _Piece(group, rows_G, [view.only(rows_G) for view in views], is_lesson)

        first = 0
        for end in row_G[1:].tolist():
            if self._cost(piece(first, end + 1).views) > max(budget, self._cost(piece(first, end).views)):
                yield piece(first, end)
                first = end
        yield piece(first, len(row_G))

    def _cost(self, views: Sequence[View]) -> int:
        return sum(view.tokens(self.block_size) for view in views)

    def _terms(self, policy: Policy, step: int, rollouts: Rollouts, pieces: list[_Piece]) -> Tensor:
        """A micro-batch's loss, KL, clip fraction and distillation loss, from one forward."""
        config, rows = self.config.objective, rollouts.advantages_BG.numel()
        lessons = [piece.views[0] for piece in pieces if piece.is_lesson]
        pieces = [piece for piece in pieces if not piece.is_lesson]
        views = [view for piece in pieces for view in piece.views]
        logprobs = view_logprobs(policy, views + lessons)
        device, place = logprobs.device, (step - 1) % self.config.updates_per_round
        scored = torch.from_numpy(np.stack([view.scored_GN for view in views + lessons])).to(device)
        distillation = -(logprobs[len(views) :] * even_weights(scored[len(views) :])).sum() / rows

        loss = kl = clipped = logprobs.new_zeros(())
        if pieces:
            groups, covered_BGN = [piece.group for piece in pieces], self.viewer.covered(rollouts)
            rows_BG1 = torch.from_numpy(np.stack([piece.rows_G for piece in pieces]))[..., None]
            now_BVGN = logprobs[: len(views)].unflatten(0, (len(pieces), -1))
            scored_BVGN = scored[: len(views)].view(now_BVGN.shape)

            def frozen(scores_BUVGN: Tensor, place: int) -> Tensor:
                return scores_BUVGN[groups, place].to(device).where(scored_BVGN, 0)

            has_moved = place > 0 and self.objective.has_ratio
            scores = Scores(
                now_BVGN=now_BVGN,
                old_BVGN=frozen(rollouts.old_BUVGN, place - 1) if has_moved else now_BVGN.detach(),
                reference_BVGN=frozen(rollouts.reference_BUVGN, place) if self.reference else None,
                scored_BVGN=scored_BVGN,
                rate_BV=torch.tensor([view.rate for view in views], device=device).view(len(pieces), -1),
                live_BGN=(covered_BGN[groups] & rows_BG1).to(device),
                advantages_BG=rollouts.advantages_BG[groups].to(device),
                graded_BG=rollouts.rewards_BG[groups].isfinite().to(device),
                total_rows=rows,
                total_tokens=max(1, int(covered_BGN.sum())),
            )
            loss, kl, clipped = self.objective.terms(scores, config)
        return torch.stack([loss + config.distillation * distillation, kl, clipped, distillation])

    def most_tokens(self, prompt: int) -> tuple[int, int]:
        """The most that scoring can take for one row, which no micro-batch splits, and for its group."""
        config, size, length = self.config, self.config.group_size, self.config.sampling.length
        every_GN, step_GN = np.ones((size, length), dtype=bool), np.tile(np.arange(length), (size, 1))
        group = Maskable(every_GN, every_GN, np.arange(length) // config.sampling.block_length, step_GN)
        maskings = self.objective.draw(group, config.objective, np.random.default_rng(0))
        blank = [masking.masked_GN.all() for masking in maskings] + [True] * (
            config.objective.distillation > 0
        )
        if self.block_size:
            row = 2 * (length + self.block_size)
            return len(blank) * (prompt + row), len(blank) * (prompt + size * row)
        alike = config.guidance.name in ("canvasanneal", "adaptive")  # in what the teacher wrote on each row
        sequences = sum(1 if alike and is_blank else size for is_blank in blank)
        return len(blank) * (prompt + length), sequences * (prompt + length)

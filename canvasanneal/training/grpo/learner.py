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
from canvasanneal.rl.objectives.parts import Scores, even_weights
from canvasanneal.rl.rollouts import Rollouts, Start
from canvasanneal.rl.views import Viewer
from canvasanneal.training.batching import frozen_logprobs, my_micro_batches
from canvasanneal.training.config import TrainConfig
from canvasanneal.training.engines.base import Engine
from canvasanneal.training.keyed import Stream

_ROWS_PROBED = 16  # probing is quadratic in the rows, and one costs as much as another
_SUPERVISED = {"distillation": "distillation_loss", "masked_loss": "masked_loss"}  # each setting's metric


class _Piece(NamedTuple):
    """Some rows of a group, which one micro-batch scores."""

    group: int
    rows_G: np.ndarray
    views: list[View]
    term: str | None = None
    """The setting that weighs it, if it is for a supervised term and not for the objective."""
    weight: float = 1.0
    """Of each of its rows within that term."""


class Learner:
    reference: Policy | None = None

    def __init__(self, config: TrainConfig, skeleton: Policy) -> None:
        self.config, self.block_size, self.eos_id = config, skeleton.block_size, skeleton.eos_id
        self.objective = get_objective(config.objective.name)
        self.sampling = sampling = config.sampling.fitted(self.block_size)
        self.viewer = Viewer(
            self.objective,
            config.objective,
            skeleton.mask_id,
            sampling.block_length,
            self.block_size,
            sampling.temperature,
            sampling.causal,
        )

    def minibatch(self, step: int) -> np.ndarray:
        """[B, G]: the completions of the whole round that an update learns from."""
        config, rows = self.config, self.config.batch_size * self.config.group_size
        part_BG = np.arange(rows).reshape(config.batch_size, -1) * config.parts // rows
        return part_BG == (step - 1) % config.parts

    def views(self, rollouts: Rollouts, group: int, step: int) -> list[View]:
        """How one group is scored at one update: the same for the current, old and reference policies."""
        slot = rollouts.starts[group].slot
        views = self.viewer.views(rollouts, group, Stream.VIEWS.rng(self.config.seed, step, slot))
        return [view.only(self.minibatch(step)[slot]) for view in views]

    def with_frozen_scores(self, policy: Policy, rollouts: Rollouts) -> Rollouts:
        """The old and reference scores, for all of the round's updates at once."""
        if not (groups := len(rollouts.starts)):
            return rollouts
        drawn, size = cache(partial(self.views, rollouts)), self.config.updates_per_round
        first = rollouts.starts[0].round * size + 1
        steps = range(first, first + size)  # also those past the run's end, since it may be extended

        def under(model: Policy | None, steps: Sequence[int]) -> Tensor:
            if model is None or not steps:
                return torch.empty(groups, 0)
            views = [view for group in range(groups) for step in steps for view in drawn(group, step)]
            scores = torch.stack(frozen_logprobs(model, views, self.config.engine.micro_batch_tokens))
            return scores.unflatten(0, (groups, len(steps), -1))

        old = under(policy if self.objective.has_ratio else None, steps[1:])
        return replace(rollouts, old_BUVGN=old, reference_BUVGN=under(self.reference, steps))

    def lacks_scores(self, rollouts: Rollouts) -> bool:
        """As a last round from the first release can, which stored those of the planned updates alone."""
        updates = len(self.config.steps_of(rollouts.starts[0].round))
        lacks_old = self.objective.has_ratio and rollouts.old_BUVGN.shape[1] < updates - 1
        return lacks_old or (self.reference is not None and rollouts.reference_BUVGN.shape[1] < updates)

    def update(self, engine: Engine, step: int, rollouts: Rollouts) -> dict[str, Any]:
        config, pieces, sums = (
            self.config,
            list(self._pieces(rollouts, step)),
            [torch.zeros(5 + len(_SUPERVISED))],
        )

        def loss(chosen: list[int], policy: Policy) -> Tensor:
            terms = self._terms(policy, step, rollouts, [pieces[index] for index in chosen])
            sums.append(terms.detach())
            return terms[0]

        rate = config.optimizer.rate_at(step, config.steps)
        costs = [self._cost(piece.views) for piece in pieces]
        micro_batches = my_micro_batches(costs, config.engine.micro_batch_tokens)
        norm = engine.update([partial(loss, chosen) for chosen in micro_batches], rate)

        mine = torch.stack([each.cpu() for each in sums]).sum(dim=0)
        value, kl, clipped, gaps, replayed, *supervised = (
            torch.stack(distributed.gather(mine)).sum(dim=0).tolist()
        )
        return {
            "loss": value,
            "kl": kl if self.reference else None,
            "clip_fraction": clipped,
            **{
                metric: mean
                for (term, metric), mean in zip(_SUPERVISED.items(), supervised, strict=True)
                if getattr(config.objective, term)
            },
            **({"sampler_gap": gaps / replayed if replayed else None} if self.objective.replays else {}),
            "grad_norm": norm,
            "learning_rate": rate,
        }

    def _pieces(self, rollouts: Rollouts, step: int) -> Iterator[_Piece]:
        objective, seed = self.config.objective, self.config.seed
        runs_ties = self.reference is not None or not self.objective.skips_tied_groups
        has_gradient_B = rollouts.advantages_BG.any(dim=1) | runs_ties
        distills_B = rollouts.teacher_BGN.flatten(1).any(dim=1) & (objective.distillation > 0)
        right_BG = rollouts.correct_BG.numpy() & (objective.masked_loss > 0)
        for group, rows_G in enumerate(self.minibatch(step)):
            if rows_G.any() and has_gradient_B[group]:
                yield from self._cut(_Piece(group, rows_G, self.views(rollouts, group, step)))
            if rows_G.any() and distills_B[group]:
                view = self.viewer.lesson(rollouts, group, Stream.DISTILLATION.rng(seed, step, group))
                yield from self._cut(_Piece(group, rows_G, [view.only(rows_G)], "distillation"))
            if len(right := np.flatnonzero(rows_G & right_BG[group])):
                # One reply stands for the others, and each solved problem counts the same.
                rng, weight = Stream.MASKED_LOSS.rng(seed, step, group), len(right) / right_BG[group].mean()
                view = self.viewer.reply(rollouts, group, row := rng.choice(right), self.eos_id, rng)
                yield _Piece(group, np.arange(len(rows_G)) == row, [view], "masked_loss", weight)

    def _cut(self, whole: _Piece) -> Iterator[_Piece]:
        """The whole group if it fits a micro-batch. Rows that share their forwards always stay together."""
        row_G, budget = np.arange(self.config.group_size), self.config.engine.micro_batch_tokens
        if self._cost(whole.views) <= budget:
            yield whole
            return

        def piece(first: int, end: int) -> _Piece:
            rows_G = (row_G >= first) & (row_G < end) & whole.rows_G
            return whole._replace(rows_G=rows_G, views=[view.only(rows_G) for view in whole.views])

        first, *others = row_G[whole.rows_G].tolist()
        for end in others:
            if self._cost(piece(first, end + 1).views) > max(budget, self._cost(piece(first, end).views)):
                yield piece(first, end)
                first = end
        yield piece(first, len(row_G))

    def _cost(self, views: Sequence[View]) -> int:
        return sum(view.tokens(self.block_size) for view in views)

    def _terms(self, policy: Policy, step: int, rollouts: Rollouts, pieces: list[_Piece]) -> Tensor:
        """A micro-batch's loss, KL, clip fraction, sum and count of sampler gaps, and supervised terms."""
        config, minibatch_BG = self.config.objective, self.minibatch(step)
        rows = int(minibatch_BG.sum())
        taught, pieces = (
            [piece for piece in pieces if piece.term],
            [piece for piece in pieces if not piece.term],
        )
        lessons = [piece.views[0] for piece in taught]
        views = [view for piece in pieces for view in piece.views]
        logprobs = view_logprobs(policy, views + lessons)
        device, place = logprobs.device, (step - 1) % self.config.updates_per_round
        scored = torch.from_numpy(np.stack([view.scored_GN for view in views + lessons])).to(device)
        losses = -(logprobs[len(views) :] * even_weights(scored[len(views) :])).sum(dim=(1, 2)) / rows
        supervised = {
            term: (
                losses * losses.new_tensor([piece.weight * (piece.term == term) for piece in taught])
            ).sum()
            for term in _SUPERVISED
        }

        loss = kl = clipped = gaps = replayed = logprobs.new_zeros(())
        if pieces:
            groups, covered_BGN = [piece.group for piece in pieces], self.viewer.covered(rollouts)
            rows_BG1 = torch.from_numpy(np.stack([piece.rows_G for piece in pieces]))[..., None]
            now_BVGN = logprobs[: len(views)].unflatten(0, (len(pieces), -1))
            scored_BVGN = scored[: len(views)].view(now_BVGN.shape)

            def frozen(scores_BUVGN: Tensor, place: int) -> Tensor:
                return scores_BUVGN[groups, place].to(device).where(scored_BVGN, 0)

            has_moved = place > 0 and self.objective.has_ratio
            old_BVGN = frozen(rollouts.old_BUVGN, place - 1) if has_moved else now_BVGN.detach()
            own = np.stack(
                [view.scored_GN & (False if view.replayed_GN is None else view.replayed_GN) for view in views]
            )
            replayed_BVGN = torch.from_numpy(own).to(device).view_as(now_BVGN)
            gap_BVGN = (old_BVGN - rollouts.logprobs_BGN[groups, None].to(device)).where(replayed_BVGN, 0)
            gaps, replayed = gap_BVGN.abs().sum(), replayed_BVGN.sum()
            cap = config.correction
            scores = Scores(
                now_BVGN=now_BVGN,
                old_BVGN=old_BVGN,
                correction_BVGN=gap_BVGN.exp().clamp(max=cap) if cap else torch.ones_like(gap_BVGN),
                reference_BVGN=frozen(rollouts.reference_BUVGN, place) if self.reference else None,
                scored_BVGN=scored_BVGN,
                rate_BV=torch.tensor([view.rate for view in views], device=device).view(len(pieces), -1),
                live_BGN=(covered_BGN[groups] & rows_BG1).to(device),
                advantages_BG=rollouts.advantages_BG[groups].to(device),
                graded_BG=rollouts.rewards_BG[groups].isfinite().to(device),
                total_rows=rows,
                total_tokens=max(1, int(covered_BGN[minibatch_BG].sum())),
            )
            loss, kl, clipped = self.objective.terms(scores, config)
        loss = loss + sum(getattr(config, term) * mean for term, mean in supervised.items())
        return torch.stack([loss, kl, clipped, gaps, replayed, *supervised.values()])

    def most_tokens(self, start: Start) -> tuple[int, int]:
        """The most that scoring can take for one row, which no micro-batch splits, and for its group."""
        size, sampling = min(self.config.group_size, _ROWS_PROBED), self.sampling
        tokens_1GN, each = torch.arange(size * sampling.length).view(1, size, -1), sampling.steps_per_block
        step_1GN = torch.arange(sampling.length).repeat(1, size, 1) * each // sampling.block_length
        if self.config.guidance.name not in (
            "canvasanneal",
            "adaptive",
        ):  # the teacher may write each row otherwise
            step_1GN[0].fill_diagonal_(-1)
        every = torch.ones_like(tokens_1GN, dtype=torch.bool)
        worst = Rollouts(
            starts=[start],
            tokens_BGN=tokens_1GN,
            commit_step_BGN=step_1GN,
            logprobs_BGN=every,
            live_BGN=every,
            counted_BGN=every,
        )
        views = self.viewer.views(worst, 0, np.random.default_rng(0))
        rows = [
            max(view.only(row_G).tokens(self.block_size) for row_G in np.eye(size, dtype=bool))
            for view in views
        ]
        shared = [len(view.inputs) == 1 and not self.block_size for view in views]
        supervised = sum(getattr(self.config.objective, term) > 0 for term in _SUPERVISED)
        lesson = (len(start.prompt) + 2 * sampling.length) * supervised
        return sum(rows), lesson + sum(
            row if one else self.config.group_size * row for row, one in zip(rows, shared, strict=True)
        )

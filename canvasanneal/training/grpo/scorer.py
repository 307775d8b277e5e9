"""A round's log-probabilities under the old and reference policies, and the `Scores` that a loss is given.

Shapes: B groups, G completions a group, N canvas positions, U updates a round, V views an update.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from canvasanneal import distributed
from canvasanneal.methods.loading import get_objective
from canvasanneal.models.policy import Policy
from canvasanneal.rl.config import ReplayConfig
from canvasanneal.rl.likelihood import View
from canvasanneal.rl.objective import Scores
from canvasanneal.rl.rollouts import Rollouts
from canvasanneal.rl.views import Viewer
from canvasanneal.sampling.batcher import fit_settings
from canvasanneal.training.batching import frozen_logprobs
from canvasanneal.training.config import TrainConfig
from canvasanneal.training.grpo.minibatches import Piece, minibatch
from canvasanneal.training.keyed import Stream


class Scorer:
    reference: Policy | None = None
    _drawn: tuple[Tensor, Callable[[int, int], list[View]]] | None = None

    def __init__(self, config: TrainConfig, skeleton: Policy) -> None:
        self.config, self.objective = config, get_objective(config.objective.name)
        sampling = fit_settings(skeleton, config.sampling)
        self.viewer = Viewer(
            self.objective,
            config.objective,
            skeleton.mask_id,
            sampling.block_tokens,
            skeleton.blocks,
            sampling.temperature,
            sampling.causal,
        )

    def views(self, rollouts: Rollouts, group: int, step: int) -> list[View]:
        """How one group is scored at one update: the same for the current, old and reference policies."""
        views = self.viewer.views(rollouts, group, Stream.VIEWS.rng(self.config.seed, step, group))
        return [view.only(minibatch(self.config, step)[group]) for view in views]

    def views_to_learn(self, rollouts: Rollouts, group: int, step: int) -> list[View]:
        """The same as `views`, without drawing again those that the round's frozen scores used."""
        if self._drawn and self._drawn[0] is rollouts.counted_BGN:
            return self._drawn[1](group, step)
        return self.views(rollouts, group, step)

    def with_frozen_scores(self, policy: Policy, rollouts: Rollouts) -> Rollouts:
        """The round with its old and reference scores, for all of its updates at once."""
        drawn, size = cache(partial(self.views, rollouts)), self.config.updates_per_round
        self._drawn = rollouts.counted_BGN, drawn
        first, mine = rollouts.starts[0].round * size + 1, distributed.my_turns(len(rollouts.starts))
        steps = range(first, first + size)  # also those past the run's end, since it may be extended

        def under(model: Policy | None, steps: Sequence[int]) -> Tensor:
            if model is None or not steps:
                return torch.empty(len(rollouts.starts), 0)
            views = [view for group in mine for step in steps for view in drawn(group, step)]
            scores = frozen_logprobs(model, views, self.config.engine.micro_batch_tokens)
            each = len(scores) // max(1, len(mine))
            by_group = (torch.stack(scores[turn * each : (turn + 1) * each]) for turn in range(len(mine)))
            return torch.stack(distributed.in_turn_order(by_group)).unflatten(1, (len(steps), -1))

        old = under(policy if self.objective.has_ratio else None, steps[1:])
        return replace(rollouts, old_BUVGN=old, reference_BUVGN=under(self.reference, steps))

    def scores(
        self, rollouts: Rollouts, step: int, pieces: Sequence[Piece], now_BVGN: Tensor, covered_BGN: Tensor
    ) -> tuple[Scores, Tensor]:
        """A micro-batch's scores, and the sum and count of the old policy's gaps from the sampler."""
        groups, device = [piece.group for piece in pieces], now_BVGN.device
        whole_BG = minibatch(self.config, step)
        place, config = (step - 1) % self.config.updates_per_round, self.config.objective
        cap = config.correction if isinstance(config, ReplayConfig) else None  # of the importance weights

        def of_views(name: str) -> Tensor:
            values = [[getattr(view, name) for view in piece.views] for piece in pieces]
            return torch.as_tensor(np.array(values), device=device)

        def of_groups(values_B: Tensor) -> Tensor:
            return values_B[groups].to(device)

        def frozen(scores_BUVGN: Tensor, place: int) -> Tensor:
            return of_groups(scores_BUVGN[:, place]).where(scored_BVGN, 0)

        scored_BVGN, rewards_BG = of_views("scored_GN"), of_groups(rollouts.rewards_BG)
        has_moved = place > 0 and self.objective.has_ratio
        old_BVGN = frozen(rollouts.old_BUVGN, place - 1) if has_moved else now_BVGN.detach()
        replayed_BVGN = of_views("replayed_GN")
        gap_BVGN = (old_BVGN - of_views("sampled_GN")).where(replayed_BVGN, 0)
        rows_BG1 = torch.as_tensor(np.array([piece.rows_G for piece in pieces]), device=device)[..., None]
        scores = Scores(
            now_BVGN=now_BVGN,
            old_BVGN=old_BVGN,
            reference_BVGN=frozen(rollouts.reference_BUVGN, place) if self.reference else None,
            correction_BVGN=gap_BVGN.exp().clamp(max=cap) if cap else torch.ones_like(gap_BVGN),
            scored_BVGN=scored_BVGN,
            rate_BV=of_views("rate").float(),
            live_BGN=of_groups(covered_BGN) & rows_BG1,
            commit_step_BGN=of_groups(rollouts.commit_step_BGN),
            advantages_BGN=of_groups(rollouts.advantages_BGN),
            advantages_BG=of_groups(rollouts.advantages_BG),
            rewards_BG=rewards_BG.float().nan_to_num(),
            graded_BG=rewards_BG.isfinite(),
            total_rows=int(whole_BG.sum()),
            total_tokens=max(1, int(covered_BGN[whole_BG].sum())),
        )
        return scores, torch.stack([gap_BVGN.abs().sum(), replayed_BVGN.sum()])

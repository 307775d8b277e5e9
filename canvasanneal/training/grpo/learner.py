"""The updates of a round: its scores under the old and reference policies, and each step's loss.

Shapes: B groups, G completions a group, N canvas positions, U updates a round, V views an update.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canvasanneal import distributed
from canvasanneal.models.policy import Policy
from canvasanneal.prompts import Problem
from canvasanneal.rl.likelihood import IGNORED, View, view_logprobs
from canvasanneal.rl.objectives import get_objective
from canvasanneal.rl.objectives._parts import Scores, even_weights
from canvasanneal.rl.views import Completions, distillation_view, objective_views
from canvasanneal.training.batching import frozen_logprobs, my_micro_batches
from canvasanneal.training.config import TrainConfig
from canvasanneal.training.engines.base import Engine
from canvasanneal.training.grpo.metrics import Round
from canvasanneal.training.keyed import Stream


@dataclass
class Learner:
    config: TrainConfig
    mask_id: int
    block_size: int | None
    reference: Policy | None = None

    def views(self, step: int, slot: int, problem: Problem, group: Completions) -> list[View]:
        """How one group is scored at one update: the same for the current, old and reference policies."""
        config, rng = self.config, Stream.VIEWS.rng(self.config.seed, step, slot)
        prompt_P, block_length = problem.prompt.numpy(), config.sampling.block_length
        return objective_views(
            prompt_P, group, config.objective, block_length, self.mask_id, rng, self.block_size
        )

    def frozen_scores(
        self, policy: Policy, steps: range, groups: Sequence[tuple[int, Problem, Completions]]
    ) -> list[tuple[Tensor, Tensor]]:
        """Each (slot, problem, group)'s old and reference scores [U, V, G, N] for all of a round's steps."""

        @cache  # the two policies are shown the same views
        def drawn(place: int, step: int) -> list[View]:
            return self.views(step, *groups[place])

        def under(model: Policy | None, steps: Sequence[int]) -> Sequence[Tensor]:
            if model is None or not steps or not groups:
                return [torch.empty(0)] * len(groups)
            views = [view for place in range(len(groups)) for step in steps for view in drawn(place, step)]
            scores = torch.stack(frozen_logprobs(model, views, self.config.engine.micro_batch_tokens))
            return [each.clone() for each in scores.unflatten(0, (len(groups), len(steps), -1))]

        old = policy if get_objective(self.config.objective.name).has_ratio else None
        return list(zip(under(old, steps[1:]), under(self.reference, steps), strict=True))

    def update(self, engine: Engine, step: int, problems: Sequence[Problem], buffer: Round) -> dict[str, Any]:
        """Lines 18 to 22 of Algorithm 1."""
        config, groups = self.config, buffer.groups()
        # A group with tied rewards teaches nothing, unless the KL penalty or the teacher's tokens pull on it.
        pulled_B = buffer.advantages_BG.any(dim=1) | (self.reference is not None)
        taught_B = buffer.teacher_BGN.flatten(1).any(dim=1) & (config.objective.distillation > 0)
        views = {slot: self.views(step, slot, problems[slot], groups[slot]) for slot in _marked(pulled_B)}
        lessons = {
            slot: distillation_view(
                problems[slot].prompt.numpy(),
                groups[slot],
                self.mask_id,
                Stream.DISTILLATION.rng(config.seed, step, slot),
            )
            for slot in _marked(taught_B)
        }
        costs = {
            slot: sum(view.tokens(self.block_size) for view in views.get(slot, ()))
            + (lessons[slot].tokens(self.block_size) if slot in lessons else 0)
            for slot in _marked(pulled_B | taught_B)
        }
        covered_BGN = torch.from_numpy(np.stack([group.covered(config.objective) for group in groups]))
        sums: list[Tensor] = []

        def loss(slots: list[int], policy: Policy) -> Tensor:
            mine = {slot: views[slot] for slot in slots if slot in views}
            taught = [lessons[slot] for slot in slots if slot in lessons]
            terms = self._terms(policy, step, buffer, covered_BGN, mine, taught)
            sums.append(terms.detach())
            return terms[0]

        rate = config.optimizer.rate_at(step, config.steps)
        micro_batches = my_micro_batches(costs, config.engine.micro_batch_tokens)
        norm = engine.update([partial(loss, slots) for slots in micro_batches], rate)

        mine = torch.stack(sums).sum(dim=0).cpu() if sums else torch.zeros(4)
        value, kl, clipped, distillation = torch.stack(distributed.gather(mine)).sum(dim=0).tolist()
        return {
            "loss": value,
            "kl": kl if self.reference else None,
            "clip_fraction": clipped,
            **({"distillation_loss": distillation} if config.objective.distillation else {}),
            "grad_norm": norm,
            "learning_rate": rate,
        }

    def _terms(
        self,
        policy: Policy,
        step: int,
        buffer: Round,
        covered_BGN: Tensor,
        views: dict[int, list[View]],
        lessons: list[View],
    ) -> Tensor:
        """A micro-batch's loss, KL, clip fraction and distillation loss, from one forward."""
        config, rows, slots = self.config.objective, buffer.advantages_BG.numel(), list(views)
        flat = [view for group in views.values() for view in group]
        logprobs = view_logprobs(policy, flat + lessons)
        device, place = logprobs.device, (step - 1) % self.config.updates_per_round
        scored = torch.from_numpy(np.stack([view.targets_GN != IGNORED for view in flat + lessons])).to(
            device
        )
        distillation = -(logprobs[len(flat) :] * even_weights(scored[len(flat) :])).sum() / rows

        loss = kl = clipped = logprobs.new_zeros(())
        if views:
            objective, now_BVGN = (
                get_objective(config.name),
                logprobs[: len(flat)].unflatten(0, (len(slots), -1)),
            )
            has_moved = place > 0 and objective.has_ratio
            scores = Scores(
                now_BVGN,
                buffer.old_BUVGN[slots, place - 1].to(device) if has_moved else now_BVGN.detach(),
                buffer.reference_BUVGN[slots, place].to(device) if self.reference else None,
                scored[: len(flat)].view(now_BVGN.shape),
                torch.tensor([view.rate for view in flat], device=device).view(len(slots), -1),
                covered_BGN[slots].to(device),
                buffer.advantages_BG[slots].to(device),
                buffer.graded_BG[slots].to(device),
                rows,
                max(1, int(covered_BGN.sum())),
            )
            loss, kl, clipped = objective.loss(scores, config)
        return torch.stack([loss + config.distillation * distillation, kl, clipped, distillation])


def tokens_per_group(config: TrainConfig, prompt: int, block_size: int | None) -> int:
    """The most tokens that scoring one group can take, which a micro-batch cannot split."""
    size, length = config.group_size, config.sampling.length
    tokens_GN, every_GN = np.arange(size * length).reshape(size, length), np.ones((size, length), dtype=bool)
    # Only IGPO's rows differ in what the teacher wrote.
    teacher_GN = np.eye(size, length, dtype=bool) & (config.guidance.name == "igpo")
    group = Completions(tokens_GN, every_GN, teacher_GN, every_GN)
    rng, block_length = np.random.default_rng(0), config.sampling.block_length
    views = objective_views(tokens_GN[0], group, config.objective, block_length, -1, rng)
    lessons = (size if teacher_GN.any() else 1) * (config.objective.distillation > 0)
    if block_size:
        return (len(views) + bool(lessons)) * (prompt + 2 * size * (length + block_size))
    return (sum(1 if len(view.inputs) == 1 else size for view in views) + lessons) * (prompt + length)


def _marked(flags: Tensor) -> list[int]:
    return flags.nonzero()[:, 0].tolist()

"""The three ways in which the teacher's traces reach a round's canvases."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean, median
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canvasanneal import distributed
from canvasanneal.models.policy import Policy
from canvasanneal.prompts import Problem
from canvasanneal.rl import adaptive, inpainting
from canvasanneal.rl.canvas import make_canvas
from canvasanneal.rl.likelihood import IGNORED, as_sampled, blank_view
from canvasanneal.tasks.rewards.grading import Grader
from canvasanneal.training.batching import frozen_logprobs
from canvasanneal.training.config import TrainConfig
from canvasanneal.training.grpo.actor import Grades, Group, Plan, Rollouts, roll_out
from canvasanneal.training.keyed import Stream

_RETRY_KEYS = 1 << 48  # beyond every group's own key


@dataclass
class Guide:
    """CanvasAnneal: one mask ratio from the curriculum, and so one canvas, for each group."""

    config: TrainConfig
    grader: Grader
    state: dict[str, Any] = field(default_factory=dict)
    """Logged with each round, and checkpointed."""

    def plan(self, policy: Policy, number: int, problems: Sequence[Problem]) -> list[Plan]:
        """Lines 4 to 13 of Algorithm 1. Every rank takes part."""
        assert policy.tokenizer is not None
        config, curriculum, length = self.config, self.config.curriculum, self.config.sampling.length
        traces = policy.tokenizer.encode_batch([problem.example.trace or "" for problem in problems])
        traces = [trace[: length - curriculum.reserve] for trace in traces]
        rngs = [Stream.CURRICULUM.rng(config.seed, number, slot) for slot in range(len(problems))]
        ratios = self._mask_ratios(policy, number, problems, traces, rngs)
        plans = []
        for slot, (problem, trace, rng) in enumerate(zip(problems, traces, rngs, strict=True)):
            ratio = ratios[slot] if len(trace) else 1.0
            scatter = rng if curriculum.masking == "random" else None
            canvas = make_canvas(trace, length, ratio, policy.mask_id, scatter=scatter)
            prefilled = int((canvas != policy.mask_id).sum())
            key, done = number * len(problems) + slot, number * config.updates_per_round
            plans.append(Plan(key, problem, trace, ratio, canvas, prefilled, done))
        return plans

    def roll_out(self, policy: Policy, plans: Sequence[Plan]) -> Rollouts:
        """Line 14, for this rank's share of the plans."""
        return roll_out(policy, plans, self.config.group_size, self.grader, self.config)

    def observe(self, number: int, plans: Sequence[Plan], grades: Sequence[Grades]) -> None:
        """Learn from how the whole round went."""

    def _mask_ratios(
        self,
        policy: Policy,
        number: int,
        problems: Sequence[Problem],
        traces: Sequence[Tensor],
        rngs: Sequence[np.random.Generator],
    ) -> list[float]:
        return [self.config.curriculum.mask_ratio(self.config.progress(number), rng) for rng in rngs]


class Adaptive(Guide):
    """Each prompt's own mask ratio, as `rl.adaptive` describes."""

    _steered: Sequence[int] = ()
    """The slots of the latest round whose ratios the budget chose."""

    def observe(self, number: int, plans: Sequence[Plan], grades: Sequence[Grades]) -> None:
        if not self._steered:
            return
        floor = self._floor(number)
        verdicts = [(plans[slot], [score.correct for score in grades[slot].scores]) for slot in self._steered]
        self.state["surprise_budget"] = adaptive.next_budget(
            self.state["surprise_budget"],
            too_easy=fmean(plan.guided and all(right) for plan, right in verdicts),
            # More of a trace that fills the canvas would only take room from the answer.
            too_hard=fmean(
                plan.mask_ratio > floor and not plan.fills_canvas and not any(right)
                for plan, right in verdicts
            ),
        )

    def _floor(self, number: int) -> float:
        """The last round is blank, even in a run of so few that it begins before the fade is over."""
        is_last = self.config.steps in self.config.steps_of(number)
        progress = 1.0 if is_last else self.config.progress(number)
        return adaptive.least_mask_ratio(progress, self.config.guidance.fade)

    def _mask_ratios(
        self,
        policy: Policy,
        number: int,
        problems: Sequence[Problem],
        traces: Sequence[Tensor],
        rngs: Sequence[np.random.Generator],
    ) -> list[float]:
        floor, ratios = self._floor(number), [1.0] * len(problems)
        self._steered = [
            slot
            for slot, rng in enumerate(rngs)
            if rng.random() >= self.config.curriculum.p_pure and len(traces[slot]) and floor < 1
        ]
        if self._steered:
            surprises = self._surprises(
                policy, [(problems[slot].prompt, traces[slot]) for slot in self._steered]
            )
            first = median(float(surprise.sum()) for surprise in surprises) / 2
            budget = self.state.setdefault("surprise_budget", max(first, 1.0))
            for slot, surprise in zip(self._steered, surprises, strict=True):
                ratios[slot] = max(floor, adaptive.affordable_mask_ratio(surprise, budget))
        return ratios

    def _surprises(self, policy: Policy, pairs: Sequence[tuple[Tensor, Tensor]]) -> list[Tensor]:
        """The one-step negative log-probability of each token of each (prompt, trace)."""
        length = self.config.sampling.length
        share = distributed.my_share([len(prompt) + length for prompt, _ in pairs])
        views = [
            blank_view(
                prompt.numpy(),
                np.pad(trace, (0, length - len(trace)), constant_values=IGNORED)[None],
                policy.mask_id,
            )
            for prompt, trace in (pairs[index] for index in share)
        ]
        scores = frozen_logprobs(policy, views, self.config.engine.micro_batch_tokens)
        return distributed.merge(
            {index: -row[0, : len(pairs[index][1])] for index, row in zip(share, scores, strict=True)}
        )


class Inpainting(Guide):
    """IGPO: a group that is all wrong tries again around hints, and successes replace up to half of it."""

    def roll_out(self, policy: Policy, plans: Sequence[Plan]) -> Rollouts:
        size = self.config.group_size
        first = super().roll_out(policy, plans)
        groups, grades = first.groups, first.grades()
        failed = [
            place
            for place, plan in enumerate(plans)
            if len(plan.trace) and not any(score.correct for score in grades[place].scores)
        ]
        hinted = [self._hinted(plans[place], row, policy.mask_id) for place in failed for row in range(size)]
        retries = roll_out(policy, hinted, 1, self.grader, self.config)
        retry_scores = [graded.scores[0] for graded in retries.grades()]
        for start, place in zip(range(0, len(hinted), size), failed, strict=True):
            won = [row for row in range(start, start + size) if retry_scores[row].correct][: size // 2]
            scores = [retry_scores[row] for row in won] + grades[place].scores[len(won) :]
            grades[place] = Grades(scores, grades[place].pure, retry_scores[start : start + size])
            if won:
                winners, prompt = [retries.groups[row] for row in won], plans[place].problem.prompt
                entropies = [_entropy(policy, prompt, winner.tokens_GN[0]) for winner in winners]
                groups[place] = _replace_rows(groups[place], winners, entropies)
        return Rollouts(groups, lambda: grades)

    def _mask_ratios(self, policy: Policy, number: int, problems: Sequence[Problem], *_: Any) -> list[float]:
        return [1.0] * len(problems)

    def _hinted(self, plan: Plan, row: int, mask_id: int) -> Plan:
        config = self.config
        rng = Stream.HINTS.rng(config.seed, plan.key, row)
        canvas = inpainting.hint_canvas(
            plan.trace, config.sampling.length, config.curriculum.reserve, mask_id, config.guidance, rng
        )
        return replace(plan, key=_RETRY_KEYS + plan.key * config.group_size + row, canvas_N=canvas)


GUIDES = {"canvasanneal": Guide, "adaptive": Adaptive, "igpo": Inpainting}


def _entropy(policy: Policy, prompt: Tensor, tokens_N: Tensor) -> Tensor:
    """Of the one-step prediction at each position of a completion."""
    blank, clean = (
        as_sampled(policy, prompt.numpy(), canvas_N.numpy())
        for canvas_N in (torch.full_like(tokens_N, policy.mask_id), tokens_N)
    )
    logits_NV = policy.predict(policy.pack([blank], [len(prompt) + torch.arange(len(tokens_N))], [clean]))
    return torch.special.entr(logits_NV.float().softmax(dim=1)).sum(dim=1).cpu()


def _replace_rows(group: Group, winners: Sequence[Group], entropies: Sequence[Tensor]) -> Group:
    """The group with its first rows replaced by groups of one."""
    counted = [
        inpainting.counted_tokens(winner.commit_step_GN[0] < 0, entropy_N)[None]
        for winner, entropy_N in zip(winners, entropies, strict=True)
    ]
    rest = slice(len(winners), None)
    return Group(
        torch.cat([*(winner.tokens_GN for winner in winners), group.tokens_GN[rest]]),
        torch.cat([*(winner.commit_step_GN for winner in winners), group.commit_step_GN[rest]]),
        torch.cat([*counted, group.counted_GN[rest]]),
        [*(winner.texts[0] for winner in winners), *group.texts[rest]],
    )

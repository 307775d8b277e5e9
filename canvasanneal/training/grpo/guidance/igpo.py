"""IGPO: a group that is all wrong tries again around hints, and successes replace up to half of it."""

from dataclasses import replace

import torch
from torch import Tensor

from canvasanneal.models.policy import Policy
from canvasanneal.rl import inpainting
from canvasanneal.rl.likelihood import as_sampled
from canvasanneal.rl.rollouts import Rollouts, Start
from canvasanneal.training.grpo.actor import Actor
from canvasanneal.training.grpo.guidance.base import Guidance
from canvasanneal.training.keyed import Stream

_RETRY_KEYS = 1 << 48  # beyond every group's own key


class Inpainting(Guidance):
    def revise(self, policy: Policy, actor: Actor, rollouts: Rollouts) -> Rollouts:
        rollouts, size = rollouts.graded(), self.config.group_size
        right_BG, grades = rollouts.correct_BG, rollouts.grades
        failed = [b for b, start in enumerate(rollouts.starts) if len(start.trace) and not right_BG[b].any()]
        hinted = [self._hinted(rollouts.starts[b], row) for b in failed for row in range(size)]
        retries = actor.sample(policy, hinted, group_size=1, together=True).graded()
        for first, b in zip(range(0, len(hinted), size), failed, strict=True):
            tried = {retry: retries.grades[retry][0] for retry in range(first, first + size)}
            won = [retry for retry, grade in tried.items() if grade.correct][: size // 2]
            rollouts.dropped[b] += [(True, grade) for retry, grade in tried.items() if retry not in won]
            for row, retry in enumerate(won):
                rollouts.dropped[b].append((False, grades[b][row]))
                grades[b][row] = tried[retry]
                for name in ("tokens_BGN", "commit_step_BGN", "logprobs_BGN", "entropy_BGN", "live_BGN"):
                    getattr(rollouts, name)[b, row] = getattr(retries, name)[retry, 0]
                entropy_N = _entropy(
                    policy, hinted[retry].prompt, retries.tokens_BGN[retry, 0], self.config.sampling.causal
                )
                rollouts.counted_BGN[b, row] = inpainting.counted_tokens(
                    retries.teacher_BGN[retry, 0], entropy_N
                )
        return rollouts.with_grades(grades)

    def _hinted(self, start: Start, row: int) -> Start:
        config = self.config
        rng = Stream.HINTS.rng(config.seed, start.key, row)
        canvas = inpainting.hint_canvas(
            start.trace, config.sampling.length, config.curriculum.reserve, self.mask_id, config.guidance, rng
        )
        return replace(start, key=_RETRY_KEYS + start.key * config.group_size + row, canvas_N=canvas)


def _entropy(policy: Policy, prompt: Tensor, tokens_N: Tensor, causal: bool) -> Tensor:
    """Of the one-step or the causal prediction at each position of a completion."""
    blank, clean = (
        as_sampled(policy, prompt.numpy(), canvas_N.numpy())
        for canvas_N in (torch.full_like(tokens_N, policy.mask_id), tokens_N)
    )
    logits_NV = policy.predict(
        policy.pack([blank], [len(prompt) + torch.arange(len(tokens_N))], [clean], [causal])
    )
    return torch.special.entr(logits_NV.float().softmax(dim=1)).sum(dim=1).cpu()


GUIDANCE = Inpainting()

"""Micro-batches by token count."""

from collections.abc import Sequence

from torch import Tensor

from canvasanneal import distributed
from canvasanneal.grouping import batched
from canvasanneal.models.policy import Policy
from canvasanneal.rl.likelihood import View, view_logprobs


def my_micro_batches(lengths: Sequence[int], budget: int) -> list[list[int]]:
    """This rank's share of the indices, as micro-batches."""
    return list(batched(distributed.my_share(lengths), lengths.__getitem__, budget))


def frozen_logprobs(policy: Policy, views: Sequence[View], budget: int) -> list[Tensor]:
    """Each view's scores [G, N] on the CPU, in as few forwards as fit. Identical views share one."""
    keys = [view.content() for view in views]
    distinct = dict(zip(keys, views, strict=True))
    scores: dict[bytes, Tensor] = {}
    for batch in batched(distinct, lambda key: distinct[key].tokens(policy.blocks), budget):
        scores.update(zip(batch, view_logprobs(policy, [distinct[key] for key in batch]).cpu(), strict=True))
    return [scores[key] for key in keys]

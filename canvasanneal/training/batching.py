"""Micro-batches by token count."""

from collections.abc import Iterable, Sequence

from torch import Tensor

from canvasanneal import distributed
from canvasanneal.models.policy import Policy
from canvasanneal.rl.likelihood import View, view_logprobs


def split_by_tokens(lengths: Iterable[int], budget: int) -> list[list[int]]:
    """Consecutive indices whose lengths sum to at most `budget`. A longer item is a batch of its own."""
    batches: list[list[int]] = []
    room = 0
    for index, length in enumerate(lengths):
        if length > room or not batches:
            batches.append([])
            room = budget
        batches[-1].append(index)
        room -= length
    return batches


def my_micro_batches(lengths: Sequence[int], budget: int) -> list[list[int]]:
    """This rank's share of the indices, as micro-batches."""
    mine = distributed.my_share(lengths)
    return [[mine[place] for place in batch] for batch in split_by_tokens((lengths[i] for i in mine), budget)]


def frozen_logprobs(policy: Policy, views: Sequence[View], budget: int) -> list[Tensor]:
    """Each view's scores [G, N] on the CPU, in as few forwards as fit. Identical views share one."""
    keys = [
        b"".join(
            x.tobytes()
            for x in (view.prompt_P, view.canvas_GN, view.targets_GN, view.clean_GN, view.order_GN)
            if x is not None
        )
        for view in views
    ]
    distinct = list(dict(zip(keys, views, strict=True)).items())
    scores: dict[bytes, Tensor] = {}
    for batch in split_by_tokens((view.tokens(policy.block_size) for _, view in distinct), budget):
        names, chosen = zip(*(distinct[index] for index in batch), strict=True)
        scores.update(zip(names, view_logprobs(policy, chosen).cpu(), strict=True))
    return [scores[key] for key in keys]

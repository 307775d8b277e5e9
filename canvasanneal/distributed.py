"""The ranks of a job started by `torchrun` or `deepspeed`. A lone process is rank 0 of 1."""

import heapq
import os
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from canvasanneal.errors import require

Item = TypeVar("Item")

# A rank may wait this long while another downloads a model or evaluates. A rank that dies is noticed at
# once, by the launcher.
_PATIENCE = timedelta(hours=2)


def launched() -> bool:
    return "WORLD_SIZE" in os.environ and "RANK" in os.environ


def join(device: torch.device) -> None:
    """Connect to the other ranks, if a launcher started this process."""
    if device.type == "cuda" and device.index is not None:
        require(
            not launched() or device.index == int(os.environ.get("LOCAL_RANK", 0)),
            f"model.device {device} is not this rank's GPU: under a launcher use cuda, and choose GPUs with "
            "CUDA_VISIBLE_DEVICES",
        )
        torch.cuda.set_device(device)
    if launched() and not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)


def leave() -> None:
    """Disconnect after success. After a failure, exit instead: the others may never reach this barrier."""
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def local_size() -> int:
    """Ranks on this machine, as torchrun or deepspeed reports them."""
    return int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)


def gather(item: Item) -> list[Item]:
    """Every rank's item, on every rank. Tensors inside should be on the CPU."""
    if size() == 1:
        return [item]
    items: list[Any] = [None] * size()
    dist.all_gather_object(items, item)
    return items


def from_leader(item: Item) -> Item:
    return gather(item if rank() == 0 else None)[0]  # type: ignore[return-value]


def merge(mine: dict[int, Item]) -> list[Item]:
    """The items that the ranks made for their shares, in index order, on every rank."""
    items = {index: item for part in gather(mine) for index, item in part.items()}
    return [items[index] for index in sorted(items)]


def my_turns(count: int) -> range:
    """The indices that fall to this rank when items of like cost go round the ranks."""
    return range(rank(), count, size())


def in_turn_order(mine: Iterable[Item]) -> list[Item]:
    """The items that the ranks made for their turns, in index order, on every rank."""
    return merge({rank() + turn * size(): item for turn, item in enumerate(mine)})


def deal_rows(costs: Sequence[int], group_size: int, ranks: int) -> list[list[int]]:
    """Rows for each rank, given what a row of each group costs. A group's rows are numbered together.

    The rank with the least work takes rows of the costliest group left while it stays within an even share,
    so that rows which can share a pass are parted only where the balance needs it.
    """
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads, even = [(0, taker) for taker in range(ranks)], sum(costs) * group_size // ranks
    for group in sorted(range(len(costs)), key=lambda group: -costs[group]):
        cost, left = costs[group], range(group * group_size, (group + 1) * group_size)
        while left:
            load, taker = heapq.heappop(loads)
            taken = left[: max(1, (even - load) // max(cost, 1))]
            shares[taker] += taken
            heapq.heappush(loads, (load + cost * len(taken), taker))
            left = left[len(taken) :]
    return [sorted(share) for share in shares]


def my_share(costs: Sequence[int]) -> list[int]:
    """This rank's indices, where the costliest item left goes to the rank with the least work."""
    return deal_rows(costs, 1, size())[rank()]

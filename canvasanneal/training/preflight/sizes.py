"""Sizes that no memory could hold, refused from the settings alone, before anything of that size is built."""

import psutil

from canvasanneal import distributed
from canvasanneal.errors import require
from canvasanneal.training.config import RunConfig, SftConfig, TrainConfig

GIB = 2**30
_OBJECT_BYTES = 1000  # the Python objects and the text of a completion or an example
_SAMPLED_BYTES = 22  # a position's token, step, log-probability and two flags
_SCORED_BYTES = 8  # its old and reference scores for one update
_NOISED_BYTES = 40  # a position of a supervised example, clean and masked, with its weight


def host_share() -> int:
    """Bytes of this machine's memory for each of its ranks."""
    return psutil.virtual_memory().total // distributed.local_size()


def check_sizes(config: RunConfig) -> None:
    """Every rank holds a whole round or batch in host memory, and builds the small model there."""
    for what, size in _held(config).items():
        require(
            size <= host_share() or not config.engine.check_memory,
            f"{what} needs about {-(-size // GIB):,} GiB of host memory a rank, and there is "
            f"{host_share() / GIB:.1f}. Lower it, or overrule this estimate with --engine.check_memory false",
        )


def _held(config: RunConfig) -> dict[str, int]:
    held, length = {}, config.sampling.length
    example = _OBJECT_BYTES + length * _NOISED_BYTES
    if isinstance(config, SftConfig):
        held[f"batch_size {config.batch_size:,} at sampling.length {length:,}"] = config.batch_size * example
    if isinstance(config, TrainConfig):
        groups, rows, warmup = config.batch_size, config.group_size, config.warmup
        position = _SAMPLED_BYTES + _SCORED_BYTES * min(config.steps, config.updates_per_round)
        what = f"a round of batch_size {groups:,} × group_size {rows:,} × sampling.length {length:,}"
        held[what] = groups * rows * (_OBJECT_BYTES + length * position)
        held[f"warmup.batch_size {warmup.batch_size:,}"] = warmup.batch_size * example * (warmup.steps > 0)
    if config.model.path is None:
        shape, rank = config.small_model, config.lora.rank * (config.finetune == "lora")
        widths = 4 * shape.hidden + 3 * shape.experts * shape.expert_width
        held["small_model"] = 4 * shape.layers * shape.hidden * widths
        held[f"lora.rank {rank:,}"] = 4 * shape.layers * shape.hidden * 8 * rank
    return held

"""The DeepSpeed engine: ZeRO 1, 2 or 3 on any number of ranks."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed import utils as fragments
from torch import Tensor, nn

from canvasanneal import distributed
from canvasanneal.errors import InputError, require
from canvasanneal.models.masked_lm import MaskedLM
from canvasanneal.models.policy import Policy
from canvasanneal.training.config import OptimizerConfig
from canvasanneal.training.engines.base import WEIGHTS, Engine, Loss, adamw, twin


class DeepSpeedEngine(Engine):
    def __init__(self, policy: Policy, config: OptimizerConfig, settings: dict[str, Any]) -> None:
        super().__init__(policy)
        stage = settings["zero_optimization"]["stage"]
        self.description = f"deepspeed {deepspeed.__version__}, ZeRO-{stage}"
        self._shards_weights = stage == 3
        require(
            stage < 3 or not isinstance(policy, MaskedLM) or policy.ignores_padding,
            "this model runs one sequence at a time, which ZeRO-3 cannot match across ranks: use stage 2",
        )
        # Stage 3 hooks a collective into every module's forward. The twin is made first and has no hooks,
        # so ranks can sample through it for different numbers of steps.
        self._unhooked = twin(policy, {})
        self.optimizer = adamw(self.trained.values(), config)
        _connect(policy.device)
        try:
            self._engine, *_ = deepspeed.initialize(
                model=_LossOf(policy),
                optimizer=self.optimizer,
                config=settings | {"gradient_clipping": config.max_grad_norm},
            )
        except (ValueError, AssertionError) as error:
            raise InputError(f"DeepSpeed refused its settings: {error}") from error
        self._descend([])  # creates the optimizer's state; the learning rate is still 0
        self.forget_moments()

    @contextmanager
    def whole_policy(self) -> Iterator[Policy]:
        weights = list(self._unhooked.parameters())
        with deepspeed.zero.GatheredParameters(weights, enabled=self._shards_weights), torch.no_grad():
            yield self._unhooked

    def close(self) -> None:
        self._engine.destroy()  # its gradient hooks and module-level tables hold the weights

    def _descend(self, losses: Sequence[Loss]) -> float:
        # Each backward is a collective, so a rank with fewer micro-batches makes up the number.
        passes = max(1, *distributed.gather(len(losses)))
        for loss in [*losses, *[_no_loss] * (passes - len(losses))]:
            # DeepSpeed averages over ranks, and the losses are to be summed.
            self._engine.backward(self._engine(loss) * distributed.size(), scale_wrt_gas=False)
        self._engine.step()
        return float(self._engine.get_global_grad_norm())

    def read(self, kind: str, name: str) -> Tensor:
        if kind == WEIGHTS:
            return fragments.safe_get_full_fp32_param(self.trained[name])
        return fragments.safe_get_full_optimizer_state(self.trained[name], kind)

    def restore(self, stored: Callable[[str], Tensor]) -> None:
        super().restore(stored)
        if self._shards_weights:
            self._engine.empty_partition_cache()  # or small weights stay gathered, with their old values

    def _write(self, kind: str, name: str, value: Tensor) -> None:
        weight: Any = self.trained[name]  # DeepSpeed adds attributes to it
        if not self._shards_weights:
            weight.set_full_hp_param(value, None if kind == WEIGHTS else kind)
            if kind == WEIGHTS:
                weight.detach().copy_(value)
            return
        # DeepSpeed's setter of whole tensors fails where the ranks do not divide one, so pad and cut here.
        width = weight.ds_tensor.numel()
        padded = torch.nn.functional.pad(value.flatten(), (0, width * distributed.size() - value.numel()))
        shard = padded.view(-1, width)[distributed.rank()]
        if kind == WEIGHTS:
            fragments.safe_set_local_fp32_param(weight, shard)
            weight.ds_tensor.detach().copy_(shard)
        else:
            fragments.safe_set_local_optimizer_state(weight, shard, kind)


class _LossOf(nn.Module):
    """Lets a loss run inside DeepSpeed's own `forward`, which prepares its state for the backward pass."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, loss: Loss) -> Tensor:
        return loss(self.policy)


def _no_loss(policy: Policy) -> Tensor:
    token = torch.tensor([policy.eos_id])
    return policy([token], [torch.tensor([0])], token, starts=[0]).sum() * 0.0


def _connect(device: torch.device) -> None:
    fragments.logger.setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", r".*\.(all_gather_into|reduce_scatter)_tensor\b", FutureWarning)
    # On CPUs DeepSpeed would compile a shared-memory all-reduce, which spins for ever when a rank dies.
    if device.type == "cpu":  # reading this table probes every op, and on a GPU warns of each
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    backend = "nccl" if device.type == "cuda" else "gloo"
    if not dist.is_initialized():
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    deepspeed.init_distributed(backend, auto_mpi_discovery=False)

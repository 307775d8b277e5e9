"""Modules that hold weights. Each reads only its own, inside `forward`, so that ZeRO-3 can shard them.

Shapes: T tokens, D hidden size, E experts, S experts a token, F expert width, I inputs, O outputs.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from canvasanneal import ops
from canvasanneal.models.family import Architecture, Grouping


def parameter(*shape: int) -> nn.Parameter:
    """Uninitialised: a checkpoint or a seed fills it."""
    return nn.Parameter(torch.empty(shape))


class LowRank(nn.Module):
    """The update (alpha / rank) B A to a weight, or to each weight of a stack of experts."""

    def __init__(self, a: Tensor, b: Tensor, alpha: float) -> None:
        super().__init__()
        self.a, self.b = nn.Parameter(a), nn.Parameter(b)
        self.rank, self.alpha = a.shape[-2], alpha

    def forward(self, x: Tensor, base: Tensor, experts_TS: Tensor | None = None) -> Tensor:
        """`base` plus the update's output. It is never folded into the weight, where bf16 would lose it."""
        if experts_TS is None:
            update = ops.linear(ops.linear(x, self.a), self.b)
        else:
            update = ops.grouped_linear(ops.grouped_linear(x, self.a, experts_TS), self.b, experts_TS)
        return torch.add(base, update, alpha=self.alpha / self.rank)


class Linear(nn.Module):
    def __init__(self, weight_OI: nn.Parameter, bias_O: nn.Parameter | None = None) -> None:
        super().__init__()
        self.weight, self.bias = weight_OI, bias_O
        self.lora: LowRank | None = None

    def forward(self, x: Tensor) -> Tensor:
        x_TI = x if x.ndim == 2 else x.flatten(0, -2)
        y_TO = ops.linear(x_TI, self.weight, self.bias)
        if self.lora is not None:
            y_TO = self.lora(x_TI, y_TO)
        return y_TO if x.ndim == 2 else y_TO.unflatten(0, x.shape[:-1])


class Weight(nn.Module):
    """A weight that is lent to an op: a norm's scale, the embedding, the head."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.weight = parameter(*shape)

    def forward(self, op: Callable[..., Any], *inputs: Tensor | None, after: tuple[Any, ...] = ()) -> Any:
        return op(*inputs, self.weight, *after)


class DenseMlp(nn.Module):
    def __init__(self, hidden: int, width: int) -> None:
        super().__init__()
        self.gate_proj = Linear(parameter(width, hidden))
        self.up_proj = Linear(parameter(width, hidden))
        self.down_proj = Linear(parameter(hidden, width))

    def forward(self, x_TD: Tensor) -> Tensor:
        return self.down_proj(ops.swiglu(self.gate_proj(x_TD), self.up_proj(x_TD)))


class Experts(nn.Module):
    """A layer's experts, stacked, with each one's gate rows above its up rows."""

    PROJECTIONS = ("gate_proj", "up_proj", "down_proj")

    def __init__(self, count: int, hidden: int, width: int) -> None:
        super().__init__()
        self.count = count
        self.gate_up = parameter(count, 2 * width, hidden)
        self.down = parameter(count, hidden, width)
        self.lora = nn.ModuleDict()

    @classmethod
    def split(cls, gate_up: Tensor, down: Tensor) -> dict[str, Tensor]:
        """[E, O, I] views, by the name that each projection has in a checkpoint."""
        return dict(zip(cls.PROJECTIONS, (*gate_up.chunk(2, dim=1), down), strict=True))

    def forward(self, x_TD: Tensor, weights_TS: Tensor, experts_TS: Tensor) -> Tensor:
        if not self.lora:
            return ops.moe(x_TD, self.gate_up, self.down, weights_TS, experts_TS)

        def adapted(name: str, x: Tensor, base: Tensor) -> Tensor:
            return self.lora[name](x, base, experts_TS) if name in self.lora else base

        gate_TSF, up_TSF = ops.grouped_linear(x_TD, self.gate_up, experts_TS).chunk(2, dim=-1)
        gate_TSF, up_TSF = adapted("gate_proj", x_TD, gate_TSF), adapted("up_proj", x_TD, up_TSF)
        inner_TSF = ops.swiglu(gate_TSF.flatten(0, 1), up_TSF.flatten(0, 1)).view(gate_TSF.shape)
        y_TSD = adapted("down_proj", inner_TSF, ops.grouped_linear(inner_TSF, self.down, experts_TS))
        return (y_TSD * weights_TS[..., None].to(y_TSD.dtype)).sum(1)


class SoftmaxRouter(nn.Module):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.weight = parameter(shape.experts, shape.hidden)
        self.choice = shape.top_k, shape.renormalize

    def forward(self, x_TD: Tensor) -> tuple[Tensor, Tensor]:
        return ops.route(ops.linear(x_TD, self.weight), *self.choice)


class GroupRouter(nn.Module):
    bias_bits: Tensor

    def __init__(self, shape: Architecture, grouping: Grouping) -> None:
        super().__init__()
        self.choice = shape.top_k, grouping.groups, grouping.top_groups, shape.renormalize, grouping.scale
        self.weight = parameter(shape.experts, shape.hidden)
        # Held as integers, which no cast of the model rounds: bf16 would change the experts that are chosen.
        self.register_buffer("bias_bits", torch.zeros(shape.experts, dtype=torch.int32))

    @property
    def expert_bias(self) -> Tensor:
        """fp32, and never trained. Pretraining set it to balance the experts' loads."""
        return self.bias_bits.view(torch.float32)

    def forward(self, x_TD: Tensor) -> tuple[Tensor, Tensor]:
        logits_TE = ops.linear(x_TD.float(), self.weight.float())
        return ops.group_route(logits_TE, self.expert_bias, *self.choice)


class SparseMlp(nn.Module):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.top_k = shape.top_k
        self.gate = SoftmaxRouter(shape) if shape.grouping is None else GroupRouter(shape, shape.grouping)
        self.experts = Experts(shape.experts, shape.hidden, shape.mlp_width)
        self.shared_experts = DenseMlp(shape.hidden, shape.shared_width) if shape.shared_width else None

    def forward(self, x_TD: Tensor) -> Tensor:
        y_TD = self.experts(x_TD, *self.gate(x_TD))
        return y_TD if self.shared_experts is None else y_TD + self.shared_experts(x_TD)

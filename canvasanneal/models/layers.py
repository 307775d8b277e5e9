"""Modules that hold weights. Each reads only its own, inside `forward`, so that ZeRO-3 can shard them.

Shapes: T tokens, D hidden size, E experts, S experts a token, F expert width, I inputs, O outputs.
Where the weights are int8, `quantized` is the input's quantised form, which several products may share.
Projections of one input share a weight, whose `parts` give the name and outputs of each: see joints.py.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from canvasanneal import ops
from canvasanneal.models.family import Architecture, Grouping
from canvasanneal.ops import Quantized
from canvasanneal.ops.adapted_moe import Adapted, adapted_moe_before_norm
from canvasanneal.ops.fused import fused_swiglu
from canvasanneal.ops.int8 import int8_moe_before_norm
from canvasanneal.ops.linear import fp32_linear
from canvasanneal.ops.moe import Slots, moe_before_norm

_ROUNDED_SUMS = ("allow_bf16_reduced_precision_reduction", "allow_fp16_reduced_precision_reduction")


def parameter(*shape: int) -> nn.Parameter:
    """Uninitialised: a checkpoint or a seed fills it."""
    return nn.Parameter(torch.empty(shape))


class LowRank(nn.Module):
    """The update (alpha / rank) B A to a weight, or to each weight of a stack of experts.

    Each of a weight's `parts` has its own rows of A and of B. Those of a part that is not among the `targets`
    are zero in both, and so get no gradient and stay zero.
    """

    def __init__(
        self, a: Tensor, b: Tensor, alpha: float, parts: dict[str, int], targets: Collection[str]
    ) -> None:
        super().__init__()
        self.a, self.b = nn.Parameter(a), nn.Parameter(b)
        self.rank, self.alpha, self.scale = b.shape[-1], alpha, alpha / b.shape[-1]
        self.parts, self.targets = parts, targets

    def forward(self, x: Tensor, op: Callable[[Tensor, Tensor, Tensor], Any]) -> Any:
        """op(x, A, B), which adds the update to a product. Folded into bf16 weights, it would be lost."""
        return op(x, self.a.to(x.dtype), self.b.to(x.dtype))  # they may be fp32


def _adapted(product: Callable[..., Tensor], x_TI: Tensor, lora: LowRank | None) -> Tensor:
    """A dense product of x, with its adapter's update if it has one."""
    if lora is None:
        return product(x_TI)
    settings = lora.scale, tuple(lora.parts.values())
    return lora(x_TI, lambda x, a, b: product(x, update=ops.Update(ops.linear(x, a), b, *settings)))


class Matrices(nn.Module):
    """A module whose `MATRICES`, each [..., O, I], can be held in int8."""

    MATRICES: tuple[str, ...]
    int8 = False

    def quantize(self) -> None:
        for name in self.MATRICES:
            values, scales = ops.quantize(getattr(self, name))
            setattr(self, name, nn.Parameter(values, requires_grad=False))
            # As integers, which no cast of the model rounds.
            self.register_buffer(f"{name}_scale_bits", scales.view(torch.int32))
        self.int8 = True

    def quantized(self, name: str) -> Quantized:
        return Quantized(getattr(self, name), getattr(self, f"{name}_scale_bits").view(torch.float32))


class Linear(Matrices):
    MATRICES = ("weight",)

    def __init__(
        self, weight_OI: nn.Parameter, bias_O: nn.Parameter | None = None, parts: dict[str, int] | None = None
    ) -> None:
        super().__init__()
        self.weight, self.bias, self.parts = weight_OI, bias_O, parts or {}
        self.shape = weight_OI.shape  # an int8 weight's rows are padded
        self.lora: LowRank | None = None

    def forward(self, x: Tensor, quantized: Quantized | None = None) -> Tensor:
        x_TI = x if x.ndim == 2 else x.flatten(0, -2)
        if self.int8:
            product = partial(
                ops.int8_linear, weight=self.quantized("weight"), bias=self.bias, quantized=quantized
            )
        else:
            product = partial(ops.linear, weight_OI=self.weight, bias=self.bias)
        y_TO = _adapted(product, x_TI, self.lora)
        return y_TO if x.ndim == 2 else y_TO.unflatten(0, x.shape[:-1])


class Weight(nn.Module):
    """A weight that is lent to an op: a norm's scale, the embedding, the head."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.weight = parameter(*shape)

    def forward(self, op: Callable[..., Any], *inputs: Any, after: tuple[Any, ...] = ()) -> Any:
        return op(*inputs, self.weight, *after)


class Scalar(nn.Module):
    """A number from the checkpoint that is never trained. As an integer, no cast of the model rounds it."""

    bits: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("bits", torch.zeros(1, dtype=torch.int32))

    @property
    def value(self) -> Tensor:
        return self.bits.view(torch.float32)


class DenseMlp(nn.Module):
    def __init__(self, hidden: int, width: int, gelu: bool = False) -> None:
        super().__init__()
        self.gelu = gelu
        self.gate_up_proj = Linear(parameter(2 * width, hidden), parts={"gate_proj": width, "up_proj": width})
        self.down_proj = Linear(parameter(hidden, width))

    def forward(self, x_TD: Tensor, quantized: Quantized | None = None) -> Tensor:
        gate_TF, up_TF = self.gate_up_proj(x_TD, quantized).chunk(2, 1)
        return self.down_proj(*fused_swiglu(gate_TF, up_TF, self.down_proj.int8, self.gelu))


class Experts(Matrices):
    """A layer's experts, stacked, with each one's gate rows above its up rows."""

    MATRICES = ("gate_up", "down")
    PROJECTIONS = ("gate_proj", "up_proj", "down_proj")

    def __init__(self, count: int, hidden: int, width: int, gelu: bool = False) -> None:
        super().__init__()
        self.count, self.gelu = count, gelu
        self.gate_up = parameter(count, 2 * width, hidden)
        self.down = parameter(count, hidden, width)
        self.products = {
            "gate_up_proj": (self.gate_up.shape, {"gate_proj": width, "up_proj": width}),
            "down_proj": (self.down.shape, {}),
        }
        """The shape and parts of each weight, by the name that its update has in `lora`."""
        self.lora = nn.ModuleDict()

    @classmethod
    def split(cls, gate_up: Tensor, down: Tensor) -> dict[str, Tensor]:
        """[E, O, ...] views, by the name that each projection has in a checkpoint."""
        return dict(zip(cls.PROJECTIONS, (*gate_up.chunk(2, dim=1), down), strict=True))

    def forward(
        self, x_TD: Tensor, weights_TS: Tensor, experts_TS: Tensor, quantized: Quantized | None = None
    ) -> Tensor | Slots:
        if self.lora:
            return self._adapted(x_TD, [], weights_TS, experts_TS, quantized, self.gelu)
        if self.int8:
            gate_up, down = map(self.quantized, self.MATRICES)
            return int8_moe_before_norm(x_TD, gate_up, down, weights_TS, experts_TS, quantized, self.gelu)
        return moe_before_norm(x_TD, self.gate_up, self.down, weights_TS, experts_TS, self.gelu)

    def _adapted(self, x_TD: Tensor, lent: list[Adapted], *routing: Any) -> Tensor | Slots:
        """Each update lends its factors in turn, from within its own `forward`. The last runs the layer."""
        if len(lent) == len(self.MATRICES):
            scale = cast(LowRank, next(self.lora.children())).scale
            return adapted_moe_before_norm(x_TD, lent[0], lent[1], scale, *routing)
        name = self.MATRICES[len(lent)]
        weight = self.quantized(name) if self.int8 else getattr(self, name)

        def lend(x_TD: Tensor, *factors: Tensor) -> Tensor | Slots:
            return self._adapted(x_TD, [*lent, Adapted(weight, *factors)], *routing)

        return self.lora[f"{name}_proj"](x_TD, lend) if f"{name}_proj" in self.lora else lend(x_TD)


@contextmanager
def _sums_in_fp32() -> Iterator[None]:
    """cuBLAS may round parts of a narrow product's sums, differently for each size of batch.

    In a router's logits that would choose other experts for the learner than for the sampler.
    """
    matmul = torch.backends.cuda.matmul
    allowed = [name for name in _ROUNDED_SUMS if getattr(matmul, name)]
    for name in allowed:
        setattr(matmul, name, False)
    try:
        yield
    finally:
        for name in allowed:
            setattr(matmul, name, True)


class SoftmaxRouter(nn.Module):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.weight = parameter(shape.experts, shape.hidden)
        self.choice = shape.top_k, shape.renormalize
        self.lora: LowRank | None = None

    def forward(self, x_TD: Tensor, scales_E: Tensor | None = None) -> tuple[Tensor, Tensor]:
        with nullcontext() if x_TD.is_cpu else _sums_in_fp32():
            logits_TE = _adapted(partial(ops.linear, weight_OI=self.weight), x_TD, self.lora)
        return ops.route(logits_TE, *self.choice, scales_E)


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
        logits_TE = fp32_linear(x_TD, self.weight)
        return ops.group_route(logits_TE, self.expert_bias, *self.choice)


class SparseMlp(nn.Module):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.top_k = shape.top_k
        self.gate = SoftmaxRouter(shape) if shape.grouping is None else GroupRouter(shape, shape.grouping)
        self.experts = Experts(shape.experts, shape.hidden, shape.mlp_width)
        self.shared_experts = DenseMlp(shape.hidden, shape.shared_width) if shape.shared_width else None

    def forward(self, x_TD: Tensor, quantized: Quantized | None = None) -> Tensor | Slots:
        y = self.experts(x_TD, *self.gate(x_TD), quantized)
        if self.shared_experts is None:
            return y
        shared_TD = self.shared_experts(x_TD, quantized)
        return y._replace(shared_TD=shared_TD) if isinstance(y, Slots) else y + shared_TD

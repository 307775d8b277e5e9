"""Top-k routing. T tokens, E experts, S slots (the experts a token uses)."""

from typing import Any

import torch
from torch import Tensor

from canvasanneal.errors import InputError
from canvasanneal.ops import autocast
from canvasanneal.ops.reference import route as reference
from canvasanneal.ops.registry import check_dtype, check_floats, check_shapes, define, empty_as


def _fake(logits_TE: Tensor, top_k: int, *_: Any) -> tuple[Tensor, Tensor]:
    shape = logits_TE.shape[0], top_k
    return logits_TE.new_empty(shape, dtype=torch.float32), logits_TE.new_empty(shape, dtype=torch.int64)


_forward = define(reference.route, _fake)
_group_forward = define(reference.group_route, lambda logits_TE, _, top_k, *rest: _fake(logits_TE, top_k))
_group_backward = define(reference.group_route_backward, empty_as)


def route(
    router_logits_TE: Tensor, top_k: int, renormalize: bool = False, scales_E: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Each token's `top_k` experts, best first, ties to the lower index: (fp32 weights_TS, int64 experts_TS).

    A weight is the expert's share of an fp32 softmax over all experts or, renormalised, over those chosen.
    It is then multiplied by its expert's entry of `scales_E`, which has the logits' dtype.
    """
    router_logits_TE, scales_E = autocast.widest(router_logits_TE, scales_E)
    experts = check_shapes("route", router_logits_TE=router_logits_TE, scales_E=scales_E)["E"]
    check_floats("route", router_logits_TE, scales_E)
    if not 1 <= top_k <= experts:
        raise InputError(f"route: top_k is {top_k}; it must be from 1 to the {experts} experts")
    return _forward(router_logits_TE, top_k, renormalize, scales_E)


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    logits_TE, _, ctx.renormalize, scales_E = inputs
    ctx.save_for_backward(logits_TE, scales_E, *output)


def _gradients(ctx: Any, grad_TS: Tensor, _: Tensor | None) -> tuple:
    # Plain PyTorch on every back end: these tensors are a thousandth of what the experts move.
    logits_TE, scales_E, weights_TS, experts_TS = ctx.saved_tensors
    pull_TS, dscales_E = grad_TS * weights_TS, None
    if scales_E is not None:
        weights_TS = _forward(logits_TE, experts_TS.shape[1], ctx.renormalize, None)[0]
    if ctx.needs_input_grad[3]:
        spread_TE = weights_TS.new_zeros(logits_TE.shape).scatter(1, experts_TS, grad_TS * weights_TS)
        dscales_E = spread_TE.sum(0).to(logits_TE.dtype)
    total_T1 = pull_TS.sum(1, keepdim=True)
    if ctx.renormalize:
        rest_TE, pull_TS = torch.zeros_like(logits_TE, dtype=torch.float32), pull_TS - total_T1 * weights_TS
    else:
        rest_TE = -total_T1 * logits_TE.float().softmax(1)
    return rest_TE.scatter_add(1, experts_TS, pull_TS).to(logits_TE.dtype), None, None, dscales_E


torch.library.register_autograd(_forward, _gradients, setup_context=_save)


def group_route(
    router_logits_TE: Tensor,
    bias_E: Tensor,
    top_k: int,
    groups: int,
    top_groups: int,
    renormalize: bool = True,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """`route` by fp32 sigmoids, among the best `top_groups` of `groups` equal runs of experts.

    Sigmoids plus the finite fp32 bias make the choice, in which a group counts its best two. A weight is
    `scale` times the unbiased sigmoid or, renormalised, its share of those chosen. The bias gets no gradient.
    """
    op = "group_route"
    (bias_E,) = autocast.fp32(bias_E)
    experts = check_shapes(op, router_logits_TE=router_logits_TE, bias_E=bias_E)["E"]
    check_floats(op, router_logits_TE)
    check_dtype(op, torch.float32, bias_E=bias_E)
    check_groups(op, experts, top_k, groups, top_groups)
    return _group_forward(router_logits_TE, bias_E, top_k, groups, top_groups, renormalize, float(scale))


def check_groups(where: str, experts: int, top_k: int, groups: int, top_groups: int) -> None:
    if not 1 <= groups <= experts // 2 or experts % groups:
        raise InputError(f"{where}: {experts} experts do not make {groups} equal groups of two or more")
    if not 1 <= top_groups <= groups:
        raise InputError(f"{where}: cannot keep {top_groups} of {groups} groups of experts")
    if not 1 <= top_k <= (kept := experts // groups * top_groups):
        raise InputError(f"{where}: cannot pick {top_k} of the {kept} experts in the groups that are kept")


def _group_save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    logits_TE, *_, ctx.renormalize, ctx.scale = inputs
    ctx.save_for_backward(logits_TE, output[1])


def _group_gradients(ctx: Any, grad_TS: Tensor, _: Tensor | None) -> tuple:
    return _group_backward(*ctx.saved_tensors, grad_TS, ctx.renormalize, ctx.scale), *[None] * 6


torch.library.register_autograd(_group_forward, _group_gradients, setup_context=_group_save)

"""One matrix product an expert. T tokens, S slots, E experts, I inputs, O outputs.

R = T·S rows, one a slot, sorted by expert and within an expert by slot.
"""

import torch
from torch import Tensor

from canvasanneal.errors import InputError


class Groups:
    """The slots of a batch sorted by expert, and products over them."""

    def __init__(self, experts_TS: Tensor, experts: int) -> None:
        if ((experts_TS < 0) | (experts_TS >= experts)).any():
            raise InputError(f"experts_TS must lie in [0, {experts}), the experts that there are")
        self.shape = experts_TS.shape
        self.slots_R = experts_TS.flatten().argsort(stable=True)
        self.counts = experts_TS.flatten().bincount(minlength=experts).tolist()

    def gather(self, x: Tensor) -> Tensor:
        """Sorted rows of [T, S, I], or of [T, I], whose slots share a row."""
        if x.ndim == 3:
            return x.flatten(0, 1).index_select(0, self.slots_R)
        return x.index_select(0, self.slots_R // self.shape[1])

    def scatter(self, y_RO: Tensor) -> Tensor:
        """Sorted rows back at their slots: [T, S, O]."""
        rows_R = torch.empty_like(self.slots_R)
        rows_R[self.slots_R] = torch.arange(len(rows_R), device=rows_R.device)
        return y_RO.index_select(0, rows_R).unflatten(0, self.shape)

    def multiply(self, x_RI: Tensor, weight_EIO: Tensor) -> Tensor:
        y_RO = x_RI.new_empty(len(x_RI), weight_EIO.shape[2])
        for x, weight, y in zip(x_RI.split(self.counts), weight_EIO, y_RO.split(self.counts), strict=True):
            torch.mm(x, weight, out=y)
        return y_RO

    def weight_gradient(self, grad_RO: Tensor, x_RI: Tensor) -> Tensor:
        dweight_EOI = x_RI.new_empty(len(self.counts), grad_RO.shape[1], x_RI.shape[1])
        for grad, x, out in zip(
            grad_RO.split(self.counts), x_RI.split(self.counts), dweight_EOI, strict=True
        ):
            torch.mm(grad.T, x, out=out)
        return dweight_EOI


def sum_slots(y_TSD: Tensor, weights_TS: Tensor) -> Tensor:
    return (y_TSD * weights_TS[..., None]).sum(1).to(y_TSD.dtype)


def grouped_linear(x: Tensor, weight_EOI: Tensor, experts_TS: Tensor) -> Tensor:
    groups = Groups(experts_TS, len(weight_EOI))
    return groups.scatter(groups.multiply(groups.gather(x), weight_EOI.mT))


def grouped_linear_backward(
    grad_TSO: Tensor, x: Tensor, weight_EOI: Tensor, experts_TS: Tensor, weight_grad: bool
) -> tuple[Tensor, Tensor]:
    groups = Groups(experts_TS, len(weight_EOI))
    grad_RO = groups.gather(grad_TSO)
    dx_TSI = groups.scatter(groups.multiply(grad_RO, weight_EOI))
    dweight_EOI = groups.weight_gradient(grad_RO, groups.gather(x)) if weight_grad else x.new_empty(0)
    return dx_TSI if x.ndim == 3 else dx_TSI.sum(1), dweight_EOI

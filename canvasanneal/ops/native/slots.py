"""The slots of a batch sorted by expert. T tokens, S slots, R = T·S rows, D hidden width."""

import ctypes
from collections.abc import Callable

from torch import Tensor

from canvasanneal.errors import InputError
from canvasanneal.ops.native.library import call

_MAX_ROW_BYTES = 64 << 20  # a kernel keeps its buffer of the experts' outputs between calls


class SortedSlots:
    """Expert e has rows starts[e] to starts[e + 1]. `tokens_R` and `rows_TS` map rows to tokens and back."""

    def __init__(self, experts_TS: Tensor, experts: int) -> None:
        self.starts = experts_TS.new_empty(experts + 1)
        self.tokens_R = experts_TS.new_empty(experts_TS.numel())
        self.rows_TS = experts_TS.new_empty(experts_TS.shape)
        valid = ctypes.c_bool()
        results = self.starts, self.tokens_R, self.rows_TS, valid
        call("sort_slots", experts_TS.contiguous(), *experts_TS.shape, experts, *results)
        if not valid:
            raise InputError(f"experts_TS must lie in [0, {experts}), the experts that there are")

    def locate(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """[T, I] or [T, S, I] as a matrix, and where in it each sorted row lies."""
        if x.ndim == 2:
            return x, self.tokens_R
        return x.flatten(0, 1), self.rows_TS.flatten().argsort()

    def sum(self, y_RD: Tensor, weights_TS: Tensor | None = None) -> Tensor:
        """Each token's sum over its rows, which must be contiguous, as must the weights."""
        tokens, slots = self.rows_TS.shape
        out_TD = y_RD.new_empty(tokens, y_RD.shape[1])
        call("sum_slots", y_RD.dtype, y_RD, self.rows_TS, weights_TS, tokens, slots, y_RD.shape[1], out_TD)
        return out_TD


def in_chunks(run: Callable[..., None], out_TD: Tensor, experts_TS: Tensor, *by_token: Tensor) -> Tensor:
    """Fill `out_TD` by run(out, experts, *by_token), on few enough tokens at a time."""
    chunks = out_TD.nbytes * experts_TS.shape[1] // _MAX_ROW_BYTES + 1
    tensors = out_TD, experts_TS, *by_token
    for parts in [tensors] if chunks == 1 else zip(*(x.chunk(chunks) for x in tensors), strict=True):
        run(*parts)
    return out_TD

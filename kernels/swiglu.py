"""SwiGLU of a dense MLP, or with `gelu` its GeGLU. T tokens, F inner width."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq, is_cuda

from canvasanneal.kernels.constants import padded
from canvasanneal.kernels.launch import block_grid, dense_rows, locate_block, on_device, row_tile
from canvasanneal.kernels.quantize import WIDEST, empty_quantized, quantize, store_quantized

_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)
_LOG2_E = tl.constexpr(1.4426950408889634)
_RECIPROCAL = tl.constexpr("rcp.approx.ftz.f32 $0, $1;")  # within one unit in the last place
# A bf16 packed above a zero is that value in fp32. A plain cast would share the sigmoid's slow pipe.
_TO_BF16 = tl.constexpr("cvt.rn.bf16x2.f32 $0, $1, 0f00000000;")
# The tanh GELU of x is x · sigmoid(_LINEAR · x + _CUBIC · x³), as its SiLU is x · sigmoid(x).
_LINEAR, _CUBIC = tl.constexpr(1.5957691216057308), tl.constexpr(0.044715 * 1.5957691216057308)


@triton.jit
def _sigmoid(x, GELU: tl.constexpr):
    """As accurate as `tl.sigmoid`, without its care for results under 2^-126, which become 0.

    `tanh.approx` would be shorter still, but leaves no correct digit in the sigmoid of a gate under -8.
    """
    slope = x * x * (_CUBIC * -_LOG2_E) + _LINEAR * -_LOG2_E if GELU else -_LOG2_E
    denominator = 1 + tl.exp2(x * slope)
    if _COMPILED and is_cuda():
        return tl.inline_asm_elementwise(_RECIPROCAL, "=f,f", [denominator], tl.float32, True, 1)
    else:
        return 1 / denominator


@triton.jit
def rounded(x, dtype: tl.constexpr):
    """The fp32 value of x after rounding to `dtype`."""
    if _COMPILED and dtype == tl.bfloat16 and cuda_capability_geq(8):
        return tl.inline_asm_elementwise(_TO_BF16, "=r,f", [x], tl.int32, True, 1).to(
            tl.float32, bitcast=True
        )
    else:
        return x.to(dtype).to(tl.float32)


@triton.jit
def activate(gate, up, GELU: tl.constexpr):
    return gate * _sigmoid(gate, GELU) * up


@triton.jit
def activation_gradients(grad, gate, up, GELU: tl.constexpr):
    sigmoid = _sigmoid(gate, GELU)
    slope = gate * (gate * gate * (3 * _CUBIC) + _LINEAR) if GELU else gate
    return grad * up * sigmoid * (1 + slope * (1 - sigmoid)), grad * gate * sigmoid


@triton.jit(do_not_specialize=["tokens"])
def _swiglu_kernel(
    gate_ptr, up_ptr, out_ptr, values_ptr, scales_ptr, gate_stride, up_stride, tokens,
    F: tl.constexpr, GELU: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    rows, columns, inside = locate_block(tokens, F, ROWS, BLOCK)
    gate = tl.load(gate_ptr + rows * gate_stride + columns, inside, 0.0).to(tl.float32)
    up = tl.load(up_ptr + rows * up_stride + columns, inside, 0.0).to(tl.float32)
    out = activate(gate, up, GELU).to(out_ptr.dtype.element_ty)
    tl.store(out_ptr + rows * F + columns, out, inside)
    if values_ptr is not None:  # then a block is whole rows
        store_quantized(out.to(tl.float32), values_ptr, scales_ptr, rows, tokens, F, ROWS, BLOCK)


@triton.jit(do_not_specialize=["tokens"])
def _swiglu_backward_kernel(
    grad_ptr, gate_ptr, up_ptr, dgate_ptr, dup_ptr, gate_stride, up_stride, tokens,
    F: tl.constexpr, GELU: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    rows, columns, inside = locate_block(tokens, F, ROWS, BLOCK)
    grad = tl.load(grad_ptr + rows * F + columns, inside, 0.0).to(tl.float32)
    gate = tl.load(gate_ptr + rows * gate_stride + columns, inside, 0.0).to(tl.float32)
    up = tl.load(up_ptr + rows * up_stride + columns, inside, 0.0).to(tl.float32)
    dgate, dup = activation_gradients(grad, gate, up, GELU)
    tl.store(dgate_ptr + rows * F + columns, dgate.to(dgate_ptr.dtype.element_ty), inside)
    tl.store(dup_ptr + rows * F + columns, dup.to(dup_ptr.dtype.element_ty), inside)


def _launch(
    gate_TF: Tensor, up_TF: Tensor, gelu: bool, quantized: tuple, grid: tuple[int], tile: dict[str, int]
) -> Tensor:
    gate_TF, up_TF, out_TF = dense_rows(gate_TF), dense_rows(up_TF), gate_TF.new_empty(gate_TF.shape)
    with on_device(out_TF):
        _swiglu_kernel[grid](
            gate_TF, up_TF, out_TF, *quantized,
            gate_TF.stride(0), up_TF.stride(0), *out_TF.shape, gelu, **tile,
        )  # fmt: skip
    return out_TF


def swiglu(gate_TF: Tensor, up_TF: Tensor, gelu: bool = False) -> Tensor:
    return _launch(gate_TF, up_TF, gelu, (None, None), *block_grid(*gate_TF.shape))


def quantized_swiglu(gate_TF: Tensor, up_TF: Tensor, gelu: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    if gate_TF.shape[1] > WIDEST:
        return (out_TF := swiglu(gate_TF, up_TF, gelu)), *quantize(out_TF)
    quantized, tile = empty_quantized(gate_TF), row_tile(padded(gate_TF.shape[1]))
    grid = (triton.cdiv(len(gate_TF), tile["ROWS"]),)
    return _launch(gate_TF, up_TF, gelu, quantized, grid, tile), *quantized


def swiglu_backward(
    grad_TF: Tensor, gate_TF: Tensor, up_TF: Tensor, gelu: bool = False
) -> tuple[Tensor, Tensor]:
    gate_TF, up_TF = dense_rows(gate_TF), dense_rows(up_TF)
    dgate_TF, dup_TF = gate_TF.new_empty(gate_TF.shape), gate_TF.new_empty(gate_TF.shape)
    grid, tile = block_grid(*gate_TF.shape)
    with on_device(gate_TF):
        _swiglu_backward_kernel[grid](
            grad_TF.contiguous(), gate_TF, up_TF, dgate_TF, dup_TF,
            gate_TF.stride(0), up_TF.stride(0), *gate_TF.shape, gelu, **tile,
        )  # fmt: skip
    return dgate_TF, dup_TF

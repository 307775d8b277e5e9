"""Fused ops for masked diffusion language models."""

from canvasanneal.ops.attention import attention, attention_backend
from canvasanneal.ops.block_attention import block_attention, block_attention_backend
from canvasanneal.ops.grouped_linear import grouped_linear
from canvasanneal.ops.int8 import int8_grouped_linear, int8_linear, int8_moe
from canvasanneal.ops.linear import Update, linear
from canvasanneal.ops.linear_draw import Draws, linear_draw
from canvasanneal.ops.logprobs import linear_logprobs, token_logprobs
from canvasanneal.ops.moe import moe
from canvasanneal.ops.norm import add_rms_norm, rms_norm
from canvasanneal.ops.quantize import Quantized, dequantize, quantize
from canvasanneal.ops.rope import qk_norm_rope
from canvasanneal.ops.route import group_route, route
from canvasanneal.ops.sampling import unmask_topk
from canvasanneal.ops.swiglu import swiglu

__all__ = [
    "Draws",
    "Quantized",
    "Update",
    "add_rms_norm",
    "attention",
    "attention_backend",
    "block_attention",
    "block_attention_backend",
    "dequantize",
    "group_route",
    "grouped_linear",
    "int8_grouped_linear",
    "int8_linear",
    "int8_moe",
    "linear",
    "linear_draw",
    "linear_logprobs",
    "moe",
    "qk_norm_rope",
    "quantize",
    "rms_norm",
    "route",
    "swiglu",
    "token_logprobs",
    "unmask_topk",
]

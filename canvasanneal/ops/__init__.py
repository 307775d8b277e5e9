"""Fused ops for masked diffusion language models."""

from canvasanneal.ops.attention import attention, attention_backend
from canvasanneal.ops.block_attention import block_attention, block_attention_backend
from canvasanneal.ops.grouped_linear import grouped_linear
from canvasanneal.ops.linear import linear
from canvasanneal.ops.logprobs import linear_logprobs, token_logprobs
from canvasanneal.ops.moe import moe
from canvasanneal.ops.norm import add_rms_norm, rms_norm
from canvasanneal.ops.rope import qk_norm_rope
from canvasanneal.ops.route import group_route, route
from canvasanneal.ops.sampling import unmask_topk
from canvasanneal.ops.swiglu import swiglu

__all__ = [
    "add_rms_norm",
    "attention",
    "attention_backend",
    "block_attention",
    "block_attention_backend",
    "group_route",
    "grouped_linear",
    "linear",
    "linear_logprobs",
    "moe",
    "qk_norm_rope",
    "rms_norm",
    "route",
    "swiglu",
    "token_logprobs",
    "unmask_topk",
]

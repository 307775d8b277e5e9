"""Block attention on a CPU, which runs on its reference."""

from canvasanneal.ops.reference.block_attention import block_attention, block_attention_backward

__all__ = ["block_attention", "block_attention_backward"]

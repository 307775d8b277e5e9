"""Qwen2 and Qwen2.5, an autoregressive family that is converted to block diffusion."""

from canvasanneal.models.blocks import Blocks
from canvasanneal.models.family import Architecture, Family, llama_architecture
from canvasanneal.models.files import Settings


def read_architecture(config: Settings) -> Architecture:
    config.implements(use_mrope=False, dual_chunk_attention_config=None)
    return llama_architecture(config, mlp_width=config.count("intermediate_size"), qkv_bias=True, shift=1)


FAMILY = Family(
    architectures=("Qwen2ForCausalLM",),
    read_architecture=read_architecture,
    mask_token="<|mask|>",
    end_of_turn="<|im_end|>",
    tokenizer_class="AutoTokenizer",
    blocks=Blocks(4, causal_text=True),
    autoregressive=True,
)

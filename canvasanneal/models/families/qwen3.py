"""Dense Qwen3, an autoregressive family that is converted to block diffusion."""

from dataclasses import replace

from canvasanneal.models.families import qwen2
from canvasanneal.models.family import Architecture, llama_architecture
from canvasanneal.models.files import Settings


def read_architecture(config: Settings) -> Architecture:
    config.implements(attention_bias=False)
    return llama_architecture(
        config, mlp_width=config.count("intermediate_size"), default_head_dim=128, qk_norm=True, shift=1
    )


FAMILY = replace(qwen2.FAMILY, architectures=("Qwen3ForCausalLM",), read_architecture=read_architecture)

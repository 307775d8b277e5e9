"""Llama, an autoregressive family that is converted to block diffusion."""

from functools import partial

from canvasanneal.models.blocks import Blocks
from canvasanneal.models.family import Architecture, Family, llama_architecture
from canvasanneal.models.files import Settings
from canvasanneal.models.rotary import read_rotary


def read_architecture(config: Settings) -> Architecture:
    config.implements(attention_bias=False, mlp_bias=False, rope_interleaved=False)
    # Llama 2's configs state no base.
    rope = partial(read_rotary, theta=10000.0, kinds=("default", "llama3", "yarn"))
    return llama_architecture(config, mlp_width=config.count("intermediate_size"), rope=rope, shift=1)


FAMILY = Family(
    architectures=("LlamaForCausalLM",),
    read_architecture=read_architecture,
    mask_token="<|mask|>",
    end_of_turn="<|eot_id|>",
    tokenizer_class="AutoTokenizer",
    blocks=Blocks(4, causal_text=True),
    autoregressive=True,
)

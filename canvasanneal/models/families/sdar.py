"""SDAR and TraDo: Qwen3 that attends both ways within each block. Logits are not shifted."""

from canvasanneal.models.blocks import Blocks
from canvasanneal.models.family import Architecture, Family, llama_architecture
from canvasanneal.models.files import Settings


def read_architecture(config: Settings) -> Architecture:
    config.implements(attention_bias=False)
    return llama_architecture(config, mlp_width=config.count("intermediate_size"), qk_norm=True)


FAMILY = Family(
    architectures=("SDARForCausalLM",),
    read_architecture=read_architecture,
    mask_token="<|MASK|>",
    end_of_turn="<|im_end|>",
    tokenizer_class="Qwen2Tokenizer",  # the checkpoints carry a copy of this class
    blocks=Blocks(4),
    names_its_block=True,
)

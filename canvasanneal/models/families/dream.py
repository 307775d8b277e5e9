"""Dream: Qwen2 without a causal mask. As in Qwen2, an output predicts the next position."""

from canvasanneal.models.family import Architecture, Family, llama_architecture
from canvasanneal.models.files import Settings


def read_architecture(config: Settings) -> Architecture:
    config.implements(use_mrope=False)
    return llama_architecture(config, mlp_width=config.count("intermediate_size"), qkv_bias=True, shift=1)


FAMILY = Family(
    architectures=("DreamModel",),
    read_architecture=read_architecture,
    mask_token="<|mask|>",
    end_of_turn="<|im_end|>",
    tokenizer_class="Qwen2Tokenizer",  # Dream's own class reads the same vocab.json and merges.txt
)

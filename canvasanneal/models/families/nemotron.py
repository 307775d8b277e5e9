"""Nemotron-Labs-Diffusion: Ministral 3, whose finished text stays causal and whose masks are not shifted."""

from canvasanneal.models.blocks import Blocks
from canvasanneal.models.family import Architecture, Family, llama_architecture
from canvasanneal.models.files import Settings
from canvasanneal.models.rotary import read_query_scaling


def published_name(name: str) -> str:
    return name.replace("lm_head", "diffusion_head") if name.startswith("lm_head") else f"encoder.{name}"


def read_architecture(config: Settings) -> Architecture:
    config.implements(
        attention_bias=False,
        # The published sampler runs finished text causally under either name.
        dlm_paradigm=("bidirectional", "block_diff"),
        dlm_type="llada",
        mlp_bias=False,
        sliding_window=None,
    )
    next_token = 0 if config.get("ar_loss_weight") == 0 else config.number("ar_loss_weight", 1)
    return llama_architecture(
        config,
        default_head_dim=128,
        mlp_width=config.count("intermediate_size"),
        query_scaling=read_query_scaling(config),
        next_token_weight=next_token / config.number("dlm_loss_weight", 1),
    )


FAMILY = Family(
    architectures=("NemotronLabsDiffusionModel",),
    read_architecture=read_architecture,
    mask_token="<SPECIAL_100>",
    end_of_turn="<|im_end|>",
    published_name=published_name,
    blocks=Blocks(32, causal_text=True, from_reply=True, causal_first=True),
)

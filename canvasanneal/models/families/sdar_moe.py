"""SDAR with experts: Qwen3-MoE that attends both ways within each block."""

from dataclasses import replace

from canvasanneal.errors import require
from canvasanneal.models.families import sdar
from canvasanneal.models.family import Architecture, llama_architecture
from canvasanneal.models.files import Settings


def read_architecture(config: Settings) -> Architecture:
    config.implements(attention_bias=False)
    listed, step = config.get("mlp_only_layers", []), config.count("decoder_sparse_step", 1)
    require(
        isinstance(listed, list) and all(type(index) is int for index in listed),
        f"{config.source}: mlp_only_layers is {listed!r}, not a list of layers",
    )
    dense = tuple(i for i in range(config.count("num_hidden_layers")) if i in listed or (i + 1) % step)
    return llama_architecture(
        config,
        mlp_width=config.count("moe_intermediate_size"),
        experts=config.count("num_experts"),
        top_k=config.count("num_experts_per_tok"),
        renormalize=bool(config.get("norm_topk_prob")),
        dense_layers=dense,
        dense_width=config.count("intermediate_size") if dense else 0,
        qk_norm=True,
    )


FAMILY = replace(sdar.FAMILY, architectures=("SDARMoeForCausalLM",), read_architecture=read_architecture)

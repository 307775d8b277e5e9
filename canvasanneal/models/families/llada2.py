"""LLaDA2: GLM-4-MoE that attends both ways within each block, with Q, K and V in one matrix."""

from functools import partial

from canvasanneal.models.blocks import Blocks
from canvasanneal.models.family import Architecture, Family, Grouping, llama_architecture, llama_name
from canvasanneal.models.files import Settings
from canvasanneal.models.rotary import read_rotary

_NAMES = {
    "embed_tokens": "word_embeddings",
    "self_attn": "attention",
    "qkv_proj": "query_key_value",
    "o_proj": "dense",
    "q_norm": "query_layernorm",
    "k_norm": "key_layernorm",
}


def published_name(name: str) -> str:
    return llama_name(".".join(_NAMES.get(part, part) for part in name.split(".")))


def read_architecture(config: Settings) -> Architecture:
    config.implements(
        expert_capacity=None,  # LLaDA2.2's routing by block
        moe_router_enable_expert_bias=True,
        norm_head=False,
        norm_softmax=False,
        norm_topk_prob=True,
        router_dtype="fp32",
        score_function="sigmoid",
        use_bias=False,
        use_qk_norm=True,
        use_qkv_bias=False,
        use_rmsnorm=True,
        using_split_qkv_in_self_attention=False,
    )
    width, top_k = config.count("moe_intermediate_size"), config.count("num_experts_per_tok")
    dense = config.count("first_k_dense_replace", 0, least=0)
    shape = llama_architecture(
        config,
        rope=partial(read_rotary, fraction=0.5),
        mlp_width=width,
        experts=config.count("num_experts"),
        top_k=top_k,
        renormalize=top_k > 1,  # the published model leaves a lone expert its sigmoid
        grouping=Grouping(
            config.count("n_group"), config.count("topk_group"), config.number("routed_scaling_factor")
        ),
        shared_width=width * config.count("num_shared_experts", 0, least=0),
        dense_layers=range(dense),
        dense_width=config.count("intermediate_size") if dense else 0,
        qk_norm=True,
        fused_qkv=True,
    )
    config.implements(rotary_dim=shape.rotary.size)  # some readers take this, others partial_rotary_factor
    return shape


FAMILY = Family(
    architectures=("LLaDA2MoeModelLM",),
    read_architecture=read_architecture,
    mask_token="<|mask|>",
    end_of_turn="<|role_end|>",
    published_name=published_name,
    blocks=Blocks(32),
)

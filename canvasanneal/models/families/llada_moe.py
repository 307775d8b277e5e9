"""LLaDA-MoE: Qwen3-MoE without a causal mask, and with router weights that are not renormalised."""

from canvasanneal.models.family import Architecture, Family, llama_architecture
from canvasanneal.models.files import Settings


def read_architecture(config: Settings) -> Architecture:
    config.implements(  # the published config class saves a negative number for what was never set
        attention_bias=False,
        clip_qkv=None,
        moe_layer_freq=([1] * config.count("num_hidden_layers"), 1),
        moe_router_enable_expert_bias=False,
        moe_router_score_function="softmax",
        norm_topk_prob=False,
        routed_scaling_factor=1,
        router_num_group=(None, -2),
        router_topk_group=(None, -2),
        shared_expert_intermediate_size=(None, 0, -1),
    )
    return llama_architecture(
        config,
        mlp_width=config.count("expert_intermediate_size"),
        experts=config.count("num_experts"),
        top_k=config.count("num_experts_per_tok"),
        qk_norm=bool(config.get("qk_layernorm", True)),
    )


FAMILY = Family(
    architectures=("LLaDAMoEModel", "LLaDAMoEModelLM"),
    read_architecture=read_architecture,
    mask_token="<|mask|>",
    end_of_turn="<|role_end|>",
)

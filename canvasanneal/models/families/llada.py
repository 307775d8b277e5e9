"""Dense LLaDA: Llama without a causal mask, under OLMo's names."""

from canvasanneal.models.family import Architecture, Family
from canvasanneal.models.files import Settings
from canvasanneal.models.rotary import read_rotary

_NAMES = {
    "embed_tokens": "wte",
    "layers": "blocks",
    "input_layernorm": "attn_norm",
    "o_proj": "attn_out",
    "post_attention_layernorm": "ff_norm",
    "gate_proj": "ff_proj",
    "down_proj": "ff_out",
    "norm": "ln_f",
    "lm_head": "ff_out",
}


def published_name(name: str) -> str:
    parts = [_NAMES.get(part, part) for part in name.split(".") if part not in ("self_attn", "mlp")]
    return ".".join(["model.transformer", *parts])


def read_architecture(config: Settings) -> Architecture:
    config.implements(
        activation_type="silu",
        alibi=False,
        attention_layer_norm=False,
        bias_for_layer_norm=False,
        block_group_size=1,
        block_type="llama",
        clip_qkv=None,
        include_bias=False,
        include_qkv_bias=False,
        input_emb_norm=False,
        layer_norm_type="rms",
        layer_norm_with_affine=True,
        multi_query_attention=False,
        rope=True,
        scale_logits=False,
    )
    hidden, heads = config.count("d_model"), config.count("n_heads")
    return Architecture(
        vocab_size=config.count("embedding_size", config.get("vocab_size")),
        hidden=hidden,
        layers=config.count("n_layers"),
        heads=heads,
        kv_heads=config.count("n_kv_heads", heads),
        head_dim=hidden // heads,
        mlp_width=config.count("mlp_hidden_size", hidden * config.count("mlp_ratio", 4)),
        max_length=config.count("max_sequence_length"),
        rotary=read_rotary(config, hidden // heads, kinds=("default",)),
        norm_eps=config.number("rms_norm_eps"),
        tied_head=bool(config.get("weight_tying")),
    )


FAMILY = Family(
    architectures=("LLaDAModelLM",),
    read_architecture=read_architecture,
    mask_token="<|mdm_mask|>",
    end_of_turn="<|eot_id|>",
    published_name=published_name,
)

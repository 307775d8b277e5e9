"""DiffusionGemma: Gemma 4's experts model under uniform noise. Only its text weights are run."""

import json
import re

from canvasanneal.errors import require
from canvasanneal.models.blocks import Blocks
from canvasanneal.models.family import Family
from canvasanneal.models.files import Settings
from canvasanneal.models.gemma import DiffusionGemma, GemmaArchitecture, Heads
from canvasanneal.models.rotary import Proportional, Rotary
from canvasanneal.ops.block_attention import MAX_HEAD_WIDTH

_DECODER, _ENCODER = "model.decoder.", "model.encoder.language_model."
_NAMES = {
    r"router\b": "router.proj",
    r"router_norm(\.weight)?": "router.scale",
    r"expert_scales(\.weight)?": "router.per_expert_scale",
    r"experts\.\d+\.(gate|up)_proj": "experts.gate_up_proj",
    r"experts\.\d+\.": "experts.",
    r"(canvas|text)_scalar": "layer_scalar",
    r"signal_norm": "self_conditioning.pre_norm",
}
_SLIDING, _FULL = "sliding_attention", "full_attention"
_DEFAULT_ROPES = {  # where a config states none, as in transformers
    _SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    _FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}


def published_name(name: str) -> str:
    if name.startswith("lm_head"):
        return name
    prefix = _ENCODER if name.endswith("text_scalar") else _DECODER
    for pattern, published in _NAMES.items():
        name = re.sub(pattern, published, name)
    return prefix + name


def read_architecture(config: Settings) -> GemmaArchitecture:
    config.implements(tie_word_embeddings=True)
    text = config.section("text_config")
    text.implements(
        attention_bias=False,
        attention_k_eq_v=True,
        hidden_activation="gelu_pytorch_tanh",
        hidden_size_per_layer_input=0,
        num_kv_shared_layers=0,
        tie_word_embeddings=True,
        use_bidirectional_attention=("vision",),
    )
    attention = [_read_heads(text, index, kind) for index, kind in enumerate(_layer_types(text))]
    widest = max(attention, key=lambda heads: heads.kv_heads * heads.head_dim)
    return GemmaArchitecture(
        vocab_size=text.count("vocab_size"),
        hidden=text.count("hidden_size"),
        layers=len(attention),
        heads=text.count("num_attention_heads"),
        kv_heads=widest.kv_heads,
        head_dim=widest.head_dim,
        rotary=widest.rotary,
        attention=attention,
        qk_norm=True,
        shared_width=text.count("intermediate_size"),
        mlp_width=text.count("moe_intermediate_size"),
        experts=text.count("num_experts"),
        top_k=text.count("top_k_experts"),
        renormalize=True,
        max_length=text.count("max_position_embeddings"),
        norm_eps=text.number("rms_norm_eps", 1e-6),
        tied_head=True,
        logit_cap=text.number("final_logit_softcapping", 30),
    )


def _layer_types(text: Settings) -> list[str]:
    layers = text.count("num_hidden_layers")
    kinds = text.get("layer_types", [_SLIDING if (index + 1) % 6 else _FULL for index in range(layers)])
    require(
        isinstance(kinds, list) and len(kinds) == layers and all(kind in (_SLIDING, _FULL) for kind in kinds),
        f"{text.source}: layer_types must give {_SLIDING} or {_FULL} for each of the {layers} layers",
    )
    return [*kinds[:-1], _FULL]  # transformers makes the last one so


def _read_heads(text: Settings, index: int, kind: str) -> Heads:
    layer = text.updated(**_overrides(text, index, kind))
    kv_heads, width = layer.count("num_key_value_heads"), layer.count("head_dim")
    require(
        text.count("num_attention_heads") % kv_heads == 0,
        f"{text.source}: {kv_heads} key-value heads do not divide the attention heads",
    )
    require(
        width % 2 == 0 and width <= MAX_HEAD_WIDTH,
        f"{text.source}: a head's size is {width}; it must be even, and at most {MAX_HEAD_WIDTH}",
    )
    window = text.count("sliding_window") if kind == _SLIDING else None
    return Heads(kv_heads, width, _read_rotary(text, kind, width), window)


def _overrides(text: Settings, index: int, kind: str) -> dict[str, int]:
    """A layer's own sizes. The published config has global ones, which transformers saves layer by layer."""
    if text.get("per_layer_config") is None:
        kv_heads = text.get("num_global_key_value_heads", text.get("num_key_value_heads"))
        full = {"head_dim": text.get("global_head_dim", 512), "num_key_value_heads": kv_heads}
        return full if kind == _FULL else {}
    layers = text.section("per_layer_config")
    key = next((key for key in layers.values if key.isdecimal() and int(key) == index), None)
    sizes = {} if key is None else layers.section(key).values
    require(
        sizes.keys() <= {"head_dim", "num_key_value_heads"},
        f"{layers.source}: layer {index} has {json.dumps(sizes)}; only the sizes of its heads may differ",
    )
    return sizes


def _read_rotary(text: Settings, kind: str, width: int) -> Rotary:
    ropes = text.updated(rope_parameters=text.get("rope_parameters", _DEFAULT_ROPES))
    rope = ropes.section("rope_parameters").section(kind)
    rope.implements(rope_type=("default", "proportional"), factor=1)
    if rope.get("rope_type") != "proportional":
        rope.implements(partial_rotary_factor=1)
        return Rotary(rope.number("rope_theta"), width)
    fraction = rope.number("partial_rotary_factor", 1)
    require(fraction <= 1, f"{rope.source}: partial_rotary_factor is {fraction}; it must be at most 1")
    return Rotary(rope.number("rope_theta"), width, Proportional(int(fraction * width // 2)))


FAMILY = Family(
    architectures=("DiffusionGemmaForBlockDiffusion", "DiffusionGemma4ForBlockDiffusion"),
    read_architecture=read_architecture,
    model=DiffusionGemma,
    mask_token=None,
    end_of_turn="<turn|>",
    published_name=published_name,
    blocks=Blocks(256, causal_text=True, from_reply=True),
    block_key="canvas_length",
    stacks_experts=True,
    carried=("model.encoder.vision_tower.", "model.encoder.embed_vision."),
    twins=(f"{_DECODER}layers.", f"{_ENCODER}layers."),
)

"""A small LLaDA-MoE or DiffusionGemma with random weights and a byte-level tokenizer: no download."""

import json
from collections.abc import Sequence
from typing import Any

import torch
from tokenizers import AddedToken, decoders, models, pre_tokenizers
from tokenizers import Tokenizer as Pipeline

from canvasanneal.models.config import SmallModelConfig
from canvasanneal.models.families import diffusion_gemma
from canvasanneal.models.families.llada_moe import FAMILY
from canvasanneal.models.files import Settings
from canvasanneal.models.gemma import GemmaAttention
from canvasanneal.models.joints import stored_views
from canvasanneal.models.layers import Scalar
from canvasanneal.models.loading import build_transformer
from canvasanneal.models.policy import Origin, Policy
from canvasanneal.models.tokenizer import Tokenizer, find_special_tokens

_EOS = "<|endoftext|>"
_MAX_LENGTH = 65536  # in bytes
_ROPE_THETA = 1000.0  # short sequences are told apart by fast rotations
_TOKENIZER_CONFIG = {
    "tokenizer_class": "PreTrainedTokenizerFast",
    "eos_token": _EOS,
    "pad_token": _EOS,
    "mask_token": FAMILY.mask_token,
    "chat_template": (
        "{% for message in messages %}{% if message.role != 'user' %}{{ message.role }}: {% endif %}"
        "{{ message.content }}<|role_end|>{% endfor %}"
    ),
}


def build_small_model(config: SmallModelConfig, seed: int, words: Sequence[str] = ()) -> Policy:
    """A frozen fp32 policy on the CPU. Each of `words`, such as a task's tags, is one ordinary token."""
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    pipeline = Pipeline(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    pipeline.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pipeline.decoder = decoders.ByteLevel()
    pipeline.add_tokens([AddedToken(word, normalized=False) for word in words])
    pipeline.add_special_tokens([_EOS, FAMILY.end_of_turn, FAMILY.mask_token])
    companions = {
        "tokenizer.json": pipeline.to_str().encode(),
        "tokenizer_config.json": json.dumps(_TOKENIZER_CONFIG, indent=2).encode(),
    }
    backend = PreTrainedTokenizerFast(tokenizer_object=pipeline, **_TOKENIZER_CONFIG)
    is_gemma, vocab_size = config.family == "diffusion-gemma", pipeline.get_vocab_size()
    family = diffusion_gemma.FAMILY if is_gemma else FAMILY
    published = {
        "architectures": [family.architectures[0]],
        **(_gemma(config, vocab_size) if is_gemma else _llada_moe(config, vocab_size, backend.mask_token_id)),
        "eos_token_id": backend.eos_token_id,
        "pad_token_id": backend.eos_token_id,
    }
    settings = Settings("the small model", published)
    special = find_special_tokens(settings, family, backend)
    origin = Origin(
        None, published, special, Tokenizer(backend, special), companions, block_source="small_model.canvas"
    )
    policy = build_transformer(settings, family, origin, "cpu", torch.float32)
    generator = torch.Generator().manual_seed(seed)
    for weight in stored_views(policy).values():
        if weight.ndim == 1:
            weight.fill_(1.0)
        else:
            weight.normal_(std=(3 * weight.shape[-1]) ** -0.5, generator=generator)  # nn.Linear's variance
    for module in policy.modules():
        if isinstance(module, GemmaAttention):  # which has no scale of its own
            module.q_norm.weight.fill_(module.head_dim**-0.5)
        elif isinstance(module, Scalar):
            module.value.fill_(1.0)
    return policy.eval()


def _llada_moe(config: SmallModelConfig, vocab_size: int, mask_id: int) -> dict[str, Any]:
    return {
        "model_type": "llada",
        "vocab_size": vocab_size,
        "hidden_size": config.hidden,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.heads,
        "num_experts": config.experts,
        "num_experts_per_tok": config.top_k,
        "expert_intermediate_size": config.expert_width,
        "moe_layer_freq": [1] * config.layers,
        "qk_layernorm": True,
        "hidden_act": "silu",
        "max_position_embeddings": _MAX_LENGTH,
        "rope_theta": _ROPE_THETA,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "mask_token_id": mask_id,
    }


def _gemma(config: SmallModelConfig, vocab_size: int) -> dict[str, Any]:
    """Sliding layers, and then a full one whose heads are twice as wide."""
    head_dim = config.hidden // config.heads
    text = {
        "vocab_size": vocab_size,
        "hidden_size": config.hidden,
        "num_hidden_layers": config.layers,
        "layer_types": ["sliding_attention"] * (config.layers - 1) + ["full_attention"],
        "sliding_window": 4 * config.canvas,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.heads,
        "head_dim": head_dim,
        "num_global_key_value_heads": 1,
        "global_head_dim": 2 * head_dim,
        "intermediate_size": config.expert_width,
        "num_experts": config.experts,
        "top_k_experts": config.top_k,
        "moe_intermediate_size": config.expert_width,
        "max_position_embeddings": _MAX_LENGTH,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": _ROPE_THETA},
            "full_attention": {
                "rope_type": "proportional",
                "rope_theta": _ROPE_THETA,
                "partial_rotary_factor": 0.25,
            },
        },
    }
    return {"model_type": "diffusion_gemma", "canvas_length": config.canvas, "text_config": text}

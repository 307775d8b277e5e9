"""A small LLaDA-MoE with random weights and a byte-level tokenizer, made without any download."""

import json
from collections.abc import Sequence

import torch
from tokenizers import AddedToken, decoders, models, pre_tokenizers
from tokenizers import Tokenizer as Pipeline

from canvasanneal.models.config import SmallModelConfig
from canvasanneal.models.families.llada_moe import FAMILY
from canvasanneal.models.files import Settings
from canvasanneal.models.joints import stored_views
from canvasanneal.models.loading import build_transformer
from canvasanneal.models.policy import Origin, Policy
from canvasanneal.models.tokenizer import Tokenizer, find_special_tokens

_EOS = "<|endoftext|>"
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
    published = {
        "architectures": [FAMILY.architectures[0]],
        "model_type": "llada",
        "vocab_size": pipeline.get_vocab_size(),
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
        "max_position_embeddings": 65536,  # in bytes
        "rope_theta": 1000.0,  # short sequences are told apart by fast rotations
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "mask_token_id": backend.mask_token_id,
        "eos_token_id": backend.eos_token_id,
        "pad_token_id": backend.eos_token_id,
    }
    settings = Settings("the small model", published)
    special = find_special_tokens(settings, FAMILY, backend)
    origin = Origin(None, published, special, Tokenizer(backend, special), companions)
    policy = build_transformer(settings, FAMILY, origin, "cpu", torch.float32)
    generator = torch.Generator().manual_seed(seed)
    for weight in stored_views(policy).values():
        if weight.ndim == 1:
            weight.fill_(1.0)
        else:
            weight.normal_(std=(3 * weight.shape[-1]) ** -0.5, generator=generator)  # nn.Linear's variance
    return policy.eval()

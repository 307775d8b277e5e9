"""Tiny random checkpoints in the published layouts, and the transformers models that they must equal."""

import copy
import json
import re

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

FAMILIES = ("llada-moe", "llada", "dream")
BLOCK_FAMILIES = ("sdar", "sdar-moe", "llada2")
AUTOREGRESSIVE = ("llama", "qwen2", "qwen3")  # they load with convert=True
BLOCK = 4
VOCAB, EOS, END_OF_TURN, MASK = 283, 258, 259, 260
_CONTROLS = {
    "llada-moe": ["<|endoftext|>", "<|role_end|>", "<|mask|>", "<role>", "</role>"],
    "llada": ["<|endoftext|>", "<|eot_id|>", "<|mdm_mask|>", "<|start_header_id|>", "<|end_header_id|>"],
    "dream": ["<|endoftext|>", "<|im_end|>", "<|mask|>", "<|im_start|>", "<|beginoftext|>"],
    "sdar": ["<|endoftext|>", "<|im_end|>", "<|MASK|>", "<|im_start|>"],
    "qwen2": ["<|endoftext|>", "<|im_end|>", "<|im_start|>"],
    "modernbert": ["[SEP]", "[PAD]", "[MASK]", "[CLS]", "[UNK]"],
}
_TURNS = {  # what precedes a role's words, and what follows them
    "llada-moe": ("<role>{{ ROLE }}</role>", "<|role_end|>"),
    "llada": ("<|start_header_id|>{{ ROLE }}<|end_header_id|>\n\n", "<|eot_id|>"),
    "dream": ("<|im_start|>{{ ROLE }}\n", "<|im_end|>\n"),
}
_TURNS |= dict.fromkeys(("sdar", "qwen2"), _TURNS["dream"])
_SAME_TOKENIZER = {"sdar-moe": "sdar", "llada2": "llada-moe", "llama": "qwen2", "qwen3": "qwen2"}
_SAME_TOKENIZER["nemotron"] = "sdar"
_LLADA2_NAMES = {
    "embed_tokens": "word_embeddings",
    "self_attn": "attention",
    "o_proj": "dense",
    "q_norm": "query_layernorm",
    "k_norm": "key_layernorm",
    "e_score_correction_bias": "expert_bias",
}
_LLADA_NAMES = {
    r"^model\.embed_tokens": "model.transformer.wte",
    r"^model\.norm": "model.transformer.ln_f",
    r"^lm_head": "model.transformer.ff_out",
    r"^model\.layers": "model.transformer.blocks",
    r"self_attn\.o_proj": "attn_out",
    r"self_attn\.": "",
    r"mlp\.gate_proj": "ff_proj",
    r"mlp\.up_proj": "up_proj",
    r"mlp\.down_proj": "ff_out",
    r"input_layernorm": "attn_norm",
    r"post_attention_layernorm": "ff_norm",
}
_NAMES = {
    "llada": _LLADA_NAMES,
    "llada2": _LLADA2_NAMES,
    "nemotron": {r"^model": "encoder", r"^lm_head": "diffusion_head"},
}
_COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "eos_token_id": EOS,
}
_DECODER = _COMMON | {"rms_norm_eps": 1e-5, "rope_theta": 5000.0, "tie_word_embeddings": False}
_QWEN3 = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 24}
_SPARSE = _QWEN3 | {"moe_intermediate_size": 32, "num_experts_per_tok": 3, "norm_topk_prob": True}
_GROUPED = _SPARSE | {
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "partial_rotary_factor": 0.5,
    "n_group": 3,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
}
_SDAR_MOE = _SPARSE | {
    "num_experts": 5,
    "num_hidden_layers": 4,
    "decoder_sparse_step": 2,
    "mlp_only_layers": [1],
}
_LLAMA3_ROPE = {  # of a head's eight pairs, one is kept, two are blended and five are slowed
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_NEMOTRON = _QWEN3 | {
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 5000.0,
        "factor": 32.0,
        "original_max_position_embeddings": 16,  # so that short texts pass it
        "beta_fast": 2.0,
        "beta_slow": 0.1,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    }
}
_EQUIVALENTS = {  # the model type in transformers, and its settings
    "sdar": ("qwen3", _QWEN3),
    "sdar-moe": ("qwen3_moe", _SDAR_MOE),
    "llada2": ("glm4_moe", _GROUPED | {"n_routed_experts": 12, "n_shared_experts": 2, "use_qk_norm": True}),
    "llama": ("llama", {"num_key_value_heads": 2, "rope_scaling": _LLAMA3_ROPE}),
    "qwen2": ("qwen2", {"num_key_value_heads": 2}),
    "qwen3": ("qwen3", _QWEN3),
    "nemotron": ("ministral3", _NEMOTRON),
}
_BLOCK_CONFIGS = {
    "sdar": _QWEN3 | {"architectures": ["SDARForCausalLM"], "model_type": "sdar"},
    "sdar-moe": _SDAR_MOE | {"architectures": ["SDARMoeForCausalLM"], "model_type": "sdar_moe"},
    "llada2": _GROUPED
    | {"architectures": ["LLaDA2MoeModelLM"], "model_type": "llada2_moe"}
    | {"num_experts": 12, "num_shared_experts": 2},
    "nemotron": _NEMOTRON
    | {"architectures": ["NemotronLabsDiffusionModel"], "model_type": "nemotron_labs_diffusion"}
    | {
        "dlm_paradigm": "bidirectional",
        "ar_loss_weight": 1.0,
        "dlm_loss_weight": None,
        "sliding_window": None,
    },
}


def reference_model(family, seed=0, tied=False):
    """The family's equivalent in transformers, with weights large enough for every part to matter."""
    shared = _DECODER | {"intermediate_size": 48, "tie_word_embeddings": tied}
    if family == "llada-moe":
        experts = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
        config = transformers.Qwen3MoeConfig(**shared, **experts, num_key_value_heads=4, head_dim=16)
        config._experts_implementation = "eager"
        model = transformers.Qwen3MoeForCausalLM(config)
    elif family == "llada":
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**shared))
    elif family == "dream":
        model = transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**shared, num_key_value_heads=2))
    elif family in _EQUIVALENTS:
        model_type, own = _EQUIVALENTS[family]
        config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(shared | own))
        model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    else:
        extras = {"local_attention": 8, "mlp_dropout": 0.3} if family == "modernbert" else {}
        ids = {"pad_token_id": END_OF_TURN, "bos_token_id": 261, "cls_token_id": 261, "sep_token_id": EOS}
        if family == "esm":
            extras = {"position_embedding_type": "absolute"}
        config = transformers.AutoConfig.for_model(
            family, **_COMMON, **ids, **extras, intermediate_size=48, mask_token_id=MASK
        )
        model = transformers.AutoModelForMaskedLM.from_config(config)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            noise = torch.randn(weight.shape, generator=generator)
            if weight.ndim == 1:
                weight.copy_(0.2 * noise + name.endswith("weight"))
            else:
                weight.copy_(noise * (4 if "lm_head" in name else 1.5) / weight.shape[-1] ** 0.5)
        for bias in expert_biases(model).values():
            # Positive, since transformers scores a dropped group's experts 0 where LLaDA2 has -inf.
            bias.uniform_(0, 0.3, generator=generator)
    return model.eval()


def expert_biases(model):
    return {name: bias for name, bias in model.named_buffers() if name.endswith("e_score_correction_bias")}


def masked_logits(model, ids, sees):
    """The outputs of a causal LM of transformers when position i attends to j where `sees[i, j]`."""
    mask = torch.zeros(sees.shape).masked_fill(~sees, -torch.inf)
    return model(input_ids=ids[None], attention_mask=mask[None, None], use_cache=False).logits[0]


def open_logits(model, ids, open_from, text_block=1):
    """Every position's output, when the text before `open_from` attends within blocks of `text_block`."""
    places = torch.arange(len(ids))
    blocks = torch.where(places < open_from, places // text_block, len(ids))
    return masked_logits(model, ids, blocks <= blocks[:, None])


def block_logits(model, family, ids, size):
    places = torch.arange(len(ids))
    blocks = places // size
    if family in BLOCK_FAMILIES:
        return masked_logits(model, ids, blocks <= blocks[:, None])
    rows = []
    for block in blocks.unique():  # a converted model is causal outside the block that it predicts
        inside = blocks == block
        logits = masked_logits(model, ids, (places <= places[:, None]) | (inside & inside[:, None]))
        rows.append(logits[(places[inside] - 1).clamp(min=0)])
    return torch.cat(rows)


def reference_logits(model, family, ids, block_size=BLOCK):
    """[L, V], where row i predicts position i."""
    if family in _EQUIVALENTS:
        return block_logits(model, family, ids, block_size)
    if family not in FAMILIES:
        return model(input_ids=ids[None]).logits[0]
    no_mask = torch.zeros(1, 1, len(ids), len(ids))
    logits = model(input_ids=ids[None], attention_mask=no_mask, use_cache=False).logits[0]
    return torch.cat([logits[:1], logits[:-1]]) if family == "dream" else logits


def published_name(family, name):
    for pattern, replacement in _NAMES.get(family, {}).items():
        name = re.sub(pattern, replacement, name)
    return name


def published_tensors(family, named_tensors):
    """Tensors of the transformers model (or their gradients), named and split as they are published."""
    tensors = {}
    for name, tensor in named_tensors:
        owner, _, leaf = name.rpartition(".")
        if not owner.endswith(".experts"):
            tensors[published_name(family, name)] = tensor.detach().clone()
            continue
        parts = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else ("down_proj",)
        for expert, stacked in enumerate(tensor.detach()):
            for part, weight in zip(parts, stacked.chunk(len(parts)), strict=True):
                tensors[f"{owner}.{expert}.{part}.weight"] = weight.clone()
    for name in [name for name in tensors if family == "llada2" and "q_proj" in name]:
        parts = [tensors.pop(name.replace("q_proj", part)) for part in ("q_proj", "k_proj", "v_proj")]
        tensors[name.replace("q_proj", "query_key_value")] = torch.cat(parts)
    return tensors


def published_config(family, tied=False):
    shared = _DECODER | {"mask_token_id": MASK, "torch_dtype": "float32", "tie_word_embeddings": tied}
    if family in _BLOCK_CONFIGS:
        return shared | _BLOCK_CONFIGS[family] | {"block_size": BLOCK}
    if family == "llada-moe":
        own = {
            "num_experts": 5,
            "num_experts_per_tok": 2,
            "expert_intermediate_size": 32,
            "qk_layernorm": True,
        }
        return shared | own | {"architectures": ["LLaDAMoEModel"], "model_type": "llada"}
    if family == "dream":
        own = {"num_key_value_heads": 2, "intermediate_size": 48}
        return shared | own | {"architectures": ["DreamModel"], "model_type": "Dream"}
    kept = ("vocab_size", "eos_token_id", "mask_token_id", "rms_norm_eps", "rope_theta", "torch_dtype")
    own = {"d_model": 64, "n_layers": 2, "n_heads": 4, "mlp_hidden_size": 48, "max_sequence_length": 512}
    names = {"architectures": ["LLaDAModelLM"], "model_type": "llada", "weight_tying": tied}
    return {key: shared[key] for key in kept} | own | names


def write_checkpoint(folder, family, seed=0, shards=1, tokenizer=False, tied=False):
    """Write a family listed above, or a masked LM's type such as "modernbert". Returns the reference."""
    folder.mkdir(parents=True, exist_ok=True)
    model = reference_model(family, seed, tied)
    if tokenizer:
        write_tokenizer(folder, family)
    if family not in (*FAMILIES, *_BLOCK_CONFIGS):
        model.save_pretrained(folder)
        return model
    (folder / "config.json").write_text(json.dumps(published_config(family, tied)))
    tensors = published_tensors(family, [*model.named_parameters(), *expert_biases(model).items()])
    if shards == 1:
        save_file(tensors, folder / "model.safetensors")
        return model
    files = {
        name: f"model-{i % shards + 1:05d}-of-{shards:05d}.safetensors" for i, name in enumerate(tensors)
    }
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return model


def write_tokenizer(folder, family):
    """Bytes and two merges, then the family's control tokens from id 258. Only ModernBERT names a mask."""
    vocab = {piece: i for i, piece in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "he", "Ġt"])}
    family = _SAME_TOKENIZER.get(family, family)
    merges, controls = [("h", "e"), ("Ġ", "t")], _CONTROLS[family]
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": controls[0]}
    if family == "modernbert":
        roles = ("sep_token", "pad_token", "mask_token", "cls_token", "unk_token")
        config = {"tokenizer_class": "PreTrainedTokenizerFast", **dict(zip(roles, controls, strict=True))}
    else:
        before, after = _TURNS[family]
        turn, answer = before.replace("ROLE", "m.role"), before.replace("{{ ROLE }}", "assistant")
        config["chat_template"] = (
            "{% for m in messages %}" + turn + "{{ m.content }}" + after + "{% endfor %}"
            "{% if add_generation_prompt %}" + answer + "{% endif %}"
        )
    if family == "dream":
        (folder / "vocab.json").write_text(json.dumps(vocab))
        (folder / "merges.txt").write_text("#version: 0.2\nh e\nĠ t\n", encoding="utf-8")
        (folder / "tokenization_dream.py").write_text("raise SystemExit('remote code was run')\n")
        config |= {
            "tokenizer_class": "DreamTokenizer",
            "auto_map": {"AutoTokenizer": ["tokenization_dream.DreamTokenizer", None]},
            "added_tokens_decoder": {
                str(EOS + i): {"content": token, "special": True, "normalized": False}
                for i, token in enumerate(controls)
            },
        }
    else:
        pipeline = Tokenizer(models.BPE(vocab, merges))
        pipeline.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        pipeline.decoder = decoders.ByteLevel()
        pipeline.add_special_tokens(controls)
        pipeline.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def random_ids(*lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(EOS, (length,), generator=generator) for length in lengths]

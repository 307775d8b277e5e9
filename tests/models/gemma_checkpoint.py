"""A tiny random DiffusionGemma in the published layout, written by transformers, and that model's logits."""

import json

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

CANVAS, WINDOW = 8, 6
PAD, EOS, BOS, END_OF_TURN = 0, 1, 2, 5
_CONTROLS = [
    "<pad>",
    "<eos>",
    "<bos>",
    "<mask>",
    "<|turn>",
    "<turn|>",
    "<|channel>",
    "<channel|>",
    "<|image|>",
]
VOCAB = len(_CONTROLS) + 256
_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "<|turn>{{ 'model' if message.role == 'assistant' else message.role }}\n"
    "{% if message.reasoning_content %}"
    "<|channel>thought\n{{ message.reasoning_content }}\n<channel|>{% endif %}"
    "{{ message.content | trim }}<turn|>\n{% endfor %}{% if add_generation_prompt %}<|turn>model\n{% endif %}"
)
_TEXT = {
    "vocab_size": VOCAB,
    "hidden_size": 48,
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "sliding_window": WINDOW,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 8,
    "num_global_key_value_heads": 1,
    "global_head_dim": 16,
    "intermediate_size": 40,
    "num_experts": 5,
    "top_k_experts": 2,
    "moe_intermediate_size": 24,
    "max_position_embeddings": 512,
    "use_bidirectional_attention": "vision",
}
_VISION = {
    "model_type": "gemma4_vision",
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "patch_size": 2,
    "position_embedding_size": 4,
    "standardize": True,
}


def write_gemma(folder, canvas_length=CANVAS, **text_config):
    """Returns transformers' model, in which no weight or scalar keeps a value that would hide a fault."""
    pytest.importorskip("transformers.models.diffusion_gemma")
    config = transformers.DiffusionGemmaConfig(
        text_config=_TEXT | text_config,
        vision_config=dict(_VISION),
        canvas_length=canvas_length,
        image_token_id=_CONTROLS.index("<|image|>"),
        eos_token_id=[EOS, END_OF_TURN],
    )
    model = transformers.DiffusionGemmaForBlockDiffusion(config).eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1:
            tensor.uniform_(0.5, 1.2, generator=generator)
        else:  # the embedding is large enough for the cap to bend its logits
            tensor.normal_(
                std=tensor.shape[-1] ** -0.5 * (4 if "lm_head" in name else 1), generator=generator
            )
    model.save_pretrained(folder)
    _write_tokenizer(folder)
    return model


def _write_tokenizer(folder):
    pieces = [*_CONTROLS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    pipeline = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    pipeline.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pipeline.decoder = decoders.ByteLevel()
    pipeline.add_special_tokens(_CONTROLS)
    pipeline.save(str(folder / "tokenizer.json"))
    roles = {f"{role}_token": f"<{role}>" for role in ("pad", "eos", "bos", "mask")}
    (folder / "tokenizer_config.json").write_text(json.dumps(roles))
    (folder / "chat_template.jinja").write_text(_TEMPLATE)


def gemma_logits(model, text, canvas, earlier_logits=None):
    """transformers' logits for the next token after each of `text`, and for each token of `canvas`."""
    conditioning = None if earlier_logits is None else earlier_logits[None]
    output = model(
        input_ids=text[None], decoder_input_ids=canvas[None], self_conditioning_logits=conditioning
    )
    cap = model.final_logit_softcapping
    return (model.lm_head(output.encoder_last_hidden_state[0]) / cap).tanh() * cap, output.logits[0]

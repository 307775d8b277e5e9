"""The LLaDA-MoE that rollouts are timed on, and transformers' equivalent over the same random weights."""

import torch

from canvasanneal.models.family import find_family
from canvasanneal.models.files import Settings
from canvasanneal.models.joints import stored_views
from canvasanneal.models.loading import build_transformer
from canvasanneal.models.policy import Origin
from canvasanneal.models.tokenizer import find_special_tokens


def special_ids(vocabulary):
    return {"vocab_size": vocabulary, "mask_token_id": vocabulary - 1, "eos_token_id": vocabulary - 2}


def llada_moe_config(divisor=1, layers=16):
    """LLaDA-MoE-7B-A1B with every width divided.

    Attention shrinks less than the other products: at 456 tokens it is 10% of the work at a quarter of the
    width, against 3% in the full model.
    """
    hidden, heads = 2048 // divisor, max(16 // divisor, 1)
    return special_ids(157184 // divisor) | {
        "architectures": ["LLaDAMoEModel"],
        "model_type": "llada",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "num_experts": 64,
        "num_experts_per_tok": 8,
        "expert_intermediate_size": 1024 // divisor,
        "max_position_embeddings": 8192,
        "rope_theta": 50000,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
    }


def empty_policy(config, device, dtype=torch.bfloat16, origin=None):
    settings = Settings("config", config)
    family = find_family(settings)
    origin = origin or Origin(None, config, find_special_tokens(settings, family, None))
    return build_transformer(settings, family, origin, device, dtype)


def random_policy(config, device, dtype=torch.bfloat16, origin=None):
    """Weights under which tokens spread over the experts.

    With the usual initialisation attention averages the sequence, tokens grow alike, and a few experts take
    them all. So embeddings are large, except the mask's, and attention is sharp: masks differ by position.
    """
    policy = empty_policy(config, device, dtype, origin)
    generator = torch.Generator(device).manual_seed(0)
    for name, weight in stored_views(policy).items():
        if weight.ndim == 1:
            weight.fill_(1.8 if "self_attn" in name else 1)
        else:
            bound = 16 if "embed" in name else (3 / weight.shape[-1]) ** 0.5
            weight.uniform_(-bound, bound, generator=generator)
    for bias in policy.buffers():
        bias.zero_()
    policy.embed_tokens.weight[policy.mask_id] /= 160
    return policy


def transformers_twin(policy, experts, dtype=None):
    """`Qwen3MoeForCausalLM` without its causal mask, on the policy's own tensors. It has no adapter."""
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    shape = policy.shape
    config = Qwen3MoeConfig(
        vocab_size=shape.vocab_size,
        hidden_size=shape.hidden,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        num_experts=shape.experts,
        num_experts_per_tok=shape.top_k,
        moe_intermediate_size=shape.mlp_width,
        norm_topk_prob=False,
        rms_norm_eps=shape.norm_eps,
        rope_parameters={"rope_type": "default", "rope_theta": shape.rotary.theta},
        use_cache=False,
        is_causal=False,  # the same as a 4-D mask of zeros, but SDPA is then free to use its flash kernel
        attn_implementation="sdpa",
        experts_implementation=experts,
    )
    with torch.device("meta"):
        model = Qwen3MoeForCausalLM(config)
    tensors = {
        ("" if "lm_head" in name else "model.") + name + ("_proj" if ".experts." in name else ""): weight.to(
            dtype
        )
        for name, weight in stored_views(policy).items()
        if ".lora." not in name
    }
    model.load_state_dict(tensors, assign=True)
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(policy.device)
    return model.eval().requires_grad_(False)


def rollout_flops(shape, rows, group_size, prompt, sampling, rank=0, steps=None):
    """The products that a rollout from blank canvases cannot avoid, with every exact saving taken.

    `rank` is that of an adapter on the attention projections. `steps` counts only so many of the first.
    """
    projection, width = 2 * shape.hidden * (shape.hidden + 2 * rank), prompt + sampling.length
    keys_and_values = 2 * projection
    experts = 2 * shape.hidden * (shape.experts + 3 * shape.top_k * shape.mlp_width)
    rest_of_layer = 2 * projection + 4 * width * shape.hidden + experts
    per_token = shape.layers * keys_and_values + (shape.layers - 1) * rest_of_layer
    per_mask = rest_of_layer + 2 * shape.hidden * shape.vocab_size
    size, block_steps = sampling.block_length, sampling.steps_per_block
    total = 0
    for step in range(steps or sampling.steps):
        block, turn = divmod(step, block_steps)
        later = {None: width, "prefix": sampling.length - block * size, "dual": size}[sampling.cache]
        work = (later if turn else width) * per_token + (size - turn * size // block_steps) * per_mask
        total += work * (rows if step else rows // group_size)
    return total

"""The block models that rollouts are timed on, and SDAR's equivalent in transformers."""

import torch

from benches.rollout_model import special_ids
from canvasanneal.models.joints import stored_views


def sdar_config(divisor=1, layers=36):
    """SDAR-4B with every width divided."""
    return special_ids(151936 // divisor) | {
        "architectures": ["SDARForCausalLM"],
        "block_size": 4,
        "num_hidden_layers": layers,
        "hidden_size": 2560 // divisor,
        "num_attention_heads": max(32 // divisor, 4),
        "num_key_value_heads": max(8 // divisor, 1),
        "head_dim": 128,
        "intermediate_size": 9728 // divisor,
        "max_position_embeddings": 32768,
        "rope_theta": 1e6,
        "rms_norm_eps": 1e-6,
    }


def llada2_config(divisor=1, layers=20):
    """LLaDA2.0-mini with every width divided."""
    return special_ids(157184 // divisor) | {
        "architectures": ["LLaDA2MoeModelLM"],
        "block_size": 32,
        "num_hidden_layers": layers,
        "hidden_size": 2048 // divisor,
        "num_attention_heads": max(16 // divisor, 4),
        "num_key_value_heads": max(4 // divisor, 1),
        "head_dim": 128,
        "partial_rotary_factor": 0.5,
        "intermediate_size": 5120 // divisor,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 512 // divisor,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "num_shared_experts": 1,
        "n_group": 8,
        "topk_group": 4,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "max_position_embeddings": 16384,
        "rope_theta": 6e5,
        "rms_norm_eps": 1e-6,
    }


def gemma_config(divisor=1, layers=30):
    """DiffusionGemma 26B-A4B with every width divided."""
    text = {
        "vocab_size": 262144 // divisor,
        "num_hidden_layers": layers,
        "hidden_size": 2816 // divisor,
        "num_attention_heads": max(16 // divisor, 2),
        "num_key_value_heads": max(8 // divisor, 1),
        "head_dim": 256,
        "num_global_key_value_heads": max(2 // divisor, 1),
        "global_head_dim": 512,
        "sliding_window": 1024,
        "intermediate_size": 2112 // divisor,
        "moe_intermediate_size": 704 // divisor,
        "num_experts": 128,
        "top_k_experts": 8,
        "max_position_embeddings": 262144,
    }
    return {
        "architectures": ["DiffusionGemmaForBlockDiffusion"],
        "canvas_length": 256,
        "eos_token_id": [1, 106],
        "text_config": text,
    }


def sdar_twin(policy, dtype):
    """`Qwen3ForCausalLM` on the policy's weights. Its caller supplies the block-causal mask."""
    from transformers import Qwen3Config, Qwen3ForCausalLM

    shape = policy.shape
    config = Qwen3Config(
        vocab_size=shape.vocab_size,
        hidden_size=shape.hidden,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        head_dim=shape.head_dim,
        intermediate_size=shape.mlp_width,
        rms_norm_eps=shape.norm_eps,
        rope_parameters={"rope_type": "default", "rope_theta": shape.rotary.theta},
        is_causal=False,  # an open block then needs no mask, and SDPA is free to use its flash kernel
        attn_implementation="sdpa",
    )
    with torch.device("meta"):
        model = Qwen3ForCausalLM(config)
    tensors = {policy.published_name(name): weight.to(dtype) for name, weight in stored_views(policy).items()}
    model.load_state_dict(tensors, assign=True)
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(policy.device)
    return model.eval().requires_grad_(False)


def sdar_flops(shape, rows, group_size, prompt, sampling):
    """The products that a rollout from blank canvases cannot avoid. The prompt is whole blocks."""
    size, steps = sampling.block_length, sampling.steps_per_block
    keys_and_values = 4 * shape.hidden * shape.kv_heads * shape.head_dim

    def rest_of_layer(keys):
        queries = shape.heads * shape.head_dim
        return 4 * queries * (shape.hidden + keys) + 6 * shape.hidden * shape.mlp_width

    def run(keys, reads):
        """One block, of which `reads` positions reach the head."""
        per_token = shape.layers * keys_and_values + (shape.layers - 1) * rest_of_layer(keys)
        return size * per_token + reads * (rest_of_layer(keys) + 2 * shape.hidden * shape.vocab_size)

    groups, end = rows // group_size, prompt + sampling.length
    total = groups * sum(run(keys, 0) for keys in range(size, prompt + 1, size))
    for keys in range(prompt + size, end + 1, size):
        for step in range(steps):
            is_shared = keys == prompt + size and step == 0
            total += (groups if is_shared else rows) * run(keys, size - step * sampling.tokens_per_step)
        total += rows * run(keys, 0) * (keys < end)
    return total

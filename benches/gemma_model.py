"""The DiffusionGemma that rollouts are timed on, and transformers' own over the same random weights."""

import torch

from benches.rollout_model import empty_policy
from canvasanneal.models.layout import places


def random_gemma(config, device, dtype=torch.bfloat16):
    """Weights under which tokens spread over the experts.

    Attention's output is much alike for all tokens, and is normed, so each branch is given a small weight.
    So is the last norm, or the tied head would be sure of each token that it is shown, and stop early.
    """
    policy, generator = empty_policy(config, device, dtype), torch.Generator(device).manual_seed(0)
    for name, place in places(policy).items():
        weight = place.weight
        if weight.ndim > 1:
            bound = (3 / weight.shape[-1]) ** 0.5
            weight.uniform_(-bound, bound, generator=generator)
        else:
            weight.fill_(0.4 if "self_attn" in name else 0.1 if ".post_" in name else 1)
    policy.norm.weight.detach().fill_(0.25)
    return policy


def gemma_twin(policy, experts, dtype):
    """`DiffusionGemmaForBlockDiffusion` without a vision tower. Its two roles share their tensors."""
    from transformers import DiffusionGemmaConfig, DiffusionGemmaForBlockDiffusion

    config = DiffusionGemmaConfig(
        **policy.origin.config, attn_implementation="sdpa", experts_implementation=experts
    )
    with torch.device("meta"):
        model = DiffusionGemmaForBlockDiffusion(config)
    del model.model.encoder.vision_tower, model.model.encoder.embed_vision
    tensors = {name: place.weight.to(dtype) for name, place in places(policy).items()}
    tensors["lm_head.weight"] = tensors["model.decoder.embed_tokens.weight"]
    named = {name: name.replace("encoder.language_model", "decoder") for name in model.state_dict()}
    model.load_state_dict({name: tensors[source] for name, source in named.items()}, assign=True)
    for stack in model.model.encoder.language_model, model.model.decoder:
        stack.rotary_emb = type(stack.rotary_emb)(config.text_config).to(policy.device)
        stack.embed_tokens.embed_scale = torch.tensor(policy.hidden_size**0.5, device=policy.device)
    return model.eval().requires_grad_(False)

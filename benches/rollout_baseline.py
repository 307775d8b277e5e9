"""The usual samplers on transformers: d1's, with a full forward each step, and SDAR's.

They are spared needless costs: they make logits only for the open block, never read from the device, and keep
the allocator's cache. B rows, W = prompt + completion, L block length, V vocabulary.
"""

import torch


@torch.inference_mode()
def baseline_steps(model, prompts_BP, mask_id, sampling):
    """Yields the completions after each step. Every step does the same work."""
    rows, prompt = prompts_BP.shape
    tokens_BW = torch.cat([prompts_BP, prompts_BP.new_full((rows, sampling.length), mask_id)], 1)
    per_step = sampling.length // sampling.steps
    for step in range(sampling.steps):
        start = prompt + step * per_step // sampling.block_length * sampling.block_length
        block = slice(start, start + sampling.block_length)
        logits_BLV = model.lm_head(model.model(tokens_BW).last_hidden_state[:, block])
        _commit(tokens_BW[:, block], logits_BLV, per_step, mask_id, sampling.temperature)
        yield tokens_BW[:, prompt:]


@torch.inference_mode()
def sdar_blocks(model, prompts_BP, mask_id, sampling):
    """SDAR's loop, batched and cached. Yields the completions after the prompts, and then after each block.

    Each step runs the open block against the cache, and one more pass stores the block when it is done. That
    pass and the prompts' skip the head, and the last block is not stored. The prompts are whole blocks.
    """
    (rows, prompt), size = prompts_BP.shape, sampling.block_length
    block_P = torch.arange(prompt, device=prompts_BP.device) // size
    sees_11PP = (block_P <= block_P[:, None])[None, None]
    cache = model.model(prompts_BP, attention_mask=sees_11PP, use_cache=True).past_key_values
    tokens_BN = prompts_BP.new_full((rows, sampling.length), mask_id)
    yield tokens_BN
    for first in range(0, sampling.length, size):
        tokens_BL = tokens_BN[:, first : first + size]
        for _ in range(sampling.steps_per_block):
            logits_BLV = model(tokens_BL, past_key_values=cache).logits
            cache.crop(-size)
            _commit(tokens_BL, logits_BLV, sampling.tokens_per_step, mask_id, sampling.temperature)
        if first + size < sampling.length:
            model.model(tokens_BL, past_key_values=cache)
        yield tokens_BN


def _commit(tokens_BL, logits_BLV, count, mask_id, temperature):
    logits_BLV = logits_BLV.float()
    logprobs_BLV = logits_BLV.log_softmax(-1)
    logits_BLV[..., mask_id] = -torch.inf
    if temperature:
        logits_BLV -= torch.rand_like(logits_BLV).log_().neg_().log_().mul_(temperature)
    drawn_BL = logits_BLV.argmax(-1)
    confidence_BL = logprobs_BLV.gather(-1, drawn_BL[..., None])[..., 0]
    best = confidence_BL.masked_fill(tokens_BL != mask_id, -torch.inf).topk(count).indices
    tokens_BL.scatter_(1, best, drawn_BL.gather(1, best))

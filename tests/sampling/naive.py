"""Greedy remasking, one row at a time, on a transformers model."""

from contextlib import ExitStack

import torch

from tests.models.checkpoints import MASK


def _greedy(logits, mask, remasking):
    """Each position's confidence by that rule, and its best token."""
    probability = logits.double().softmax(1)
    entropy = -(probability * probability.log()).sum(1)
    probability[:, mask] = 0
    first, second = probability.topk(2).values.T
    return {"low_confidence": first, "entropy": -entropy, "margin": first - second}[
        remasking
    ], probability.argmax(1)


@torch.no_grad()
def naive_sample(
    source,
    prompt,
    canvas,
    steps,
    block_length,
    cache=None,
    threshold=None,
    stop_ids=(),
    remasking="low_confidence",
):
    """Every step is a full forward pass. A cache is imitated by freezing keys and values outside a window."""
    ids, start = torch.cat([prompt, canvas]), len(prompt)
    commit_step = torch.full_like(ids, -1)
    blocks = len(canvas) // block_length
    per_block = steps // blocks if threshold is None else block_length
    remembered, fresh = {}, torch.ones(len(ids), dtype=torch.bool)

    def freeze(module, inputs, output):
        remembered[module] = torch.where(fresh[:, None], output, remembered.get(module, output))
        return remembered[module]

    with ExitStack() as hooks:
        for name, module in source.reference.named_modules():
            if name.endswith(("k_proj", "v_proj")):
                hooks.enter_context(module.register_forward_hook(freeze))
        for block in range(blocks):
            first, last = start + block * block_length, start + (block + 1) * block_length
            opened = int((ids[first:last] == MASK).sum())
            for step in range(per_block):
                masked = [i for i in range(first, last) if ids[i] == MASK]
                if not masked:
                    break
                fresh[:] = True
                if cache and step > 0:
                    fresh[: max(first - (source.family == "dream"), 0)] = False
                    fresh[last:] = cache == "prefix"
                confidence, best = _greedy(source.logits(ids), MASK, remasking)
                masked.sort(key=lambda i, confidence=confidence: -confidence[i])
                if threshold is None:
                    count = opened // per_block + (step < opened % per_block)
                else:
                    count = max(1, sum(confidence[i] >= threshold for i in masked))
                for i in masked[:count]:
                    ids[i], commit_step[i] = best[i], block * per_block + step
                if next((t for t in ids[start:].tolist() if t == MASK or t in stop_ids), MASK) != MASK:
                    commit_step[ids == MASK] = block * per_block + step
                    ids[ids == MASK] = stop_ids[0]
    return ids[start:], commit_step[start:]


@torch.no_grad()
def naive_block_sample(
    logits_of, model, prompt, canvas, tokens_per_step=None, threshold=None, remasking="low_confidence"
):
    """The tokens of a block model and the pass that committed each, with no cache."""
    size, mask, end = model.block_size, model.mask_id, len(prompt) + len(canvas)
    ids = torch.cat([prompt, canvas, torch.full((-end % size,), mask)])
    commit_pass, number = torch.full_like(ids, -1), 0
    for last in range(size, len(ids) + 1, size):
        while masked := [i for i in range(last) if ids[i] == mask]:
            confidence, best = _greedy(logits_of(ids[:last]), mask, remasking)
            masked.sort(key=lambda i, confidence=confidence: -confidence[i])
            for i in masked[: tokens_per_step or max(1, sum(confidence[i] >= threshold for i in masked))]:
                ids[i], commit_pass[i] = best[i], number
            number += 1
    return ids[len(prompt) : end].tolist(), commit_pass[len(prompt) : end].tolist()


@torch.no_grad()
def naive_editing_sample(
    logits_of, model, prompt, canvas, editing_threshold, max_post_steps, tokens_per_step=None, threshold=None
):
    """LLaDA2.1's greedy decoding with no cache: the tokens, and each (pass, position, token) written."""
    size, mask, end = model.block_size, model.mask_id, len(prompt) + len(canvas)
    ids = torch.cat([prompt, canvas, torch.full((-end % size,), mask)])
    written, number = [], 0
    for last in range(size, len(ids) + 1, size):
        own, post_steps = [i for i in range(last) if ids[i] == mask], 0
        while own and (mask in ids[own] or post_steps < max_post_steps):
            confidence, best = _greedy(logits_of(ids[:last]), mask, "low_confidence")
            masked = sorted((i for i in own if ids[i] == mask), key=lambda i: -confidence[i])
            filled = masked[: tokens_per_step or max(1, sum(confidence[i] > threshold for i in masked))]
            edited = [i for i in own if ids[i] not in (mask, best[i]) and confidence[i] > editing_threshold]
            for i in sorted(filled + edited):
                ids[i] = best[i]
                written.append((number, i - len(prompt), int(best[i])))
            number, post_steps = number + 1, post_steps + (not masked)
            if not masked and not edited:
                break
    return ids[len(prompt) : end].tolist(), written

"""The ranges of keys that block diffusion asks of `ops.block_attention`, each with its number of keys."""

import torch


def sampler_step(rows, block, prompt, filled, room, group=6):
    """A group shares a prompt. Each row has `room` places in the cache, and its block ends `filled` in."""
    groups = -(-rows // group)
    spans = []
    for row in range(rows):
        shared, own = row // group * prompt, groups * prompt + row * room
        spans += [[(shared, shared + prompt), (own, own + filled)]] * block
    return torch.tensor(spans, dtype=torch.int32), groups * prompt + rows * room


def training_pass(sequences, block, prefix, length):
    """A shared prefix, then each sequence's clean blocks, then a noisy copy of each of those blocks."""
    empty, ends = (0, 0), [(i // block + 1) * block for i in range(max(prefix, length))]
    starts = [prefix + i * length for i in range(sequences)]
    spans = [[(0, min(end, prefix)), empty, empty] for end in ends[:prefix]]
    spans += [[(0, prefix), (start, start + end), empty] for start in starts for end in ends[:length]]
    for start in starts:
        noisy = len(spans)
        spans += [
            [(0, prefix), (start, start + end - block), (noisy + end - block, noisy + end)]
            for end in ends[:length]
        ]
    return torch.tensor(spans, dtype=torch.int32), len(spans)

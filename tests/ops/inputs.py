"""Arguments for the step ops."""

import itertools

import torch


class Inputs:
    """Seeded tensors on the device of the back end under test."""

    def __init__(self, device, dtype=torch.float32):
        self.device, self.dtype = device, dtype
        self.generator = torch.Generator().manual_seed(0)

    def normal(self, *shape, scale=1.0, dtype=None, grad=True):
        values = torch.randn(shape, generator=self.generator) * scale
        return values.to(self.device, dtype or self.dtype).requires_grad_(grad)

    def experts(self, tokens, slots, experts):
        return torch.rand(tokens, experts, generator=self.generator).argsort(1)[:, :slots].to(self.device)

    def moe(self, experts_TS, experts, hidden, width, train=True):
        return (
            self.normal(len(experts_TS), hidden),
            self.normal(experts, 2 * width, hidden, scale=hidden**-0.5, grad=train),
            self.normal(experts, hidden, width, scale=width**-0.5, grad=train),
            self.normal(*experts_TS.shape, dtype=torch.float32),
            experts_TS,
        )

    def rope(self, tokens, heads, width, normed=True, pairs=None):
        angles = self.normal(50, pairs or width // 2, dtype=torch.float32, grad=False)
        positions = torch.randint(50, (tokens,), generator=self.generator).to(self.device)
        x = self.normal(tokens, 3 * heads, width)[:, heads : 2 * heads]
        return x, self.normal(width) if normed else None, positions, angles.cos(), angles.sin(), 1e-2

    def group_route(self, tokens, experts, top_k, groups, top_groups, renormalize=True):
        """The bias makes most scores negative, so a dropped group must rank below those."""
        bias = self.normal(experts, scale=0.2, dtype=torch.float32, grad=False) - 1
        logits = self.normal(tokens, 2 * experts)[:, :experts]
        return logits, bias, top_k, groups, top_groups, renormalize, 2.5

    def attention(self, queries, keys, heads, key_heads, width):
        cu_q, cu_k = (
            torch.tensor([0, *itertools.accumulate(n)], dtype=torch.int32, device=self.device)
            for n in (queries, keys)
        )
        k, v = self.normal(sum(keys), 2 * key_heads, width).chunk(2, 1)
        return self.normal(sum(queries), heads, width), k, v, cu_q, cu_k, max(queries), max(keys)

    def block_attention(self):
        spans = [[(0, 3), (6, 8)], [(4, 5), (0, 3)], [(0, 0), (2, 2)]]
        k, v = self.normal(8, 4, 8).chunk(2, 1)
        return self.normal(3, 4, 8), k, v, torch.tensor(spans, dtype=torch.int32, device=self.device)

    def of_every_op(self):
        """Small arguments for each public step op, by its name."""
        return {
            "rms_norm": (self.normal(5, 24), self.normal(24), 1e-2),
            "add_rms_norm": (self.normal(5, 24), self.normal(5, 24), self.normal(24), 1e-2),
            "qk_norm_rope": self.rope(5, 2, 8),
            "swiglu": (self.normal(5, 24), self.normal(5, 24)),
            "route": (self.normal(5, 6), 2, False),
            "group_route": self.group_route(5, 6, 2, 3, 2),
            "grouped_linear": (self.normal(5, 2, 24), self.normal(3, 7, 24), self.experts(5, 2, 3)),
            "moe": self.moe(self.experts(5, 2, 3), 3, 24, 8),
            "attention": self.attention([2, 0, 3], [4, 1, 3], 4, 2, 8),
            "block_attention": self.block_attention(),
            "linear": (self.normal(5, 24), self.normal(7, 24), self.normal(7)),
        }

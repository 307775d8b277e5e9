"""The step ops written naively, for float64 and autograd, and a comparison of an op with its oracle."""

from itertools import pairwise

import torch
from torch.nn.functional import silu


def rms_norm(x, weight, eps):
    return weight * x / (x.square().mean(-1, keepdim=True) + eps).sqrt()


def add_rms_norm(x, residual, weight, eps):
    total = x if residual is None else x + residual
    return rms_norm(total, weight, eps), total


def qk_norm_rope(x, weight, positions, cos, sin, eps):
    x, turning = x if weight is None else rms_norm(x, weight, eps), 2 * cos.shape[1]
    low, high = x[..., :turning].chunk(2, -1)
    turned = torch.complex(low, high) * torch.complex(cos, sin)[positions, None]
    return torch.cat([turned.real, turned.imag, x[..., turning:]], -1)


def swiglu(gate, up):
    return silu(gate) * up


def geglu(gate, up):
    return gate * (1 + ((2 / torch.pi) ** 0.5 * (gate + 0.044715 * gate**3)).tanh()) / 2 * up


def route(logits, top_k, renormalize):
    ranked = [sorted(range(len(row)), key=lambda e: (-row[e], e))[:top_k] for row in logits.tolist()]
    experts = torch.tensor(ranked, dtype=torch.int64).view(-1, top_k)
    weights = logits.softmax(1).gather(1, experts)
    return weights / weights.sum(1, keepdim=True) if renormalize else weights, experts


def group_route(logits, bias, top_k, groups, top_groups, renormalize, scale):
    size, ranked = len(bias) // groups, []
    for row in (logits.sigmoid() + bias).tolist():
        merits = [sum(sorted(row[g * size : (g + 1) * size])[-2:]) for g in range(groups)]
        kept = sorted(range(groups), key=lambda g: (-merits[g], g))[:top_groups]
        ranked.append(sorted((e for e in range(len(row)) if e // size in kept), key=lambda e: (-row[e], e)))
    experts = torch.tensor([row[:top_k] for row in ranked], dtype=torch.int64).view(-1, top_k)
    weights = logits.sigmoid().gather(1, experts)
    return scale * (weights / weights.sum(1, keepdim=True) if renormalize else weights), experts


def _pick(every_TEO, experts):
    return every_TEO[torch.arange(len(experts))[:, None], experts]


def grouped_linear(x, weight, experts):
    return torch.einsum("tsoi,tsi->tso" if x.ndim == 3 else "tsoi,ti->tso", weight[experts], x)


def moe(x, gate_up, down, weights, experts, gated=swiglu):
    active = gated(*torch.einsum("td,egd->teg", x, gate_up).chunk(2, -1))
    return (_pick(torch.einsum("tef,edf->ted", active, down), experts) * weights[..., None]).sum(1)


def attention(q, k, v, cu_q, cu_k, max_q, max_k):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    rows = []
    for (q0, q1), (k0, k1) in zip(pairwise(cu_q.tolist()), pairwise(cu_k.tolist()), strict=True):
        scores = torch.einsum("qhd,khd->hqk", q[q0:q1], k[k0:k1]) / q.shape[2] ** 0.5
        rows.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v[k0:k1]))
    return torch.cat(rows)


def block_attention(q, k, v, spans):
    visible = torch.zeros(len(q), 1, len(k), dtype=torch.bool)
    for row, ranges in zip(visible, spans.tolist(), strict=True):
        for start, end in ranges:
            row[:, start : max(start, end)] = True
    k, v = (x.nan_to_num().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->qhk", q, k) / q.shape[2] ** 0.5
    return torch.einsum("qhk,khd->qhd", scores.masked_fill(~visible, -1e300).softmax(-1) * visible, v)


def linear(x, weight, bias):
    return x @ weight.T + (0 if bias is None else bias)


def _differentiate(function, args):
    outputs = function(*args)
    outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
    results = {f"output {i}": output.detach() for i, output in enumerate(outputs)}
    inputs = {f"gradient {i}": x for i, x in enumerate(args) if torch.is_tensor(x) and x.requires_grad}
    if inputs:
        generator = torch.Generator().manual_seed(1)
        floats = [output for output in outputs if output.requires_grad]
        upstream = [torch.randn(y.shape, generator=generator).bfloat16().to(y) for y in floats]
        results |= zip(inputs, torch.autograd.grad(floats, list(inputs.values()), upstream), strict=True)
    return results


def _exact(x):
    if not torch.is_tensor(x):
        return x
    return x.detach().cpu().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x.cpu()


def assert_matches(op, oracle, *args):
    """Every output and gradient is within a few roundings of the oracle's, element by element."""
    # fp32 sums over hundreds of terms; half precision rounds a few times but sums in fp32.
    tolerance = 2e-5 if args[0].dtype == torch.float32 else 8 * torch.finfo(args[0].dtype).eps
    got, expected = _differentiate(op, args), _differentiate(oracle, [_exact(x) for x in args])
    for name, want in expected.items():
        if want.is_floating_point() and want.numel():
            bounds = {"rtol": tolerance, "atol": tolerance * want.square().mean().sqrt().item()}
        else:
            bounds = {"rtol": 0, "atol": 0}
        torch.testing.assert_close(_exact(got[name]), want, **bounds, msg=lambda text, n=name: f"{n}: {text}")

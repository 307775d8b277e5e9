"""Calls of every Triton launcher at the full size of real models, on meta tensors, for compiler.py.

A new kernel needs a case here: test_compile.py fails while any `*_kernel` is never launched.
"""

from functools import partial

import torch

from canvasanneal.kernels import (
    adapted_moe,
    block_attention,
    grouped_linear,
    grouped_product,
    int8,
    linear,
    linear_draw,
    logprobs,
    moe,
    norm,
    quantize,
    rope,
    route,
    sampling,
    sandwich,
    swiglu,
)
from canvasanneal.kernels.align import Groups
from canvasanneal.ops.reference.linear_draw import Tally

T, D, E, S, F, H, K, V = 12 * 456, 2048, 64, 8, 1024, 16, 128, 157184

# Inputs and outputs of each dense product, with q, k and v as one, and gate and up as one.
PROJECTIONS = {
    "LLaDA-MoE": [(2048, 6144), (2048, 2048)],
    "SDAR-4B": [(2560, 6144), (4096, 2560), (2560, 19456), (9728, 2560)],
    "LLaDA2-mini": [(2048, 3072), (2048, 2048), (2048, 10240), (5120, 2048), (2048, 1024), (512, 2048)],
}
STEP_TOKENS = {"LLaDA-MoE": 96 * 456, "SDAR-4B": 96 * 4, "LLaDA2-mini": 96 * 32}  # in a step of 96 rows
LLADA2_EXPERTS = {"width": 512, "experts": 256}
GEMMA_EXPERTS = {"hidden": 2816, "width": 704, "experts": 128}


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def moe_arguments(tokens=T, dtype=torch.bfloat16, hidden=D, width=F, experts=E):
    return (
        meta(tokens, hidden, dtype=dtype),
        meta(experts, 2 * width, hidden, dtype=dtype),
        meta(experts, hidden, width, dtype=dtype),
        meta(tokens, S, dtype=torch.float32),
        meta(tokens, S, dtype=torch.int64),
    )


def moe_backward(**sizes):
    arguments = moe_arguments(**sizes)
    y, saved = moe.moe_saving(*arguments)
    moe.moe_backward(y, *arguments, saved, True)


def expert_lora():
    experts = meta(T, S, dtype=torch.int64)
    for x, weight in (meta(T, D), meta(E, 8, D)), (meta(T, S, 8), meta(E, F, 8)):
        y = grouped_linear.grouped_linear(x, weight, experts)
        grouped_linear.grouped_linear_backward(y, x, weight, experts, True)


def quantized(*shape):
    return meta(*shape, dtype=torch.int8), meta(*shape[:-1], dtype=torch.float32)


def int8_experts(tokens=T, saving=False, width=F, experts=E):
    x, _, _, *routing = moe_arguments(tokens)
    layer = *quantized(tokens, D), *quantized(experts, 2 * width, D), *quantized(experts, D, width)
    (int8.int8_moe_saving if saving else int8.int8_moe)(x, *layer, *routing, False)


def int8_projection(tokens=T, inputs=D, outputs=D, rank=128, dtype=torch.bfloat16, widths=()):
    update = (
        (meta(tokens, rank * (len(widths) or 1), dtype=dtype), meta(outputs, rank, dtype=dtype))
        if rank
        else (None, None)
    )
    operands = meta(tokens, inputs, dtype=dtype), *quantized(tokens, inputs), *quantized(outputs, inputs)
    int8.int8_linear(*operands, meta(outputs, dtype=dtype), *update, 0.5, widths)


def adapted_experts(tokens=T, in_int8=False, saves=False, rank=128):
    x, gate_up, down, *routing = moe_arguments(tokens)
    scales = []
    if in_int8:
        (gate_up, first), (down, second) = quantized(*gate_up.shape), quantized(*down.shape)
        scales = [*quantized(tokens, D), first, second]
    layer = gate_up, meta(E, 2 * rank, D), meta(E, 2 * F, rank), down, meta(E, rank, F), meta(E, D, rank)
    adapted_moe.adapted_moe(x, *layer, *routing, scales, 0.5, saves)


def dense_products():
    """SDAR-4B's q, k and v, then one projection in each dtype, then LLaDA2's router."""
    linear.update_product(None, meta(T, 3 * 128), meta(6144, 128), 0.5, (4096, 1024, 1024))
    for dtype in torch.bfloat16, torch.float32:
        linear.update_product(meta(D, dtype=dtype), meta(T, 8, dtype=dtype), meta(D, 8, dtype=dtype), 0.5, ())
    linear.fp32_linear(meta(T, D), meta(256, D))


def int8_projections(model, tokens):
    """Attention's two have the default adapter, which has three parts for q, k and v."""
    qkv, out, *others = PROJECTIONS[model]
    keys = (qkv[1] - out[0]) // 2
    int8_projection(tokens, *qkv, widths=(out[0], keys, keys))
    int8_projection(tokens, *out)
    for widths in others:
        int8_projection(tokens, *widths, rank=0)


def quantizers():
    x, weights = meta(T, D), meta(T, S, dtype=torch.float32)
    quantize.dequantize(*quantize.quantize(x), D, torch.bfloat16)
    norm.fused_rms_norm(meta(T, S, D), weights, x, x, meta(D), 1e-5, True)
    for width in (quantize.WIDEST, 18944):  # the second is Dream's
        swiglu.quantized_swiglu(meta(T, width), meta(T, width))
    quantize.quantize(meta(T, F, dtype=torch.float32))  # as weights are when they load


def norms():
    x, weight = meta(T, D), meta(D)
    norm.rms_norm(x, weight, 1e-5)
    norm.add_rms_norm(x, x, weight, 1e-5)
    norm.fused_rms_norm(meta(T, S, D), meta(T, S, dtype=torch.float32), None, x, weight, 1e-5, False)
    norm.rms_norm_backward(x, x, x, weight, 1e-5, True)
    norm.rms_norm_backward(x, None, x, weight, 1e-5, False)


def grouped_routing():
    logits, bias = meta(T, 256, dtype=torch.float32), meta(256, dtype=torch.float32)  # LLaDA2's
    for renormalize in (False, True):
        weights, experts = route.group_route(logits, bias, 8, 8, 4, renormalize, 2.5)
        route.group_route_backward(logits, experts, weights, renormalize, 2.5)


def rotary(pairs=K // 2):
    x, table = meta(T, 3 * H, K)[:, :H], meta(4096, pairs, dtype=torch.float32)
    angles = meta(T, dtype=torch.int64), table, table, 1e-5
    y = rope.qk_norm_rope(x, meta(K), *angles)
    rope.qk_norm_rope_backward(y, x, meta(K), *angles, True)
    rope.rope_into_cache(meta(T, 2 * H, K), meta(K), meta(K), *angles, angles[0], *meta(2, 65536, H // 4, K))
    rope.qk_norm_rope(x, None, *angles)
    rope.qk_norm_rope_backward(y, None, None, *angles, False)


def attend_to_blocks(width=K, heads=32, key_heads=8, dtype=torch.bfloat16):
    """A small step of the sampler, then a pass of the learner."""
    k, scale = meta(65536, key_heads, width, dtype=dtype), 1.0 if width > K else width**-0.5
    for tokens, slots in (96, 2), (8192, 1):
        q, spans = meta(tokens, heads, width, dtype=dtype), meta(tokens, slots, 2, dtype=torch.int32)
        out, lse = block_attention.block_attention(q, k, k, spans, scale)
    block_attention.block_attention_backward(out, q, k, k, spans, out, lse, scale)


def llada2_attention():
    k, tokens = meta(65536, 4, K), STEP_TOKENS["LLaDA2-mini"]
    block_attention.block_attention(meta(tokens, 16, K), k, k, meta(tokens, 2, 2, dtype=torch.int32), K**-0.5)


def gemma_experts(in_int8=False):
    """The product with the GELU gate. The others differ from LLaDA-MoE's only in their widths."""
    x, gate_up, *_ = moe_arguments(**GEMMA_EXPERTS)
    groups, scales = Groups(meta(T * S, dtype=torch.int32), meta(len(gate_up) + 1, dtype=torch.int32)), None
    if in_int8:
        (x, x_scales), (gate_up, weight_scales) = quantized(*x.shape), quantized(*gate_up.shape)
        scales = grouped_product.Scales(x_scales, weight_scales, torch.bfloat16)
    saved = meta(T * S, gate_up.shape[1]) if in_int8 else None
    grouped_product.gated_product(x, S, gate_up, groups, saved, scales, gelu=True)


def gemma_rows():
    """The layer's other kernels, each in its most demanding form."""
    hidden = GEMMA_EXPERTS["hidden"]
    x, weight, gain = meta(T, hidden), meta(hidden), meta(T, dtype=torch.float32)
    sandwich.sandwich_norm(x, None, [], weight, x, None, [weight] * 3, 1e-6, 2)
    slots = meta(T, S, hidden), meta(T, S, dtype=torch.float32)
    sandwich.sandwich_norm(*slots, [weight, x, weight], weight, x, gain, [weight], 1e-6, 1)
    sandwich.sandwich_norm_backward(x, [x] * 3, x, weight, x, None, [weight] * 3, 1e-6, True)
    gate, up = meta(T, 2 * 2112).chunk(2, 1)
    swiglu.swiglu_backward(swiglu.swiglu(gate, up, True), gate, up, True)
    route.route(meta(T, 128), S, True, meta(128))
    table, norm_weight, cache = (
        meta(4096, 256, dtype=torch.float32),
        meta(512),
        meta(2, 65536, 4, 512)[:, :, :2],
    )
    angles = meta(T, dtype=torch.int64), table, table, 1e-6
    rope.rope_into_cache(meta(T, 18, 512), norm_weight, norm_weight, *angles, angles[0], *cache, True, True)
    rope.qk_norm_rope_backward(*meta(2, T, 16, 512), norm_weight, *angles, True)


def dense_swiglu():
    gate, up = meta(T, 2 * 12288).chunk(2, 1)
    swiglu.swiglu_backward(swiglu.swiglu(gate, up), gate, up)


def log_probabilities():
    for vocabulary, dtype, targets in (V, torch.bfloat16, 6), (50_257, torch.float32, 1):
        logits, chosen = meta(1, 512, vocabulary, dtype=dtype), meta(512, targets, dtype=torch.int64)
        scale = meta(512, dtype=torch.float32)
        picked, peak, mass = logprobs.reduce_logits(logits, chosen, 0, 0.0, scale)
        logprobs.write_logit_gradient(logits, chosen, 0, 0.0, scale, peak, mass, picked, logits)


def draw_and_commit():
    keys, temperature, active = (
        meta(12 * 32, dtype=dtype) for dtype in (torch.int64, torch.float32, torch.bool)
    )
    for remasking in "margin", "random", "low_confidence":
        drawn = sampling.draw(
            meta(1, 12 * 32, V), keys, temperature, temperature, keys, active, V - 1, remasking
        )
    tokens, confidence, *_ = (x.view(12, 32) for x in drawn)
    for threshold in None, -0.1:
        sampling.commit(tokens, tokens, confidence, keys[:12], V - 1, threshold, -0.1)


def capped_head(rows=16384, columns=16384, vocabulary=262_144):
    """A chunk of DiffusionGemma's logits, in the sampler and in the learner."""
    logits, keys, scale = meta(rows, columns), meta(rows, dtype=torch.int64), meta(rows, dtype=torch.float32)
    linear_draw.weigh_chunk(logits, 0, keys, scale, 30.0, Tally.start(rows, vocabulary, logits.device))
    chunk = logits[None], keys[:, None], 0, 30.0, scale
    picked, peak, mass = logprobs.reduce_logits(*chunk)
    logprobs.write_logit_gradient(*chunk, peak, mass, picked, logits[None])


def sizes_of_one():
    """Unlike its interpreter, Triton turns an argument of 1 into a constant, which has no `.to`."""
    x, ids, floats = meta(1, 1), meta(1, 1, dtype=torch.int64), meta(1, 1, dtype=torch.float32)
    picked, peak, mass = logprobs.reduce_logits(x[None], ids, 1, 0.0, floats[0])
    logprobs.write_logit_gradient(x[None], ids, 1, 0.0, floats[0], peak, mass, picked, x[None])
    sampling.draw(x[None], ids[0], floats[0], floats[0], ids[0], meta(1, dtype=torch.bool), 1, "entropy")
    linear_draw.weigh_chunk(x, 1, ids[0], floats[0], 0.0, Tally.start(1, 1, x.device))
    sampling.commit(ids, ids, floats, ids[0], 1, None, -0.1)
    swiglu.swiglu_backward(swiglu.swiglu(x, x), x, x)
    head = meta(1, 1, 2)
    rope.qk_norm_rope_backward(head, head, meta(2), ids[0], floats, floats, 1e-5, True)


CASES = {
    "moe": lambda: moe.moe(*moe_arguments()),
    "moe, few tokens": lambda: moe.moe(*moe_arguments(12 * 32)),
    "moe, LLaDA2-mini": lambda: moe.moe(*moe_arguments(STEP_TOKENS["LLaDA2-mini"], **LLADA2_EXPERTS)),
    "moe backward": moe_backward,
    "moe, ragged fp32": lambda: moe_backward(dtype=torch.float32, hidden=100, width=36, experts=9),
    "expert LoRA": expert_lora,
    "adapted moe": adapted_experts,
    "adapted moe, few tokens, saving": lambda: adapted_experts(12 * 32, saves=True, rank=8),
    "adapted moe, quantised": lambda: adapted_experts(in_int8=True),
    "dense products": dense_products,
    "int8 moe": int8_experts,
    "int8 moe, few tokens, saving": lambda: int8_experts(12 * 32, saving=True),
    "int8 moe, LLaDA2-mini": lambda: int8_experts(STEP_TOKENS["LLaDA2-mini"], **LLADA2_EXPERTS),
    **{f"int8 linear, {model}": partial(int8_projections, model, n) for model, n in STEP_TOKENS.items()},
    "int8 linear, few tokens, ragged": lambda: int8_projection(37, 576, 200, 8),
    "quantize": quantizers,
    "route": lambda: [route.route(meta(T, E), S, renormalize) for renormalize in (False, True)],
    "route by groups": grouped_routing,
    "norms": norms,
    "rotary": rotary,
    "rotary, partial": lambda: rotary(K // 4),
    "block attention": attend_to_blocks,
    "block attention, LLaDA2-mini": llada2_attention,
    "block attention, narrow": lambda: attend_to_blocks(64, 9, 3),
    "block attention, wide": lambda: attend_to_blocks(256, 16, 8),
    "block attention, fp32": lambda: attend_to_blocks(dtype=torch.float32),
    "block attention, wide fp32": lambda: attend_to_blocks(256, 8, 8, torch.float32),
    "block attention, DiffusionGemma's full layers": lambda: attend_to_blocks(512, 16, 2),
    "moe, DiffusionGemma": gemma_experts,
    "int8 moe, DiffusionGemma": lambda: gemma_experts(in_int8=True),
    "rows, DiffusionGemma": gemma_rows,
    "swiglu": dense_swiglu,
    "logprobs": log_probabilities,
    "draw and commit": draw_and_commit,
    "capped head": capped_head,
    "sizes of one": sizes_of_one,
}

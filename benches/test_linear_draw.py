"""The end of a step of DiffusionGemma: `ops.linear_draw` against the same results from whole logits."""

from functools import partial

import torch

from canvasanneal import ops

CANVAS, SOFTCAP, TEMPERATURE = 256, 30.0, 0.6


def plain_draw(hidden_RD, weight_VD):
    """The calls of transformers' model and sampler, without their second softmax and second entropy."""
    logits_RV = (hidden_RD @ weight_VD.T).float()
    logits_RV = (logits_RV / SOFTCAP).tanh() * SOFTCAP / TEMPERATURE
    entropy_R = torch.distributions.Categorical(logits=logits_RV).entropy()
    probabilities_RV = logits_RV.softmax(1)
    tokens_R1 = torch.multinomial(probabilities_RV, 1)
    logprobs_R = probabilities_RV.gather(1, tokens_R1)[:, 0].log()
    embeddings_RD = probabilities_RV.to(weight_VD.dtype) @ weight_VD
    return ops.Draws(tokens_R1[:, 0], logprobs_R, logits_RV.argmax(1), entropy_R, embeddings_RD)


def test_linear_draw(race, report, peak_bytes, baseline_dtype, product_rates, device, effort):
    """A CPU takes one canvas at a quarter of the width, and a GPU eight at the full width."""
    rows, width, vocab = (8 * CANVAS, 2816, 262_144) if device.type == "cuda" else (CANVAS, 704, 262_144)
    if effort == "smoke":
        rows, width, vocab = 8, 32, 5000
    normal = partial(torch.randn, device=device, generator=torch.Generator(device).manual_seed(0))
    hidden = normal(rows, width).to(baseline_dtype)
    weight = normal(vocab, width).mul_(2 / width**0.5).to(baseline_dtype)
    keys = torch.arange(rows, device=device)
    calls = {
        "plain": partial(plain_draw, hidden, weight),
        "linear_draw": partial(ops.linear_draw, hidden, weight, keys, TEMPERATURE, softcap=SOFTCAP),
    }
    peaks = {name: peak_bytes(call) for name, call in calls.items()}
    results = [call() for call in calls.values()]
    for part in "entropy", "embeddings":
        want, got = (getattr(draws, part).float() for draws in results)
        assert (got - want).norm() < max(torch.finfo(baseline_dtype).eps, 1e-3) * want.norm()

    seconds = race(calls, 3 if effort == "full" else 1, warmup=0)
    for name, taken in seconds.items():
        rate = 4 * rows * width * vocab / taken
        row = {
            "form": name,
            "ms": f"{taken * 1e3:,.0f}",
            "× plain": f"{seconds['plain'] / taken:.2f}",
            "of torch's matrix rate": f"{rate / product_rates['torch', baseline_dtype]:.0%}",
            "peak MB": f"{peaks[name] / 1e6:,.0f}",
        }
        report(f"Capped head, {rows} rows of {width} by {vocab:,} tokens, {baseline_dtype}", row)

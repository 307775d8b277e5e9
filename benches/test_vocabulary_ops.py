"""The vocabulary ops against plain PyTorch, eager and compiled, at LLaDA-MoE's vocabulary in bf16."""

import subprocess
import sys
from functools import partial

import pytest
import torch

from benches.step_inputs import calls_at_once, graphed, repeated
from canvasanneal import ops
from canvasanneal.ops.sampling import commit, head_draw

BLOCK, GROUP, MASK_ID = 32, 6, 0
DECODINGS = [
    {},
    {"top_p": 0.9},
    {"top_p": 0.5},
    {"top_k": 50},
    {"top_k": 1000},
    {"top_k": 50, "top_p": 0.9},
    {"remasking": "entropy"},
    {"remasking": "margin"},
]


def plain_unmask(logits_BLV, tokens_BL, k, *, mask_id, temperature):
    """Gumbel noise, softmax and top-k, in fp32."""
    logits_BLV = noisy_BLV = logits_BLV.float()
    if temperature > 0:
        noisy_BLV = logits_BLV - temperature * (-torch.rand_like(logits_BLV).log()).log()
    return keep_most_confident(logits_BLV, noisy_BLV.argmax(2), tokens_BL, k, mask_id)


def cumulative_unmask(logits_BLV, tokens_BL, k, *, mask_id, temperature):
    """One uniform number a position against the running sum of its weights, which needs no noise a token."""
    logits_BLV = logits_BLV.float()
    running_BLV = ((logits_BLV - logits_BLV.amax(2, keepdim=True)) / temperature).exp().cumsum(2)
    goal_BL1 = torch.rand_like(running_BLV[..., -1:]) * running_BLV[..., -1:]
    drawn_BL = torch.searchsorted(running_BLV, goal_BL1)[..., 0]
    return keep_most_confident(logits_BLV, drawn_BL, tokens_BL, k, mask_id)


def keep_most_confident(logits_BLV, drawn_BL, tokens_BL, k, mask_id):
    confidence_BL = logits_BLV.softmax(2).gather(2, drawn_BL[..., None])[..., 0]
    best_BK = confidence_BL.where(tokens_BL == mask_id, -1).topk(k).indices
    return tokens_BL.scatter(1, best_BK, drawn_BL.gather(1, best_BK))


def plain_logprobs(logits_TV, targets_T):
    return logits_TV.float().log_softmax(1).gather(1, targets_T[:, None])[:, 0]


def plain_linear(hidden_TD, weight_VD, targets_T):
    return plain_logprobs(hidden_TD @ weight_VD.T, targets_T)


def shared_linear(hidden_TD, weight_VD, targets_TG):
    return (hidden_TD @ weight_VD.T).float().log_softmax(1).gather(1, targets_TG)


def with_gradients(function, *arguments):
    logprobs = function(*arguments)
    return logprobs, *torch.autograd.grad(logprobs.sum(), [x for x in arguments if x.requires_grad])


def pass_per_target(function, hidden_TD, weight_VD, targets_TG):
    for targets_T in targets_TG.T.contiguous():
        with_gradients(function, hidden_TD, weight_VD, targets_T)


@pytest.fixture
def vocab(effort):
    return 1000 if effort == "smoke" else 157_184


@pytest.fixture
def normal(device):
    generator = torch.Generator(device).manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator, device=device, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("baseline", "plain", "temperature"),
    [
        ("Gumbel noise", plain_unmask, 0.9),
        ("a cumulative sum", cumulative_unmask, 0.9),
        ("argmax", plain_unmask, 0.0),
    ],
    ids=["gumbel", "cumulative", "greedy"],
)
def test_unmask_topk(compare, compiled, normal, vocab, device, baseline, plain, temperature):
    rows = 12 if device.type == "cuda" else GROUP
    logits = normal(rows, BLOCK, vocab) * 3
    arguments = logits, torch.full((rows, BLOCK), MASK_ID, device=device), 2
    functions = ops.unmask_topk, plain, compiled(plain)
    calls = [partial(f, *arguments, mask_id=MASK_ID, temperature=temperature) for f in functions]
    compare(
        f"unmask_topk, {rows}×{BLOCK}, temperature {temperature}, against {baseline}", *calls, logits.nbytes
    )


@pytest.mark.parametrize("spread", [3, 1])
@pytest.mark.parametrize("temperature", [0.9, 1.0])
def test_truncation_and_remasking(race, report, normal, vocab, device, effort, temperature, spread):
    """Against the plain draw, which is cheapest at temperature 1. At spread 1, top-p 0.9 keeps over half."""
    rows = 12 if device.type == "cuda" else GROUP
    arguments = normal(rows, BLOCK, vocab) * spread, torch.full((rows, BLOCK), MASK_ID, device=device), 2
    calls = {
        ", ".join(f"{name} {value}" for name, value in options.items()) or "plain": repeated(
            partial(ops.unmask_topk, *arguments, mask_id=MASK_ID, temperature=temperature, **options), device
        )
        for options in DECODINGS
    }
    seconds = race(calls, {"full": 9, "quick": 3, "smoke": 1}[effort])
    row = {"Logits": f"spread {spread}, temperature {temperature}"}
    row["plain ms"] = f"{(plain := seconds.pop('plain')) / calls_at_once(device) * 1e3:.2f}"
    row |= {name: f"{taken / plain:.2f}" for name, taken in seconds.items()}
    report(f"unmask_topk, {rows}×{BLOCK}: times the plain draw", row)


def test_token_logprobs(compare, compiled, normal, vocab, device):
    rows = 3072 if device.type == "cuda" else 256
    logits, targets = (normal(rows, vocab) * 3).requires_grad_(), torch.arange(rows, device=device) % vocab
    functions = ops.token_logprobs, plain_logprobs, compiled(plain_logprobs)
    calls = [partial(with_gradients, function, logits, targets) for function in functions]
    torch.testing.assert_close(calls[0](), calls[1]())
    compare(f"token_logprobs, {rows} rows, with gradient", *calls, 3 * logits.nbytes)


@pytest.mark.parametrize("baseline", ["a pass a target", "one shared pass"])
def test_linear_logprobs(compare, compiled, normal, vocab, device, effort, baseline):
    """The head is frozen, as under LoRA. The second baseline shows what is left without the sharing."""
    rows, width = (512 if device.type == "cuda" else 256), (64 if effort == "smoke" else 2048)
    hidden, weight = normal(rows, width).requires_grad_(), normal(vocab, width).mul_(3 / width**0.5)
    arguments = hidden, weight, torch.arange(rows * GROUP, device=device).view(rows, GROUP) % vocab
    fused, shared = (partial(with_gradients, f, *arguments) for f in (ops.linear_logprobs, shared_linear))
    if baseline == "one shared pass":
        for got, want in zip(fused(), shared(), strict=True):
            assert (got - want).float().norm() < torch.finfo(torch.bfloat16).eps * want.float().norm()
        plain = shared, partial(with_gradients, compiled(shared_linear), *arguments)
    else:
        plain = [partial(pass_per_target, f, *arguments) for f in (plain_linear, compiled(plain_linear))]
    case = f"linear_logprobs, {rows}×{GROUP}, with gradient, against {baseline}"
    compare(case, fused, *plain, 2 * weight.nbytes, cpu_rounds=3)


def test_head_draw_and_commit(race, report, normal, vocab, device, effort):
    """The end of a denoising step, against the product that it cannot avoid."""
    rows, width = (12 if device.type == "cuda" else GROUP), (64 if effort == "smoke" else 2048)
    hidden, weight = normal(rows * BLOCK, width), normal(vocab, width).mul_(3 / width**0.5)
    keys, tokens = (
        torch.arange(rows * BLOCK, device=device),
        torch.full((rows, BLOCK), MASK_ID, device=device),
    )
    k = torch.full((rows,), 2, device=device)

    def whole():
        drawn, confidence, *_ = head_draw(hidden, weight, keys, mask_id=MASK_ID, temperature=0.9)
        return commit(tokens, drawn.view_as(tokens), confidence.view_as(tokens), k, mask_id=MASK_ID)

    assert (whole() != MASK_ID).sum() == 2 * rows
    calls = {"head, draw and commit": whole, "ops.linear alone": partial(ops.linear, hidden, weight)}
    calls["torch's product alone"] = partial(torch.mm, hidden, weight.T)
    seconds = race(
        {name: graphed(call, device) for name, call in calls.items()}, 1 if effort == "smoke" else 5
    )
    for name, taken in seconds.items():
        row = {"Call": name, "ms": f"{taken / calls_at_once(device) * 1e3:.2f}"}
        report(f"Head, {rows}×{BLOCK} positions", row | {"÷ fastest": f"{taken / min(seconds.values()):.2f}"})


def test_import_time(report, effort):
    script = (
        "from time import perf_counter as now; start = now(); import torch; middle = now();"
        "import canvasanneal.ops; print(middle - start, now() - middle)"
    )
    count = 1 if effort == "smoke" else 3
    runs = [subprocess.check_output([sys.executable, "-c", script], text=True).split() for _ in range(count)]
    for name, seconds in zip(("torch", "then canvasanneal.ops"), zip(*runs, strict=True), strict=True):
        report(
            f"Import time, best of {count}", {"Import": name, "seconds": f"{min(map(float, seconds)):.3f}"}
        )

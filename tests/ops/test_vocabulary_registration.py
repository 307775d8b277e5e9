"""The vocabulary ops as torch.library sees them, and what importing them costs."""

import subprocess
import sys

import pytest
import torch

from canvasanneal import ops
from canvasanneal.errors import InputError
from canvasanneal.ops.native.library import isa, use_isa
from tests.ops.vocabulary import integers, normal

HIDDEN, WEIGHT = normal(4, 8).requires_grad_(), normal(300, 8, seed=1).requires_grad_()
BIAS = normal(300, seed=2).requires_grad_()
LOGITS, CANVAS, K = normal(2, 3, 300)[:, 1:], integers(2, 2, 2), torch.tensor([1, 2])
PER_ROW = torch.arange(4), torch.full((4,), 0.7), torch.full((4,), 0.9), torch.arange(4)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("token_logprobs", (LOGITS.clone().requires_grad_(), integers(300, 4, 1))),
        ("linear_logprobs", (HIDDEN, WEIGHT, None, integers(300, 3, 4).T, PER_ROW[1], 0.0, 384)),
        ("linear_logprobs", (HIDDEN, WEIGHT.detach(), BIAS, integers(300, 4, 3), PER_ROW[1], 2.0, 128)),
        ("linear_draw", (HIDDEN.detach(), WEIGHT.detach(), *PER_ROW[:2], 2.0, True, 3, 4096)),
        ("unmask_topk", (LOGITS, CANVAS.T, K, 1, 0.7, 5, 0.9, 3, "margin")),
        ("draw", (LOGITS, *PER_ROW, 1, "entropy")),
        ("head_draw", (HIDDEN.detach(), WEIGHT.detach(), *PER_ROW, 1, "random", 2)),
        ("commit", (CANVAS.T, CANVAS + 5, -normal(2, 2).abs(), K, 1, 0.5)),
    ],
)
def test_opcheck(name, arguments):
    torch.library.opcheck(getattr(torch.ops.canvasanneal, name).default, arguments)


def test_one_compiled_graph_serves_every_size_and_seed():
    """By Inductor, which also holds each op's results to the strides of its fake."""

    def step(hidden, weight, targets, seed):
        logits = hidden @ weight.T
        loss = (
            ops.token_logprobs(logits, targets[:, 0]).sum()
            + ops.linear_logprobs(hidden, weight, targets, weight[:, 0], 0.8).sum()
        )
        return loss, ops.unmask_topk(
            logits[None],
            targets[None, :, 0] % 2,
            2,
            mask_id=1,
            temperature=0.9,
            seed=seed,
            top_p=0.9,
            top_k=50,
        )

    compiled = torch.compile(step, fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows, seed in (5, 11), (9, 12):
            arguments = normal(rows, 8).requires_grad_(), WEIGHT, integers(300, rows, 3), seed
            got, want = compiled(*arguments), step(*arguments)
            torch.testing.assert_close(got, want)
            torch.testing.assert_close(*(torch.autograd.grad(x[0], arguments[:2]) for x in (got, want)))


def test_on_a_cpu_the_ops_need_only_torch_and_share_its_threads():
    script = """
import sys, psutil, torch
torch.set_num_threads(2)
logits = torch.randn(2, 8, 50000).exp().requires_grad_()
threads = psutil.Process().num_threads()
from canvasanneal import ops
tokens = ops.unmask_topk(logits, torch.zeros(2, 8, dtype=torch.int64), 1, mask_id=0)
ops.token_logprobs(logits, tokens).sum().backward()
ops.linear_logprobs(logits[0], logits[1], tokens[0] * 0).sum().backward()
assert not {"triton", "torch._dynamo", "transformers", "sympy"} & set(sys.modules)
assert torch.cuda.is_available() or psutil.Process().num_threads() == threads
"""
    subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", script], check=True)


def test_an_instruction_set_that_cannot_run_is_refused():
    with use_isa("sve"), pytest.raises(InputError, match="choose from portable"):
        isa()

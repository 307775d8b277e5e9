"""The step ops as PyTorch sees them: opcheck, torch.compile, fake tensors, and their argument checks."""

import subprocess
import sys

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from canvasanneal import ops
from canvasanneal.errors import InputError
from tests.kernels.sanitizer import DEVICE
from tests.ops import oracles
from tests.ops.inputs import Inputs
from tests.ops.oracles import assert_matches

NAMES = list(Inputs("cpu").of_every_op())


class Recorder(TorchDispatchMode):
    """Keeps the arguments of each call of one of this package's ops."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "canvasanneal":
            self.calls[op] = args
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", NAMES)
def test_opcheck(name):
    args = Inputs("cpu" if name == "linear" else DEVICE).of_every_op()[name]
    with Recorder() as training:
        y = tree_leaves(getattr(ops, name)(*args))[0]
    with Recorder() as others, torch.no_grad():
        getattr(ops, name)(*args)
        torch.autograd.grad(y, args[0], torch.ones_like(y))
    assert training.calls
    for op, call in (others.calls | training.calls).items():
        differentiable = op in training.calls
        leaves = tree_map_only(
            torch.Tensor, lambda x, d=differentiable: x.detach().requires_grad_(d and x.requires_grad), call
        )
        torch.library.opcheck(op, leaves)


@pytest.mark.parametrize("name", NAMES)
def test_compiles_as_one_graph(name):
    compiled = torch.compile(getattr(ops, name), backend="aot_eager", fullgraph=True)
    assert_matches(compiled, getattr(oracles, name), *Inputs("cpu").of_every_op()[name])


@pytest.mark.parametrize("name", NAMES)
def test_results_are_shaped_without_reading_values(name):
    args = Inputs("cpu").of_every_op()[name]
    with FakeTensorMode() as mode:
        fake = getattr(ops, name)(*tree_map_only(torch.Tensor, lambda x: mode.from_tensor(x), args))
    real = getattr(ops, name)(*args)
    assert [(x.shape, x.dtype) for x in tree_leaves(fake)] == [(x.shape, x.dtype) for x in tree_leaves(real)]


@pytest.mark.parametrize(
    ("name", "index", "spoil", "message"),
    [
        ("rms_norm", 1, lambda x: x[1:], r"weight_D has shape \(23,\), but D = 24"),
        ("rms_norm", 0, lambda x: x.double(), "float64 is not supported"),
        ("add_rms_norm", 1, lambda x: x.half(), "mix torch.float32 and torch.float16"),
        ("add_rms_norm", 1, lambda x: x.to("meta"), "residual_TD is on meta"),
        ("qk_norm_rope", 2, lambda x: x.float(), "positions_T must hold integers"),
        ("qk_norm_rope", 3, lambda x: x.bfloat16(), "cos_PJ must be torch.float32"),
        ("swiglu", 1, lambda x: x[0], "up_TF needs 2 dimensions"),
        ("route", 1, lambda _: 7, "top_k is 7; it must be from 1 to the 6 experts"),
        ("group_route", 1, lambda x: x.bfloat16(), "bias_E must be torch.float32"),
        ("group_route", 2, lambda _: 5, "cannot pick 5 of the 4 experts"),
        ("group_route", 3, lambda _: 6, "6 experts do not make 6 equal groups of two or more"),
        ("group_route", 4, lambda _: 4, "cannot keep 4 of 3 groups"),
        ("moe", 1, lambda x: x[:, 2:], "width 8 need twice that many gate_up rows, not 14"),
        ("moe", 4, lambda x: x.int(), "experts_TS must be torch.int64"),
        ("grouped_linear", 2, lambda x: x[:, :1], "experts_TS has shape"),
        ("attention", 0, lambda x: x[:, :3], "2 key heads do not divide 3 query heads"),
        ("attention", 3, lambda x: x.long(), "cu_q must be torch.int32"),
        ("rms_norm", 0, lambda x: x.tolist(), "must be a tensor, not list"),
        ("grouped_linear", 2, lambda x: x.numpy(), "experts_TS must be a tensor, not ndarray"),
        ("linear", 2, lambda x: x[1:], "bias_O has shape"),
    ],
)
def test_bad_arguments_are_named(name, index, spoil, message):
    args = list(Inputs("cpu").of_every_op()[name])
    args[index] = spoil(args[index])
    with pytest.raises(InputError, match=message):
        getattr(ops, name)(*args)


def test_tables_wider_than_half_a_head_are_refused():
    with pytest.raises(InputError, match="tables have width 5"):
        ops.qk_norm_rope(*Inputs("cpu").rope(2, 1, 8, pairs=5))


def test_a_cpu_call_imports_neither_triton_nor_the_compiler():
    code = (
        "import sys, torch; from canvasanneal import ops; ops.rms_norm(torch.ones(2, 4), torch.ones(4), 0.1);"
        "sys.exit(sorted({'triton', 'torch._dynamo'} & set(sys.modules)) or None)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)

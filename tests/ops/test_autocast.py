"""Under autocast an op gives the bits of a plain call on arguments that were cast by hand."""

import itertools
from functools import partial

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves

from canvasanneal import ops
from canvasanneal.errors import InputError
from canvasanneal.ops.backends import use_backend
from canvasanneal.ops.sampling import head_draw
from tests.kernels.sanitizer import DEVICE
from tests.ops.inputs import Inputs

# For each float argument, in order: autocast's dtype (l), the widest of those so marked (w), or fp32 (f).
RULES = {
    "linear": "lllll",
    "grouped_linear": "ll",
    "moe": "lllf",
    "attention": "lll",
    "block_attention": "lll",
    "int8_linear": "llll",
    "int8_grouped_linear": "l",
    "int8_moe": "lf",
    "linear_logprobs": "lll",
    "linear_draw": "ll",
    "head_draw": "ll",
    "rms_norm": "ww",
    "add_rms_norm": "www",
    "qk_norm_rope": "wwff",
    "swiglu": "ww",
    "route": "w",
    "group_route": "wf",
    "token_logprobs": "w",
    "unmask_topk": "w",
    "quantize": "w",
}


def call_of(name, device):
    """The op as a function of its float arguments alone, and those arguments in fp32."""
    make = Inputs(device)
    every, ids = make.of_every_op(), torch.arange(5, device=device)
    every["linear"] += (ops.Update(make.normal(5, 3), make.normal(7, 3), 0.3),)
    for plain, weights in ("linear", 1), ("grouped_linear", 1), ("moe", 2):
        x, *rest = every[plain]
        every[f"int8_{plain}"] = x, *map(ops.quantize, rest[:weights]), *rest[weights:]
    every |= {
        "linear_logprobs": (*every["linear"][:2], ids, every["linear"][2], 0.7),
        "linear_draw": (*every["linear"][:2], ids, 0.7),
        "head_draw": (*every["linear"][:2], ids),
        "token_logprobs": (make.normal(5, 7), ids),
        "unmask_topk": (make.normal(1, 5, 7), ids[None] % 2, 2),
        "quantize": (make.normal(5, 24),),
    }
    op = {
        "head_draw": partial(head_draw, mask_id=0, temperature=1.0),
        "unmask_topk": partial(ops.unmask_topk, mask_id=0),
    }.get(name) or getattr(ops, name)
    args = [part for arg in every[name] for part in (arg if isinstance(arg, ops.Update) else [arg])]
    places = [i for i, arg in enumerate(args) if torch.is_tensor(arg) and arg.is_floating_point()]

    def call(*floats):
        full = [floats[places.index(i)] if i in places else arg for i, arg in enumerate(args)]
        return op(*full[:3], ops.Update(*full[3:])) if name in ("linear", "int8_linear") else op(*full)

    return call, [args[i] for i in places]


def mixed(floats, half, first):
    dtypes = itertools.cycle((half, torch.float32) if first else (torch.float32, half))
    return [x.detach().to(next(dtypes)).requires_grad_(x.requires_grad) for x in floats]


def cast_by_hand(name, floats, half):
    rules = list(zip(RULES[name], floats, strict=True))
    widest = half if all(x.dtype == half for rule, x in rules if rule == "w") else torch.float32
    return [x.to({"l": half, "w": widest, "f": torch.float32}[rule]) for rule, x in rules]


def with_gradients(result, floats):
    outputs = tree_leaves(result)
    losses = [y.float().sin().sum() for y in outputs if y.requires_grad]
    trained = [x for x in floats if x.requires_grad]
    return outputs, losses and torch.autograd.grad(losses, trained)


def test_every_public_op_has_a_rule():
    no_float_arguments = {
        "Draws",
        "Quantized",
        "Update",
        "attention_backend",
        "block_attention_backend",
        "dequantize",
    }
    assert set(ops.__all__) - no_float_arguments <= set(RULES)


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize(
    ("backend", "half"),
    [("reference", torch.bfloat16), ("native", torch.bfloat16), ("triton", torch.float16)],
    ids=str,
)
def test_mixed_dtypes_are_cast_forward_and_backward(name, backend, half):
    device = DEVICE if backend == "triton" else "cpu"
    call, given = call_of(name, device)
    for first in (True,) if backend == "triton" else (True, False):
        floats = mixed(given, half, first)
        with use_backend(backend):
            want = with_gradients(call(*cast_by_hand(name, floats, half)), floats)
            with torch.autocast(device, half):  # left on for the backward pass, which it must not change
                got = with_gradients(call(*floats), floats)
        tolerance = {"rtol": 0, "atol": 0} if device == "cpu" else {}  # a GPU's atomic sums have no order
        torch.testing.assert_close(got, want, **tolerance)


@pytest.mark.parametrize("name", ["linear", "moe", "qk_norm_rope", "linear_logprobs"])
def test_a_compiled_op_notices_autocast(name):
    torch.compiler.reset()
    call, floats = call_of(name, "cpu")
    compiled = torch.compile(call, backend="aot_eager", fullgraph=True)
    for enabled in (False, True):
        floats = mixed(floats, torch.bfloat16, False) if enabled else floats
        with torch.autocast("cpu", enabled=enabled):
            got, want = compiled(*floats), call(*floats)
        torch.testing.assert_close(with_gradients(got, floats), with_gradients(want, floats), rtol=0, atol=0)


def test_an_op_follows_the_autocast_of_its_own_device():
    x, weight = torch.ones(2, 3), torch.ones(4, 3)
    previous = torch.is_autocast_enabled("cuda")
    torch.set_autocast_enabled("cuda", True)  # as the context does, which would want a GPU
    try:
        assert ops.linear(x, weight).dtype == torch.float32
        with pytest.raises(InputError, match="mix"):
            ops.linear(x.half(), weight)
        with FakeTensorMode():
            x, weight = torch.empty(2, 3, device="cuda"), torch.empty(1, 4, 3, device="cuda")
            experts = torch.empty(2, 1, dtype=torch.int64, device="cuda")
            assert ops.grouped_linear(x, weight, experts).dtype == torch.get_autocast_dtype("cuda")
    finally:
        torch.set_autocast_enabled("cuda", previous)


def test_bad_arguments_are_still_named():
    with torch.autocast("cpu"):
        with pytest.raises(InputError, match="float64"):
            ops.rms_norm(torch.ones(2, 3), torch.ones(3).double(), 0.1)
        with pytest.raises(InputError, match="must be a tensor, not list"):
            ops.linear([[1.0]], torch.ones(1, 1))

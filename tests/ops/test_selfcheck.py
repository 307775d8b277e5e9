import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from canvasanneal.errors import RunError
from canvasanneal.ops.backends import implementation, use_backend
from canvasanneal.ops.selfcheck import Projection, Widths, check_kernels
from tests.kernels.sanitizer import DEVICE, INTERPRETED, poisoned_memory, sanitized_launches

CPU = torch.device("cpu")
TINY = Widths(
    hidden=32,
    vocabulary=300,
    heads=4,
    head_width=16,
    rotations=((16, True), (8, False)),
    projections=(Projection(16, 32, True, 16),),
    mlp_widths=(16,),
    experts=4,
    top_k=2,
    expert_width=16,
    groupings=(None, (2, 1)),
    queries=2,
)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_sound_kernels_pass(dtype):
    with torch.no_grad():
        check_kernels(torch.device(DEVICE), dtype, quantize="int8")


@pytest.mark.skipif(not INTERPRETED, reason="watches Triton's interpreter")
def test_every_triton_kernel_is_checked(monkeypatch):
    from triton.runtime.interpreter import InterpretedFunction

    launched, run = set(), InterpretedFunction.run

    def recorded(self, *args, **kwargs):
        launched.add(self.fn.__name__)
        return run(self, *args, **kwargs)

    monkeypatch.setattr(InterpretedFunction, "run", recorded)
    with use_backend("triton"), poisoned_memory(), sanitized_launches():
        check_kernels(
            CPU, torch.float16, replace(TINY, vocabulary=4200), "int8"
        )  # two spans, the last ragged
    source = "".join(path.read_text("utf-8") for path in (Path(__file__).parents[2] / "kernels").glob("*.py"))
    assert launched == set(re.findall(r"^def (\w+_kernel)\(", source, re.MULTILINE))


def drop_last_row(y):
    y[-1] = 0


def poison_one_element(y):
    y.view(-1)[7] = torch.nan


def shift_one_index(y):
    y.view(-1)[0] ^= 1


@pytest.mark.parametrize(
    ("module", "function", "output", "fault", "named"),
    [
        ("moe", "moe", None, drop_last_row, r"moe, few tokens \(output 0\)"),
        ("moe", "moe_saving", 0, drop_last_row, r"moe, few tokens \(training output 0\)"),
        ("moe", "moe_backward", 2, poison_one_element, r"moe, few tokens \(gradient 2\)"),
        ("norm", "rms_norm_backward", 1, lambda y: y.mul_(1.1), r"rms_norm \(gradient 1\)"),
        ("route", "route", 0, lambda y: y.mul_(1.01), r"route \(output 0\)"),
        ("sampling", "draw", 0, shift_one_index, r"greedy draw \(output 0\)"),
    ],
)
def test_a_planted_fault_is_caught(monkeypatch, module, function, output, fault, named):
    with use_backend("native"):
        sound = getattr(implementation(module, CPU), function)

        def faulty(*args):
            result = sound(*args)
            fault(result if output is None else result[output])
            return result

        monkeypatch.setattr(implementation(module, CPU), function, faulty)
        with pytest.raises(
            RunError, match=f"the native kernel for {named} is wrong on cpu in torch.bfloat16"
        ):
            check_kernels(CPU, torch.bfloat16, TINY)

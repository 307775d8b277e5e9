"""At a model's widths, the self-check launches the kernels that the model's steps do, compiled alike."""

import inspect
from functools import partial
from unittest import mock

import pytest
import torch

from benches import step_cost
from canvasanneal.models.widths import widths_of
from canvasanneal.ops import logprobs, selfcheck

# Tuning holds each tile to the default's result, so a kernel need not be checked at every one.
OF_THE_TILE = {"BM", "BN", "BK", "num_warps", "num_stages", "maxnreg"}


def specialization(kernel, args, options):
    """What Triton compiles a launch for: constants, pointers' types, and what is 1 or a multiple of 16."""
    declared = inspect.signature(kernel.fn).parameters
    generic = getattr(kernel, "do_not_specialize", None) or kernel.kwargs.get("do_not_specialize") or ()

    def trait(name, value):
        if "constexpr" in str(declared[name].annotation) or value is None:
            return value
        if torch.is_tensor(value):
            return value.dtype, value.storage_offset() * value.itemsize % 16 == 0
        return (value == 1, value % 16 == 0) if isinstance(value, int) and name not in generic else "any"

    given = dict(zip(declared, args, strict=False)) | options
    return kernel.fn.__name__, *(
        (name, trait(name, given[name])) for name in given if name not in OF_THE_TILE
    )


def launches(model, step, run=step_cost.denoise):
    """The specializations of one step on the meta device, or of what `run` launches in its place."""
    seen = set()

    def launcher(_, kernel):
        return lambda *args, **options: seen.add(specialization(kernel, args, options))

    with (
        mock.patch.object(step_cost._Counting, "launcher", launcher),
        mock.patch.object(step_cost, "denoise", run),
    ):
        step_cost.count_step(model, step)
    return seen


def forward_only(case, device, dtype):
    """Stands in for a comparison, since meta tensors have no values."""
    _, op, args = case
    with torch.no_grad():
        op(*(selfcheck._moved(x, device, upcast=False) for x in args))
    return ()


@pytest.mark.parametrize("name", step_cost.CASES)
def test_every_kernel_of_a_real_step_is_checked(name, monkeypatch):
    monkeypatch.setattr(selfcheck, "_compare", forward_only)
    monkeypatch.setattr(logprobs, "check_values", lambda *_: None)
    config, options, step = step_cost.CASES[name]
    model = step_cost.meta_model(config | {"num_hidden_layers": 3}, **options)

    def checked(widths):
        check = partial(selfcheck.check_kernels, model.device, model.dtype, widths, model.quantize)
        return launches(model, step, lambda *_: check())

    needed = launches(model, step)
    assert needed - checked(widths_of(model)) == set()
    assert needed - checked(selfcheck.Widths())

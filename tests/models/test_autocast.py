import pytest
import torch

import canvasanneal as ca
from canvasanneal.models.layers import GroupRouter
from canvasanneal.ops.backends import use_backend
from tests.kernels.sanitizer import INTERPRETED
from tests.models.checkpoints import MASK, random_ids
from tests.models.test_lora import adapted

[IDS] = random_ids(12)
READ = torch.arange(4, 12)


def relative_error(got, want):
    return ((got - want).norm() / want.norm()).item()


def scores_and_gradient(model):
    logprobs = model([IDS.index_fill(0, READ, MASK)], [READ], IDS[READ])
    gradients = torch.autograd.grad(logprobs.sum(), [x for x in model.parameters() if x.requires_grad])
    return logprobs.detach(), torch.cat([x.flatten() for x in gradients])


@pytest.mark.parametrize(
    ("family", "lora", "quantize"),
    [
        ("llada-moe", False, None),
        ("llada-moe", True, "int8"),
        ("dream", True, None),
        ("llada2", True, None),
        ("modernbert", True, None),
    ],
)
def test_a_model_trains_under_autocast(checkpoint, family, lora, quantize):
    model = checkpoint(family).load(quantize=quantize)
    model = adapted(model) if lora else model.requires_grad_()
    model.checkpoint_activations = True
    want = scores_and_gradient(model)
    with torch.autocast("cpu", torch.float16):  # bf16's rounding would choose other experts
        got = scores_and_gradient(model)
        assert model.logits(IDS).dtype == torch.float16
    for ours, exact, bound in zip(got, want, (0.01, 0.1) if quantize else (0.002, 0.02), strict=True):
        assert ours.dtype == torch.float32 and 0 < relative_error(ours, exact) < bound


@pytest.mark.skipif(not INTERPRETED, reason="the model is on a CPU")
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_the_fused_path_of_a_gpu_runs_under_autocast(checkpoint, quantize):
    model = checkpoint("llada-moe").load(quantize=quantize)
    with torch.no_grad(), torch.autocast("cpu", torch.float16):
        want = model.logits(IDS[:4])
        with use_backend("triton"):
            assert relative_error(model.logits(IDS[:4]).float(), want.float()) < (0.05 if quantize else 0.005)


def test_a_grouped_router_stays_in_fp32(checkpoint):
    router = next(part for part in checkpoint("llada2").load().modules() if isinstance(part, GroupRouter))
    x = torch.randn(9, 64, generator=torch.Generator().manual_seed(0))
    with torch.autocast("cpu"):
        got = router(x)
    torch.testing.assert_close(got, router(x), rtol=0, atol=0)


@pytest.mark.parametrize(("family", "cache"), [("llada", "dual"), ("sdar", None)])
def test_the_sampler_keeps_the_models_dtype(checkpoint, family, cache):
    model, settings = checkpoint(family).load(), {"length": 8, "steps": 4, "block_length": 4, "cache": cache}
    with torch.autocast("cpu"):
        got = ca.sample(model, [IDS], **settings)
    assert torch.equal(got.logprobs, ca.sample(model, [IDS], **settings).logprobs)

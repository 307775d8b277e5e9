"""Models in int8, against the same arithmetic simulated in transformers."""

import copy
import shutil
from contextlib import ExitStack
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

import canvasanneal as ca
from canvasanneal.errors import InputError
from canvasanneal.models import shards
from canvasanneal.models.config import ModelConfig
from canvasanneal.models.layers import Experts
from canvasanneal.models.loading import load_skeleton
from canvasanneal.models.lora import lora_parameters
from canvasanneal.models.quantization import quantize_policy
from canvasanneal.models.saving import save_adapter, save_model
from canvasanneal.ops.backends import use_backend
from canvasanneal.ops.reference.quantize import quantize as quantized
from tests.kernels.sanitizer import INTERPRETED
from tests.models.checkpoints import (
    AUTOREGRESSIVE,
    BLOCK_FAMILIES,
    EOS,
    FAMILIES,
    random_ids,
    reference_logits,
)
from tests.models.test_lora import ExpertList, adapted
from tests.ops.test_int8 import rotated
from tests.ops.test_step_registration import Recorder

IDS = random_ids(24)[0]
ALL = FAMILIES + BLOCK_FAMILIES + AUTOREGRESSIVE


def to_levels(x):
    x = rotated(x.double())
    step = x.abs().amax(-1, keepdim=True) / 127
    return (x / step).round() * step


def rounded_linear(module, x):
    levels, scales = quantized(module.weight)  # in fp64, a few weights would tip to the next level
    y = (to_levels(x) @ (levels.double() * scales[:, None]).T).float()
    return y if module.bias is None else y + module.bias


def simulated(source):
    """The transformers model, with both sides of each projection and expert rotated and rounded."""
    model = copy.deepcopy(source.reference)
    for layer in model.model.layers:
        if hasattr(layer.mlp, "experts"):
            layer.mlp.experts = ExpertList(layer.mlp.experts)
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear) and name.endswith("_proj"):
            module.forward = partial(rounded_linear, module)
    return model


def distance(got, expected):
    """Of the median row. A few rows differ more, where a value tips to the next level or another expert."""
    return ((got - expected).norm(dim=-1) / expected.norm(dim=-1)).median()


def routes(model, ids):
    chosen = []
    with ExitStack() as hooks:
        for module in (module for module in model.modules() if isinstance(module, Experts)):
            hooks.push(module.register_forward_pre_hook(lambda _, args: chosen.append(args[2].sort().values)))
        model.logits(ids)
    return [experts.tolist() for experts in chosen]


@pytest.mark.parametrize("family", ALL)
@torch.no_grad()
def test_each_family_is_the_simulated_arithmetic(checkpoint, family):
    source = checkpoint(family)
    model = source.load(quantize="int8")

    def logits(of):
        """Of many short texts, since a value that tips reaches its whole text. The mask's are left out."""
        return torch.cat([of(ids)[:, :EOS] for ids in random_ids(*[4] * 15)])

    expected = logits(partial(reference_logits, simulated(source), family))
    assert distance(logits(model.logits), expected) < 1e-4
    assert 1e-3 < distance(logits(source.logits), expected) < 0.1

    held = {name for name, weight in model.named_parameters() if weight.dtype == torch.int8}
    endings = "_proj.weight", ".gate_up", ".down"
    assert held == {name for name, _ in model.named_parameters() if name.endswith(endings)}
    skeleton = load_skeleton(source.folder, quantize="int8", convert=family in AUTOREGRESSIVE)
    layouts = [{n: (x.shape, x.dtype) for n, x in m.state_dict().items()} for m in (model, skeleton)]
    assert layouts[0] == layouts[1] and skeleton.quantize == model.quantize == "int8"


def test_the_int8_weights_depend_on_the_checkpoint_alone(checkpoint):
    source = checkpoint("llada2")
    loaded = source.load(quantize="int8")
    others = source.load(quantize="int8", dtype=torch.bfloat16), quantize_policy(source.load()).half()
    for other in others:
        assert other.dtype != torch.float32
        for name, tensor in loaded.state_dict().items():
            assert tensor.is_floating_point() or torch.equal(tensor, other.state_dict()[name]), name


@pytest.mark.parametrize("family", ["llada-moe", "dream", "llada2"])
@pytest.mark.parametrize("targets", ["attention", "all"])
def test_an_adapter_learns_through_the_base_and_fits_the_unquantised_one(
    checkpoint, tmp_path, family, targets
):
    source = checkpoint(family)
    model = adapted(source.load(quantize="int8"), targets)
    save_adapter(model, tmp_path / "adapter")
    exact = source.load(adapter=tmp_path / "adapter")
    live = model.logits(IDS)
    with torch.no_grad():  # the sampler's fused ops
        assert torch.equal(source.load(adapter=tmp_path / "adapter", quantize="int8").logits(IDS), live)
    assert distance(live, exact.logits(IDS)) < 0.1 < distance(live, source.logits(IDS))

    def gradients(policy, ids=IDS, recompute=False):
        policy.checkpoint_activations = recompute
        factors = [factor.requires_grad_() for factor in lora_parameters(policy).values()]
        loss = policy([ids], [torch.arange(len(ids))], ids).sum()
        return torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, factors)])

    # Where rounding sends a token to another expert, the gradient is rightly another.
    texts = [ids for ids in random_ids(*[4] * 8, seed=1) if routes(model, ids) == routes(exact, ids)]
    assert len(texts) >= 2
    for ids in texts:
        assert torch.cosine_similarity(gradients(model, ids), gradients(exact, ids), 0) > 0.95
    assert_close(gradients(model, recompute=True), gradients(model))

    save_model(model, tmp_path / "merged")
    save_model(exact, tmp_path / "expected")
    assert_close(
        *(load_file(tmp_path / name / shards.SINGLE) for name in ("merged", "expected")), rtol=0, atol=0
    )


@pytest.mark.parametrize("family", ["llada-moe", "sdar"])
def test_rollouts_are_on_policy(checkpoint, family):
    model = adapted(checkpoint(family).load(quantize="int8"), "attention")
    out = ca.sample(model, [IDS[:8]], length=8, steps=4, block_length=4, temperature=1.0, group_size=3)
    assert_close(
        ca.trajectory_logprobs(model, IDS[:8], out.tokens, out.commit_step), out.logprobs, atol=1e-4, rtol=0
    )


@pytest.mark.skipif(not INTERPRETED, reason="runs Triton on the CPU")
@pytest.mark.parametrize("quantize", [None, "int8"])
@torch.no_grad()
def test_a_rollout_on_triton_leaves_the_slot_sum_to_the_norm(checkpoint, quantize):
    model = checkpoint("llada2").load(quantize=quantize)
    expected = model.logits(IDS[:4])
    with use_backend("triton"), Recorder() as recorder:
        got = model.logits(IDS[:4])
    assert distance(got, expected) < 1e-4
    assert {op.__name__ for op in recorder.calls if "moe" in op.__name__} == {
        "int8_moe_slots.default" if quantize else "moe_slots.default"
    }


def test_saving_never_harms_or_mixes_up_the_unrounded_weights(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("dream").folder, tmp_path / "base")
    model = ca.load_model(folder, quantize="int8")
    with pytest.raises(InputError, match="holds the unrounded weights"):
        save_model(model, folder)
    for file in folder.glob("*.safetensors"):
        save_file({name: 2 * tensor for name, tensor in load_file(file).items()}, file)
    with pytest.raises(InputError, match="has changed since"):
        save_model(model, tmp_path / "merged")
    assert not (tmp_path / "merged" / "config.json").exists()


def test_what_cannot_be_quantised_is_refused(checkpoint):
    with pytest.raises(InputError, match="is a masked LM"):
        load_skeleton(checkpoint("modernbert").folder, quantize="int8")
    with pytest.raises(InputError, match="quantize is 'int4': use int8"):
        ca.load_model("nowhere", quantize="int4")
    with pytest.raises(InputError, match=r"model\.quantize is True"):
        ModelConfig(quantize=True)
    with pytest.raises(InputError, match="only once"):
        quantize_policy(checkpoint("dream").load(quantize="int8"))

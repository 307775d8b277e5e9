"""add_lora, save_adapter and save_model, as a user's own training loop calls them."""

import copy
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import canvasanneal as ca
from canvasanneal.errors import InputError, RunError
from canvasanneal.models import shards
from tests.models.checkpoints import random_ids, reference_logits

[IDS] = random_ids(12)


def trained(model, **settings):
    assert ca.add_lora(model, rank=4, **settings) is model
    take_step(model, 1e-2)
    return model


def take_step(model, rate):
    ca.one_step_logprobs(model, IDS[:8], IDS[None, 8:]).sum().backward()
    torch.optim.Adam([x for x in model.parameters() if x.requires_grad], rate, maximize=True).step()
    model.zero_grad()


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("family", "quantize"), [("llada-moe", None), ("llada-moe", "int8"), ("sdar", None), ("modernbert", None)]
)
def test_a_step_is_sampled_from_and_saved(checkpoint, tmp_path, family, quantize, dtype):
    def sampled(model):
        return ca.sample(model, [IDS], length=4, steps=2, block_length=4, temperature=1.0).logprobs

    source, loading = checkpoint(family), {"dtype": dtype, "quantize": quantize}
    model = trained(source.load(**loading), targets="all")
    before = sampled(model)
    take_step(model, 1e-2)
    live = copy.deepcopy(model.state_dict())
    ca.save_adapter(model, tmp_path / "adapter")
    ca.save_model(model, tmp_path / "model", dtype=torch.float32)
    assert_close(model.state_dict(), live, rtol=0, atol=0)
    assert not torch.equal(sampled(model), before)
    assert torch.equal(sampled(model), sampled(source.load(adapter=tmp_path / "adapter", **loading)))
    if dtype == torch.float32:
        exact = source.load(adapter=tmp_path / "adapter")
        assert_close(ca.load_model(tmp_path / "model").logits(IDS), exact.logits(IDS), atol=1e-3, rtol=0)


def test_a_bf16_model_keeps_small_steps_and_merges_as_peft_does(checkpoint, tmp_path):
    source = checkpoint("dream")
    model = trained(source.load(dtype=torch.bfloat16))
    before = {name: x.detach().clone() for name, x in model.named_parameters() if x.requires_grad}
    take_step(model, 1e-6)
    assert all((model.get_parameter(name) != x).float().mean() > 0.9 for name, x in before.items())

    with torch.autocast("cpu"):  # which must not reach the merge
        ca.save_adapter(model, tmp_path / "adapter")
        ca.save_model(model, tmp_path / "model", dtype=torch.float32)
    base = copy.deepcopy(source.reference)
    for weight in base.parameters():
        weight.data = weight.data.bfloat16().float()
    theirs = peft.PeftModel.from_pretrained(base, tmp_path / "adapter").merge_and_unload()
    merged = ca.load_model(tmp_path / "model").logits(IDS)
    assert_close(merged, reference_logits(theirs, "dream", IDS), atol=1e-4, rtol=0)
    ca.save_model(model, tmp_path / "rounded")
    exact, rounded = (load_file(tmp_path / name / shards.SINGLE) for name in ("model", "rounded"))
    assert_close(rounded, {name: x.bfloat16() for name, x in exact.items()}, rtol=0, atol=0)


@pytest.mark.parametrize("save", [ca.save_adapter, ca.save_model])
def test_a_save_replaces_only_the_models_own_files(checkpoint, tmp_path, monkeypatch, save):
    def fill_disk(*_, **__):
        raise OSError("No space left on device")

    model, other = (trained(checkpoint("llada").load(), seed=seed) for seed in (0, 1))
    folder, fresh = tmp_path / "used", tmp_path / "fresh"
    folder.mkdir()
    (folder / "notes.txt").write_text("mine")
    save(model, folder)
    take_step(model, 1e-2)
    save(model, folder)
    save(model, fresh)
    latest = contents(fresh) | {"notes.txt": b"mine"}
    assert contents(folder) == latest

    with pytest.raises(InputError, match="already exists"):
        save(other, folder)
    with monkeypatch.context() as patch, pytest.raises(RunError, match="is intact"):
        patch.setattr(shards, "save_file", fill_disk)
        save(other, folder, overwrite=True)
    assert contents(folder) == latest

    save(other, folder, overwrite=True)
    assert contents(folder).keys() == latest.keys() and contents(folder) != latest
    with pytest.raises(InputError, match="already exists"):
        save(model, folder)


def test_a_base_model_is_not_saved_over(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("llada").folder, tmp_path / "base")
    before = contents(folder)
    with pytest.raises(InputError, match="already exists"):
        ca.save_model(trained(ca.load_model(folder)), folder)
    assert contents(folder) == before


def test_misuse_is_named(checkpoint, tmp_path, caplog):
    model, file = checkpoint("llada").load(), tmp_path / "file"
    file.touch()
    for call, message in (
        (lambda: ca.save_adapter(model, tmp_path / "new"), "no adapter"),
        (lambda: ca.save_model(model, file), "is a file"),
        (lambda: ca.save_model(model, tmp_path / "new", dtype=torch.int8), "int8 is not supported"),
        (lambda: ca.save_model(torch.nn.DataParallel(model), tmp_path / "new"), "not a DataParallel"),
        (lambda: ca.add_lora(model, rank=0), "rank is 0"),
        (lambda: ca.add_lora(model, rank=2.5), "rank is 2.5"),
        (lambda: ca.add_lora(model, targets=["q_proj"]), "choose from attention, dense, all"),
        (lambda: ca.add_lora(ca.add_lora(model, 2), 2), "already has an adapter"),
    ):
        with pytest.raises(InputError, match=message):
            call()
    assert list(tmp_path.iterdir()) == [file]
    model.norm.requires_grad_()
    ca.save_adapter(model, tmp_path)
    assert "norm.weight is trainable but no part of the adapter" in caplog.text

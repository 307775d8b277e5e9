"""Checkpoints and results that were made by the families' own model code."""

import json

import pytest
import torch
from safetensors.torch import load_file

import canvasanneal as ca


@pytest.fixture(scope="module", params=["llada-moe", "llada", "dream"])
def golden(request, shared):
    folder = shared / "golden" / request.param
    cases = json.loads((folder / "cases.json").read_text())
    return ca.load_model(folder), cases, load_file(folder / "cases.safetensors")


def test_special_tokens(golden):
    model, cases, _ = golden
    assert (model.mask_id, model.eos_id) == (cases["mask_token_id"], cases["eos_token_id"])


def test_logits(golden):
    model, cases, data = golden
    for name in (case["name"] for case in cases["forward"]):
        logits = model.logits(data[f"{name}.input_ids"])
        torch.testing.assert_close(logits, data[f"{name}.logits"], atol=cases["atol"], rtol=0)


def test_logprobs_alone_and_packed(golden):
    model, cases, data = golden
    names = [case["name"] for case in cases["logprobs"]]
    for batch in [*([name] for name in names), names]:
        pairs = [(data[f"{name}.prompt_ids"], data[f"{name}.completion_ids"]) for name in batch]
        logprobs = model(
            [torch.cat([prompt, torch.full_like(answer, model.mask_id)]) for prompt, answer in pairs],
            [len(prompt) + torch.arange(len(answer)) for prompt, answer in pairs],
            torch.cat([answer for _, answer in pairs]),
        )
        expected = torch.cat([data[f"{name}.logprobs"] for name in batch])
        torch.testing.assert_close(logprobs, expected, atol=cases["atol"], rtol=0)


@pytest.mark.parametrize("ragged", [False, True])
def test_generation(golden, ragged):
    model, cases, data = golden
    for case in cases["generate"] + cases["prefill"]:
        name, length = case["name"], case["gen_length"]
        blank = torch.full((length,), model.mask_id)
        prefix = data.get(f"{name}.prefix_ids", blank[:0])
        prompts, canvases = [data[f"{name}.prompt_ids"]], [torch.cat([prefix, blank[len(prefix) :]])]
        if ragged:
            prompts, canvases = [torch.arange(60), *prompts, torch.arange(2)], [blank, *canvases, blank]
        out = ca.sample(
            model,
            prompts,
            length=length,
            steps=case["steps"],
            block_length=case["block_length"],
            canvases=canvases,
        )
        assert out.tokens[int(ragged)].tolist() == data[f"{name}.completion_ids"].tolist(), name
        assert out.commit_step[int(ragged)].tolist() == data[f"{name}.commit_step"].tolist(), name


@pytest.mark.parametrize("family", ["sdar", "llada2"])
def test_logits_of_block_models_alone_and_packed(shared, family):
    folder = shared / "golden" / family
    cases, data = json.loads((folder / "cases.json").read_text()), load_file(folder / "cases.safetensors")
    model = ca.load_model(folder, block_size=cases["block_size"])
    assert (model.mask_id, model.eos_id) == (cases["mask_token_id"], cases["eos_token_id"])
    sequences, expected = (
        [data[f"{c['name']}.{key}"] for c in cases["forward"]] for key in ("input_ids", "logits")
    )
    for ids, logits in zip(sequences, expected, strict=True):
        torch.testing.assert_close(model.logits(ids), logits, atol=cases["atol"], rtol=0)
    packed = model.predict(model.pack(sequences, [torch.arange(len(ids)) for ids in sequences]))
    torch.testing.assert_close(packed, torch.cat(expected), atol=cases["atol"], rtol=0)

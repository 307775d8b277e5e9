"""Runs on an int8 base, from the settings to what they leave on disk."""

import json

import pytest
import torch

from canvasanneal import load_model
from canvasanneal.errors import InputError
from tests.training.scenarios import LORA
from tests.training.support import assert_identical, before_step, rows, run, settings, terminated_at

INT8 = {"model": {"quantize": "int8"}, "steps": 3, "evaluate": False}


def test_a_run_learns_on_int8_weights_records_that_and_resumes_exactly(warm, tmp_path):
    whole, broken, held = tmp_path / "whole", tmp_path / "broken", set()

    def look(engine, _):
        with engine.whole_policy() as policy:
            held.update(weight.dtype for weight in policy.parameters())

    with before_step(look):
        run(warm, whole, LORA, INT8, merge=True)
    assert torch.int8 in held
    assert json.loads((whole / "summary.json").read_text())["quantize"] == "int8"
    assert rows(whole)[0]["kl"] == 0 < rows(whole)[-1]["kl"]

    ids = torch.arange(9)
    merged, adapted = load_model(whole / "model"), load_model(warm, adapter=whole / "adapter")
    torch.testing.assert_close(merged.logits(ids), adapted.logits(ids), rtol=1e-4, atol=1e-4)

    with terminated_at(2):
        run(warm, broken, LORA, INT8)
    run(warm, broken, LORA, INT8, resume=True)
    assert_identical(broken, whole)


def test_int8_needs_an_adapter_and_a_checkpoint(warm, tmp_path):
    with pytest.raises(InputError, match="set finetune lora"):
        settings(warm, tmp_path, INT8)
    with pytest.raises(InputError, match="needs a checkpoint"):
        settings(None, tmp_path, LORA, INT8)

"""Whole runs of `train` on a random LLaDA-MoE: at full size on a GPU, and an eighth as wide on a CPU."""

import shutil

import pytest
import torch

from benches.full_size import in_child, measure_training

RUNS = [("bf16", 1), ("int8", 1), *[("bf16", 2)] * (torch.cuda.device_count() > 1)]


@pytest.fixture(scope="module")
def divisor(device, effort):
    return 32 if effort == "smoke" else 1 if device.type == "cuda" else 8


@pytest.fixture(scope="module")
def model(tmp_path_factory, divisor):
    folder = tmp_path_factory.mktemp("llada-moe")
    try:
        in_child("--divisor", divisor, "--write", folder)
        yield folder
    finally:
        shutil.rmtree(folder)  # pytest would keep the 14 GiB


@pytest.mark.parametrize(("weights", "ranks"), RUNS)
def test_training(model, divisor, weights, ranks, tmp_path, report):
    row = measure_training(model, tmp_path / "run", weights, ranks)
    report(f"Training LLaDA-MoE at 1/{divisor} width, with LoRA", row)

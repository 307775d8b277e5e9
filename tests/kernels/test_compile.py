"""Every kernel, as its launcher launches it, compiles for each GPU and fits it."""

import functools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import triton

from tests.kernels.compiler import PRODUCT_KERNELS
from tests.kernels.gpus import GPUS

ROOT = Path(__file__).parents[2]


@functools.cache
def compiled(gpu):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["TRITON_DISABLE_LINE_INFO"] = "1"  # which nothing here reads
    command = [sys.executable, "-m", "tests.kernels.compiler", gpu, "--json"]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize("gpu", GPUS)
def test_kernels_fit_the_gpu(gpu):
    assert [row for row in compiled(gpu) if row["shared"] > GPUS[gpu].shared_bytes] == []
    assert [row for row in compiled(gpu) if row["spilled"]] == []


@pytest.mark.parametrize("gpu", ["a100", "h100"])
def test_every_kernel_is_compiled(gpu):
    sources = [path.read_text(encoding="utf-8") for path in (ROOT / "kernels").glob("*.py")]
    defined = [
        name for source in sources for name in re.findall(r"^def (\w+_kernel)\(", source, re.MULTILINE)
    ]
    assert sorted(defined) == sorted({row["kernel"] for row in compiled(gpu)})


@pytest.mark.parametrize("gpu", GPUS)
def test_products_use_the_right_instructions(gpu):
    products = [
        row for row in compiled(gpu) if row["kernel"] in ("_product_kernel", "_weight_gradient_kernel")
    ]
    assert products
    for row in products:
        tensor_cores = "wgmma" if gpu == "h100" else "mma"
        assert row["product"] == ("" if "fp32" in row["case"] else tensor_cores), row
        if row["case"] in ("moe", "moe, few tokens"):
            assert row["loads"] == ("tma" if gpu == "h100" else "pipelined"), row
        if row["case"] == "moe backward":
            assert row["loads"] in ("tma", "pipelined"), row


@pytest.mark.parametrize("gpu", ["a100", "rtx3090", "h100"])
def test_int8_products_are_on_int8_tensor_cores(gpu):
    kernels = "_product_kernel", "_int8_linear_kernel"
    rows = [row for row in compiled(gpu) if "int8" in row["case"] and row["kernel"] in kernels]
    assert {row["kernel"] for row in rows} == set(kernels)
    for row in rows:
        assert row["int8"] and row["product"] == ("wgmma" if gpu == "h100" else "mma"), row


@pytest.mark.parametrize("gpu", GPUS)
def test_product_loops_are_pipelined(gpu):
    """A loop loads ahead, and the tensor cores have other work while it waits for its products.

    On Hopper, Triton leaves only fp32 sums in flight, so in int8 that work is a second program's.
    """
    rows = [row for row in compiled(gpu) if row["kernel"] in PRODUCT_KERNELS]
    assert rows
    for row in rows:
        assert row["loads ahead"], row
        if row["product"] == "wgmma":
            assert row["resident"] >= 2 if row["int8"] else row["drains"] is False, row


@pytest.mark.parametrize("gpu", GPUS)
def test_two_programs_of_the_experts_share_a_multiprocessor(gpu):
    """One multiplies while the other finds its rows or stores its results."""
    rows = [row for row in compiled(gpu) if row["kernel"] == "_product_kernel" and "fp32" not in row["case"]]
    assert rows and [row for row in rows if row["resident"] < 2] == []


def test_the_swiglu_epilogue_is_short():
    """Instructions after the loop, for a thread's 64 results. Their arithmetic alone takes 544."""
    most = 680 if triton.__version__.startswith("3.6") else 650  # the older one spends more on addresses
    rows = [row for row in compiled("h100") if row["gated"] and row["case"] in ("moe", "moe, LLaDA2-mini")]
    assert len(rows) == 2 and [row for row in rows if row["epilogue"] > most] == []
    [gelu] = (row for row in compiled("h100") if row["case"] == "moe, DiffusionGemma")
    assert gelu["epilogue"] <= most + 2 * 64  # a square and a multiply-add more for each result


@pytest.mark.parametrize("gpu", ["a100", "rtx4090", "h100"])
def test_block_attention_is_pipelined_and_on_tensor_cores_except_in_fp32(gpu):
    rows = [r for r in compiled(gpu) if "block attention" in r["case"] and "bounds" not in r["kernel"]]
    assert rows
    for row in rows:
        assert row["product"] in (("",) if "fp32" in row["case"] else ("mma", "wgmma")), row
        assert row["loads"] == "pipelined", row


@pytest.mark.parametrize("gpu", ["a100", "rtx3090", "h100"])
def test_a_thread_rotates_only_its_share_of_a_row(gpu):
    """Its 16 values take six stages and a rounding. Triton may instead give every thread the whole row."""
    rows = [row for row in compiled(gpu) if row["kernel"] == "_quantize_kernel"]
    assert rows and [row for row in rows if row["additions"] > 2 * 16 * 7] == []
    assert [row for row in rows if row["barriers"] > 4] == []  # each stage through shared memory takes two

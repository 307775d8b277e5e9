"""How far each kernel is from its reference, at each model's widths: whole on a GPU, and divided on a CPU."""

from collections import defaultdict

import pytest
import torch

from benches.block_models import llada2_config, sdar_config
from benches.rollout_model import empty_policy, llada_moe_config
from canvasanneal.models.lora import attach
from canvasanneal.models.widths import widths_of
from canvasanneal.ops.selfcheck import compare_kernels

MODELS = {"LLaDA-MoE": llada_moe_config, "SDAR-4B": sdar_config, "LLaDA2-mini": llada2_config}


@pytest.mark.parametrize("model", MODELS)
def test_kernels_agree_with_their_references(model, device, effort, report):
    divisor = 32 if effort == "smoke" else 1 if device.type == "cuda" else 8
    skeleton, wrong = empty_policy(MODELS[model](divisor, layers=2), "meta"), []
    attach(skeleton, 128 // divisor, 1.0, lambda *_: True)  # LoRA everywhere
    for dtype in [torch.bfloat16, torch.float16, torch.float32][: None if effort == "full" else 1]:
        by_op = defaultdict(list)
        for result in compare_kernels(device, dtype, widths_of(skeleton), quantize="int8"):
            by_op[result.name.partition(" (")[0]].append(result)
        for op, results in by_op.items():
            failed = [result.name for result in results if not result.passed]
            row = {"Op": op, "dtype": dtype, "worst relative error": f"{max(r.error for r in results):.1e}"}
            report(f"Kernels against their references, {model}", row | {"wrong": ", ".join(failed)})
            wrong += failed
    assert not wrong

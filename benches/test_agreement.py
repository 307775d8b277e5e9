"""How far each kernel is from its reference: at LLaDA-MoE's sizes on a GPU, and at small ones on a CPU."""

from collections import defaultdict

import torch

from canvasanneal.ops.selfcheck import Widths, compare_kernels

LLADA_MOE = Widths(hidden=2048, experts=64, top_k=8, expert_width=1024, head_width=128, vocabulary=157_184)


def test_kernels_agree_with_their_references(device, effort, report):
    widths, wrong = LLADA_MOE if device.type == "cuda" and effort != "smoke" else Widths(), []
    for dtype in [torch.bfloat16, torch.float16, torch.float32][: None if effort == "full" else 1]:
        by_op = defaultdict(list)
        for result in compare_kernels(device, dtype, widths, quantize="int8"):
            by_op[result.name.partition(" (")[0]].append(result)
        for op, results in by_op.items():
            failed = [result.name for result in results if not result.passed]
            row = {"Op": op, "dtype": dtype, "worst relative error": f"{max(r.error for r in results):.1e}"}
            report("Kernels against their references", row | {"wrong": ", ".join(failed)})
            wrong += failed
    assert not wrong

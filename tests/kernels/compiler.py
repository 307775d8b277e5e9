"""Compiles, without a GPU, the kernels that the launchers launch, and reports what came out.

    python -m tests.kernels.compiler h100 [--json] [--only moe]

The launchers run on meta tensors against a driver that only names a target, so Triton specialises each kernel
as it would on that card. It needs a process in which TRITON_INTERPRET is not set.
"""

import argparse
import json
import re
import subprocess
import tempfile
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.kernels.launches import CASES


class Card(NamedTuple):
    capability: int
    shared_bytes: int  # the most that one program may use
    cases: tuple[str, ...] = tuple(CASES)


CARDS = {
    "h100": Card(90, 227 * 1024),
    "a100": Card(80, 163 * 1024),
    # Only the cases whose tiles differ on it, or come near its limit.
    "rtx4090": Card(89, 99 * 1024, ("moe", "moe, few tokens", "moe backward", "block attention")),
    "rtx3090": Card(86, 99 * 1024, tuple(name for name in CASES if name.startswith(("int8", "quantize")))),
}


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    ptx = kernel.asm["ptx"]

    def first_in_ptx(**patterns):
        return next((name for name, pattern in patterns.items() if re.search(pattern, ptx)), "")

    return {
        "kernel": kernel.name,
        "warps": kernel.metadata.num_warps,
        "shared": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "product": first_in_ptx(tf32=r"\.tf32", wgmma=r"wgmma\.mma_async", mma=r"mma\.sync"),
        "int8": bool(re.search(r"mma\S*\.s32\.s8\.s8", ptx)),
        "additions": len(re.findall(r"\b(?:add|sub)\.f32", ptx)),
        "loads": first_in_ptx(
            tma=r"cp\.async\.bulk\.tensor", pipelined=r"cp\.async\.c[ag]", vector=r"ld\.global\S*\.v4"
        ),
    }


def compile_cases(card, names):
    """Yields (case, compiled kernel) for every launch."""
    from canvasanneal.kernels import tiles

    target = GPUTarget("cuda", card.capability, 32)
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0
    )
    triton.runtime.driver.set_active(driver)
    properties = SimpleNamespace(major=card.capability // 10, shared_memory_per_block_optin=card.shared_bytes)
    with mock.patch("torch.cuda.get_device_properties", return_value=properties):
        family = tiles.card(torch.device("cuda"))
    run, compiled = triton.JITFunction.run, []

    def compile_only(self, *args, grid, warmup, **options):
        assert grid[0] < 2**31 and all(size < 2**16 for size in grid[1:]), f"{self}: grid {grid}"
        compiled.append(run(self, *args, grid=grid, warmup=True, **options))

    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(tiles, "card", return_value=family),
    ):
        for name in names:
            CASES[name]()
            yield from ((name, kernel) for kernel in compiled)
            compiled.clear()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("card", choices=CARDS)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--only", default="", help="cases whose name holds this text")
    args = parser.parse_args()
    card = CARDS[args.card]
    names = [name for name in card.cases if args.only in name]
    rows = [{"case": name, **describe(kernel)} for name, kernel in compile_cases(card, names)]
    if args.json:
        print(json.dumps(rows))
    else:
        for cells in [rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)]:
            print("|", " | ".join(map(str, cells)), "|")


if __name__ == "__main__":
    main()

"""Compiles, without a GPU, the kernels that the launchers launch, and reports what came out.

    python -m tests.kernels.compiler h100 [--json] [--only moe] [--every-tile]

The launchers run on meta tensors against a driver that only names a target, so Triton specialises each kernel
as it would on that GPU. It needs a process in which TRITON_INTERPRET is not set.
"""

import argparse
import functools
import json
import re
import subprocess
import tempfile
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from canvasanneal.kernels import tiles, tuning
from tests.kernels.gpus import GPUS
from tests.kernels.launches import CASES

CAPABILITIES = {"h100": 90, "a100": 80, "rtx4090": 89, "rtx3090": 86}
PRODUCT_KERNELS = "_product_kernel", "_int8_linear_kernel", "_weight_gradient_kernel", "_fp32_linear_kernel"
# The smaller GPUs take only the cases whose tiles differ on them, or come near their limit.
_ONLY = {
    "rtx4090": ("moe", "moe, few tokens", "moe backward", "block attention"),
    "rtx3090": (
        "int8 moe",
        "int8 moe, few tokens, saving",
        "int8 linear, LLaDA-MoE",
        "int8 linear, few tokens, ragged",
        "quantize",
    ),
}


def _dump(kernel, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def _resident(kernel, registers, gpu):
    """Programs that fit a multiprocessor. Registers come in eights, and CUDA keeps 1 KiB for a program."""
    by_registers = 2**16 // (triton.cdiv(registers, 8) * 8 * 32 * kernel.metadata.num_warps)
    return min(by_registers, (gpu.shared_bytes + 1024) // (kernel.metadata.shared + 1024))


def _loads_ahead(kernel):
    """Whether the first loop with a product copies operands asynchronously, by Triton's own IR."""
    loops = re.findall(r"^( +)\S+ = scf\.for(.*?)^\1}", kernel.asm["ttgir"], re.MULTILINE | re.DOTALL)
    bodies = [body for _, body in loops if re.search(r"tt\.dot|warp_group_dot", body)]
    return bool(bodies and re.search(r"async_(tma_)?copy_global_to_local", bodies[0]))


@functools.cache
def _hopper_loop(kernel):
    """Whether the loop around the first product waits for all products, and the instructions after it.

    This reads the machine code (SASS), since ptxas may add waits that Triton never asked for.
    """
    listing = re.findall(r"/\*([0-9a-f]+)\*/ +(?:@\S+ )?(\S[^;]*);", _dump(kernel, "-sass"))
    code = {int(address, 16): text.strip() for address, text in listing if not text.startswith("NOP")}
    product = min(at for at, text in code.items() if text.startswith("HGMMA"))
    # After the last exit come only the retries of waits, which jump back but are no loops.
    end = max(at for at, text in code.items() if text == "EXIT")
    jumps = [(int(text.split()[-1], 16), at) for at, text in code.items() if text.startswith("BRA")]
    loops = [(top, bottom) for top, bottom in jumps if top <= product < bottom < end]
    if not loops:
        return {}
    top, bottom = loops[0]
    return {
        "drains": any(
            top <= at <= bottom and text.endswith("DEPBAR.LE gsb0, 0x0") for at, text in code.items()
        ),
        "epilogue": sum(at > bottom for at in code),
    }


def describe(kernel, gpu):
    usage, ptx = _dump(kernel, "--dump-resource-usage"), kernel.asm["ptx"]
    registers = int(re.search(r"REG:(\d+)", usage)[1])

    def first_in_ptx(**patterns):
        return next((name for name, pattern in patterns.items() if re.search(pattern, ptx)), "")

    row = {
        "kernel": kernel.name,
        "warps": kernel.metadata.num_warps,
        "shared": kernel.metadata.shared,
        "registers": registers,
        "resident": _resident(kernel, registers, gpu),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "product": first_in_ptx(tf32=r"\.tf32", wgmma=r"wgmma\.mma_async", mma=r"mma\.sync"),
        "int8": bool(re.search(r"mma\S*\.s32\.s8\.s8", ptx)),
        "additions": len(re.findall(r"\b(?:add|sub|fma\.rn)\.f32", ptx)),
        "barriers": len(re.findall(r"\bbar(?:rier)?\.sync", ptx)),
        "gated": kernel.name == "_product_kernel" and "ex2" in ptx,
        "loads": first_in_ptx(
            tma=r"cp\.async\.bulk\.tensor", pipelined=r"cp\.async\.c[ag]", vector=r"ld\.global\S*\.v4"
        ),
        "loads ahead": _loads_ahead(kernel),
        "drains": None,
        "epilogue": None,
    }
    is_read = kernel.name in PRODUCT_KERNELS and row["product"] == "wgmma" and not row["int8"]  # it is slow
    return row | _hopper_loop(kernel) if is_read else row


def _try_each(kernel, sizes, candidates, launch, *_):
    for tile in candidates[1:]:
        launch(tile)
    return candidates[0]


def compile_cases(name, cases, every_tile=False):
    """Yields (case, compiled kernel) for every launch on the GPU of that name."""
    target = GPUTarget("cuda", CAPABILITIES[name], 32)
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0
    )
    triton.runtime.driver.set_active(driver)
    run, compiled = triton.JITFunction.run, []

    def compile_only(self, *args, grid, warmup, **options):
        assert grid[0] < 2**31 and all(size < 2**16 for size in grid[1:]), f"{self}: grid {grid}"
        compiled.append(run(self, *args, grid=grid, warmup=True, **options))

    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(tiles, "card", return_value=GPUS[name]),
        mock.patch.object(tuning, "_choose", _try_each) if every_tile else nullcontext(),
    ):
        for case in cases:
            CASES[case]()
            yield from ((case, kernel) for kernel in dict.fromkeys(compiled))
            compiled.clear()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("gpu", choices=GPUS)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--only", default="", help="cases whose name holds this text")
    parser.add_argument("--every-tile", action="store_true", help="also the tiles that tuning would try")
    args = parser.parse_args()
    cases = [case for case in _ONLY.get(args.gpu, CASES) if args.only in case]
    kernels = compile_cases(args.gpu, cases, args.every_tile)
    rows = [{"case": case, **describe(kernel, GPUS[args.gpu])} for case, kernel in kernels]
    if args.json:
        print(json.dumps(rows))
    else:
        for cells in [rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)]:
            print("|", " | ".join(map(str, cells)), "|")


if __name__ == "__main__":
    main()

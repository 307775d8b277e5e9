"""Packed flash attention on a GPU, from the flash-attn package or from PyTorch.

T queries, U keys, H heads, G key heads, K head width.
"""

import functools
import inspect
from importlib.util import find_spec

import torch
from torch import Tensor
from torch.nn.functional import pad

from canvasanneal.errors import InputError

_MAX_WIDTH = 256


def serves(device: torch.device, dtype: torch.dtype) -> bool:
    """Flash kernels need half precision and an Ampere or later GPU."""
    return (
        device.type == "cuda"
        and dtype != torch.float32
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )


@functools.cache
def provider() -> str:
    # FlashAttention-4 installs a package of the same name without this compiled module.
    return "flash-attn" if find_spec("flash_attn_2_cuda") else "torch-flash"


def attention(
    q_THK: Tensor, k_UGK: Tensor, v_UGK: Tensor, cu_q: Tensor, cu_k: Tensor, max_q: int, max_k: int
) -> Tensor:
    width = q_THK.shape[2]
    if width > _MAX_WIDTH:
        raise InputError(
            f"attention: flash kernels take heads up to {_MAX_WIDTH} wide, not {width}; use float32"
        )
    # Told that max_q is 1, the kernel assumes that every sequence has a query. Some have none.
    lengths = cu_q.contiguous(), cu_k.contiguous(), max(max_q, 2), max_k
    run = _from_package if provider() == "flash-attn" else _from_torch
    out_THK = run(_aligned(q_THK), _aligned(k_UGK), _aligned(v_UGK), lengths, width**-0.5)
    return out_THK[..., :width].contiguous() if width % 8 else out_THK


def _aligned(x: Tensor) -> Tensor:
    """The kernels read 8 lanes at a time. Zero lanes change no score."""
    if x.shape[2] % 8:
        return pad(x, (0, -x.shape[2] % 8)).contiguous()
    usable = (
        not torch.compiler.is_compiling()  # which cannot read an offset
        and x.stride(2) == 1
        and x.stride(0) % 8 == x.stride(1) % 8 == x.storage_offset() % 8 == 0
    )
    return x if usable else x.clone(memory_format=torch.contiguous_format)


def _from_package(q_THK: Tensor, k_UGK: Tensor, v_UGK: Tensor, lengths: tuple, scale: float) -> Tensor:
    from flash_attn import flash_attn_varlen_func

    return flash_attn_varlen_func(q_THK, k_UGK, v_UGK, *lengths, softmax_scale=scale, causal=False)


def _from_torch(q_THK: Tensor, k_UGK: Tensor, v_UGK: Tensor, lengths: tuple, scale: float) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn  # imports the compiler, which takes seconds

    options: dict = {"scale": scale}
    # The kernel takes fewer key heads than query heads. From 2.12 on, torch wants to be told so.
    if q_THK.shape[1] != k_UGK.shape[1] and "enable_gqa" in inspect.signature(varlen_attn).parameters:
        options["enable_gqa"] = True
    out_THK = varlen_attn(q_THK, k_UGK, v_UGK, *lengths, **options)
    assert isinstance(out_THK, Tensor)
    return out_THK

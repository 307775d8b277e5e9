"""Fixtures that run a test once on each back end, and on each build of the CPU kernels."""

import pytest
import torch

from canvasanneal.ops.backends import use_backend
from canvasanneal.ops.native.library import supported_isas, use_isa

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
KERNELS = ["triton", "portable", "avx2", "avx512", "avx512_bf16"]


@pytest.fixture(params=["reference", *KERNELS])
def device(request):
    name = request.param
    if name in ("reference", "triton"):
        with use_backend(name):
            yield "cuda" if name == "triton" and torch.cuda.is_available() else "cpu"
    elif name in supported_isas():
        with use_backend("native"), use_isa(name):
            yield "cpu"
    else:
        pytest.skip(f"this processor has no {name}")


def only(*names):
    return pytest.mark.parametrize("device", names, indirect=True)


def for_tiles(*sizes):
    """A case for `parametrize` that the reference and fp16 leave out: they run at the test's other sizes."""
    return pytest.param(*sizes, marks=pytest.mark.for_tiles)


def normal(*shape, seed=0, scale=3.0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * scale


def integers(high, *shape, seed=0):
    return torch.randint(high, shape, generator=torch.Generator().manual_seed(seed))


def far_apart_rows(values_RV, device):
    """The values, with the last row beyond element 2^31. The pages in between are never touched."""
    rows, vocab = values_RV.shape
    stride = 2**31 // (rows - 1) + 1
    storage = torch.empty((rows - 1) * stride + vocab, dtype=values_RV.dtype, device=device)
    return storage.as_strided((rows, vocab), (stride, 1)).copy_(values_RV)

"""A build of the C++ kernels that is older than its checkout."""

import ctypes
import shutil
from pathlib import Path

import pytest

from canvasanneal.errors import InputError
from canvasanneal.ops.native.library import check_build


def test_a_build_of_other_sources_is_refused(tmp_path):
    built = ctypes.CDLL(pytest.importorskip("canvasanneal._native").__file__)
    check_build(built, tmp_path)  # a wheel has no sources beside it
    shutil.copytree(Path(__file__).parents[2] / "csrc", tmp_path / "csrc")
    check_build(built, tmp_path)
    with pytest.raises(InputError, match="rebuild them with `pip install -e"):
        check_build(ctypes.CDLL(None), tmp_path)  # as a build from before the checksum
    with (tmp_path / "csrc/simd.h").open("a") as header:
        header.write("\n")
    with pytest.raises(InputError, match="built from other sources"):
        check_build(built, tmp_path)

import gc
import os
import signal
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from tests.grading import builtin_rewards_in_process

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when a kernel is defined
os.environ.setdefault("CANVASANNEAL_TUNE", "0")  # on a GPU it would compile five tiles for each toy's shape

GPU_FOLDERS = ("ops", "kernels", "sampling", "examples", "benches")
# These make hundreds of tiny runs. The other tests, those of whole commands and every rank keep the workers.
MANY_RUNS = ("training", "evaluation", "test_reproduce.py", "test_study.py")
# A worker takes a whole file, so these go first, and no worker is left with one while the other idles.
LONGEST = ("test_compile.py", "test_learning.py", "test_manual.py", "test_ranks.py")


def pytest_configure():
    gc.set_threshold(20_000)  # the default of 700 spends a tenth of the suite's time on collecting


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in LONGEST)


def pytest_collection_finish():
    gc.freeze()  # the modules and the tests live to the end, so no collection needs to visit them


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Hides any GPU from the other folders, whose tests expect fp32 on a CPU and start several ranks."""
    has_many_runs = item.path.name in MANY_RUNS or item.path.parent.name in MANY_RUNS
    with (
        pytest.MonkeyPatch.context() as patch,
        builtin_rewards_in_process() if has_many_runs else nullcontext(),
    ):
        if torch.cuda.is_available() and item.path.parent.name not in GPU_FOLDERS:
            patch.setattr(torch.cuda, "is_available", lambda: False)
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
        return (yield)


@pytest.fixture(scope="session")
def shared():
    """Golden checkpoints and public data sets, which are kept outside the repository."""
    folder = Path(os.environ.get("CANVASANNEAL_SHARED", Path(__file__).parents[2] / "shared"))
    if not folder.is_dir():
        pytest.skip("no reference data: set CANVASANNEAL_SHARED to a folder with golden/ and data/")
    return folder


@pytest.fixture
def interruptible():
    """A suite started as a background job ignores SIGINT, and so would its children."""
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, usual)

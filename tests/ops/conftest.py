from dataclasses import replace

import pytest
import torch

from tests.ops.vocabulary import device

__all__ = ["device"]


@pytest.fixture(scope="session", autouse=True)
def _without_unread_overflow_checks():
    """Triton's interpreter repeats each integer operation in 64 bits, and outside debug mode never looks."""
    from triton.runtime.interpreter import interpreter_builder as builder

    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)


def pytest_configure(config):
    config.addinivalue_line("markers", "for_tiles: sizes that only the kernels run, in fp32 and bf16")


def pytest_collection_modifyitems(items):
    """The reference has no tiles, and fp16 has those of bf16, so both leave out the sizes `for_tiles`."""

    def is_redundant(item):
        return item.get_closest_marker("for_tiles") and any(
            value in ("reference", torch.float16) for value in item.callspec.params.values()
        )

    items[:] = [item for item in items if not is_redundant(item)]

"""Idle threads must not spin for long, unless the user has chosen how they wait."""

import importlib
import os
from unittest.mock import patch

import pytest

import canvasanneal


@pytest.mark.parametrize(
    ("chosen", "spins"),
    [({}, "10000"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "active"}, None)],
)
def test_importing_the_package_shortens_the_spin(chosen, spins):
    with patch.dict(os.environ, chosen, clear=True):
        importlib.reload(canvasanneal)
        assert os.environ.get("GOMP_SPINCOUNT") == spins

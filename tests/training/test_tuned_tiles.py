"""A run records the tiles that tuning chose, and goes on with them."""

import json

from canvasanneal import train
from canvasanneal.kernels import tile_record
from tests.training.support import command, run


def test_a_resumed_run_is_offered_its_recorded_tiles(warm, tmp_path, monkeypatch):
    first, later = [64, 128, 64, 4, 4, False], [128, 256, 64, 8, 4, True]
    monkeypatch.setattr(tile_record, "offered", {})
    monkeypatch.setattr(tile_record, "in_use", {"a product": tuple(first)})
    assert run(warm, tmp_path, {"evaluate": False}, steps=1)["tiles"] == {"a product": first}

    monkeypatch.setattr(tile_record, "offered", {})
    monkeypatch.setattr(tile_record, "in_use", {"a product": tuple(later), "another": tuple(later)})
    command(train, f"--output {tmp_path} --resume --steps 2")
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["tiles"] == {"a product": first, "another": later}

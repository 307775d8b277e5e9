"""Tuning on first use, with a stand-in clock: its choice, its checks, its cache and what ranks share."""

import json
import logging
from collections import defaultdict
from itertools import count
from unittest import mock

import pytest
import torch
import triton
from triton.runtime import OutOfResources

from canvasanneal import ops
from canvasanneal.errors import InputError, RunError
from canvasanneal.kernels import tile_record, tiles, tuning
from canvasanneal.kernels.tiles import Tile
from canvasanneal.ops.backends import use_backend
from tests.kernels.gpus import GPUS
from tests.kernels.sanitizer import DEVICE, HALF, INTERPRETED, poisoned_memory, sanitized_launches
from tests.ops import oracles
from tests.ops.inputs import Inputs
from tests.ops.oracles import assert_matches

DEFAULT, SLOW, QUICK, QUICKEST = CANDIDATES = [Tile(m, 64, 64, 4, 3) for m in (16, 32, 64, 128)]
RIGHT = torch.linspace(1, 2, 40, dtype=torch.bfloat16)


class Kernel:
    """Writes the same result with every tile, but for the `faults` that it is given."""

    def __init__(self, monkeypatch):
        self.milliseconds = {DEFAULT: 1.0, SLOW: 2.0, QUICK: 0.8, QUICKEST: 0.5}
        self.faults, self.launched, self.timed, self.result = {}, [], [], RIGHT
        monkeypatch.setattr(tuning, "_milliseconds", self.clock)

    def clock(self, launch):
        launch()
        self.timed.append(self.launched[-1])
        return self.milliseconds[self.launched[-1]]

    def __call__(self, kind="toy", same_bits=True, sizes="few rows"):
        """The tile that wrote the result."""
        self.launched, self.timed, self.out = [], [], torch.full_like(RIGHT, torch.nan)

        def launch(tile):
            self.launched.append(tile)
            self.faults.get(tile, lambda out: out.copy_(self.result))(self.out)

        tuning.launch_tuned(kind, sizes, CANDIDATES, launch, [self.out], same_bits)
        return self.launched[-1]


def new_process():
    tile_record.in_use.clear()
    tile_record.offered.clear()
    tuning._wrong.clear()


@pytest.fixture(autouse=True)
def tuning_on(monkeypatch, tmp_path):
    monkeypatch.delenv("CANVASANNEAL_TUNE", raising=False)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(tuning, "_can_time", lambda device: True)
    monkeypatch.setattr(tile_record, "in_use", {})
    monkeypatch.setattr(tile_record, "offered", {})
    monkeypatch.setattr(tuning, "_wrong", defaultdict(set))
    if DEVICE == "cpu":
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)


@pytest.fixture
def kernel(monkeypatch):
    return Kernel(monkeypatch)


def raising(error):
    return mock.Mock(side_effect=error)


def one_wrong(out):
    out.copy_(RIGHT)[-1] += 0.5


def rounded_otherwise(out):
    out.copy_(RIGHT)[3] += 2**-7


def test_the_fastest_tile_is_chosen_once_for_each_kind(kernel):
    assert kernel() == QUICKEST and kernel.timed == CANDIDATES and torch.equal(kernel.out, RIGHT)
    kernel.milliseconds[SLOW] = 0.1
    assert kernel() == QUICKEST and kernel.launched == [QUICKEST]
    assert kernel("other widths") == kernel(sizes="many rows") == SLOW


def test_a_gain_that_may_be_noise_leaves_the_default(kernel):
    kernel.milliseconds |= {QUICK: 0.99, QUICKEST: 0.98}
    assert kernel() == DEFAULT


@pytest.mark.parametrize("same_bits", [True, False])
@pytest.mark.parametrize(
    "fault",
    [one_wrong, lambda out: out[1:].copy_(RIGHT[1:]), lambda out: out.copy_(RIGHT)[0].fill_(torch.nan)],
    ids=["wrong", "unwritten", "nan"],
)
def test_a_tile_with_another_result_is_left_out(kernel, caplog, monkeypatch, fault, same_bits):
    monkeypatch.setattr(tuning, "_PIECE", 16)
    kernel.faults[QUICKEST] = fault
    assert kernel(same_bits=same_bits) == QUICK and torch.equal(kernel.out, RIGHT)
    assert f"{QUICKEST} disagrees with the default" in caplog.text


def test_a_tile_that_was_wrong_once_stays_out_where_the_inputs_hide_its_fault(kernel):
    kernel.faults[QUICKEST] = one_wrong
    kernel()
    kernel.faults.clear()
    assert (kernel(sizes="many rows"), kernel("other widths")) == (QUICK, QUICKEST)


def test_other_rounding_passes_only_where_it_is_allowed(kernel, caplog):
    kernel.faults[QUICKEST] = rounded_otherwise
    assert (kernel("product"), kernel("attention", same_bits=False)) == (QUICK, QUICKEST)
    assert not caplog.text


@pytest.mark.parametrize("faulty", [[DEFAULT], [DEFAULT, SLOW]])
def test_a_default_that_most_tiles_do_not_bear_out_is_an_error(kernel, faulty):
    kernel.faults = dict.fromkeys(faulty, one_wrong)
    with pytest.raises(RunError, match=r"too few tiles give the default tile's result for .*toy"):
        kernel()


@pytest.mark.parametrize("error", [OutOfResources(2, 1, "shared memory"), RuntimeError("a pass failed")])
def test_a_tile_that_cannot_run_is_left_out_but_the_default_must_run(kernel, error):
    kernel.faults[QUICKEST] = raising(error)
    assert kernel() == QUICK
    kernel.faults[DEFAULT] = raising(error)
    with pytest.raises(type(error)):
        kernel("other widths")


def test_without_memory_to_spare_the_default_serves_and_is_not_cached(kernel, caplog):
    with mock.patch.object(tuning, "_milliseconds", raising(torch.OutOfMemoryError())):
        assert kernel() == DEFAULT and torch.equal(kernel.out, RIGHT) and "no memory" in caplog.text
    new_process()
    assert kernel() == QUICKEST


def test_tuning_waits_for_a_launch_outside_a_capture_whose_result_can_tell_tiles_apart(kernel):
    with mock.patch.object(torch.cuda, "is_current_stream_capturing", return_value=True):
        assert kernel() == DEFAULT and kernel.launched == [DEFAULT]
    for kernel.result in RIGHT * 0, RIGHT * torch.nan:
        assert kernel() == DEFAULT and not kernel.timed
    kernel.result = RIGHT
    assert kernel() == QUICKEST
    with mock.patch.object(torch.cuda, "is_current_stream_capturing", return_value=True):
        assert kernel() == QUICKEST


def test_tuning_can_be_turned_off(kernel, monkeypatch):
    kernel()
    monkeypatch.setenv("CANVASANNEAL_TUNE", "0")
    assert kernel() == DEFAULT and kernel.launched == [DEFAULT]
    monkeypatch.setenv("CANVASANNEAL_TUNE", "no")
    with pytest.raises(InputError, match="CANVASANNEAL_TUNE is 'no'"):
        kernel()


def test_a_cached_tile_is_checked_again_but_not_timed(kernel):
    kernel()
    new_process()
    assert kernel() == QUICKEST and not kernel.timed
    new_process()
    kernel.faults[QUICKEST] = one_wrong
    assert kernel() == QUICK


@pytest.mark.parametrize("change", [{"name": "another"}, {"multiprocessors": 42}, {}], ids=str)
def test_another_gpu_or_triton_is_tuned_afresh(kernel, monkeypatch, change):
    kernel()
    kernel.milliseconds[SLOW] = 0.1
    gpu = tiles.card(RIGHT.device)._replace(**change)
    monkeypatch.setattr(tiles, "card", lambda device: gpu)
    if not change:
        monkeypatch.setattr(triton, "__version__", "99.0")
    assert kernel() == SLOW


@pytest.mark.parametrize("damage", [b"", b"[128, 6", b"\xff\x00\xfe", b"{}", b"7", b"[8, 8, 8, 1, 1, false]"])
def test_a_damaged_cache_costs_only_time_and_is_mended(kernel, tmp_path, damage):
    kernel()
    (entry,) = tmp_path.rglob("*.json")
    entry.write_bytes(damage)
    new_process()
    assert kernel() == QUICKEST and kernel.timed
    new_process()
    assert kernel() == QUICKEST and not kernel.timed


def test_an_unwritable_cache_costs_only_time(kernel, tmp_path):
    (tmp_path / "cache").write_text("a file, in which even root can make no folder")
    with pytest.warns(UserWarning, match="cannot be cached"):
        assert kernel() == QUICKEST
    assert kernel() == QUICKEST and not kernel.timed


def test_ranks_that_tune_at_once_follow_the_first_to_finish(kernel, monkeypatch):
    def clock(launch):
        monkeypatch.setattr(tuning, "_milliseconds", kernel.clock)
        other_rank = Kernel(mock.Mock())
        other_rank.milliseconds[QUICK] = 0.1
        with (
            mock.patch.object(tuning, "_milliseconds", other_rank.clock),
            mock.patch.object(tile_record, "in_use", {}),
        ):
            assert other_rank() == QUICK
        return kernel.clock(launch)

    monkeypatch.setattr(tuning, "_milliseconds", clock)
    assert kernel() == QUICK and kernel.timed == CANDIDATES


def test_ranks_on_other_machines_take_up_a_tile_unless_they_use_one_already(kernel, monkeypatch, tmp_path):
    kernel("shared"), kernel("both")
    leader = tile_record.known()
    new_process()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "other machine"))
    kernel.milliseconds[SLOW] = 0.1
    kernel("both"), kernel("own")
    record = tile_record.share([leader, tile_record.known()])
    by_kind = {key.split("; ")[2]: Tile(*fields) for key, fields in record.items()}
    assert by_kind == {"shared": QUICKEST, "both": QUICKEST, "own": SLOW}
    assert kernel("shared") == QUICKEST and not kernel.timed
    assert kernel("both") == SLOW  # its graphs hold that one


def test_a_resumed_run_takes_its_own_tiles_over_the_cache_and_those_in_use(kernel, monkeypatch, tmp_path):
    kernel(), kernel("not needed again")
    record = json.loads(json.dumps(tile_record.known()))
    new_process()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "other machine"))
    kernel.milliseconds[SLOW] = 0.1
    assert kernel() == SLOW  # as in the check before a run
    tile_record.restore(record)
    assert kernel() == QUICKEST and not kernel.timed
    assert tile_record.known() == record


@pytest.fixture
def make(monkeypatch, caplog):
    """Inputs for real kernels. Afterwards, tuning must have found no fault with any tile."""
    if INTERPRETED:
        monkeypatch.setattr(tiles, "card", lambda device: GPUS["h100"])
        ticks = count()  # the last tile is the fastest
        monkeypatch.setattr(tuning, "_milliseconds", lambda launch: 0.5 ** next(ticks))
    with use_backend("triton"), poisoned_memory(), sanitized_launches(), caplog.at_level(logging.INFO):
        yield Inputs(DEVICE, HALF)
    assert tile_record.in_use and not caplog.get_records("call")


@torch.no_grad()
def test_every_triton_tile_of_an_int8_projection(make):
    x, weight = make.normal(130, 256), ops.quantize(make.normal(260, 256))
    got = ops.int8_linear(x, weight)
    with use_backend("reference"):
        assert torch.equal(got, ops.int8_linear(x, weight))


def test_every_triton_tile_of_block_attention(make):
    q, k, v = (make.normal(*shape, 128, grad=False) for shape in ((33, 4), (100, 1), (100, 1)))
    starts = torch.arange(33, dtype=torch.int32, device=DEVICE)
    spans = torch.stack([starts, starts + 67], 1)[:, None]
    assert_matches(ops.block_attention, oracles.block_attention, q, k, v, spans)


def test_every_triton_tile_of_the_experts_and_their_gradients(make):
    experts = torch.tensor([0] * 129 + [1], device=DEVICE)[:, None]
    assert_matches(ops.moe, oracles.moe, *make.moe(experts, 2, 64, 128))
    kinds = [key.split("; ")[2].partition(",")[0] for key in tile_record.in_use]
    assert sorted(set(kinds)) == ["gated saving product", "product", "transposed product", "weight gradient"]

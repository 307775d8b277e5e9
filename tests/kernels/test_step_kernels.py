"""The Triton step kernels at every GPU's tiles, tile edges, batches and large offsets."""

import pytest
import torch

from canvasanneal import ops
from canvasanneal.kernels import align, norm, rope, tiles
from canvasanneal.ops.backends import use_backend
from tests.kernels.gpus import KINDS, use_tiles
from tests.kernels.sanitizer import DEVICE, HALF, poisoned_memory, sanitized_launches
from tests.ops import oracles
from tests.ops.inputs import Inputs
from tests.ops.oracles import assert_matches

needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")


@pytest.fixture
def make():
    with use_backend("triton"), poisoned_memory(), sanitized_launches():
        yield Inputs(DEVICE, HALF)


@pytest.fixture(params=KINDS)
def gpu(request, monkeypatch):
    use_tiles(monkeypatch, request.param)


def routing(counts, make):
    """One slot a token, shuffled, with `counts[e]` of them at expert e."""
    experts = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    return experts[torch.randperm(len(experts), generator=make.generator), None].to(DEVICE)


@pytest.mark.parametrize(("slots", "experts"), [(0, 3), (1, 1), (257, 5), (1000, 64), (300, 130)])
def test_align_is_a_stable_sort(make, monkeypatch, slots, experts):
    monkeypatch.setattr(align, "_PROGRAMS", 7)  # so that a program takes several blocks
    chosen = torch.randint(experts, (slots, 1), generator=make.generator)
    groups = align.align(chosen.to(DEVICE), experts)
    assert groups.slots_R.tolist() == sorted(range(slots), key=lambda slot: chosen[slot].item())
    assert groups.starts.tolist() == [(chosen < expert).sum() for expert in range(experts + 1)]


def test_align_with_more_programs_than_a_block_of_counts(make):
    chosen = torch.randint(512, (100, 1), generator=make.generator)
    assert align.align(chosen.to(DEVICE), 512).slots_R.tolist() == chosen[:, 0].argsort(stable=True).tolist()


@pytest.mark.parametrize("m", [64, 128])
def test_moe_at_the_edges_of_a_tile(make, gpu, m):
    counts = [0, m - 1, m, 0, m + 1, 1]
    args = make.moe(routing(counts, make), len(counts), 256, 128)
    assert tiles.product_tiles(args[1], sum(counts))[0].m == m
    assert_matches(ops.moe, oracles.moe, *args)


def test_the_grid_covers_the_worst_split(make, gpu):
    args = make.moe(routing([129, 129, 129], make), 3, 32, 16, train=False)
    assert_matches(ops.moe, oracles.moe, *args)


def test_weights_that_start_at_an_odd_address(make, gpu):
    x, gate_up, down, weights, experts = make.moe(routing([70, 9], make), 2, 128, 64, train=False)
    gate_up, down = (torch.cat([w.new_zeros(1), w.flatten()])[1:].view_as(w) for w in (gate_up, down))
    assert_matches(ops.moe, oracles.moe, x, gate_up, down, weights, experts)


def test_swiglu_keeps_its_digits_where_the_sigmoid_is_tiny(make):
    gate = torch.linspace(-60, 20, 321, device=DEVICE)[None]
    expected = torch.nn.functional.silu(gate.double()).float()
    torch.testing.assert_close(ops.swiglu(gate, torch.ones_like(gate)), expected, rtol=1e-5, atol=0)


def test_an_unknown_expert_touches_no_foreign_memory(make):
    make.dtype = torch.float16  # for which the tolerance is set
    *floats, experts = make.moe(torch.tensor([[0], [3], [-1], [7], [2]], device=DEVICE), 3, 16, 8)
    y = ops.moe(*floats, experts)
    y.backward(torch.ones_like(y))
    expected = oracles.moe(*(x.float() for x in floats), experts.clamp(0, 2))
    torch.testing.assert_close(y[[0, 4]].float(), expected[[0, 4]], atol=1e-2, rtol=1e-2)


def test_a_position_outside_the_tables_gives_nan(make):
    x, weight, positions, *rest = make.rope(3, 2, 8)
    positions[0], positions[2] = -1, 50
    assert ops.qk_norm_rope(x, weight, positions, *rest).isnan().all(2).all(1).tolist() == [True, False, True]


def test_programs_that_take_several_tiles_of_rows(make, monkeypatch):
    for module in norm, rope:
        monkeypatch.setattr(module, "MAX_PARTIALS", 2)
    assert_matches(ops.rms_norm, oracles.rms_norm, make.normal(23, 500), make.normal(500), 1e-5)
    assert_matches(ops.qk_norm_rope, oracles.qk_norm_rope, *make.rope(23, 4, 128))


@torch.no_grad()
def test_a_token_does_not_depend_on_its_batch(make, gpu):
    x, gate_up, down, _, _ = make.moe(make.experts(140, 2, 4), 4, 128, 64)
    weight = make.normal(128)
    _, head_weight, positions, *tables = make.rope(140, 2, 64)

    def layer(rows):
        normed, _ = ops.add_rms_norm(x[rows], x[rows], weight, 1e-5)
        turned = ops.qk_norm_rope(normed.view(-1, 2, 64), head_weight, positions[rows], *tables).flatten(1)
        return ops.moe(ops.swiglu(turned, normed), gate_up, down, *ops.route(turned[:, :4], 2))

    whole = layer(slice(None))  # takes the tile for many rows; the parts take the one for few
    for rows in slice(77, 78), slice(3, 40):
        assert torch.equal(layer(rows), whole[rows])


def test_rows_more_than_2_to_the_31_elements_apart():
    make, stride = Inputs(DEVICE, HALF), 2**30 + 64
    x = torch.empty(2 * stride + 16, dtype=make.dtype, device=DEVICE).as_strided((3, 16), (stride, 1))
    x.copy_(make.normal(3, 16, grad=False))  # the pages between are never touched
    _, *rest = make.rope(3, 2, 8)
    with use_backend("triton"):
        assert torch.equal(ops.swiglu(x, x), ops.swiglu(x.contiguous(), x.contiguous()))
        heads = x.unflatten(1, (2, 8))
        assert torch.equal(ops.qk_norm_rope(heads, *rest), ops.qk_norm_rope(heads.contiguous(), *rest))


@needs_gpu
@torch.no_grad()
def test_moe_with_more_than_2_to_the_31_slot_elements():
    make, copies = Inputs(DEVICE, HALF), 1400
    x, gate_up, down, weights, experts = make.moe(make.experts(100, 8, 8), 8, 2048, 128)
    y = ops.moe(x.repeat(copies, 1), gate_up, down, weights.repeat(copies, 1), experts.repeat(copies, 1))
    assert (y.view(copies, 100, -1) == ops.moe(x, gate_up, down, weights, experts)).all()


@needs_gpu
@torch.no_grad()
def test_a_captured_graph_follows_new_routing_and_weights():
    make = Inputs(DEVICE, HALF)
    x, gate_up, down, _, _ = make.moe(make.experts(300, 2, 4), 4, 256, 128)

    def layer():
        return ops.moe(x, gate_up, down, *ops.route(x[:, :4], 2))

    layer()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = layer()
    x.neg_(), down.mul_(2), graph.replay()
    assert torch.equal(captured, layer())


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_kernels_run_on_the_gpu_that_holds_their_arguments():
    for name, args in Inputs("cuda:1", HALF).of_every_op().items():
        assert_matches(getattr(ops, name), getattr(oracles, name), *args)

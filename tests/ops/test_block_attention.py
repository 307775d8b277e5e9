"""`block_attention` on every back end, against a float64 oracle with a dense mask."""

import random
from contextlib import nullcontext
from itertools import pairwise

import pytest
import torch

from benches.block_layouts import sampler_step, training_pass
from canvasanneal import ops
from canvasanneal.errors import InputError
from canvasanneal.kernels import block_attention as kernels
from canvasanneal.ops.backends import use_backend
from canvasanneal.ops.native import library
from tests.kernels.gpus import use_tiles
from tests.kernels.sanitizer import DEVICE, HALF, poisoned_memory, sanitized_launches
from tests.ops import oracles
from tests.ops.inputs import Inputs

ISAS = [f"native {isa}" for isa in library.supported_isas()]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def only(*backends):
    return pytest.mark.parametrize("make", backends, indirect=True)


@pytest.fixture(params=["reference", *ISAS, "triton"])
def make(request):
    backend, _, isa = request.param.partition(" ")
    chosen = library.use_isa(isa) if isa else nullcontext()
    with use_backend(backend), chosen, poisoned_memory(), sanitized_launches():
        yield Inputs(DEVICE if backend == "triton" else "cpu")


def scattered(queries, keys, slots):
    """Ranges in any order, unrelated to the neighbours': some touch, and some are empty or reversed."""
    rng, spans = random.Random(queries), []
    for _ in range(queries):
        ranges = rng.sample(list(pairwise(sorted(rng.choices(range(keys + 1), k=2 * slots)))), slots)
        spans.append([pair[::-1] if rng.random() < 0.2 else pair for pair in ranges])
    return torch.tensor(spans, dtype=torch.int32), keys


def arguments(make, layout, heads, key_heads, width, dtype=torch.float32):
    """Strided inputs, with NaN in each key and value that no query sees."""
    spans, keys = layout
    make.dtype = dtype
    q = make.normal(len(spans), heads + 1, width, grad=False)[:, 1:]
    k, v = (
        make.normal(keys, 2 * key_heads, width, grad=False),
        make.normal(key_heads, keys, width, grad=False),
    )
    k, v, key = k[:, ::2], v.transpose(0, 1), torch.arange(keys)
    unseen = ~((spans[..., :1] <= key) & (key < spans[..., 1:])).flatten(0, 1).any(0)
    k[unseen] = v[unseen] = torch.nan
    return q.requires_grad_(), k.requires_grad_(), v.requires_grad_(), spans.to(make.device)


def check(*args):
    oracles.assert_matches(ops.block_attention, oracles.block_attention, *args)


def results(q, k, v, spans):
    out = ops.block_attention(q, k, v, spans)
    return out, *torch.autograd.grad(out, (q, k, v), q.detach())


@every_dtype
def test_a_step_reads_a_cache_with_gaps(make, dtype):
    spans, keys = sampler_step(rows=3, block=4, prompt=33, filled=9, room=20, group=2)
    spans[4:8, 1, 1] -= torch.arange(4).flip(0)  # a causal row
    spans[-1] = 0  # padding
    check(*arguments(make, (spans, keys), 4, 2, 32, dtype))


@only("reference", ISAS[-1], "triton")
@pytest.mark.parametrize("dtype", [torch.float32, HALF], ids=str)
def test_the_widest_heads_at_a_scale_of_one(make, dtype):
    q, *rest = arguments(make, scattered(9, 35, 2), 2, 1, 512, dtype)
    oracles.assert_matches(
        lambda *args: ops.block_attention(*args, scale=1),
        lambda q, *args: oracles.block_attention(q * 512**0.5, *args),
        *(q / 16, *rest),
    )


@every_dtype
def test_a_training_pass(make, dtype):
    check(*arguments(make, training_pass(sequences=2, block=4, prefix=6, length=8), 3, 1, 24, dtype))


@only("reference", *ISAS)
@every_dtype
def test_sizes_either_side_of_a_panel_and_a_chunk(make, dtype):
    rng = random.Random(0)
    for queries in 2, 7, 8, 9, 23, 24, 25, 49, 129, 400:
        sharing, key_heads = rng.choice([(1, 2), (2, 1), (3, 3), (4, 2), (50, 1)][: 5 if queries < 10 else 4])
        layout = scattered(queries, rng.choice([31, 32, 33, 65, 130]), rng.choice([1, 2, 5, 11]))
        width = rng.choice([6, 16, 24, 34, 64, 128, 256])
        check(*arguments(make, layout, sharing * key_heads, key_heads, width, dtype))


@only("triton")
@pytest.mark.parametrize(
    ("gpu", "queries", "keys", "slots", "heads", "width"),
    [("h100", 43, 129, 2, 3, 128), ("a100", 65, 63, 1, 1, 64), ("rtx4090", 17, 33, 3, 2, 130)],
)
def test_sizes_either_side_of_a_full_tile(make, monkeypatch, gpu, queries, keys, slots, heads, width):
    use_tiles(monkeypatch, gpu)
    check(*arguments(make, scattered(queries, keys, slots), heads, 1, width, HALF))


@only("triton")
def test_a_key_tile_finds_its_rows_over_several_scans(make, monkeypatch):
    monkeypatch.setattr(kernels, "_SCAN", type(kernels._SCAN)(4))
    starts = torch.tensor([0, 40, 0, 0, 0, 40], dtype=torch.int32).repeat_interleave(8)
    check(*arguments(make, (torch.stack([starts, starts + 9], 1)[:, None], 50), 4, 1, 16))


@pytest.mark.parametrize(("queries", "keys", "slots"), [(0, 5, 2), (3, 0, 2), (3, 5, 0), (3, 5, 2)])
def test_no_keys_give_zeros_and_no_gradient(make, queries, keys, slots):
    spans = torch.tensor([99, -99], dtype=torch.int32).expand(queries, slots, 2)
    assert not any(x.any() for x in results(*arguments(make, (spans, keys), 2, 1, 16)))


def test_a_huge_score_of_a_neighbours_key_changes_nothing(make):
    spans = torch.tensor([[[0, 3]], [[3, 4]]], dtype=torch.int32)
    q, k, v, spans = arguments(make, (spans, 4), 1, 1, 16)
    with torch.no_grad():
        q[1], k[3], v[3] = 0, 1e4 * q[0], 0
    check(q, k, v, spans)


def test_inputs_with_no_unit_stride(make):
    args = arguments(make, scattered(5, 9, 2), 2, 1, 16)
    check(*(torch.stack([x, x], -1)[..., 0] for x in args))


@only("reference", *ISAS)
@pytest.mark.parametrize("span", [(-1, 2), (3, 10), (9, 2**31 - 1)])
def test_a_range_outside_the_keys_is_refused(make, span):
    q, k, v, spans = arguments(make, scattered(5, 9, 2), 2, 1, 16)
    spans[-1, -1] = torch.tensor(span)
    with pytest.raises(InputError, match="a range outside the 9 keys"):
        ops.block_attention(q, k, v, spans)


@only("triton")
def test_a_range_outside_the_keys_is_clipped(make):
    spans = torch.tensor([[[-(2**31), 2], [5, 2**31 - 1]], [[-7, -2], [9, 30]]], dtype=torch.int32)
    q, k, v, spans = arguments(make, (spans, 9), 2, 1, 16)
    assert all(map(torch.equal, results(q, k, v, spans), results(q, k, v, spans.clamp(0, 9))))


@pytest.mark.parametrize("backend", ["native", "triton"])
def test_keys_beyond_two_to_the_31_elements(backend):
    make = Inputs(DEVICE if backend == "triton" else "cpu")
    q, k, v, spans = arguments(make, (torch.tensor([[[1, 3]]], dtype=torch.int32), 3), 1, 1, 16, HALF)
    far = k.new_empty_strided(k.shape, (2**30, 16, 1)).copy_(k)  # only three of its pages are touched
    with use_backend(backend):
        assert all(map(torch.equal, results(q, far, v, spans), results(q, k, v, spans)))


@only(*ISAS)
@every_dtype
def test_a_query_has_the_same_bits_alone_and_wherever_its_keys_lie(make, dtype):
    q, k, v, spans = arguments(make, training_pass(3, 4, 40, 12), 9, 3, 64, dtype)
    together = ops.block_attention(q, k, v, spans)
    for t in range(0, len(q), 7):
        keys = torch.cat([torch.arange(start, end) for start, end in spans[t].tolist()])
        alone = ops.block_attention(q[t : t + 1], k[keys], v[keys], spans.new_tensor([[[0, len(keys)]]]))
        assert torch.equal(alone[0], together[t])
    # As in a KV cache, whose later text may lie first: each range is cut, and the two halves swap places.
    cut = len(k) // 2
    parts = torch.stack([spans.clamp(max=cut) + len(k) - cut, spans.clamp(min=cut) - cut], 2).flatten(1, 2)
    assert torch.equal(ops.block_attention(q, k.roll(-cut, 0), v.roll(-cut, 0), parts), together)


@only(*ISAS)
def test_gradients_have_the_same_bits_on_any_number_of_threads(make):
    args, before = arguments(make, training_pass(8, 4, 40, 12), 9, 3, 16), torch.get_num_threads()
    try:
        one, three = (torch.set_num_threads(threads) or results(*args) for threads in (1, 3))
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, one, three))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda q, k, v, s: (q, k, v, s.long()), "spans_TS2 must be torch.int32"),
        (lambda q, k, v, s: (q, k, v, s[1:]), "spans_TS2 has shape"),
        (lambda q, k, v, s: (q, k, v, s[..., :1]), "must hold starts and ends"),
        (lambda q, k, v, s: (q, k, v[1:], s), "v_UGK has shape"),
        (lambda q, k, v, s: (q, k.half(), v, s), "mix torch.float32 and torch.float16"),
        (lambda q, k, v, s: (q[:, :3], k, v, s), "2 key heads do not divide 3 query heads"),
        (lambda q, k, v, s: (q, k[:, :0], v[:, :0], s), "0 key heads do not divide"),
        (lambda q, k, v, s: (*(x.repeat(1, 1, 33) for x in (q, k, v)), s), "from 1 to 512, not 528"),
        (lambda *arguments: (*arguments, 0.0), "scale must be a positive number"),
    ],
)
def test_bad_arguments_are_named(spoil, message):
    with pytest.raises(InputError, match=message):
        ops.block_attention(*spoil(*arguments(Inputs("cpu"), scattered(5, 9, 2), 4, 2, 16)))


@pytest.mark.parametrize("backend", ["reference", "native", "triton"])
def test_the_backend_that_runs_is_named(backend):
    with use_backend(backend):
        assert ops.block_attention_backend(torch.device("cpu")) == backend

"""Drawing and committing, against float64 softmax and a sort in plain Python."""

import math

import pytest
import torch
from scipy.stats import chi2_contingency, chisquare

from canvasanneal import ops
from canvasanneal.errors import InputError
from canvasanneal.kernels.constants import REMASKINGS
from canvasanneal.ops.backends import backend_for, use_backend
from canvasanneal.ops.sampling import commit, draw, head_draw
from tests.ops.vocabulary import DTYPES, KERNELS, far_apart_rows, for_tiles, integers, normal, only

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Triton's interpreter meeting inf and NaN
MASK = 2


def keys_for(logits):
    return torch.arange(len(logits), device=logits.device)


def naive_commit(tokens, drawn, scores, k, threshold=None):
    rows = tokens.tolist()
    for row, row_drawn, score, count in zip(rows, drawn.tolist(), scores.tolist(), k.tolist(), strict=True):
        ranked = sorted((i for i, token in enumerate(row) if token == MASK), key=lambda i: -score[i])
        if threshold is not None and count > 0:
            count = max(1, sum(math.exp(score[i]) >= threshold for i in ranked))
        for i in ranked[:count]:
            row[i] = row_drawn[i]
    return rows


def naive_unmask(logits, tokens, k):
    logprobs = logits.cpu().double().log_softmax(-1)
    logprobs[..., MASK] = -math.inf
    scores, drawn = logprobs.max(-1)
    return naive_commit(tokens, drawn, scores, k)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("vocab", [*map(for_tiles, [3, 65, 4097]), 9001])
def test_greedy_unmask(device, dtype, vocab):
    logits = normal(3, 3, vocab).to(device, dtype)
    logits[0, 0, MASK] = 20  # the mask is never drawn, but it lowers the draw's probability
    logits[0, 1, -1] = 15
    tokens, k = torch.tensor([[MASK, MASK, MASK], [0, MASK, 1], [MASK, 1, MASK]]), torch.tensor([2, 5, 0])
    given = tokens.to(device, copy=True)
    assert ops.unmask_topk(logits, given, k, mask_id=MASK).tolist() == naive_unmask(logits, tokens, k)
    assert torch.equal(given.cpu(), tokens)


@pytest.mark.parametrize(
    "view", [lambda x: x[:, 1:3], lambda x: x[:, :2, 1::2], lambda x: x[:, :2, 5:].transpose(0, 1)]
)
def test_strided_input(device, view):
    logits = view(normal(2, 4, 8300).to(device, torch.bfloat16))
    tokens, k = torch.full((2, 4), MASK, dtype=torch.int32, device=device)[:, ::2], torch.tensor([1, 1])
    got = ops.unmask_topk(logits, tokens, 1, mask_id=MASK)
    assert got.dtype == torch.int32
    assert got.tolist() == naive_unmask(logits, tokens, k)


@only(*KERNELS)
def test_offsets_beyond_int32(device):
    rows = far_apart_rows(normal(5, 4).bfloat16(), device)
    for logits in rows[None], rows[:, None], rows.T[None]:
        tokens, k = torch.full(logits.shape[:2], MASK, device=device), torch.full(logits.shape[:1], 9)
        assert ops.unmask_topk(logits, tokens, k, mask_id=MASK).tolist() == naive_unmask(logits, tokens, k)


@pytest.mark.parametrize("form", [torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.int])
def test_k_may_be_any_sequence_of_integers(form):
    logits, tokens, k = normal(2, 3, 9), torch.full((2, 3), MASK), torch.tensor([2, 1])
    assert ops.unmask_topk(logits, tokens, form(k), mask_id=MASK).tolist() == naive_unmask(logits, tokens, k)


def test_ties_go_to_the_lower_token_and_position(device):
    logits = torch.zeros(1, 4, 9000, device=device)
    logits[..., [MASK, 4100, 4200, 8999]] = 1
    tokens = torch.tensor([[0, MASK, MASK, MASK]], device=device)
    assert ops.unmask_topk(logits, tokens, 2, mask_id=MASK).tolist() == [[0, 4100, 4100, MASK]]


def test_draws_follow_the_tempered_softmax(device, temperature=0.5):
    backend = backend_for(torch.device(device))
    draws = 100 if backend == "triton" and device == "cpu" else 1500  # the interpreter is slow
    live = [0, 4095, 4096, 4199] if draws == 100 else [0, 1, 63, 64, 4095, 4096, 4100, 4199]
    logits = torch.full((4200,), -math.inf)
    logits[live] = torch.tensor([0.0, 0.9, -0.3, 0.6, 0.2, -0.5, 1.0, 0.4])[: len(live)]
    logits[MASK] = 5
    tokens = torch.full((1, draws), MASK, device=device)
    got = ops.unmask_topk(
        logits.to(device).expand(1, draws, -1), tokens, draws, mask_id=MASK, temperature=temperature
    )
    counts = got[0].cpu().bincount(minlength=4200)[live]
    assert counts.sum() == draws
    assert chisquare(counts, draws * (logits[live].double() / temperature).softmax(0)).pvalue > 1e-3


def test_a_long_tail_gets_its_share():
    logits, draws = normal(157184, scale=2).bfloat16(), 10000
    tokens, *_ = draw(logits.expand(draws, -1), torch.arange(draws), mask_id=-1, temperature=0.9)
    probabilities, order = (logits.double() / 0.9).softmax(0).sort()
    bins = torch.empty_like(order).scatter_(0, order, (probabilities.cumsum(0) * 20).long().clamp_max(19))
    expected = bins[order].bincount(probabilities)
    assert chisquare(bins[tokens].bincount(), draws * expected).pvalue > 1e-3


def test_seeds_rows_and_positions_are_independent():
    logits, tokens = torch.zeros(2, 4000, 5), torch.full((2, 4000), 4)
    first, again, second = (
        ops.unmask_topk(logits, tokens, 4000, mask_id=4, temperature=1, seed=seed) for seed in (7, 7, 8)
    )
    assert torch.equal(first, again)
    pairs = first, (first[0], second[0]), (first[0, 1:], second[0, :-1]), (first[0, ::2], first[0, 1::2])
    for a, b in pairs:
        assert chi2_contingency((a * 4 + b).bincount().view(4, 4)).pvalue > 1e-3


@only(*KERNELS)
def test_a_draw_depends_only_on_its_key_logits_and_temperature(device):
    logits, keys = normal(12, 9000), integers(2**63 - 1, 12) * torch.tensor([1, -1]).repeat(6)
    temperature = torch.tensor([0, 1e-42, 0.3, 0.9, 1, 2.5]).repeat(2)
    tokens, log_confidence, logprob, _ = draw(
        logits.to(device), keys.to(device), mask_id=MASK, temperature=temperature.to(device)
    )
    with use_backend("reference"):
        alone = [
            draw(logits[[i]], keys[[i]], mask_id=MASK, temperature=temperature[[i]])[0] for i in range(12)
        ]
    assert torch.equal(tokens.cpu(), torch.cat(alone))
    untempered = logits.double().log_softmax(1)[range(12), tokens.cpu()]
    torch.testing.assert_close(log_confidence.cpu(), untempered.float(), rtol=2e-6, atol=2e-6)
    scaled = logits.double() / temperature.double().where(temperature > 0, 1)[:, None]
    tempered = scaled.log_softmax(1)[range(12), tokens.cpu()]
    torch.testing.assert_close(logprob.cpu(), tempered.float(), rtol=2e-6, atol=4e-6)


@pytest.mark.parametrize(
    ("temperature", "options"), [(0, {}), (0.7, {}), (0.7, {"top_p": 0.5, "top_k": 9})], ids=str
)
@pytest.mark.parametrize("mask_id", [0, 4500])
def test_rows_without_a_softmax(device, temperature, options, mask_id):
    logits = normal(8, 5000)
    logits[0, 4999], logits[1, 9], logits[2] = math.nan, math.inf, -math.inf
    logits[3, mask_id], logits[4, mask_id], logits[5] = math.nan, math.inf, math.nan
    logits[6, mask_id] = 1e4  # every other token underflows beside it, and yet one is drawn
    logits[7], logits = math.nan, logits.to(device)
    options = options | {"mask_id": mask_id, "temperature": temperature}
    tokens, confidence, logprob, entropy = draw(logits, keys_for(logits), **options)
    assert ((tokens >= 0) & (tokens < 5000) & (tokens != mask_id)).all()
    assert confidence[:6].isnan().all() and logprob[:6].isnan().all() and entropy[:6].isnan().all()
    assert logprob[6].item() == pytest.approx(confidence[6].item() / (temperature or 1))
    assert confidence[6].item() == pytest.approx(logits[6, tokens[6]].item() - 1e4)
    filled = ops.unmask_topk(logits[None, 6:], torch.tensor([[mask_id, 7]], device=device), 2, **options)
    assert filled[0, 0] != mask_id and filled[0, 1] == 7  # the NaN of a filled position is not read


def test_unmask_refuses_nan_only_where_it_would_draw():
    logits = normal(1, 2, 9)
    logits[0, 0] = math.nan
    assert ops.unmask_topk(logits, torch.tensor([[1, MASK]]), 1, mask_id=MASK)[0, 1] != MASK
    with pytest.raises(InputError, match="NaN"):
        ops.unmask_topk(logits, torch.tensor([[MASK, MASK]]), 1, mask_id=MASK)


@pytest.mark.parametrize("remasking", REMASKINGS)
def test_a_position_where_only_the_mask_is_possible_is_refused(device, remasking):
    logits = torch.full((1, 9), -math.inf, device=device).index_fill_(1, torch.tensor(MASK, device=device), 0)
    assert draw(logits, keys_for(logits), mask_id=MASK, temperature=1, remasking=remasking)[1].isnan()
    if device == "cpu":
        with pytest.raises(InputError, match="only -inf"):
            ops.unmask_topk(logits[None], torch.tensor([[MASK]]), 1, mask_id=MASK, remasking=remasking)


def test_int16_tokens_serve_as_long_as_they_hold_every_id():
    logits, tokens = torch.arange(2.0**15 + 1).view(1, 1, -1), torch.zeros(1, 1, dtype=torch.int16)
    assert ops.unmask_topk(logits[..., :-1], tokens, 1, mask_id=0).item() == 2**15 - 1
    with pytest.raises(InputError, match="int16 cannot hold the ids of a vocabulary of 32769"):
        ops.unmask_topk(logits, tokens, 1, mask_id=0)


@pytest.mark.parametrize("threshold", [None, 0.5, 0.0])
@pytest.mark.parametrize("length", [*map(for_tiles, [1, 32, 33]), 130])
def test_commit(device, length, threshold):
    tokens, drawn = integers(2, 4, length) + 1, integers(99, 4, length) + 3
    scores, k = (integers(6, 4, length, seed=1) / 5).log(), torch.tensor([0, 1, length // 4, length + 1])
    scores[1] -= 1  # none reaches 0.5
    with_nan = scores.where((scores > -math.inf) | (torch.arange(length) % 2 == 0), math.nan)
    got = commit(*(x.to(device) for x in (tokens, drawn, with_nan, k)), mask_id=MASK, threshold=threshold)
    assert got.tolist() == naive_commit(tokens, drawn, scores, k, threshold)


@pytest.mark.parametrize(("threshold", "editing"), [(None, 0.5), (0.5, 0.0), (0.5, 1.0)])
def test_commit_also_edits_the_filled_positions_that_pass_its_second_threshold(device, threshold, editing):
    tokens, drawn = integers(2, 3, 130) + 1, integers(99, 3, 130) + 3
    chances, k = integers(6, 3, 130, seed=1) / 5, torch.tensor([0, 1, 40])
    with_nan = chances.log().where((chances > 0) | (torch.arange(130) % 2 == 0), math.nan)
    inputs = (x.to(device) for x in (tokens, drawn, with_nan, k))
    got = commit(*inputs, mask_id=MASK, threshold=threshold, editing_threshold=editing)
    unedited = torch.tensor(naive_commit(tokens, drawn, chances.log(), k, threshold))
    assert got.tolist() == drawn.where((tokens != MASK) & (chances > editing), unedited).tolist()


@pytest.mark.parametrize("chunk_bytes", [None, 2500])
def test_head_draw_is_a_draw_from_the_product(device, chunk_bytes):
    hidden, weight = (integers(5, 7, 8) / 2).to(device), (integers(5, 300, 8, seed=1) / 4).to(device)
    keys = keys_for(hidden)
    options = {"mask_id": MASK, "temperature": keys / 4}
    got = head_draw(hidden, weight, keys, chunk_bytes=chunk_bytes, **options)
    torch.testing.assert_close(got, draw(hidden @ weight.T, keys, **options), rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(0, 4), (3, 0)])
def test_empty_input(device, shape):
    logits, tokens = torch.zeros(*shape, 9, device=device), torch.full(shape, MASK, device=device)
    assert ops.unmask_topk(logits, tokens, 2, mask_id=MASK, temperature=1).shape == shape
    drawn, *_ = head_draw(
        logits.flatten(0, 1), torch.eye(9, device=device), tokens.flatten(), mask_id=0, temperature=1
    )
    assert drawn.shape == (0,)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"logits": normal(2, 9)}, "3 dimensions"),
        ({"logits": normal(2, 3, 9).double()}, "float64"),
        ({"logits": normal(2, 3, 1), "mask_id": 0}, "other than the mask"),
        ({"tokens": integers(9, 2, 4)}, "L = 3"),
        ({"tokens": normal(2, 3)}, "tokens must be int"),
        ({"k": torch.tensor([1, 1, 1])}, "B = 2"),
        ({"k": 1.5}, "k must be int"),
        ({"k": -1}, "k must be at least 0"),
        ({"temperature": -0.1}, "temperature"),
        ({"temperature": math.nan}, "temperature"),
        ({"temperature": 1e39}, "temperature"),
        ({"temperature": "1"}, "temperature must be a number"),
        ({"seed": 2**70}, "seed must be a 64-bit integer"),
        ({"seed": 0.5}, "seed must be a 64-bit integer"),
        ({"mask_id": -(2**70)}, "mask_id must be a 64-bit integer"),
        ({"k": 2**70}, "k must be a 64-bit integer"),
        ({"k": [1, 2**70]}, "k must be a 64-bit integer"),
        ({"k": None}, "k must be a 64-bit integer"),
        ({"tokens": [[MASK] * 3] * 2}, "tokens must be a tensor, not list"),
        ({"top_p": 0}, "top_p"),
        ({"top_p": 1.1}, "top_p"),
        ({"top_p": math.nan}, "top_p"),
        ({"top_k": 0}, "top_k"),
        ({"top_k": 2.5}, "top_k"),
        ({"remasking": "best"}, "remasking must be one of"),
    ],
)
def test_bad_arguments_are_named(change, message):
    arguments = {"logits": normal(2, 3, 9), "tokens": torch.full((2, 3), MASK), "k": 1, "mask_id": MASK}
    with pytest.raises(InputError, match=message):
        ops.unmask_topk(**arguments | change)

"""linear_draw against softmax in float64."""

import math

import pytest
import torch

from canvasanneal import ops
from canvasanneal.errors import InputError
from canvasanneal.ops.backends import use_backend
from canvasanneal.ops.sampling import draw
from tests.ops.vocabulary import DTYPES, integers, normal, only

SPAN = 4096
# Rows from flat to certain. Their logits are exact in every dtype, so only the op's own rounding is left.
SPREADS = torch.tensor([0, 1 / 64, 1, 2, 8])


def head(vocab, width=27):
    hidden_RD = (integers(5, len(SPREADS), width) - 2) * SPREADS[:, None]
    return hidden_RD, (integers(5, vocab, width, seed=1) - 2) / 4


def check(got, hidden_RD, weight_VD, keys_R, temperature_R, softcap):
    logits_RV = hidden_RD.double() @ weight_VD.double().T
    capped_RV = softcap * (logits_RV / softcap).tanh() if softcap else logits_RV
    logprobs_RV = (capped_RV / temperature_R[:, None]).log_softmax(1)
    tokens_R, logprobs_R, argmax_R, entropy_R, embeddings_RD = (x.cpu() for x in got)
    with use_backend("reference"):
        assert tokens_R.tolist() == draw(logprobs_RV.float(), keys_R, mask_id=-1, temperature=1.0)[0].tolist()
    assert argmax_R.tolist() == logits_RV.argmax(1).tolist()
    # A capped logit near 30 is rounded by 2e-6, before a temperature of 0.4.
    close = {"rtol": 1e-6, "atol": 2e-5}
    torch.testing.assert_close(logprobs_R, logprobs_RV.gather(1, tokens_R[:, None])[:, 0].float(), **close)
    torch.testing.assert_close(entropy_R, torch.special.entr(logprobs_RV.exp()).sum(1).float(), **close)
    error_RD = (embeddings_RD - logprobs_RV.exp() @ weight_VD.double()).abs()
    terms_RD = logprobs_RV.exp() @ weight_VD.double().abs()
    assert (error_RD <= max(2 * torch.finfo(embeddings_RD.dtype).eps, 2e-5) * (terms_RD + 0.01)).all()


@pytest.mark.parametrize(
    ("vocab", "softcap", "dtype"),
    [(1, 30.0, DTYPES[0]), (301, None, DTYPES[2]), (SPAN + 1, 1e4, DTYPES[0]), (SPAN + 777, 30.0, DTYPES[1])],
    ids=str,
)
def test_every_result(device, vocab, softcap, dtype):
    hidden_RD, weight_VD = head(vocab)
    keys_R, temperature_R = integers(2**62, 5) - 2**61, torch.tensor([1, 0.8, 0.4, 2, 0.6])
    strided = (x.to(device, dtype).repeat(1, 2)[:, :27] for x in (hidden_RD, weight_VD))
    got = ops.linear_draw(*strided, keys_R.to(device), temperature_R.to(device), softcap=softcap)
    assert got.embeddings.dtype == dtype
    check(got, hidden_RD, weight_VD, keys_R, temperature_R, softcap)


def test_chunks_of_several_spans_as_on_a_gpu(device):
    hidden_RD, weight_VD = head(3 * SPAN + 70)
    inputs = hidden_RD[2:4], weight_VD, torch.arange(2), torch.tensor([0.7, 0.5])
    got = torch.ops.canvasanneal.linear_draw(*(x.to(device) for x in inputs), 30.0, True, 2, 2 * SPAN)
    check(got, *inputs, 30.0)


@only("reference", "portable", "avx2", "avx512", "avx512_bf16")
def test_entropies_near_the_stopping_rule_at_the_full_vocabulary(device):
    """All of a row's entropy is in a tail of 262,143 faint tokens, on either side of the best."""
    weight_VD = torch.cat([normal(262_144, 1, scale=0.5), torch.zeros(262_144, 3)], 1)
    weight_VD[[0, 150_000, -1], [1, 2, 3]] = 1
    hidden_RD = torch.cat([torch.ones(3, 1), torch.tensor([8.5, 9.5, 11]).diag()], 1)
    inputs = hidden_RD, weight_VD, torch.arange(3), torch.full((3,), 0.4)
    got = ops.linear_draw(*inputs, softcap=30)
    assert got.entropy.min() < 0.005 < got.entropy.max() < 0.5
    check(got, *inputs, 30)


@only("avx2")
def test_draws_follow_the_distribution(device):
    """Half of the mass is on tokens at the edges of spans and of their parts, and half on all the rest."""
    likely, draws = torch.tensor([0, 63, 64, SPAN - 1, SPAN, SPAN + 99]), 20_000
    weight_V1 = torch.zeros(SPAN + 100, 1).index_copy_(0, likely, torch.linspace(4, 7, 6)[:, None])
    tokens = ops.linear_draw(torch.ones(draws, 1), weight_V1, torch.arange(draws), 0.7, softcap=8).tokens
    bins_V = (6 + torch.arange(SPAN + 100) // 420).index_copy_(0, likely, torch.arange(6))
    expected = bins_V.bincount((8 * (weight_V1[:, 0] / 8).tanh() / 0.7).softmax(0)) * draws
    chi_squared = ((bins_V[tokens].bincount() - expected).square() / expected).sum()
    assert chi_squared < 37.7  # the 99.9th percentile, at 15 degrees of freedom


@only("portable", "avx2", "avx512", "avx512_bf16")
def test_a_row_has_the_same_bits_in_any_batch(device):
    hidden_RD, weight_VD, keys_R = normal(270, 50, scale=0.3), normal(SPAN + 9, 50, seed=1), torch.arange(270)
    whole = ops.linear_draw(hidden_RD, weight_VD, keys_R, softcap=30)
    in_blocks = ops.linear_draw(hidden_RD[-7:], weight_VD, keys_R[-7:], softcap=30, chunk_bytes=3 * 4 * SPAN)
    torch.testing.assert_close(tuple(in_blocks), tuple(x[-7:] for x in whole), rtol=0, atol=0)
    *plain, nothing_RD = ops.linear_draw(hidden_RD, weight_VD, keys_R, softcap=30, average=False)
    assert all(map(torch.equal, plain, whole)) and nothing_RD.shape == (270, 0)


@pytest.mark.parametrize("softcap", [None, 30.0])
def test_a_frozen_row_a_row_of_nan_and_no_rows(device, softcap):
    hidden_RD, weight_VD = normal(2, 8, scale=1).to(device), normal(300, 8, seed=1).to(device)
    hidden_RD[1, 3], keys_R = math.nan, torch.arange(2, device=device)
    got = ops.linear_draw(hidden_RD, weight_VD, keys_R, 1e-30, softcap=softcap)
    best = (weight_VD @ hidden_RD[0]).argmax()
    assert (got.tokens[0], got.argmax[0], got.logprobs[0], got.entropy[0]) == (best, best, 0, 0)
    assert torch.equal(got.embeddings[0], weight_VD[best])
    assert 0 <= got.tokens[1] < 300 and 0 <= got.argmax[1] < 300
    assert all(x[1].isnan().all() for x in (got.logprobs, got.entropy, got.embeddings))
    assert ops.linear_draw(hidden_RD[:0], weight_VD, keys_R[:0]).embeddings.shape == (0, 8)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight": normal(5, 3)}, "D = 4"),
        ({"weight": normal(0, 4)}, "no rows"),
        ({"weight": normal(5, 4).half()}, "one dtype"),
        ({"keys": torch.arange(3)}, "R = 2"),
        ({"keys": torch.zeros(2)}, "keys must be int64"),
        ({"temperature": 0}, "temperature must be from"),
        ({"temperature": torch.tensor([1, math.nan])}, "temperature must be from"),
        ({"softcap": 0}, "softcap must be None or from"),
        ({"softcap": math.inf}, "softcap must be None or from"),
    ],
)
def test_bad_arguments(changes, message):
    arguments = {"hidden": normal(2, 4), "weight": normal(5, 4), "keys": torch.arange(2)}
    with pytest.raises(InputError, match=f"linear_draw: .*{message}"):
        ops.linear_draw(**arguments | changes)

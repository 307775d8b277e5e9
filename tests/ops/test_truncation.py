"""Top-k, top-p and the scores of remasking, against a sort and a softmax in float64."""

import math

import pytest
import torch
from scipy.stats import chi2_contingency, chisquare, kstest

from canvasanneal import ops
from canvasanneal.ops.backends import backend_for, use_backend
from canvasanneal.ops.sampling import draw
from tests.ops.vocabulary import KERNELS, integers, normal, only

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Triton's interpreter meeting inf and NaN
MASK = 2


def truncated(logits, mask_id, temperature, top_p=1.0, top_k=None):
    """The probability of each token."""
    logits = logits.double().index_fill(0, torch.tensor(mask_id), -math.inf)
    ranked = logits.sort(descending=True).values
    ranked = ranked[ranked >= ranked[:top_k][-1]]
    needed = int(((ranked / temperature).softmax(0).cumsum(0) < top_p).sum()) + 1
    return (logits.where(logits >= ranked[:needed][-1], -math.inf) / temperature).softmax(0)


def assert_follows(tokens, probabilities):
    counts, kept = tokens.cpu().bincount(minlength=len(probabilities)), probabilities > 0
    assert counts[kept].sum() == len(tokens) and kept.sum() > 1
    assert chisquare(counts[kept], len(tokens) * probabilities[kept]).pvalue > 1e-3


def is_interpreted(device):
    return device == "cpu" and backend_for(torch.device(device)) == "triton"


@pytest.mark.parametrize("options", [{"top_k": 3}, {"top_p": 0.6}, {"top_k": 5, "top_p": 0.7}], ids=str)
def test_draws_follow_the_truncated_softmax(device, options):
    draws = 40 if is_interpreted(device) else 600
    logits = normal(4200, scale=0.1) - 4.5
    logits[[4199, 0, 4096, 63, 4095, 64, MASK]] = torch.tensor([1.0, 0.7, 0.5, 0.3, 0.1, 0.0, 5.0])
    tokens = torch.full((1, draws), MASK, device=device)
    got = ops.unmask_topk(
        logits.to(device).expand(1, draws, -1), tokens, draws, mask_id=MASK, temperature=0.5, **options
    )
    assert_follows(got[0], truncated(logits, MASK, 0.5, **options))


@pytest.mark.parametrize("options", [{"top_p": 0.9}, {"top_k": 50}, {"top_k": 20000, "top_p": 0.3}], ids=str)
def test_the_full_vocabulary_is_cut_in_the_right_place(options):
    logits, draws = normal(157184, scale=2).bfloat16(), 600
    tokens, *_ = draw(logits.expand(draws, -1), torch.arange(draws), mask_id=MASK, temperature=0.9, **options)
    probabilities, order = truncated(logits, MASK, 0.9, **options).sort()
    bins = torch.empty_like(order).scatter_(
        0, order, (probabilities.cumsum(0) * 8).ceil().long().clamp_max(8)
    )
    assert_follows(bins[tokens], bins[order].bincount(probabilities))


@only(*KERNELS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_every_back_end_draws_the_same_tokens(device, dtype):
    """High temperatures make a draw move if one token more or fewer is kept."""
    top_k = torch.tensor([1, 2, 3, 4, 50, 1000, 8999, 9000, 0, 0, 0, 40])
    top_p = torch.tensor([1, 1, 1, 1, 1, 1, 1, 1, 1e-40, 0.05, 0.9, 0.3])
    logits, keys = normal(12, 18000).to(dtype)[:, ::2], integers(2**62, 12)
    logits[1:4, [5, 4101, 8197]] = torch.tensor([22, 21, 20], dtype=dtype)  # rivals in one lane of a kernel
    logits[4, 30:] = -math.inf  # fewer than k
    options = {"temperature": torch.tensor([50.0] * 8 + [1] * 4), "top_k": top_k, "top_p": top_p}
    got = draw(
        logits.to(device), keys.to(device), mask_id=MASK, **{k: x.to(device) for k, x in options.items()}
    )
    with use_backend("reference"):
        expected = draw(logits, keys, mask_id=MASK, **options)
    assert torch.equal(got[0].cpu(), expected[0])
    torch.testing.assert_close(got[1:], expected[1:], rtol=1e-5, atol=1e-5, check_device=False)


@pytest.mark.parametrize("options", [{"top_k": 2}, {"top_p": 0.5}], ids=str)
def test_tokens_that_tie_with_the_last_one_kept_are_kept(device, options):
    logits = torch.tensor([0.0, 0.1, 9, 0, -0.1], device=device).expand(24, -1)
    tokens, *_ = draw(logits, torch.arange(24, device=device), mask_id=MASK, temperature=1, **options)
    assert set(tokens.tolist()) == {0, 1, 3}


def test_the_scores_are_those_of_the_whole_untempered_softmax(device):
    logits, keys = normal(5, 4200), torch.arange(5, device=device)
    logits[0, MASK], logits[1, [7, 4100]], logits[2, [7, 9]], logits[3, 9:] = 14, 15, 15, -math.inf
    probabilities = logits.double().softmax(1)
    entropy = torch.distributions.Categorical(probabilities).entropy()
    first, second = probabilities.index_fill(1, torch.tensor(MASK), 0).topk(2).values.T
    for remasking, expected in ("entropy", -entropy), ("margin", first - second):
        options = {"temperature": keys / 2, "top_p": 0.9, "remasking": remasking}
        _, *got, own_entropy = draw(logits.to(device), keys, mask_id=MASK, **options)
        torch.testing.assert_close(got[0].cpu(), expected.float(), rtol=2e-6, atol=2e-6)
        torch.testing.assert_close(own_entropy.cpu(), entropy.float(), rtol=2e-6, atol=2e-6)


def test_random_scores_are_uniform_and_independent_of_the_draws(device):
    def run(count, device):
        logits, keys = torch.zeros(count, 2, device=device), torch.arange(count, device=device)
        return draw(logits, keys, mask_id=-1, temperature=1, remasking="random")[:2]

    with use_backend("reference"):
        tokens, scores = run(4000, "cpu")
    assert kstest(scores, "uniform").pvalue > 1e-3
    assert chi2_contingency((tokens * 4 + (scores * 4).long()).bincount().view(2, 4)).pvalue > 1e-3
    count = 8 if is_interpreted(device) else 4000
    assert torch.equal(run(count, device)[1].cpu(), scores[:count])

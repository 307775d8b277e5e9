"""On a CPU, attention, the rotation and the log-probabilities refuse the same input on either back end."""

import math

import pytest
import torch

from canvasanneal import ops
from canvasanneal.errors import InputError
from tests.ops.vocabulary import normal, only

pytestmark = [only("reference", "portable", "avx2"), pytest.mark.usefixtures("device")]
Q, K = normal(3, 4, 8), normal(3, 2, 8, seed=1)


def attend(q=Q, k=K, cu_q=(0, 2, 3), cu_k=(0, 2, 3)):
    return ops.attention(q, k, k.nan_to_num(), torch.tensor(cu_q).int(), torch.tensor(cu_k).int(), 3, 3)


@pytest.mark.parametrize("bounds", [(0, 0, 0), (1, 2, 3), (0, 4, 3), (0, -1, 3), (0, 2, 2**31 - 1)])
@pytest.mark.parametrize("name", ["cu_q", "cu_k"])
def test_lengths_must_cover_the_tokens(name, bounds):
    with pytest.raises(InputError, match="must rise from 0 to the 3 queries"):
        attend(**{name: bounds})


def test_attention_needs_a_key_head():
    with pytest.raises(InputError, match="0 key heads"):
        attend(k=K[:, :0])


def test_nan_spoils_the_outputs_that_depend_on_it():
    q, k, spoilt = Q.clone(), K.clone(), torch.zeros(3, 4, 8, dtype=torch.bool)
    q[0, 1, 5], k[2, 1, 0] = math.nan, math.nan
    spoilt[0, 1], spoilt[2, 2:] = True, True
    assert torch.equal(attend(q, k).isnan(), spoilt)


@pytest.mark.parametrize("position", [-1, 5, 2**40])
def test_a_position_must_lie_in_the_tables(position):
    with pytest.raises(InputError, match=r"must lie in \[0, 5\)"):
        ops.qk_norm_rope(Q, None, torch.tensor([0, position, 4]), normal(5, 4), normal(5, 4), 1e-5)


def test_targets_must_be_a_tensor():
    with pytest.raises(InputError, match="targets must be a tensor, not list"):
        ops.token_logprobs(normal(2, 9), [1, 2])
    with pytest.raises(InputError, match="targets must be a tensor, not list"):
        ops.linear_logprobs(normal(2, 4), normal(9, 4), [1, 2])

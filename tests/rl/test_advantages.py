import math
from itertools import product

import pytest
import torch

from canvasanneal.rl.advantages import group_advantages, maxrl_advantages


def test_advantages_are_centred_and_not_scaled():
    assert group_advantages(torch.tensor([4.0, 0.0, 2.0, 10.0])).tolist() == [0, -4, -2, 6]


def test_tied_rewards_give_exactly_no_advantage():
    assert not group_advantages(torch.full((3,), 0.1, dtype=torch.float64)).any()


def test_a_missing_reward_leaves_its_group_as_if_it_were_absent():
    assert group_advantages(torch.tensor([1.0, math.nan, 3.0])).tolist() == [-1, 0, 1]
    assert group_advantages(torch.full((2,), math.nan)).tolist() == [0, 0]


def test_scaled_advantages_are_divided_by_each_groups_own_deviation():
    rewards = torch.tensor(
        [[1.0, 3.0, 5.0, math.nan], [0.0, 0.0, 0.0, 0.4], [2.0] * 4, [1.0, *[math.nan] * 3]]
    )
    expected = torch.tensor([[-1.0, 0, 1, 0], [-0.5, -0.5, -0.5, 1.5], [0] * 4, [0] * 4])
    torch.testing.assert_close(group_advantages(rewards, scaled=True), expected, atol=0, rtol=6e-4)


def test_maxrl_divides_by_the_pass_rate_of_the_judged():
    verdicts = torch.tensor([[1, 0, 0, 0], [1, 1, 0, math.nan], [0] * 4, [1] * 4, [math.nan] * 4])
    expected = torch.tensor([[3, -1, -1, -1], [0.5, 0.5, -1, 0], *[[0] * 4] * 3])
    torch.testing.assert_close(maxrl_advantages(verdicts), expected)


@pytest.mark.parametrize("rate", [0.02, 0.3, 0.9])
def test_maxrl_follows_the_series_of_the_log_pass_rate(rate):
    """Over every group of G, the gradient is that of -Σ (1 - p)^k / k for k below G."""
    groups = torch.tensor(list(product([0.0, 1.0], repeat=6)), dtype=torch.float64)
    chances = (groups * rate + (1 - groups) * (1 - rate)).prod(1)
    scores = groups / rate - (1 - groups) / (1 - rate)  # of each verdict's log-probability, by p
    gradient = (chances * (maxrl_advantages(groups) * scores).mean(1)).sum()
    assert gradient == pytest.approx(sum((1 - rate) ** (k - 1) for k in range(1, 6)), rel=1e-5)

from itertools import combinations

import numpy as np
import pytest
from scipy import stats

from canvasanneal.errors import InputError
from canvasanneal.evaluation.statistics import (
    bootstrap_interval,
    paired_bootstrap,
    pass_at_k,
    stratified_interval,
    wilson_interval,
)


def marks(right, items):
    return np.arange(items) < right


def scipy_interval(samples, statistic, **options):
    rng = np.random.default_rng(1)
    return stats.bootstrap(samples, statistic, method="percentile", rng=rng, **options).confidence_interval


@pytest.mark.parametrize(("right", "items"), [(900, 1319), (205, 500), (127, 256), (1, 20), (0, 5)])
def test_the_interval_is_the_binomials(right, items):
    exact = stats.binom.ppf([0.025, 0.975], items, right / items) / items
    assert bootstrap_interval(marks(right, items)) == pytest.approx(exact, abs=1.01 / items)


@pytest.mark.parametrize(("right", "examples"), [(0, 64), (7, 20), (256, 256)])
def test_wilson_interval(right, examples):
    expected = tuple(stats.binomtest(right, examples).proportion_ci(method="wilson"))
    assert wilson_interval(right / examples, examples) == pytest.approx(expected, abs=1e-7)
    assert stratified_interval([marks(right, examples)]) == pytest.approx(expected, abs=1e-7)


def test_a_mean_of_categories_weighs_a_small_one_as_much_as_a_large_one():
    strata = [marks(320, 400), marks(50, 100), marks(10, 50)]
    sizes, truth, rng = np.array([400, 100, 50]), np.array([0.8, 0.5, 0.2]), np.random.default_rng(0)
    rights = rng.binomial(sizes, truth, (2000, 3))
    low, high = np.transpose([stratified_interval(list(map(marks, right, sizes))) for right in rights])
    assert np.mean((low < truth.mean()) & (truth.mean() < high)) == pytest.approx(0.95, abs=0.015)
    expected = scipy_interval(strata, lambda *parts, axis: np.mean([part.mean(axis) for part in parts], 0))
    assert np.ptp(stratified_interval(strata)) == pytest.approx(np.ptp(expected), abs=0.003)


def test_pairing_finds_a_gain_that_separate_intervals_hide():
    baseline, model = marks(200, 500), np.roll(marks(215, 500), 3)
    assert bootstrap_interval(model)[0] < bootstrap_interval(baseline)[1]
    found = paired_bootstrap(model, baseline)
    expected = scipy_interval((model, baseline), lambda a, b, axis: a.mean(axis) - b.mean(axis), paired=True)
    assert (found.difference, found.wins, found.losses) == (pytest.approx(0.03), 18, 3)
    assert found.interval == pytest.approx(expected, abs=0.0021) and found.interval[0] > 0


@pytest.mark.parametrize(("wins", "losses"), [(18, 3), (0, 1), (4, 4), (1400, 1500)])
def test_the_p_value_is_the_exact_sign_test(wins, losses):
    found = paired_bootstrap([1] * wins + [0] * losses + [1], [0] * wins + [1] * losses + [1])
    assert found.p_value == pytest.approx(stats.binomtest(wins, wins + losses).pvalue)


def test_equal_models_do_not_differ_and_unequal_lists_are_refused():
    same = paired_bootstrap([1, 0], [1, 0])
    assert (same.difference, same.interval, same.p_value) == (0, (0, 0), 1)
    with pytest.raises(InputError, match="cannot pair 2 scores with 1"):
        paired_bootstrap([1, 0], [1])


@pytest.mark.parametrize("k", [1, 2, 5, 6])
def test_pass_at_k_is_the_share_of_subsets_with_a_right_answer(k):
    for right in range(7):
        subsets = [any(subset) for subset in combinations(marks(right, 6), k)]
        assert pass_at_k(6, right, k) == pytest.approx(np.mean(subsets))

import numpy as np
import pytest
from scipy import stats

from canvasanneal.reporting.runs import Series
from canvasanneal.reporting.statistics import (
    accuracy_interval,
    interval_over_seeds,
    smoothed_band,
    student_quantile,
)


def test_one_run_gets_the_weighted_mean_and_deviation_of_its_past():
    values = np.random.default_rng(0).normal(3, 2, 60)
    band = smoothed_band([Series(np.arange(1, 61), values)])
    for end in range(1, 61):
        weights = 0.85 ** np.arange(end)[::-1]
        mean = np.average(values[:end], weights=weights)
        deviation = np.average((values[:end] - mean) ** 2, weights=weights) ** 0.5
        assert [column[end - 1] for column in band] == pytest.approx(
            [end, mean, mean - deviation, mean + deviation]
        )


def test_a_constant_has_no_band():
    band = smoothed_band([Series(np.arange(1, 51), np.full(50, 0.7))])
    assert set(band.low) == set(band.high) == {0.7}


def test_seeds_count_only_at_the_steps_that_they_have_reached():
    seeds = [([1, 2, 3], 1.0), ([1, 3, 4], 3.0)]  # the second logged null at step 2
    band = smoothed_band([Series(np.array(steps), np.full(3, value)) for steps, value in seeds])
    assert band.steps.tolist() == [1, 2, 3, 4]
    assert band.middle.tolist() == [2, 2, 2, 3]
    assert band.high == pytest.approx([2 + 2**0.5] * 3 + [3])


@pytest.mark.parametrize("freedom", [1, 2, 4, 9, 29, 200])
def test_student_quantile(freedom):
    assert student_quantile(freedom) == pytest.approx(stats.t.ppf(0.975, freedom), rel=1e-5)


def test_few_seeds_span_their_own_intervals_and_many_get_students():
    few, many = np.array([0.4, 0.5]), np.array([0.4, 0.5, 0.55, 0.62, 0.7])
    assert interval_over_seeds(few, few - 0.01, few + 0.02) == pytest.approx((0.45, 0.39, 0.52))
    over_seeds = stats.ttest_1samp(many, 0).confidence_interval()
    assert interval_over_seeds(many, many - 0.01, many + 0.01) == pytest.approx((many.mean(), *over_seeds))


def test_accuracy_takes_the_wider_of_the_intervals_over_seeds_and_over_examples():
    apart, agreed = np.array([0.4, 0.5, 0.55, 0.62]), np.full(4, 0.5)
    over_seeds = stats.ttest_1samp(apart, 0).confidence_interval()
    assert accuracy_interval(apart, apart - 0.01, apart + 0.01) == pytest.approx((apart.mean(), *over_seeds))
    assert accuracy_interval(agreed, agreed - 0.03, agreed + 0.04) == pytest.approx((0.5, 0.47, 0.54))

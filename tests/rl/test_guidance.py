import numpy as np
import pytest
import torch

from canvasanneal.methods.guidances.adaptive import affordable_mask_ratio, least_mask_ratio, next_budget
from canvasanneal.methods.guidances.igpo import Options, counted_tokens, hint_canvas
from canvasanneal.rl.canvas import make_canvas

MASK = -1


@pytest.mark.parametrize("trace_length", [0, 1, 40, 150, 400])
def test_hints_are_chunks_of_the_trace_in_order_and_keep_out_of_the_reserve(trace_length):
    shares = []
    for seed in range(100):
        rng = np.random.default_rng(seed)
        canvas = hint_canvas(torch.arange(trace_length), 256, 30, MASK, Options(), rng)
        places = (canvas != MASK).nonzero()[:, 0]
        hints = canvas[places]
        assert (canvas[-30:] == MASK).all() and bool(len(hints)) == bool(trace_length)
        assert (hints.diff() > 0).all() and (hints <= places).all() and (places <= 1.5 * hints).all()
        assert (places.diff()[hints.diff() == 1] == 1).all()
        shares.append(len(hints) / max(1, min(trace_length, 226)))
    assert trace_length < 40 or np.mean(shares) == pytest.approx(0.4, abs=0.05)


def test_only_the_least_certain_fifth_of_the_hints_count():
    teacher = torch.arange(14) < 11
    entropy = torch.tensor([0.0, 5, 1, 1, 7, 1, 1, 1, 1, 1, 1, 9, 0, 0])
    assert counted_tokens(teacher, entropy).nonzero()[:, 0].tolist() == [1, 4, 11, 12, 13]
    assert counted_tokens(torch.tensor([True, True]), torch.tensor([1.0, 2.0])).tolist() == [False, True]


@pytest.mark.parametrize(("budget", "shown"), [(0.5, 5), (1.0, 4), (3.9, 3), (4.0, 2), (99.0, 0)])
def test_the_student_is_left_the_longest_suffix_that_it_can_afford(budget, shown):
    ratio = affordable_mask_ratio(torch.tensor([0.1, 9.0, 1.0, 2.0, 1.0]), budget)
    assert (make_canvas(torch.arange(5), 8, ratio, MASK) != MASK).sum() == shown


def test_help_is_withdrawn_when_groups_are_easy_and_always_by_the_end():
    assert (
        next_budget(2.0, too_easy=0.1, too_hard=0.6)
        < next_budget(2.0, 0.3, 0.3)
        == 2
        < next_budget(2.0, 1, 0)
    )
    assert [least_mask_ratio(progress, (0.5, 0.75)) for progress in (0, 0.5, 0.625, 0.75, 1)] == [
        0,
        0,
        0.5,
        1,
        1,
    ]


def test_a_long_run_of_failures_is_soon_forgotten():
    budget = 1.0
    for too_hard in [1] * 1000 + [0] * 3:
        budget = next_budget(budget, too_easy=1 - too_hard, too_hard=too_hard)
    assert budget > 1

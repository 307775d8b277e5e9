"""Losses on made-up scores, and the maskings that objectives draw. tests/training checks whole updates."""

import math

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from canvasanneal.errors import InputError
from canvasanneal.methods import Scores
from canvasanneal.methods.loading import OBJECTIVES, get_objective
from canvasanneal.rl.advantages import group_advantages
from canvasanneal.rl.likelihood import IGNORED
from canvasanneal.rl.losses import objective_terms
from canvasanneal.training.grpo.supervised import teacher_view
from tests.rl.groups import MASK, config_of, group_of, viewer


def draw(name, seed, group=None, **settings):
    return viewer(config_of(name=name, **settings)).views(group or group_of(), 0, np.random.default_rng(seed))


def scores_of(now, old, reference, scored, rates, live, advantages, graded, rows, tokens):
    return Scores(
        now_BVGN=now,
        old_BVGN=old,
        reference_BVGN=reference,
        correction_BVGN=torch.ones_like(now),
        scored_BVGN=scored,
        rate_BV=rates,
        live_BGN=live,
        commit_step_BGN=live.cumsum(2) - 1,
        advantages_BGN=advantages[..., None].expand(live.shape),
        advantages_BG=advantages,
        rewards_BG=advantages,
        graded_BG=graded,
        total_rows=rows,
        total_tokens=tokens,
    )


def test_diffu_grpo_matches_a_hand_computed_case():
    live = torch.tensor([[[[True, True], [True, False]]]])
    now = torch.tensor([[[[1.5, 0.5], [0.5, 1.0]]]]).log()
    advantages = torch.tensor([[2.0, -2.0]])
    scores = scores_of(now, 0 * now, now + live, live, None, live[0], advantages, advantages != 0, 2, 3)
    terms = objective_terms(get_objective("diffu-grpo"), scores, config_of(kl_weight=0.5))
    assert terms["kl"] == pytest.approx(math.e - 2)
    assert terms["loss"] == pytest.approx(0.5 * (math.e - 2) - ((1.2 * 2 + 0.5 * 2) / 2 + 0.8 * -2) / 2)
    assert terms["clip_fraction"] == pytest.approx((0.5 + 1) / 2)


@pytest.mark.parametrize("name", OBJECTIVES)
@pytest.mark.parametrize("gap", [-100.0, 100.0])
def test_wild_scores_and_empty_rows_keep_the_loss_finite_and_the_penalty_restoring(name, gap):
    group = group_of(teacher=5)  # under a visible prefix, two rows have no live token left
    config = config_of(name=name, prefix="visible")
    views = draw(name, 0, group, prefix="visible")
    scored = torch.tensor(np.stack([view.targets_GN != IGNORED for view in views]))[None]
    raw = torch.full(scored.shape, -120.0, requires_grad=True)
    rates, live = torch.tensor([[view.rate for view in views]]), viewer(config).covered(group)
    for advantage in (1.0, -1.0, 0.0):
        now, other = raw * scored, (raw.detach() + gap) * scored
        advantages = torch.full((1, 4), advantage)
        scores = scores_of(now, other, other, scored, rates, live, advantages, advantages.isfinite(), 4, 11)
        terms = objective_terms(get_objective(name), scores, config)
        (gradient,) = torch.autograd.grad(terms["loss"], raw)
        assert all(term.isfinite() for term in terms.values()) and gradient.norm().isfinite()
    assert (gradient[scored] * gap < 0).all()


@pytest.mark.parametrize("name", OBJECTIVES)
@pytest.mark.parametrize("prefix", ["hidden", "visible"])
def test_a_scored_token_is_never_shown_and_a_visible_prefix_never_masked(name, prefix):
    group = group_of(live=(12, 5, 4, 9), teacher=3)
    every_state = {"states": None} if name == "trajectory" else {}
    for view in (
        view for seed in range(20) for view in draw(name, seed, group, prefix=prefix, **every_state)
    ):
        masked, scored = view.canvas_GN == MASK, view.targets_GN != IGNORED
        assert (scored == masked & (group.live_BGN[0].numpy() | (name == "espo"))).all()
        assert (np.where(scored, view.targets_GN, view.canvas_GN) == group.tokens_BGN[0].numpy())[
            scored | ~masked
        ].all()
        assert prefix == "hidden" or not masked[:, :3].any()


def test_coupled_views_are_complementary_at_their_stated_rates():
    rates, shares = [], []
    for seed in range(300):
        whole, first, second = draw("coupled-grpo", seed)
        assert (whole.canvas_GN == MASK).all() and first.rate + second.rate == pytest.approx(1)
        assert ((first.canvas_GN == MASK) != (second.canvas_GN == MASK)).all()
        rates.append(first.rate), shares.append((first.canvas_GN == MASK).mean())
    assert 0.2 <= min(rates) < 0.22 and 0.78 < max(rates) <= 0.8
    assert np.polyfit(rates, shares, 1) == pytest.approx([1, 0], abs=0.06)


def test_espo_masks_a_uniform_count_spread_over_the_group():
    views = [draw("espo", seed, draws=1) for seed in range(650)]
    assert all(((first.canvas_GN == MASK) != (second.canvas_GN == MASK)).all() for first, second in views)
    counts = np.array([(first.canvas_GN == MASK).sum(axis=1) for first, _ in views])
    assert chisquare(np.bincount(counts[:, 1], minlength=13)).pvalue > 1e-3
    assert set(np.diff(np.sort(counts)).flat) == {3, 4}


def test_spg_masks_part_of_one_live_block_and_all_later_ones():
    seen = []
    for seed in range(900):
        (view,) = draw("spg", seed, draws=1, prompt_mask_rate=0.0)
        for masked, live in zip(view.canvas_GN == MASK, group_of().live_BGN[0].numpy(), strict=True):
            block = masked.argmax() // 4
            assert live[masked.argmax()] and masked[4 * block + 4 :].all()
            assert not (masked & ~live)[: 4 * block + 4].any()
        seen.append((view.canvas_GN[0] == MASK).sum())
    assert chisquare(np.bincount(seen)[1:]).pvalue > 1e-3 and set(seen) == set(range(1, 13))


def test_distillation_asks_for_some_of_the_teachers_tokens_and_shows_only_the_others():
    group, counts = group_of(teacher=6), set()
    for seed in range(60):
        view = teacher_view(group, 0, MASK, False, np.random.default_rng(seed))
        asked, shown = view.targets_GN != IGNORED, view.canvas_GN != MASK
        assert (
            len(view.inputs) == 1
            and ((asked ^ shown) == group.teacher_BGN[0].numpy()).all()
            and not (asked & shown).any()
        )
        counts.add(asked[0].sum())
    assert counts == set(range(1, 7))


def test_an_unknown_objective_is_refused_with_the_choices():
    with pytest.raises(InputError, match="coupled-grpo, diffu-grpo, espo, spg, trajectory, wd1"):
        config_of(name="ppo")


@pytest.mark.parametrize("name", OBJECTIVES)
def test_a_completion_without_a_reward_leaves_its_group_as_if_it_were_absent(name):
    views, config = draw(name, 0), config_of(name=name)
    scored = torch.tensor(np.stack([view.targets_GN != IGNORED for view in views]))[None]
    rates, live = torch.tensor([[view.rate for view in views]]), group_of().live_BGN
    raw = (-torch.rand(scored.shape, generator=torch.Generator().manual_seed(0))).requires_grad_()

    def gradient(rewards):
        size, now = len(rewards), raw * scored
        advantages, graded = group_advantages(torch.tensor(rewards)), torch.tensor(rewards).isfinite()
        parts = now[:, :, :size], now[:, :, :size].detach(), None, scored[:, :, :size], rates, live[:, :size]
        rows = size if name == "wd1" else 4  # wd1 averages over groups, the others over rows or tokens
        scores = scores_of(*parts, advantages[None], graded[None], rows, 27)
        return torch.autograd.grad(objective_terms(get_objective(name), scores, config)["loss"], raw)[0]

    assert gradient([3.0, 0.0, 0.5]).any()
    torch.testing.assert_close(gradient([3.0, 0.0, 0.5, math.nan]), gradient([3.0, 0.0, 0.5]))
    assert not gradient([1.0, *[math.nan] * 3]).any() and not gradient([math.nan] * 4).any()


@pytest.mark.parametrize("name", sorted(set(OBJECTIVES) - {"wd1"}))
def test_averaging_over_tokens_weighs_each_completion_by_its_length(name):
    views, group = draw(name, 0), group_of()
    scored = torch.tensor(np.stack([view.scored_GN for view in views]))[None]
    rates, raw = (
        torch.tensor([[view.rate for view in views]]),
        torch.full(scored.shape, -1.0, requires_grad=True),
    )

    def gradient(average):
        now, ones = raw * scored, torch.ones(1, 4)
        scores = scores_of(now, now.detach(), None, scored, rates, group.live_BGN, ones, ones > 0, 4, 27)
        return torch.autograd.grad(
            objective_terms(get_objective(name), scores, config_of(name, average=average))["loss"], raw
        )[0]

    by_rows, by_tokens = gradient("completions"), gradient("tokens")
    assert by_rows.any()
    torch.testing.assert_close(by_tokens, by_rows * torch.tensor([12, 5, 1, 9])[:, None] * 4 / 27)
    assert torch.equal(gradient(None), by_tokens if name in ("coupled-grpo", "spg") else by_rows)

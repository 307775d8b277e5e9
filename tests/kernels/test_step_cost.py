"""Budgets of launches and bytes for a step on a GPU, at the published models' shapes."""

import pytest

from benches.step_cost import CASES, count_case, count_step, meta_model
from canvasanneal.training.preflight.memory import weight_bytes
from canvasanneal.training.preflight.traffic import traffic


def test_a_step_of_sdar_makes_few_launches():
    cost = count_case("SDAR-4B")
    assert cost.launches["block_attention"] == 36  # or the count has missed Triton's launches
    assert cost.launches.total() <= 520


def test_a_layer_of_diffusion_gemma_norms_in_two_launches():
    launches = count_case("DiffusionGemma").launches
    assert (launches["sandwich"], launches["norm"], launches["rope_into_cache"]) == (2 * 30, 3, 30)
    assert launches.total() <= 1050


def test_expert_lora_moves_little_more_than_the_experts_do():
    cost = count_case("LLaDA-MoE, exact, expert LoRA")
    # Every slot's output is written and read, in each layer but the last.
    least = 15 * 2 * (96 * 456 * 8) * 2048 * 2
    assert least < cost.bytes.total() <= 260e9
    assert cost.launches["place"] == 16  # one sort a layer


@pytest.mark.parametrize("case", ["LLaDA2-mini", "LLaDA-MoE, dual cache"])
def test_no_layer_copies_or_casts_in_a_launch_of_its_own(case):
    """As a router's fp32 operands would, or a write to the KV cache."""
    launches = count_case(case).launches
    assert sum(launches[name] for name in ("_to_copy", "clone", "cat", "copy_", "index_copy_")) < 16


@pytest.mark.parametrize("case", CASES)
def test_the_dry_runs_arithmetic_follows_the_count(case):
    config, options, step = CASES[case]
    model = meta_model(config, **options)
    counted, reckoned = count_step(model, step), traffic(model)
    moved = step.rows * (step.tokens * reckoned.token_bytes + step.keys * reckoned.key_bytes)
    assert reckoned.launches == pytest.approx(counted.launches.total(), rel=0.1)
    assert moved + weight_bytes(model) == pytest.approx(counted.bytes.total(), rel=0.15)

"""The trajectory likelihood, against one forward of transformers for each state that the sampler saw."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from scipy.stats import chisquare

import canvasanneal as ca
from canvasanneal.errors import InputError
from canvasanneal.rl.trajectory import in_own_state, merge_steps, number_steps
from tests.models.checkpoints import BLOCK_FAMILIES, FAMILIES, random_ids
from tests.models.conftest import checkpoint
from tests.rl.groups import MASK, config_of, group_of, viewer
from tests.rl.naive import replay

__all__ = ["checkpoint"]

[PROMPT] = random_ids(6)
CLOSE = {"atol": 2e-4, "rtol": 1e-4}


def rollouts(model, temperature, length=10, **settings):
    """Three rows after a teacher's three tokens, with one more of them further on."""
    canvas = torch.full((length,), model.mask_id)
    canvas[[0, 1, 2, 7]] = 9
    settings = {"block_length": 5, "tokens_per_step": 2, "group_size": 3} | settings
    return ca.sample(model, [PROMPT], length=length, temperature=temperature, canvases=[canvas], **settings)


@pytest.mark.parametrize("temperature", [0.0, 0.7])
@pytest.mark.parametrize("family", [*FAMILIES, *BLOCK_FAMILIES, "llama", "modernbert"])
def test_the_sampler_and_the_learner_agree_with_a_naive_replay(checkpoint, family, temperature):
    model = checkpoint(family).load()
    out, logits_of = (
        rollouts(model, temperature),
        model.logits if family == "llama" else checkpoint(family).logits,
    )
    with torch.no_grad():
        expected = torch.stack(
            [
                replay(logits_of, model, PROMPT, *row, temperature or 1)
                for row in zip(out.tokens, out.commit_step, strict=True)
            ]
        )
    found = ca.trajectory_logprobs(model, PROMPT, out.tokens, out.commit_step, temperature=temperature)
    torch.testing.assert_close(found, expected, **CLOSE)
    torch.testing.assert_close(out.logprobs, expected, **CLOSE)
    assert ((found == 0) == (out.commit_step < 0)).all() and not out.logprobs[out.commit_step < 0].any()


@pytest.mark.parametrize(
    "mode", [{"tokens_per_step": 1}, {"tokens_per_step": 3}, {"threshold": 0.2}], ids=str
)
@pytest.mark.parametrize("family", [*BLOCK_FAMILIES, "llama"])
def test_they_agree_in_a_block_that_passes_the_canvass_end(checkpoint, family, mode):
    model, prompts = checkpoint(family).load(), random_ids(4, 5, 6, 7)
    out = ca.sample(model, prompts, length=8, temperature=1.0, group_size=4, **mode)
    assert model.mask_id not in out.tokens
    for prompt, *group, logprobs in zip(
        prompts, out.tokens.split(4), out.commit_step.split(4), out.logprobs.split(4), strict=True
    ):
        torch.testing.assert_close(ca.trajectory_logprobs(model, prompt, *group), logprobs, **CLOSE)


def test_greedy_tokens_are_not_scored_in_a_block_whose_end_was_cut_off(checkpoint):
    model = checkpoint("sdar").load()
    model.stop_ids = ()
    out = ca.sample(model, [PROMPT], length=7, tokens_per_step=1)
    assert out.commit_step.max() > 6  # a pass wrote beyond the canvas first
    with pytest.raises(InputError, match="whole blocks of 4"):
        ca.trajectory_logprobs(model, PROMPT, out.tokens, out.commit_step, temperature=0)


@pytest.mark.parametrize("family", ["dream", "sdar", "llama"])
def test_gradients_equal_the_replays_and_one_segment_is_the_one_step_likelihood(checkpoint, family):
    model = checkpoint(family).load().requires_grad_()
    out = ca.sample(
        model, [PROMPT], length=10, block_length=5, tokens_per_step=1, temperature=1.0, group_size=2
    )
    rows = zip(out.tokens, out.commit_step, strict=True)
    expected = sum(replay(model.logits, model, PROMPT, *row, 0.6).sum() for row in rows)
    found = ca.trajectory_logprobs(model, PROMPT, out.tokens, out.commit_step, temperature=0.6).sum()
    for ours, theirs in zip(
        *(torch.autograd.grad(x, list(model.parameters())) for x in (found, expected)), strict=True
    ):
        assert (ours - theirs).norm() <= 1e-4 * theirs.norm()
    merged = ca.trajectory_logprobs(model, PROMPT, out.tokens, out.commit_step, segments=1)
    torch.testing.assert_close(merged, ca.one_step_logprobs(model, PROMPT, out.tokens))


@pytest.mark.parametrize(
    ("family", "halves"), [("llada", lambda step: step // 4), ("sdar", lambda step: step // 2)]
)
def test_segments_merge_neighbouring_steps(checkpoint, family, halves):
    """Two of a row's eight steps, or of each block's four."""
    model, [prompt] = checkpoint(family).load(), random_ids(4)
    out = ca.sample(model, [prompt], length=8, steps=8, block_length=4, temperature=1.0)
    found = ca.trajectory_logprobs(model, prompt, out.tokens, out.commit_step, segments=2)
    expected = replay(model.logits, model, prompt, out.tokens[0], halves(out.commit_step[0]))
    torch.testing.assert_close(found[0], expected, **CLOSE)


@pytest.mark.parametrize(
    ("family", "tokens"), [("llada", (1 + 2 * 3) * 12), ("sdar", 4 + 2 * 4 + 4 * (1 + 2 + 2 * 2))]
)
def test_one_forward_holds_each_distinct_state_once(checkpoint, family, tokens):
    model, ran, [prompt, ids] = checkpoint(family).load(), [], random_ids(4, 16)
    model.embed_tokens.register_forward_hook(lambda _, inputs, output: ran.append(len(output)))
    ca.trajectory_logprobs(model, prompt, ids.view(2, 8)[[0, 1, 0]], torch.arange(8).repeat(3, 1) // 2)
    assert ran == [tokens]


def test_an_approximate_cache_shows_as_a_gap_and_a_threshold_does_not(checkpoint):
    model = checkpoint("llada").load()

    def gap(**settings):
        out = rollouts(model, 1.0, **settings)
        return (ca.trajectory_logprobs(model, PROMPT, out.tokens, out.commit_step) - out.logprobs).abs().max()

    assert gap(threshold=0.3) < 2e-4 < 0.05 < gap(cache="dual")


def test_steps_are_numbered_merged_and_told_apart_as_a_loop_would():
    rng = np.random.default_rng(0)
    for size, prompt in ((None, 3), (4, 3), (3, 6)):
        commit, scored = rng.integers(-1, 30, (20, 13)), rng.random((20, 13)) < 0.8
        steps = number_steps(commit, block := (prompt + np.arange(13)) // (size or 99))
        merged = merge_steps(steps, scored & (steps >= 0), 3)
        own = in_own_state(steps, merged)
        for g, n in np.ndindex(commit.shape):
            earlier = {step for step in commit[g, block == block[n]] if 0 <= step < commit[g, n]}
            assert steps[g, n] == (len(earlier) if commit[g, n] >= 0 else -1)
            assert own[g, n] == (
                steps[g, n] >= 0 and ((merged[g] < merged[g, n]) == (steps[g] < steps[g, n])).all()
            )
        for row_steps, row_merged, row_scored in zip(steps, merged, scored & (steps >= 0), strict=True):
            sizes = [len(set(row_steps[row_scored & (row_merged == k)])) for k in set(row_merged[row_scored])]
            assert len(sizes) == min(3, sum(sizes)) and max(sizes) - min(sizes) <= 1
            assert (np.diff(row_merged[row_steps.argsort()]) >= 0).all()


def test_sampled_states_are_the_samplers_own_and_equally_likely():
    config, group, counts = config_of("trajectory", states=3, thinning="sample"), group_of(teacher=2), 0
    for seed in range(300):
        [view] = viewer(config).views(group, 0, np.random.default_rng(seed))
        assert view.scored_GN.sum(axis=1).tolist() == [3, 3, 0, 3] and view.replayed_GN[view.scored_GN].all()
        for canvas, scored in zip(view.states.canvas_SL, view.states.scored_SL, strict=True):
            assert ((canvas == MASK) == (np.arange(12) >= scored.argmax())).all()
        counts = counts + view.scored_GN[0]
    assert not counts[:2].any() and chisquare(counts[2:]).pvalue > 1e-3


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"commit_step": torch.zeros(2, 3, dtype=torch.int64)}, "shape of tokens"),
        ({"commit_step": torch.zeros(1, 3)}, "must hold integers"),
        ({"segments": 0}, "segments is 0"),
        ({"temperature": -1.0}, "temperature is -1"),
    ],
)
def test_refusals(checkpoint, changes, cause):
    arguments = {"tokens": torch.ones(1, 3, dtype=torch.int64), "commit_step": torch.arange(3)[None]}
    with pytest.raises(InputError, match=cause):
        ca.trajectory_logprobs(checkpoint("llada").load(), PROMPT, **arguments | changes)


@pytest.mark.parametrize("family", ["sdar", "llada2"])
def test_the_published_samplers_log_probabilities(shared, family):
    folder = shared / "golden" / family
    cases, data = json.loads((folder / "cases.json").read_text()), load_file(folder / "cases.safetensors")
    model, close = ca.load_model(folder, block_size=cases["block_size"]), {"atol": cases["atol"], "rtol": 0}
    for case in cases["generate"] + cases["prefill"]:
        prompt, tokens, rank, expected = (
            data[f"{case['name']}.{part}"]
            for part in ("prompt_ids", "completion_ids", "commit_rank", "trajectory_logprobs")
        )
        settings = {key: case[key] for key in ("tokens_per_step", "threshold")}
        out = ca.sample(
            model, [prompt], length=len(tokens), canvases=[tokens.where(rank < 0, model.mask_id)], **settings
        )
        torch.testing.assert_close(out.logprobs[0], expected, **close)
        # What a last block held beyond the completion's length is not among the arguments.
        known = len(tokens) - (len(prompt) + len(tokens)) % model.block_size
        found = ca.trajectory_logprobs(model, prompt, tokens[None], rank[None])[0]
        torch.testing.assert_close(found[:known], expected[:known], **close)

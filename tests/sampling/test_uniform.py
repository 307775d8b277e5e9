"""DiffusionGemma's sampler, against transformers' own under the same noise."""

import copy
import math
from dataclasses import replace
from itertools import count
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_map

import canvasanneal as ca
from canvasanneal.errors import InputError, RunError
from canvasanneal.ops.sampling import draw
from canvasanneal.sampling import runner
from canvasanneal.sampling.batcher import Batcher, digest
from canvasanneal.sampling.config import SamplingConfig
from canvasanneal.sampling.prefix_cache import PrefixCache
from canvasanneal.sampling.schedule import mix
from canvasanneal.sampling.step import denoise
from canvasanneal.sampling.uniform.schedule import uniform_tokens
from canvasanneal.settings import recipes
from tests.kernels.sanitizer import poisoned_memory
from tests.models.gemma_checkpoint import CANVAS, VOCAB, write_gemma
from tests.sampling import test_prefixes
from tests.sampling.test_runner import captures  # noqa: F401

PROMPTS = [torch.tensor(ids) for ids in ([2, 40, 41], [2, 40, 41, 90, 17, 200, 33, 64, 12], [2])]
# Random weights need these to keep some draws and not others, and to stop at different steps.
LOOSE = {"steps_per_canvas": 7, "entropy_bound": 1.0, "stop_entropy": 0.2}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """With weaker layers a model leans to the token that it is shown, so that a canvas can settle."""
    reference = write_gemma(folder := tmp_path_factory.mktemp("gemma"))
    for name, weight in reference.named_parameters():
        if name.endswith(
            ("post_attention_layernorm.weight", "post_feedforward_layernorm.weight", "model.norm.weight")
        ):
            weight.mul_(0.65)
    reference.save_pretrained(folder)
    return ca.load_model(folder), reference


def canvas_with(length, given):
    canvas = torch.full((length,), -1)
    canvas[list(given)] = torch.tensor(list(given.values()), dtype=torch.int64)
    return canvas


def transformers_reply(reference, prompt, canvas, key, config):
    """Its tokens and its number of steps. Only its random numbers are ours, and a given token is forced."""
    from transformers import LogitsProcessorList
    from transformers.models.diffusion_gemma import generation_diffusion_gemma as theirs

    row_key, steps, blocks = mix(np.array([digest(f"0 {key}".encode())]), np.array([0])), [0], count()
    given, prepare = None, reference._prepare_denoiser_inputs

    def step_key():
        return mix(row_key, np.array(steps))

    def noise(*_, **__):
        return torch.from_numpy(uniform_tokens(step_key(), CANVAS, VOCAB))

    def opening(*arguments, **options):
        nonlocal given
        given = canvas.view(-1, 1, CANVAS)[next(blocks)]
        drawn, *rest = prepare(*arguments, **options)
        return drawn.where(given < 0, given), *rest

    def forced(_, scores):
        certain = torch.full_like(scores, -1e4).scatter(2, given.clamp(min=0)[..., None], 0)
        return scores.where(given[..., None] < 0, certain)

    def multinomial(probabilities, num_samples):
        keys = torch.from_numpy(step_key()) + torch.arange(CANVAS)
        steps[0] += 1
        return draw(probabilities.log(), keys, mask_id=-1, temperature=1.0)[0][:, None]

    with (
        patch.object(theirs.EntropyBoundSampler, "initialize_canvas", noise),
        patch.object(reference, "_prepare_denoiser_inputs", opening),
        patch.object(torch, "multinomial", multinomial),
    ):
        output = reference.generate(
            prompt[None],
            logits_processor=LogitsProcessorList([forced]),
            max_new_tokens=len(canvas),
            eos_token_id=[],
            **config,
        )
    return output.sequences[0, len(prompt) :], steps[0]


def test_it_writes_the_tokens_of_transformers_sampler(models):
    from transformers.models.diffusion_gemma.generation_diffusion_gemma import EntropyBoundSamplerConfig

    model, reference = models
    canvases = [canvas_with(24, given) for given in ({}, {0: 70, 1: 71, 2: 72, 13: 9}, {})]
    ours = ca.sample(model, PROMPTS, length=24, canvases=canvases, keys=[0, 1, 2], hints=True, **LOOSE)
    config = {"max_denoising_steps": 7, "confidence_threshold": 0.2}
    config["sampler_config"], taken = EntropyBoundSamplerConfig(1.0), set()
    for key, (prompt, canvas) in enumerate(zip(PROMPTS, canvases, strict=True)):
        tokens, steps = transformers_reply(reference, prompt, canvas, key, config)
        assert ours.tokens[key].tolist() == tokens.tolist()
        taken.add(steps)
    assert torch.equal(ours.commit_step < 0, torch.stack(canvases) >= 0) and ours.writes is None
    assert len(taken) > 1 and min(taken) > 6, "the stopping rule must decide something"


def test_the_recipe_decodes_as_transformers_does_by_default(models):
    model, reference = models
    config = SamplingConfig(**recipes.load("diffusion-gemma", "evaluate")[0]["sampling"])
    [ours] = ca.sample(model, PROMPTS[:1], config, length=CANVAS, keys=[0]).tokens
    theirs, _ = transformers_reply(reference, PROMPTS[0], canvas_with(CANVAS, {}), 0, {})
    assert ours.tolist() == theirs.tolist()
    defaults = reference.generation_config._get_default_generation_params()
    assert config.steps_per_canvas == defaults["max_denoising_steps"]
    assert config.stop_entropy == defaults["confidence_threshold"]
    assert config.entropy_bound == defaults["sampler_config"].entropy_bound
    assert config.temperature_schedule == (defaults["t_max"], defaults["t_min"])


def test_batching_and_graphs_change_no_draw_and_the_learner_agrees(models, captures):  # noqa: F811
    """The first canvas of one row is all given, and the last canvas of every row is cut."""
    model, _ = models
    canvases = [canvas_with(20, given) for given in ({}, dict.fromkeys([*range(10), 18], 50), {})]
    options = {"length": 20, "canvases": canvases, "group_size": 2, "hints": True, "temperature": 1.3} | LOOSE
    whole = ca.sample(model, PROMPTS, cuda_graphs=False, **options)
    assert not captures and not torch.equal(whole.tokens[0], whole.tokens[1])
    for other in {"max_batch_tokens": 70}, {"rows": [3], "cuda_graphs": False}:
        found, rows = ca.sample(model, PROMPTS, **options, **other), other.get("rows", slice(None))
        assert torch.equal(found.tokens, whole.tokens[rows])
        torch.testing.assert_close(found.logprobs, whole.logprobs[rows], atol=1e-3, rtol=1e-4)
    assert captures
    for index, prompt in enumerate(PROMPTS):
        rows = slice(2 * index, 2 * index + 2)
        arguments = model, prompt, whole.tokens[rows], whole.commit_step[rows]
        scored = ca.trajectory_logprobs(*arguments, writes=whole.writes[rows])
        torch.testing.assert_close(scored, whole.logprobs[rows], atol=1e-3, rtol=1e-4)
    assert (whole.tokens[2:4, :10] == 50).all() and whole.logprobs[:2].sum() < -1
    with pytest.raises(InputError, match="without its writes needs a mask token"):
        ca.trajectory_logprobs(*arguments)


def test_a_shorter_record_has_each_canvass_last_step_and_an_even_sample_of_the_others(models):
    config = SamplingConfig(16, temperature=1.0, steps_per_canvas=4, stop_entropy=0)
    whole = ca.sample(models[0], PROMPTS[:1], config, keys=[0]).writes[0]
    with Batcher(models[0], config, 40, 20, recorded_steps=2) as batcher:
        rows = batcher.add(PROMPTS[0], group_size=40)
        while batcher:
            batcher.step()
    assert all(row.writes.start_K.tolist() == [0, 0, 8, 8] for row in rows)
    counts = torch.cat([row.writes.step_K for row in rows]).bincount().view(2, 4)
    assert (counts[:, 3] == 40).all() and (counts[:, :3] - 40 / 3).abs().max() < 10
    for name, part in vars(rows[0].writes).items():
        torch.testing.assert_close(part, getattr(whole, name)[rows[0].writes.step_K], atol=1e-4, rtol=0)


def test_a_step_never_reads_a_tensors_values(models):
    """Fake tensors have no values, so any host sync raises."""
    with patch.object(runner, "denoise", side_effect=denoise) as spy:
        ca.sample(models[0], PROMPTS, length=16, steps=2)
    model, state, plan, longest = spy.call_args.args
    with FakeTensorMode(allow_non_fake_inputs=True) as fake:
        plan, predictions, cache = tree_map(fake.from_tensor, (plan, state.predictions, state.cache))
        denoise(model, replace(state, predictions=predictions, cache=cache), plan, longest)


def test_a_row_stops_with_its_canvas_and_a_later_turn_reuses_its_text(models):
    model, _ = models
    canvas, config = canvas_with(24, {9: model.eos_id}), SamplingConfig(24, stop_early=True, **LOOSE)
    whole = ca.sample(model, PROMPTS[:1], config, canvases=[canvas], keys=[0], stop_early=False).tokens[0]
    with Batcher(model, config, 1, 64) as batcher:
        [first] = batcher.add(PROMPTS[0], canvas=canvas)
        while batcher:
            batcher.step()
            finished = batcher.finished_length(first)
            assert torch.equal(batcher.read(first)[: min(finished, 16)], whole[: min(finished, 16)])
        assert (first.tokens[16:] == model.eos_id).all() and (whole[16:] != model.eos_id).any()
        history, before = torch.cat([PROMPTS[0], first.tokens[:10], PROMPTS[1]]), batcher.tokens_run
        [second] = batcher.add(history)
        batcher.step()
        assert batcher.tokens_run - before == len(history) - len(
            PROMPTS[0]
        )  # a canvas is stored, and one opens
        while batcher:
            batcher.step()
    assert torch.equal(second.tokens, ca.sample(model, [history], config, keys=[0]).tokens[0])


@pytest.mark.parametrize("budget", [None, 120])
def test_turns_draw_the_same_from_reused_text_as_afresh(models, monkeypatch, budget):
    """Shared text passes the window and lies in several ranges. The small budget evicts and moves it."""
    model = models[0]
    monkeypatch.setattr(model, "stop_ids", (model.eos_id, *range(20, 40)))
    config = SamplingConfig(20, temperature=1.0, steps_per_canvas=2, stop_early=True, max_batch_tokens=budget)

    def run():
        with poisoned_memory():
            batcher = Batcher(model, config, 4, 100, recorded_steps=2)
            turns = test_prefixes.play(batcher, test_prefixes.PROMPTS[:2], 2, 3)
        found = {(key, member): (row.tokens, row.logprobs) for _, key, member, row in turns}
        return found, batcher.tokens_run, turns[-1]

    reused, few, (context, _, _, row) = run()
    monkeypatch.setattr(PrefixCache, "is_on", False)
    afresh, many, _ = run()
    torch.testing.assert_close(reused, afresh, atol=1e-3, rtol=1e-4)
    assert few < many
    scored = ca.trajectory_logprobs(
        model, context, row.tokens[None], row.commit_step[None], writes=[row.writes]
    )
    torch.testing.assert_close(scored[0], row.logprobs, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(("temperature", "logprob"), [(1e-50, 0.0), (1e38, -math.log(VOCAB))])
def test_every_temperature_that_the_settings_allow_runs(models, temperature, logprob):
    found = ca.sample(models[0], PROMPTS[:1], length=CANVAS, steps=1, temperature=temperature).logprobs
    torch.testing.assert_close(found, torch.full((1, CANVAS), logprob))


def test_logits_that_are_not_finite_are_reported(models):
    model, _ = models
    model = copy.deepcopy(model)
    model.norm.weight.fill_(torch.nan)
    with pytest.raises(RunError, match="not finite"):
        ca.sample(model, PROMPTS[:1], length=CANVAS, steps=2)


@pytest.mark.parametrize(
    "setting",
    [
        {"threshold": 0.5},
        {"top_p": 0.5},
        {"top_k": 3},
        {"causal": True},
        {"remasking": "entropy"},
        {"tokens_per_step": 2},
        {"editing_threshold": 0.5},
    ],
    ids=str,
)
def test_settings_of_unmasking_are_refused(models, setting):
    with pytest.raises(InputError, match=f"sampling.{next(iter(setting))} cannot be used with this model"):
        ca.sample(models[0], PROMPTS, **setting)


def test_settings_of_uniform_noise_are_refused_for_other_models(checkpoint):
    with pytest.raises(InputError, match="entropy_bound is only for"):
        ca.sample(checkpoint("llada2").load(), PROMPTS, entropy_bound=1.0)

import json
import shutil
from itertools import accumulate
from types import SimpleNamespace
from unittest.mock import patch

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

import canvasanneal as ca
from canvasanneal.errors import InputError
from canvasanneal.ops import logprobs, sampling
from canvasanneal.training.preflight.checks import prepare
from canvasanneal.training.preflight.memory import Workload, estimate, plan_memory
from canvasanneal.training.preflight.probe import signal_bytes
from tests.training.support import graded_by, learner, settings

SHAPE = {"hidden": 128, "layers": 6, "heads": 2, "experts": 16, "top_k": 8, "expert_width": 64}
GEMMA = {
    "small_model": {"family": "diffusion-gemma", "canvas": 256},
    "objective": {"name": "trajectory"},
    "sampling": {"tokens_per_step": None},
}
VOCABULARY = 157_184


def allocations(function):
    """Bytes of each tensor made (positive) or freed (negative), in order."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        function()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return [event.nbytes() for event in events if event.name() == "[memory]"]


def measured_and_estimated(folder, *changes):
    config = settings(None, folder, {"small_model": SHAPE, "evaluate": False}, *changes)
    setup = prepare(config)
    uses = estimate(setup.skeleton, config, setup.engine, Workload(1024, False), 1, setup.device, 2**36)
    policy, ids = setup.load_policy(), torch.randint(256, (4, 256), generator=torch.Generator())

    def loss(policy):
        return policy(list(ids), [torch.arange(256)] * 4, ids.flatten(), starts=[0] * 4).mean()

    peak = max(accumulate(allocations(lambda: setup.engine.start(policy).update([loss, loss], 1e-4))))
    assert uses["weights"] == sum({x.data_ptr(): x.nbytes for x in policy.state_dict().values()}.values())
    return peak, uses["gradients"] + uses["optimizer"] + uses["activations"]


@pytest.mark.parametrize(
    "way",
    [
        {"finetune": "lora", "model": {"dtype": "bfloat16"}},
        {"finetune": "lora", "model": {"dtype": "bfloat16"}, "lora": {"targets": "all"}},
        {"finetune": "full", "model": {"dtype": "bfloat16"}},
        {"finetune": "full", "model": {"dtype": "float32"}},
        {"finetune": "lora", "lora": {"targets": "dense", "rank": 4}, **GEMMA},
    ],
)
def test_the_estimate_is_a_close_upper_bound_and_checkpointing_saves(tmp_path, way):
    kept, recomputed = (
        measured_and_estimated(tmp_path, way, {"engine": {"checkpoint_activations": on}})
        for on in (False, True)
    )
    for measured, estimated in (kept, recomputed):
        assert measured <= estimated <= 1.6 * measured
    assert recomputed[0] < 0.8 * kept[0]


def test_the_first_remedy_makes_a_refused_run_fit(tmp_path, monkeypatch):
    def plan(**engine):
        config = settings(None, tmp_path, small_model=SHAPE, engine=engine)
        setup = prepare(config)
        return plan_memory(setup.skeleton, config, setup.engine, Workload(50_000, True), setup.device)

    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=8 * 2**30))
    monkeypatch.setenv("LOCAL_SIZE", "2")
    with pytest.raises(InputError, match=r"of the 4\.0 on cpu .* Try --engine\.checkpoint_activations,"):
        plan()
    assert "GiB" in plan(checkpoint_activations=True) and "GiB" in plan(check_memory=False)


def test_the_estimate_counts_the_recorded_signals_where_they_lie(tmp_path):
    changes = {"small_model": {"canvas": 8}, "objective": {"states": 2}, "batch_size": 2, "group_size": 3}
    changes["sampling"] = {"length": 12, "steps_per_canvas": 3}
    with learner(settings(None, tmp_path, GEMMA, changes, evaluate=False)) as (stage, _):
        sampling, prompts = stage.config.sampling, [start.prompt for start in stage.actor.starts(0)]
        policy = prepare(stage.config).load_policy()
        whole = ca.sample(policy, prompts, sampling, group_size=3, stop_entropy=0).writes
        assert signal_bytes(stage) == sum(each.signal_KLD.nbytes for each in whole) * 2 // 3

    def plan(**named):
        setup = prepare(config := settings(None, tmp_path, GEMMA, **named))
        return plan_memory(setup.skeleton, config, setup.engine, Workload(64, False, 2**44), setup.device)

    assert "16384.0 GiB of the host's" in plan(card_gb=24, dry_run=True)
    with pytest.raises(InputError, match=r"signals 16384\.0.* Try a lower --objective\.states"):
        plan()


@pytest.fixture(scope="module")
def wide(warm, tmp_path_factory):
    """The warm model with LLaDA-MoE's vocabulary."""
    folder = shutil.copytree(warm, tmp_path_factory.mktemp("wide") / "model")
    tensors, generator = load_file(warm / "model.safetensors"), torch.Generator().manual_seed(0)
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        rows, width = tensors[name].shape
        tensors[name] = torch.cat([tensors[name], torch.randn(VOCABULARY - rows, width, generator=generator)])
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((warm / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": VOCABULARY}))
    return folder


def two_updates(model, folder, chunk_bytes, **changes):
    """The largest tensor that they or their rollouts make, and the running mean of their gradients.

    In the first, a group's softmax terms cancel, so alone it would not test the chunks' normaliser.
    """
    config = settings(model, folder, changes, finetune="lora", group_size=2, sampling={"steps": 2})
    with (
        learner(config) as (stage, engine),
        graded_by(lambda row: row % 2),
        patch.object(logprobs, "default_chunk_bytes", lambda _: chunk_bytes),
        patch.object(sampling, "default_chunk_bytes", lambda _: chunk_bytes),
    ):
        largest = max(allocations(lambda: [stage.step() for _ in (1, 2)]))
        return largest, torch.cat([engine.read("exp_avg", name).flatten() for name in engine.trained])


def test_the_largest_tensor_follows_the_chunk_not_the_batch_or_the_updates(wide, tmp_path):
    chunk, small = 2**21, {"batch_size": 2, "updates_per_round": 2}
    whole, expected = two_updates(wide, tmp_path, 2**30, **small)
    largest, gradient = two_updates(wide, tmp_path, chunk, **small)
    assert chunk / 2 < largest <= chunk < whole / 4
    assert (gradient - expected).norm() < 1e-4 * expected.norm()
    assert chunk / 2 < two_updates(wide, tmp_path, chunk, batch_size=4, updates_per_round=4)[0] <= chunk

"""A user's own objective, guidance and callback, from a file outside the checkout and as objects."""

import shutil
import sys

import numpy as np
import pytest
import torch
import yaml

import canvasanneal as ca
from canvasanneal import train
from canvasanneal.errors import InputError, RunError, Stopped
from canvasanneal.rl.objectives import diffu_grpo
from tests.training.support import (
    ROOT,
    TINY,
    assert_identical,
    assert_same_training,
    learner,
    rows,
    run,
    settings,
    terminated_at,
)

EXAMPLES = {"objective": "own_objective.py:OBJECTIVE", "guidance": "own_guidance.py:GUIDANCE"}


def from_python(warm, output, **changes):
    own = {"output": output, "model": {"path": warm}, "evaluate": False}
    return ca.run("train", **TINY | own | changes)


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    """Copies of the examples, in a process that may have imported the originals."""
    modules = [name.partition(".")[0] for name in EXAMPLES.values()]
    for name in modules:
        shutil.copy(ROOT / "examples" / f"{name}.py", tmp_path)
        monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [folder for folder in sys.path if folder != str(ROOT / "examples")])
    yield tmp_path
    for name in modules:
        sys.modules.pop(name, None)


@pytest.mark.parametrize("kind", EXAMPLES)
def test_an_example_trains_otherwise_than_the_default_and_resumes(warm, elsewhere, kind):
    assert len((elsewhere / f"own_{kind}.py").read_text().splitlines()) < 30
    (elsewhere / "tiny.yaml").write_text(yaml.safe_dump(TINY | {"evaluate": False, "steps": 10}))
    flags = ["--config", "tiny.yaml", "--model.path", str(warm)]
    train.main([*flags, "--output", "default"])
    flags += [f"--{kind}.name", EXAMPLES[kind]]
    train.main([*flags, "--output", "whole"])
    with terminated_at(6):
        run(warm, "cut", {kind: {"name": EXAMPLES[kind]}}, evaluate=False, steps=10)
    train.main(["--output", "cut", "--resume"])
    assert_identical(elsewhere / "cut", elsewhere / "whole")
    own, default = rows("whole"), rows("default")
    assert own[0]["grad_norm"] > 0 and own[0]["grad_norm"] != default[0]["grad_norm"]
    assert ("stair" in own[-1]) == (kind == "guidance")


def test_objects_go_the_way_of_the_built_in_ones(warm, tmp_path):
    class Annealed(ca.Guidance):
        def mask_ratio(self, start):
            return ca.Curriculum(p_pure=0.5).mask_ratio(start.progress, start.rng)

    from_python(warm, tmp_path / "built-in")
    objective = TINY["objective"] | {"name": ca.Objective(diffu_grpo.loss)}
    from_python(warm, tmp_path / "own", objective=objective, guidance=Annealed)
    assert_identical(tmp_path / "own", tmp_path / "built-in")
    with pytest.raises(InputError, match="<Annealed> was passed from Python"):
        ca.run("train", **yaml.safe_load((tmp_path / "own/config.yaml").read_text()) | {"resume": True})


def test_a_guidances_state_is_resumed_and_does_not_reach_the_next_run(warm, tmp_path):
    class Counting(ca.Guidance):
        def observe(self, rollouts):
            self.state["seen"] = self.state.get("seen", 0) + rollouts.rewards_BG.numel()
            self.state["rounds"] = [*self.state.get("rounds", []), rollouts.starts[0].round]

    guidance = Counting()
    with terminated_at(2):
        from_python(warm, tmp_path / "cut", guidance=guidance)
    for name in ("cut", "whole"):
        from_python(warm, tmp_path / name, guidance=guidance, resume=True)
        assert [row["seen"] for row in rows(tmp_path / name)] == [20] * 4 + [40] * 2


@pytest.mark.parametrize("state", [{"x": torch.ones(1)}, {1: 2}, {"x": (1, 2)}], ids=str)
def test_a_state_that_would_not_survive_a_checkpoint_stops_the_run_at_once(warm, tmp_path, state):
    guidance = ca.Guidance()
    guidance.state = state
    with pytest.raises(RunError, match="guidance's state"):
        from_python(warm, tmp_path, guidance=guidance)


def test_a_masking_may_score_less_than_it_masks(warm, tmp_path):
    seen = []

    def draw(group, config, rng):
        return [ca.Masking(group.open_GN, np.arange(16) % 2 == 0)]

    def loss(scores, config):
        seen.append(scores)
        return scores.now_BVGN.sum()

    objective = {"name": ca.Objective(loss, draw), "prompt_mask_rate": 0}
    from_python(warm, tmp_path, objective=objective, steps=1)
    with learner(settings(warm, tmp_path / "other", steps=1)) as (stage, _):
        stage.step()
    whole = [
        ca.one_step_logprobs(ca.load_model(warm), start.prompt, tokens_GN)
        for start, tokens_GN in zip(stage.rollouts.starts, stage.rollouts.tokens_BGN, strict=True)
    ]
    expected = torch.stack(whole) * stage.rollouts.live_BGN * (torch.arange(16) % 2 == 0)
    torch.testing.assert_close(seen[0].now_BVGN[:, 0].detach(), expected)


@pytest.mark.parametrize("name", ["coupled-grpo", "espo", "spg"])
def test_a_group_that_spans_micro_batches_gives_the_same_training(warm, tmp_path, name):
    sizes = []

    def watch_sizes(step, metrics, model):
        model.embed_tokens.register_forward_hook(lambda *call: sizes.append(len(call[2])))

    run(warm, tmp_path / "whole", objective={"name": name}, evaluate=False)
    objective, engine = TINY["objective"] | {"name": name}, {"micro_batch_tokens": 100}
    with terminated_at(4):
        from_python(warm, tmp_path / "cut", objective=objective, engine=engine, callbacks=watch_sizes)
    assert 0 < max(sizes) <= 100  # a group takes over 200
    from_python(warm, tmp_path / "cut", objective=objective, engine=engine, resume=True)
    assert_same_training(tmp_path / "cut", tmp_path / "whole")


def test_a_callback_sees_the_model_adds_to_the_log_and_stops_the_run(warm, tmp_path):
    def watch(step, metrics, model):
        metrics["scale"] = model.norm.weight.sum().item()
        return np.int64(step) == 3

    with pytest.raises(Stopped, match="step 3"):
        from_python(warm, tmp_path, callbacks=[watch])
    from_python(warm, tmp_path, callbacks=[watch], resume=True)
    scales = [row["scale"] for row in rows(tmp_path)]
    assert len(set(scales)) == 6 and scales[-1] == ca.load_model(tmp_path / "model").norm.weight.sum()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"objective": {"name": "own_guidance.py:GUIDANCE"}}, "is not a canvasanneal.Objective"),
        ({"guidance": {"name": "own_objective.py:OBJECTIVE"}}, "is not a canvasanneal.Guidance"),
        ({"guidance": {"name": "missing.py:GUIDANCE"}}, "guidance.name: cannot import missing.py"),
        ({"guidance": {"name": "gentle"}}, "adaptive, canvasanneal, igpo, or give your own"),
        ({"callbacks": "own_objective.py:loss"}, r"must take \(step, metrics, model\)"),
    ],
)
def test_a_wrong_name_is_refused_before_anything_is_written(warm, elsewhere, changes, cause):
    with pytest.raises(InputError, match=cause):
        run(warm, "run", changes)
    assert not (elsewhere / "run").exists()

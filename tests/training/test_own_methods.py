"""A user's own objective, guidance and callback, from a file outside the checkout and as objects."""

import shutil
import sys
from dataclasses import dataclass, make_dataclass
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
import yaml

import canvasanneal as ca
from canvasanneal import train
from canvasanneal.errors import InputError, RunError, Stopped
from canvasanneal.methods.objectives import diffu_grpo
from canvasanneal.tasks.rewards.grading import Grade, Grader
from tests.training.support import (
    ROOT,
    TINY,
    assert_identical,
    assert_same_training,
    learner,
    refusal,
    rows,
    run,
    settings,
    state,
    terminated_at,
)

EXAMPLES = {"objective": "own_objective.py:OBJECTIVE", "guidance": "own_guidance.py:GUIDANCE"}


def from_python(warm, output, **changes):
    own = {"output": output, "model": {"path": warm}, "evaluate": False}
    return ca.run("train", **TINY | own | changes)


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    """Copies of the examples, in a process that may have imported the originals."""
    modules = [name.partition(".")[0] for name in EXAMPLES.values()] + ["credit_by_step"]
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
    objective = TINY["objective"] | {"name": ca.Objective(diffu_grpo.loss, kl=diffu_grpo.kl)}
    from_python(warm, tmp_path / "own", objective=objective, guidance=Annealed)
    assert_identical(tmp_path / "own", tmp_path / "built-in")
    for missing, given in (("Annealed", {"objective": objective}), ("Objective", {"guidance": Annealed})):
        with pytest.raises(InputError, match=f"<{missing}> was passed from Python"):
            ca.run("train", config=tmp_path / "own/config.yaml", resume=True, **given)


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


def test_credit_by_step_has_a_setting_and_a_metric_and_resumes(warm, elsewhere, capsys):
    assert len((elsewhere / "credit_by_step.py").read_text().splitlines()) < 40
    (elsewhere / "tiny.yaml").write_text(yaml.safe_dump(TINY | {"evaluate": False, "log_all_groups": True}))
    flags = f"--config tiny.yaml --model.path {warm} --objective.name credit_by_step.py:OBJECTIVE"
    train.main(f"{flags} --objective.discount 0.5 --output whole".split())
    with terminated_at(2):
        objective = {"name": "credit_by_step.py:OBJECTIVE", "discount": 0.5}
        ca.run("train", config="tiny.yaml", model={"path": warm}, objective=objective, output="cut")
    assert "discount was 0.5 and is now 0.7" in refusal(
        capsys, train, "--output cut --resume --objective.discount 0.7"
    )
    train.main(["--output", "cut", "--resume"])
    assert_identical(elsewhere / "cut", elsewhere / "whole")

    samples, credits = [row for row in rows("whole", "samples.jsonl") if row["step"] == 5], []
    live_RN = state("whole")["round/live_BGN"].flatten(0, 1)
    for sample, live_N in zip(samples, live_RN, strict=True):
        mean = np.mean([other["reward"] for other in samples if other["group"] == sample["group"]])
        steps = sample["commit_step"][: live_N.sum()]
        credits += [abs(sample["reward"] - mean) * 0.5 ** (max(steps) - step) for step in steps if step >= 0]
    assert rows("whole")[-1]["credit"] == pytest.approx(np.mean(credits)) and np.mean(credits) > 0

    with pytest.raises(SystemExit):
        train.main(["--objective.name", "credit_by_step.py:OBJECTIVE", "--help"])
    assert "The share of the next step's credit" in " ".join(capsys.readouterr().out.split())


def test_a_loss_sees_rewards_and_credit_by_token_and_logs_only_what_it_returns(warm, tmp_path):
    @dataclass(frozen=True)
    class Options:
        scale: float = 1.0
        kl_weight: float = 0.25  # a shared setting, with another default

    def advantages(rollouts, config):
        centred_BG = rollouts.rewards_BG - rollouts.rewards_BG.mean(dim=1, keepdim=True)
        return (centred_BG[..., None] * torch.arange(16) * config.scale).numpy()

    def loss(scores, config):
        seen.append(scores)
        return -(scores.now_BVGN * scores.advantages_BGN[:, None]).sum(), {"weight": config.kl_weight}

    def grade(self, items):
        rewards = [Grade({"r": row % 4}, False) for row in range(len(items))]
        return [Grade({}, False, error="the judge is down"), *rewards[1:]]

    seen, objective = [], ca.Objective(loss, advantages=advantages, options=Options)
    with patch.object(Grader, "_grade", grade):
        from_python(warm, tmp_path, objective={"name": objective, "scale": 2}, steps=1)
    [scores], [row] = seen, rows(tmp_path)
    assert scores.rewards_BG.tolist() == [[0, 1, 2, 3]] * 5 and scores.graded_BG.sum() == 19
    assert not scores.advantages_BGN[0].any()  # the failed reward's NaN spread through its group
    assert (scores.advantages_BGN[1:] == (torch.arange(4) - 1.5)[:, None] * torch.arange(16) * 2).all()
    assert row["weight"] == 0.25 and "clip_fraction" not in row
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["objective"]["scale"] == 2


def test_a_guidance_has_options_and_may_sample_again(warm, tmp_path):
    class BestOfTwo(ca.Guidance):
        options = make_dataclass("Options", [("attempt", int, 0)])

        def revise(self, policy, rollouts):
            starts = [self.actor.retry(start, self.config.guidance.attempt) for start in rollouts.starts]
            retries.append(self.actor.resample(policy, rollouts, starts))
            rollouts.put((1, 2), retries[-1], (1, 0))

    retries = []
    for attempt in (0, 4):
        guidance = {"name": BestOfTwo, "attempt": attempt}
        from_python(warm, tmp_path / str(attempt), guidance=guidance, steps=1)
    assert not torch.equal(retries[0].tokens_BGN, retries[1].tokens_BGN)
    stored = state(tmp_path / "4")
    assert torch.equal(stored["round/tokens_BGN"][1, 2], retries[1].tokens_BGN[1, 0])
    assert stored["round/rewards_BG"][1, 2] == retries[1].rewards_BG[1, 0]
    assert rows(tmp_path / "4")[0]["rollouts"] == 25


def test_another_methods_options_are_left_out_unless_typed(elsewhere, capsys, caplog):
    def printed(flags):
        with pytest.raises(SystemExit, match="0"):
            train.main([*flags.split(), "--print_config"])
        return yaml.safe_load(capsys.readouterr().out)["objective"]

    assert "clip" not in printed("--recipe coupled-grpo --objective.name wd1")
    own = printed("--objective.name credit_by_step.py:OBJECTIVE --objective.discount 0.5")
    (elsewhere / "own.yaml").write_text(yaml.safe_dump({"objective": own}))
    assert printed("--config own.yaml --objective.name trajectory").keys() == own.keys() - {"discount"}
    assert [message.split()[0] for message in caplog.messages] == ["objective.clip", "objective.discount"]

    released = ROOT / "tests/training/stored_run_v2/run/config.yaml"  # it has every method's options
    shutil.copy(released, "printed.yaml")
    assert "draws" not in printed("--config printed.yaml") and len(caplog.messages) == 2
    (elsewhere / "typo.yaml").write_text("objective: {name: espo, drawn: 3}")
    assert "no setting objective.drawn" in refusal(capsys, train, "--config typo.yaml")


def test_advantages_may_read_a_rewards_parts_in_a_run_that_first_tries_an_update(warm, tmp_path):
    @dataclass
    class Options:
        correction: float = 0.1  # its own, since it does not replay

        def __post_init__(self):
            self.twice = 2 * self.correction

    def advantages(rollouts, config):
        return torch.tensor([[grade.parts["correct"] for grade in group] for group in rollouts.grades])

    def loss(scores, config):
        return scores.now_BVGN.sum(), {"twice": config.twice, "least": scores.correction_BVGN.min()}

    objective = ca.Objective(loss, advantages=advantages, options=Options)
    from_python(warm, tmp_path / "first", objective=objective, steps=1, evaluate=True)
    assert [(row["twice"], row["least"]) for row in rows(tmp_path / "first")] == [(0.2, 1)]
    other = ca.Objective(diffu_grpo.loss)  # of the same stored name, and without the first one's options
    ca.run(
        "train", run=tmp_path / "first", objective=other, output=tmp_path / "next", steps=1, evaluate=False
    )
    assert "correction" not in yaml.safe_load((tmp_path / "next/config.yaml").read_text())["objective"]


def logging_as(metrics):
    return ca.Objective(lambda scores, config: (scores.now_BVGN.sum(), metrics))


def with_options(*fields, **more):
    return ca.Objective(diffu_grpo.loss, options=make_dataclass("Options", fields, namespace=more))


@pytest.mark.parametrize(
    ("objective", "cause"),
    [
        (logging_as({"entropy": 1.0}), "logs entropy, which the run logs too"),
        (logging_as({"kl": 1.0}), "logs kl, which the run logs too"),
        (logging_as({"each": torch.ones(2)}), "logs each, which must be one number"),
        (
            ca.Objective(diffu_grpo.loss, advantages=lambda *_: torch.ones(5)),
            r"give \[5, 4\] or \[5, 4, 16\]",
        ),
        (ca.Objective(diffu_grpo.loss, advantages=lambda *_: torch.zeros(5, 4) / 0), "not finite"),
        (ca.Objective(diffu_grpo.loss, options=dict), "options must be a dataclass"),
        (with_options(("rate", float)), "objective.rate needs a default"),
        (with_options(("file", Path, Path())), "objective.file cannot be stored"),
        (with_options(("rate", float, 0), __post_init__=lambda self: float("x")), "options: ValueError"),
        ({"name": "wd1", "clip": 0.3}, "objective.clip"),
        ({"name": "espo", "states": 2}, "objective.states"),
    ],
)
def test_a_faulty_objective_is_refused_with_its_cause(warm, tmp_path, objective, cause):
    with pytest.raises(InputError, match=cause):
        from_python(warm, tmp_path, objective=objective, steps=1)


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

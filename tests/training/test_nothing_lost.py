"""Kills, damaged files and rewards that fail, after which a run must still tell the truth."""

import json
import shutil
import sys
from itertools import count
from pathlib import Path
from unittest.mock import patch

import pytest

from canvasanneal import api, train
from canvasanneal.errors import RunError
from canvasanneal.runs.best import BestFolder
from canvasanneal.settings.nested import merged
from canvasanneal.tasks.builtin.sorting import Sorting
from canvasanneal.training.health import Health
from tests.training.support import before_step, command, layers, refusal, rows, run, validated_at

VALIDATED = {"validation": {"every": 2, "size": 3}, "evaluate": False, "checkpoint_every": 3}
JUDGE = """
from pathlib import Path
def judge(completions, trainer_state, **_):
    if trainer_state.global_step >= 2 and Path("down").exists():
        raise ConnectionError("the judge is down")
    return [len(set(reply)) for reply in completions]
"""


class Killed(BaseException):
    pass


def summary_of(folder):
    return json.loads((Path(folder) / "summary.json").read_text())


def test_best_goes_back_with_the_checkpoint_when_a_replay_validates_otherwise(warm, tmp_path):
    seen = {}

    def kill(_, step):
        if step in (3, 5):
            seen[step - 1] = (tmp_path / "best/model.safetensors").read_bytes()
        if step == 5:
            raise Killed

    with validated_at(0.5, 0.75), before_step(kill), pytest.raises(Killed):
        run(warm, tmp_path, VALIDATED)
    with validated_at(0.25, None):
        command(train, f"--output {tmp_path} --resume")
    assert summary_of(tmp_path)["best_validation"] == {"step": 2, "accuracy": 0.5}
    assert (tmp_path / "best/model.safetensors").read_bytes() == seen[2] != seen[4]
    assert rows(tmp_path)[-1]["validation_accuracy"] is None
    assert "step 6: too few of the validation's replies were graded" in summary_of(tmp_path)["warnings"][-1]


def test_best_survives_a_kill_before_any_of_its_renames(tmp_path):
    """Two later bests are written, and then the run goes back to the first."""
    first, *later = ({"step": step, "accuracy": step / 10} for step in (2, 4, 6))

    def keep(best, score, surpassed):
        with best.replacing(score, surpassed) as draft:
            draft.mkdir()
            (draft / "weights").write_text(str(score["step"]))

    for fatal in count():
        best, renames = BestFolder(tmp_path / str(fatal)), count()

        def mortal(move, fatal=fatal, renames=renames):
            def moved(*paths):
                if next(renames) >= fatal:
                    raise Killed
                return move(*paths)

            return moved

        best.run.mkdir()
        keep(best, first, None)
        try:
            with (
                patch.object(Path, "rename", mortal(Path.rename)),
                patch.object(Path, "replace", mortal(Path.replace)),
            ):
                keep(best, later[0], first)
                keep(best, later[1], later[0])
                best.rewind(first)
            break
        except Killed:
            pass
        finally:
            assert best.rewind(first) and (best.run / "best/weights").read_text() == "2"
    assert fatal >= 7


def test_a_reward_that_keeps_failing_stops_the_run_where_it_can_be_resumed(
    warm, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("failing_judge.py").write_text(JUDGE)
    Path("down").touch()
    own = {
        "task": {"rewards": "failing_judge.py:judge"},
        "steps": 12,
        "updates_per_round": 2,
        "evaluate": False,
    }
    Path("mine.json").write_text(json.dumps(merged(layers(warm, "run", own, {"checkpoint_every": 5}))))
    message = refusal(capsys, train, "--config mine.json", status=1)
    assert "in 3 round(s) in a row, up to step 7" in message and "the judge is down" in message
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-000003"]
    Path("down").unlink()
    command(train, "--output run --resume")
    assert [row["step"] for row in rows("run") if row["reward"] is None] == [3, 4]
    [warning] = [warning for warning in summary_of("run")["warnings"] if "KL" not in warning]
    assert "the judge is down" in warning


@pytest.mark.parametrize(
    ("rounds", "stops_at"),
    [
        ([{"": "down"}], 1),
        ([{"": None}, {"": "down"}], None),
        ([{"": None}, {"": "down"}, {"": "down"}], 3),
        ([{"a": "down", "b": None}, {"b": None}, {"a": "down"}, {"a": "down", "b": None}, {"b": None}], 4),
    ],
)
def test_a_run_does_not_end_on_a_lasting_fault_of_any_source(rounds, stops_at):
    health, stopped = Health(), None
    for step, faults in enumerate(rounds, 1):
        metrics = {"round": step, "grad_norm": 1.0, "kl": 0.0, "no_signal_fraction": 0.5}
        try:
            health.observe(step, metrics, step == len(rounds), faults)
        except RunError:
            stopped = step
            break
    assert stopped == stops_at


def test_a_finished_run_is_mended_from_its_checkpoint(warm, tmp_path, capsys, caplog):
    run(warm, tmp_path, evaluate=False, steps=3)
    weights, metrics = (tmp_path / "model/model.safetensors").read_bytes(), tmp_path / "metrics.jsonl"
    resume = f"--output {tmp_path} --resume"
    shutil.rmtree(tmp_path / "model")
    command(train, resume)
    assert (tmp_path / "model/model.safetensors").read_bytes() == weights

    (tmp_path / "summary.json").write_text('{"version": 1, "st')
    metrics.write_bytes(metrics.read_bytes()[:-30])
    command(train, f"{resume} --steps 4")
    assert "summary.json is not valid JSON" in caplog.text and "metrics.jsonl has lost lines" in caplog.text
    assert [row["step"] for row in rows(tmp_path)] == [1, 2, 4] and summary_of(tmp_path)["steps"] == 4

    with patch.object(Sorting, "solve", lambda *_: "other"):
        assert "task.train_data have changed" in refusal(capsys, train, resume)
    shutil.rmtree(tmp_path / "checkpoints")
    assert "no checkpoint left" in refusal(capsys, train, f"{resume} --steps 5")


def test_a_tilde_is_the_home_folder(warm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    home.mkdir()
    (home / "mine.json").write_text(
        json.dumps(merged(layers(warm, "~/runs/a", {"steps": 1, "evaluate": False})))
    )
    command(train, "--config ~/mine.json")
    command(train, "--output ~/runs/a --resume --steps 2")
    api.run("export", run="~/runs/a", output=Path("~/exported"))
    assert summary_of(home / "runs/a")["steps"] == 2 and (home / "exported/config.json").is_file()
    assert list(tmp_path.iterdir()) == [home]

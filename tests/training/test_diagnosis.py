"""A run says why it is not learning: on the console, in its summary and in its report."""

import pytest

from canvasanneal import report
from canvasanneal.tasks.rewards.grading import Grade
from canvasanneal.training.config import TrainConfig
from canvasanneal.training.diagnosis import Diagnosis
from tests.training.support import command, run, terminated_at
from tests.training.test_objectives import by_checksum, graded_by

QUIET = {"evaluate": False, "updates_per_round": 1, "objective": {"kl_weight": 0.0}}


def findings(rounds):
    """Of rounds that are given as (tied, all right, reward), and then of the run's end."""
    diagnosis, config, found = Diagnosis(), TrainConfig(), []
    for step, (tied, right, reward) in enumerate(rounds, 1):
        metrics = {
            "no_signal_fraction": tied,
            "all_right_fraction": right,
            "reward": 0,
            "reward_pure": reward,
        }
        found += diagnosis.observe(step, len(rounds), metrics | {"round": step}, None, config)
    return [*found, *filter(None, [diagnosis.decline(None, None, config)])]


def test_ties_are_reported_once_when_they_become_most_groups():
    [finding] = findings([(0.2, 0.1, 1)] * 5 + [(0.8, 0.3, 1)] * 10)
    assert finding.startswith("step 8: most groups are tied") and "objective.advantages maxrl" in finding


def test_a_runaway_kl_is_reported_once():
    diagnosis, metrics = Diagnosis(), {"round": 1, "reward": None, "reward_pure": None}
    found = [
        list(diagnosis.observe(1, 9, metrics | {"kl": kl}, None, TrainConfig())) for kl in (0.9, 2, 0, 3)
    ]
    assert list(map(len, found)) == [0, 1, 0, 0] and "running away, at 2 nats" in found[1][0]


def test_a_passing_tie_and_a_solved_task_are_not_reported():
    assert not findings([(0.2, 0.1, 1), (0.2, 0.1, 1), (0.9, 0.1, 1)] * 4)
    assert not findings([(0.9, 0.85, 1)] * 12)


def test_a_fall_in_reward_is_reported_only_if_it_stands_out_of_the_noise():
    noise = [0.1 * (-1) ** step for step in range(60)]
    [finding] = findings([(0, 0, 1 - step / 100 + each) for step, each in enumerate(noise)])
    assert "reward_pure fell from 0.905 to 0.505" in finding and "optimizer.learning_rate" in finding
    assert not findings([(0, 0, 1 - step / 1000 + each) for step, each in enumerate(noise)])


@pytest.mark.parametrize(
    ("lost", "won", "is_clear"), [(12, 3, True), (9, 6, False), (3, 12, False), (0, 0, False)]
)
def test_a_fall_in_accuracy_is_judged_problem_by_problem(lost, won, is_clear):
    before = {"accuracy": 0.5, "verdicts": "1" * lost + "0" * won + "10" * 50 + "1" * 9}
    after = {"accuracy": 0.4, "verdicts": "0" * lost + "1" * won + "10" * 50 + "-" * 9}
    assert bool(Diagnosis().decline(before, after, TrainConfig())) == is_clear


def test_a_canvas_that_is_too_short_is_named_everywhere(warm, tmp_path, caplog):
    summary = run(warm, tmp_path / "run", QUIET, sampling={"length": 8}, steps=2)
    command(report, f"{tmp_path / 'run'} --output {tmp_path / 'report.html'}")
    for text in (caplog.text, " ".join(summary["warnings"]), (tmp_path / "report.html").read_text()):
        assert (
            "100% of the gold replies do not fit the canvas of 8 tokens: raise sampling.length, to 11" in text
        )
        assert "of the replies do not fit the canvas of 8 tokens" in text


@pytest.mark.parametrize(("rate", "is_still"), [(1e-8, True), (1e-3, False)])
def test_weights_that_do_not_move_are_noticed_across_a_restart(warm, tmp_path, rate, is_still):
    changes = QUIET | {"optimizer": {"learning_rate": rate}, "steps": 3}
    with graded_by(by_checksum):
        with terminated_at(2):
            run(warm, tmp_path, changes)
        warnings = run(warm, tmp_path, changes, resume=True)["warnings"]
    assert ["hardly moving" in each and "learning_rate from 1e-08" in each for each in warnings] == [
        True
    ] * is_still


def test_a_run_that_ruins_its_model_says_so(warm, tmp_path):
    def in_layout(text, _):
        return Grade({"r": by_checksum(text, _).total}, "</reasoning>" in text)

    with graded_by(in_layout):
        changes = {"optimizer": {"learning_rate": 0.5}, "task": {"eval_limit": 20}, "evaluate": True}
        summary = run(warm, tmp_path, QUIET, changes)
    assert "ends clearly below its start: held-out accuracy fell from" in summary["warnings"][-1]


def test_part_marks_that_maxrl_ignores_are_named_and_decay_is_not_taken_for_learning(warm, tmp_path):
    with graded_by(lambda text, _: Grade(by_checksum(text, _).parts, False)):
        summary = run(warm, tmp_path, QUIET, objective={"advantages": "maxrl"}, steps=4)
    signal, still = summary["warnings"]
    assert "verdicts tied" in signal and "objective.advantages reward" in signal and "hardly moving" in still

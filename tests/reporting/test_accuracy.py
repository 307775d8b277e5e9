"""The report's accuracies and groups."""

import json
import re
import resource

import pytest
import yaml
from scipy.stats import binomtest

from canvasanneal import report
from canvasanneal.reporting.charts import charts
from canvasanneal.runs.checkpoint import Checkpoints
from tests.reporting.folders import rounds, sample, summary_text, write_run
from tests.reporting.test_report import page_of
from tests.reporting.test_runs import methods_of


def wilson(right, examples):
    return binomtest(right, examples).proportion_ci(method="wilson")


def old_score(right, examples=64, **more):
    """As the first release stored it, with an interval that can have no width."""
    return {"accuracy": right / examples, "interval": [right / examples] * 2, "examples": examples} | more


def measured_run(path, rights, **settings):
    """Right answers of 64, before training and after each step."""
    metrics = rounds([0.5] * len(rights[1:]), eval_accuracy=[right / 64 for right in rights[1:]])
    write_run(path, metrics, sampling={"length": 12}, **settings)
    ends = {"eval_before": old_score(rights[0]), "eval_after": old_score(rights[-1])}
    (path / "summary.json").write_text(summary_text(steps=len(metrics), **ends))
    return path


def write_evaluation(path, weights, right, task="sorting", length=12, temperature=0.0, **more):
    path.mkdir()
    result = old_score(right, 200, length=length, ungraded=0, pass_at={}, categories={})
    record = {"model": {"path": str(weights), "adapter": None}, "conditions": {"temperature": temperature}}
    record |= {"examples": 200, "left_out": 0, "results": [result], **more}
    (path / "evaluation.json").write_text(json.dumps(record))
    (path / "config.yaml").write_text(yaml.safe_dump({"task": {"name": task}}))
    return path


def words(page):
    return " ".join(page.text.split())


def test_the_page_opens_with_every_measurement_and_lists_every_evaluation(tmp_path):
    run = measured_run(tmp_path / "run", [0, 8, 16, 32])
    write_evaluation(run / "final", run / "model", 110)
    write_evaluation(run / "longer", run / "model", 130, length=24)
    write_evaluation(run / "drawn", run / "model", 70, temperature=0.9)
    write_evaluation(run / "other", run / "model", 30, task="math")
    early = write_evaluation(tmp_path / "early", run / "checkpoints/step-000001", 20, step=1)
    base = write_evaluation(tmp_path / "base", tmp_path / "elsewhere", 0)

    panel = charts(methods_of(run))["accuracy"][0]
    (curve,), (mark,) = panel.curves, panel.marks
    assert (curve.x.tolist(), curve.y.tolist()) == ([0, 1, 2, 3], [0, 0.125, 0.25, 0.5])
    assert [curve.high[0], curve.high[2]] == pytest.approx([wilson(0, 64).high, wilson(16, 64).high])
    assert (mark.x.tolist(), mark.y.tolist()) == ([3], [0.55])

    page = page_of(tmp_path, run, early, base)
    assert page.attribute("alt")[0].startswith("Held out: Accuracy against Step")
    ours, others = words(page).split("Evaluations of other models")
    for row in (
        "50.0% 38.1–61.9 0.0% 0.0–5.7",
        "early 1 sorting 12 greedy 10.0%",
        "run/final 3 sorting 12 greedy 55.0% 48.1–61.7",
        "run/longer 3 sorting 24 greedy 65.0%",
        "run/drawn 3 sorting 12 temperature 0.9 35.0%",
        "run/other 3 math 12 greedy 15.0%",
    ):
        assert row in ours
    assert "base – sorting 12 greedy 0.0% 0.0–1.9" in others and "early" not in others


@pytest.mark.parametrize("way", [{}, {"remasking": "entropy"}, {"editing_threshold": 0.5}], ids=str)
def test_only_an_evaluation_that_decodes_as_the_run_did_is_on_its_curve(tmp_path, way):
    sampling = {"length": 12, "steps": 4, **way}
    newer = {
        "stop_entropy": 0.005,
        "temperature_schedule": [0.8, 0.4],
    }  # defaults that this run did not store
    run = write_run(tmp_path / "run", rounds([0.5]), accuracy=0.5, sampling=sampling)
    for right, change in ((20, {}), (40, {"steps": 12}), (60, {"remasking": "margin"})):
        own = sampling | newer | change
        folder = write_evaluation(run / str(right), run / "model", right, conditions=own)
        (folder / "config.yaml").write_text(yaml.safe_dump({"task": {"name": "sorting"}, "sampling": own}))
    [mark] = charts(methods_of(run))["accuracy"][0].marks
    assert mark.y.tolist() == [0.1]


def test_an_unfinished_run_shows_its_latest_accuracy_for_each_set(tmp_path):
    columns = {"eval_accuracy": [0.25, None], "eval_graded": [8, None]}
    columns |= {"eval_accuracy/math": [0.5, None], "eval_graded/math": [4, None]}
    run = write_run(tmp_path / "run", rounds([0, 0], **columns))
    history = {"eval_before": old_score(1, 8, categories={"math": old_score(0, 4)})}
    Checkpoints(run / "checkpoints", keep=1).save("step", 2, {"history": history}, [])
    page = page_of(tmp_path, run)
    assert "25.0% 7.1–59.1 at step 1 12.5%" in words(page)
    assert "math run 50.0% 15.0–85.0 at step 1 0.0% 0.0–49.0" in words(page)
    assert "math: Accuracy against Step" in page.attribute("alt")


def test_few_seeds_are_drawn_and_listed_one_by_one(tmp_path):
    runs = [measured_run(tmp_path / f"run-{seed}", [0, 16 + 8 * seed], seed=seed) for seed in range(5)]
    few, many = charts(methods_of(*runs[:2])), charts(methods_of(*runs))
    assert [y.tolist() for _, y in few["accuracy"][0].curves[0].seeds] == [[0, 0.25], [0, 0.375]]
    assert len(few["reward"][0].curves[0].seeds) == 2
    assert not many["accuracy"][0].curves[0].seeds and not many["reward"][0].curves[0].seeds
    span = f"{100 * wilson(16, 64).low:.1f}–{100 * wilson(24, 64).high:.1f}"
    assert f"31.2% {span} (seeds: 25.0, 37.5)" in words(page_of(tmp_path, *runs[:2]))


def test_a_whole_group_is_shown_with_what_it_scored(tmp_path):
    def row(step, group, place):
        facts = {"gold": "abc", "extracted": f"x{place}", "advantage": place - 3.5, "correct": place == 7}
        return sample(
            step=step, group=group, reward_parts={"order": place / 8}, logged={"note": "hm"}, **facts
        )

    rows = [row(step, group, place) for step in range(1, 200) for group in range(3) for place in range(8)]
    page = page_of(tmp_path, write_run(tmp_path / "run", samples=rows))
    groups = words(page).split("gold answer abc")[1:]
    assert [re.findall(r"extracted answer x(\d)", group) for group in groups] == [list("01234567")] * 3
    assert "advantage +3.50 correct abc extracted answer x7 order 0.875 logged note hm" in groups[0]


def test_the_groups_shown_take_a_mixs_tasks_in_turn(tmp_path):
    rows = [sample(step=step, category=name, prompt=name) for step in (1, 2, 3) for name in ("one", "two")]
    page = page_of(tmp_path, write_run(tmp_path / "run", samples=rows))
    assert re.findall(r"Step (\d) (one|two)", words(page)) == [("1", "one"), ("2", "two"), ("3", "two")]


def test_what_the_first_release_could_not_grade_is_not_called_wrong(tmp_path):
    run = write_run(tmp_path / "run", samples=[sample(reward=None, correct=False)])
    (run / "summary.json").write_text(summary_text(eval_after=old_score(0, ungraded=64)))
    page = page_of(tmp_path, run)
    assert "tag wrong" not in page.attribute("class") and "0.0%" not in page.text


def test_a_threshold_gives_the_step_at_which_the_smoothed_reward_reaches_it(tmp_path):
    slow = write_run(tmp_path / "slow", rounds([0.0, 0.0, 2.0], updates=12))
    fast = write_run(tmp_path / "fast", rounds([0.0, 3.7, 0.0], updates=12), batch_size=1)
    page = page_of(tmp_path, slow, fast, "--threshold", 1)
    assert "reaches 1 at no step for slow; at step 13 for fast." in words(page)


@pytest.mark.parametrize("name", ["page.html", "figures/reward.png"])
def test_a_failed_write_leaves_the_earlier_file_whole(tmp_path, monkeypatch, capsys, name):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_run(tmp_path / "run", rounds([1.0]))
    (tmp_path / "figures").mkdir()
    (tmp_path / name).write_text("earlier")
    if name != "page.html":
        monkeypatch.setattr("canvasanneal.reporting.page.render_page", lambda *_: "")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(SystemExit, match="1"):
            report.main(["~/run", "--output", "~/page.html", "--figures", "~/figures"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"could not write {tmp_path / name}" in capsys.readouterr().err
    assert (tmp_path / name).read_text() == "earlier"


def test_an_extended_run_keeps_the_accuracy_and_the_evaluation_of_its_first_end(tmp_path):
    run = write_run(tmp_path / "run", rounds([0] * 4), sampling={"length": 12})
    (run / "summary.json").write_text(summary_text(steps=4, eval_after=old_score(32)))
    (run / "run.json").write_text(json.dumps({"ends": [old_score(16, step=2)]}))
    write_evaluation(run / "first", run / "model", 40)
    panel = charts(methods_of(run))["accuracy"][0]
    assert (panel.curves[0].x.tolist(), panel.curves[0].y.tolist()) == ([2, 4], [0.25, 0.5])
    assert panel.marks[0].x.tolist() == [2]

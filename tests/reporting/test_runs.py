import re
from pathlib import Path

import pytest
import yaml

from canvasanneal import cli
from canvasanneal.errors import InputError
from canvasanneal.reporting.charts import charts
from canvasanneal.reporting.methods import compare, differing_settings
from canvasanneal.reporting.runs import Run
from canvasanneal.reporting.samples import early_middle_late, most_telling, read_samples
from canvasanneal.runs import upgrade
from canvasanneal.settings.files import as_stored, read_settings
from canvasanneal.training.config import SftConfig, TrainConfig
from tests.reporting.folders import rounds, sample, summary_text, write_run


def methods_of(*folders, named=None):
    (methods,) = compare(folders, named or {}).values()
    return methods


def curves_of(methods, figure):
    panels = [panel for panel in charts(methods)[figure] if hasattr(panel, "curves")]
    return {(panel.title, panel.x_label): panel.curves for panel in panels}


def test_a_round_counts_once_at_its_first_step_and_nulls_are_skipped(tmp_path):
    log = Run.read(
        write_run(tmp_path / "run", rounds([1.0, None, float("nan"), 1.0, 4.0], updates=3))
    ).metrics
    assert [column.tolist() for column in log.by_round("reward")] == [[1, 10, 13], [1, 1, 4]]
    assert len(log.by_round("never logged").steps) == 0


def test_a_log_cut_at_any_byte_gives_its_whole_lines(tmp_path):
    folder = write_run(tmp_path / "run")
    whole = '{"step": 1, "note": "é"}\n{"step": 2, "note": "é"}\n'.encode()
    for end in range(len(whole) + 1):
        (folder / "metrics.jsonl").write_bytes(whole[:end])
        assert len(Run.read(folder).metrics.steps) == whole[:end].count(b"}")


def test_a_log_saved_on_windows_reads_the_same(tmp_path):
    folder = write_run(tmp_path / "run", rounds([1.0, 2.0]))
    path = folder / "metrics.jsonl"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert Run.read(folder).metrics.by_round("reward").values.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("metrics.jsonl", '{"step": 1}\n{"step"\n{"step": 3}\n', "metrics.jsonl:2 is not valid JSON"),
        ("metrics.jsonl", "[1]\n", "metrics.jsonl:1 must hold a JSON object"),
        ("metrics.jsonl", '{"step": 2}\n\n{"step": 2}\n', "metrics.jsonl:3: step is missing, or not above"),
        ("warmup.jsonl", '{"loss": 2}\n', "warmup.jsonl:1: step is missing"),
        (
            "metrics.jsonl",
            '{"step": 1, "reward": "high"}\n',
            "metrics.jsonl:1: reward is 'high', not a number",
        ),
        ("samples.jsonl", '{"step": 1}\n', "samples.jsonl:1 holds a sample that cannot be read"),
        ("samples.jsonl", '{"tokens": ["a"]}\n', "1 tokens have 0 values of commit_step"),
        ("summary.json", "{", "summary.json is not valid JSON"),
        (
            "summary.json",
            summary_text(eval_after={"accuracy": 1}),
            "eval_after needs an accuracy and an interval",
        ),
        ("config.yaml", "samples: 1", "is not the folder of a train or sft run"),
        ("config.yaml", "version: 99", "format version 99"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, name, content, message):
    folder = write_run(tmp_path / "run")
    (folder / name).write_text(content)
    with pytest.raises(InputError, match=re.escape(message)):
        charts(methods_of(folder))
        read_samples(Run.read(folder))


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        (["grpo-0", "grpo-1", "ours_seed0", "ours_seed1"], ["grpo", "ours"]),
        (["grpo/seed-0", "grpo/seed-1", "ours/0", "ours/1"], ["grpo", "ours"]),
        (["a/run-s0", "a/run-s1", "b/runs0", "b/runs1"], ["run", "runs"]),
        (["a/run0", "a/run1", "b/run0", "b/run1"], ["a/run", "b/run"]),
        (["lr-10", "lr-11", "monday", "tuesday"], ["lr-10", "monday"]),
    ],
)
def test_runs_that_differ_only_in_seed_form_one_method(tmp_path, names, labels):
    folders = [
        write_run(tmp_path / name, seed=place % 2, curriculum={"p_pure": place // 2}, checkpoint_every=place)
        for place, name in enumerate(names)
    ]
    methods = methods_of(*folders, folders[0] / ".." / folders[0].name)
    assert [(method.label, len(method.runs)) for method in methods] == [(label, 2) for label in labels]
    assert differing_settings(methods) == {"curriculum.p_pure": [[0], [1]]}


@pytest.mark.parametrize(
    "change",
    [
        {"engine": {"micro_batch_tokens": 64}},
        {"model": {"device": "cuda:1"}},
        {"sampling": {"cuda_graphs": False, "max_batch_tokens": 64}},
        {"task": {"name": "sorting", "reward_timeout": 1.0}},
        {"callbacks": ["mine.py:PLOT"]},
    ],
)
def test_what_a_resumed_run_may_change_does_not_split_a_method(tmp_path, change):
    (method,) = methods_of(write_run(tmp_path / "0"), write_run(tmp_path / "1", seed=1, **change))
    assert len(method.runs) == 2


@pytest.mark.parametrize("config_type", [TrainConfig, SftConfig])
def test_a_setting_that_is_newer_than_a_run_counts_as_its_default(tmp_path, config_type):
    old = read_settings(Path(__file__).parents[1] / "training/stored_run_v1/run/config.yaml")
    if config_type is SftConfig:
        old = {name: value for name, value in old.items() if name in vars(SftConfig())} | {"epochs": 1.0}
    stored = {"old": old}
    for name, change in (("new", {"seed": 1}), ("faster", {"sampling": {"tokens_per_step": 4}})):
        stored[name] = as_stored(cli.resolve(config_type, [upgrade.settings(old), change]))
    for name, settings in stored.items():
        (write_run(tmp_path / name) / "config.yaml").write_text(yaml.safe_dump(settings))
    methods = methods_of(*(tmp_path / name for name in stored))
    assert [[run.path.name for run in method.runs] for method in methods] == [["old", "new"], ["faster"]]
    assert differing_settings(methods) == {"sampling.tokens_per_step": [[None], [4]]}


def test_named_runs_form_one_method_whatever_their_settings_but_tasks_stay_apart(tmp_path):
    folders = [write_run(tmp_path / str(seed), seed=seed, model={"path": f"sft-{seed}"}) for seed in (0, 1)]
    other = write_run(tmp_path / "other", task={"name": "math"})
    tasks = compare([], {"SFT, then RL": [*folders, other]})
    assert {task: [len(m.runs) for m in methods] for task, methods in tasks.items()} == {
        "sorting": [2],
        "math": [1],
    }
    assert differing_settings(tasks["sorting"]) == {"model.path": [["sft-0", "sft-1"]]}


def test_the_mask_ratio_of_guided_groups_leaves_out_the_pure_ones(tmp_path):
    # One group of four is guided, at 0.2; then none is; then two get hints on a second try.
    metrics = rounds([0] * 3, mask_ratio=[(3 + 0.2) / 4, 1.0, 1.0], guided_fraction=[0.25, 0.0, 0.5])
    (curve,) = curves_of(methods_of(write_run(tmp_path / "run", metrics)), "mask-ratio")[
        "Guided groups", "Step"
    ]
    assert (curve.x.tolist(), curve.y.tolist()) == ([1], [pytest.approx(0.2)])


def test_validation_is_drawn_against_rollouts_and_time(tmp_path):
    def run(seed, accuracies, seconds):
        columns = {"rollouts": [96, 192, 288], "rollout_time": [seconds] * 3, "update_time": [1] * 3}
        return write_run(
            tmp_path / str(seed), rounds([0] * 3, validation_accuracy=accuracies, **columns), seed=seed
        )

    methods = methods_of(run(0, [None, 0.2, 0.6], 2), run(1, [None, 0.4, 0.6], 4))
    curves = curves_of(methods, "accuracy")
    (by_rollouts,), (by_time,) = curves["Validation", "Rollouts"], curves["Validation", "Training time (s)"]
    assert (by_rollouts.x.tolist(), by_time.x.tolist()) == ([192, 288], [8, 12])
    assert by_time.y == pytest.approx([0.3, 0.6])
    assert (by_time.low[1], by_time.high[1]) == pytest.approx((0.502, 0.691), abs=1e-3)  # Wilson's, 60 of 100
    assert methods[0].seconds() == {"Warm-up": 0, "Sampling": 9, "Updates": 3}


def test_frames_follow_the_commit_steps_and_end_tokens_shrink(tmp_path):
    (found,) = read_samples(Run.read(write_run(tmp_path / "run", samples=[sample()])))
    assert found.cells == [("a", 0), ("b", 2), ("c", 1), ("·", 2)]


def test_samples_span_the_run_and_both_kinds_of_group(tmp_path):
    steps = {True: (-1, 0, 1, 2), False: (0, 0, 1, 2)}
    rows = [
        sample(commit_step=steps[guided], step=step, correct=step == 1001)
        for step in range(1, 1002)
        for guided in (False, False, True, True)
    ]
    samples = read_samples(Run.read(write_run(tmp_path / "run", samples=rows)))
    assert [(group[0].guided, group[0].step, len(group)) for group in early_middle_late(samples)] == [
        (guided, step, 2) for guided in (True, False) for step in (1, 501, 1001)
    ]
    assert (most_telling(samples).guided, most_telling(samples).step) == (True, 1001)

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from canvasanneal import sft, study, train
from canvasanneal.errors import InputError
from canvasanneal.experiments.study import prefix, running
from canvasanneal.experiments.study.design import SHIPPED, StudyConfig, read_design
from canvasanneal.experiments.study.findings import Findings, LearningCurve
from canvasanneal.experiments.study.summary import write_summary
from canvasanneal.settings.files import dump, read_settings

OBJECTIVE = f"{Path(__file__).parents[2]}/examples/credit_by_step.py:OBJECTIVE"
SWEEP = f"""
seeds: 2
tasks:
  digits:
    all: {{recipe: quickstart, finetune: lora, steps: 2, batch_size: 2}}
    warm-up: {{seed: 0, finetune: full}}
shared:
  all: {{task: {{train_limit: 40, eval_limit: 10}}}}
  train: {{warmup.steps: 0}}
methods:
  mine:
    settings: {{objective.name: "{OBJECTIVE}"}}
    grid: {{group_size: [2, 3], objective.discount: [0.5]}}
  sft: {{command: sft, seeds: [1]}}
  sequel: {{after: sft, seeds: [1]}}
evaluations:
  slow: {{sampling.steps: 12}}
"""


def design_file(folder, *changes):
    design = read_settings(SHIPPED["curriculum"])
    for change in changes:
        change(design)
    (folder / "design.yaml").write_text(yaml.safe_dump(design, sort_keys=False))
    return str(folder / "design.yaml")


def shrink(design):
    design.update(seeds=2, evaluate_every=2)
    design["tasks"] = {"sorting": design["tasks"]["sorting"]}
    design["tasks"]["sorting"]["all"]["task"] = {"name": "sorting", "train_limit": 60, "eval_limit": 20}
    design["tasks"]["sorting"]["all"]["steps"] = 4
    design["shared"]["all"] |= {"batch_size": 4, "validation": {"every": 99, "size": 30}}
    design["methods"]["sft-grpo"] = {"label": "SFT, then diffu-GRPO", "recipe": "diffu-grpo", "after": "sft"}
    design["methods"] = {
        name: design["methods"][name] | {"learning_rates": [0.1, 1e-4]}
        for name in ("diffu-grpo", "sft", "sft-grpo", "canvasanneal")
    }
    design["methods"]["cached"] = {
        "label": "Cached",
        "variant_of": "diffu-grpo",
        "settings": {"sampling": {"cache": "dual"}},
    }


def test_the_shipped_design_gives_every_method_the_same_examples_and_updates(tmp_path):
    design = read_design(StudyConfig(str(tmp_path)))
    assert design.seeds >= 5 and len(design.tasks) >= 2
    rates = dict.fromkeys(design.methods, 1e-3)
    for task in design.tasks:
        runs = [design.run(task, name, 0, rates) for name in design.methods]
        shared = {
            (run.steps, run.batch_size, replace(run.sampling, cache=None), repr(run.task), run.validation)
            for run in runs
        }
        sampling = runs[0].sampling
        assert len(shared) == 1
        assert sampling.block_length < sampling.length <= 2 * sampling.steps
        assert not any(design.run(task, name, design.tuning_seed, rates).evaluate for name in design.methods)


@pytest.fixture
def in_this_process(monkeypatch):
    """Spares a study its workers' imports, and measures the prefix on fewer groups. The sweep has workers."""
    pool = SimpleNamespace(map=map, shutdown=lambda **_: None)
    monkeypatch.setattr(running, "ProcessPoolExecutor", lambda *_, **__: pool)
    monkeypatch.setattr(prefix, "_GROUPS", 32)


@pytest.mark.usefixtures("in_this_process")
def test_a_study_tunes_on_validation_data_and_resumes(tmp_path, capsys):
    flags = ["--output", str(tmp_path), "--design", design_file(tmp_path, shrink), "--jobs", "1"]
    study.main(flags)
    found = json.loads((tmp_path / "study.json").read_text())["tasks"]["sorting"]
    assert "SFT, then diffu-GRPO" in capsys.readouterr().out and (tmp_path / "sorting.png").exists()
    for name, trials in found["trials"].items():
        assert trials[str(found["rates"][name])] == max(trials.values())
    variant = yaml.safe_load((tmp_path / "sorting/cached/seed-1/config.yaml").read_text())
    assert (variant["sampling"]["cache"], variant["curriculum"]["p_pure"]) == ("dual", 1)
    assert variant["optimizer"]["learning_rate"] == found["rates"]["diffu-grpo"]
    sft, sequel = (found["curves"][name][1] for name in ("sft", "sft-grpo"))
    assert sequel["rollouts"] == [0, 24, 48] and sft["rollouts"] == [0, 0, 0]
    assert (sequel["accuracy"][0], sequel["seconds"][0]) == (sft["accuracy"][-1], sft["seconds"][-1])
    for seed in found["prefix"]["before"]:
        assert seed["prefix_gradient"] < seed["uncancelled_gradient"] / 2

    (tmp_path / "sorting/canvasanneal/seed-1/summary.json").unlink()
    study.main(flags)
    assert json.loads((tmp_path / "study.json").read_text())["tasks"]["sorting"] == found


def test_a_sweep_crosses_a_grid_with_seeds_and_pairs_each_run_with_its_start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sweep.yaml").write_text(SWEEP)
    study.main(["--design", "sweep.yaml", "--output", "out", "--jobs", "1"])
    found = json.loads(Path("out/study.json").read_text())["tasks"]["digits"]
    spent = {name: [curve["rollouts"][-1] for curve in seeds] for name, seeds in found["curves"].items()}
    pairs, triples = (f"mine,group_size={size},objective.discount=0.5" for size in (2, 3))
    assert spent == {pairs: [8, 8], triples: [12, 12], "sft": [0], "sequel": [24]}
    assert [path.name for path in Path("out/digits/warm-up").iterdir()] == ["seed-0"]
    mine, sequel = (
        read_settings(Path(f"out/digits/{name}/seed-1/config.yaml")) for name in (triples, "sequel")
    )
    assert (mine["objective"]["name"], mine["objective"]["discount"], mine["seed"]) == (OBJECTIVE, 0.5, 1)
    assert Path(sequel["model"]["path"]).resolve() == tmp_path / "out/digits/warm-up/seed-0/model"
    assert Path(sequel["model"]["adapter"]).resolve() == tmp_path / "out/digits/sft/seed-1/adapter"

    evaluated = found["evaluations"]["slow"]
    assert len(evaluated) == 7 and {results[0]["steps"] for results in evaluated.values()} == {12}
    assert evaluated["sequel/seed-1"][0]["versus"]["baseline"] == "out/digits/sft/seed-1/eval-slow"
    assert "mine, group_size=3" in Path("out/study.md").read_text() and not found["prefix"]


def test_the_pretrained_design_is_the_manuals_commands(tmp_path, capsys):
    design = read_design(StudyConfig(str(tmp_path), "pretrained"))
    data = "--task.train_data generated --task.eval_data countdown_cd3_test.jsonl --resume --print_config"
    start = f"--model.path {tmp_path}/countdown/warm-up/seed-0/model"
    rl = f"--recipe countdown+smollm+diffu-grpo {start}"
    blocks = "--sampling.causal false --objective.name trajectory --steps 60"
    planned = [
        (design.warm_up("countdown", 2), sft, "--recipe countdown+smollm"),
        (design.run("countdown", "causal", 2, {}), train, f"{rl} --seed 2"),
        (design.run("countdown", "blocks", 0, {}), train, f"{rl} {blocks}"),
        (
            design.run("countdown", "sft", 1, {}),
            sft,
            f"--recipe countdown+smollm {start} --seed 1 --steps 200",
        ),
    ]
    for config, command, flags in planned:
        with pytest.raises(SystemExit):
            command.main(f"{flags} {data} --output {config.output}".split())
        assert capsys.readouterr().out == dump(config)


def test_the_table_reports_wins_ties_losses_and_the_race_to_the_baseline(tmp_path):
    design = read_design(StudyConfig(str(tmp_path), design_file(tmp_path, shrink)))
    finals = {"canvasanneal": (0.5, 0.6), "diffu-grpo": (0.3, 0.4), "sft": (0.1, 0.5), "sft-grpo": (0.8, 0.9)}
    finals["cached"] = (0.25, 0.35)
    curves = {
        name: [LearningCurve([0.0, end / 2, end], [0, 100, 200], [0.0, 1.0, 2.0], 10_000) for end in ends]
        for name, ends in finals.items()
    }
    text = write_summary(design, {"sorting": Findings({}, dict.fromkeys(finals, 0.1), curves, {})})
    cells = [[cell.strip() for cell in line.split("|")] for line in text.splitlines() if "| 0.1 " in line]
    assert [row[4:7] for row in cells] == [
        ["", "", "200"],
        ["-20.0 ± 0.0, loss", "CanvasAnneal", "200"],
        ["-25.0 ± 190.6, no clear difference", "CanvasAnneal", "never"],
        ["+30.0 ± 0.0, win", "CanvasAnneal", "100"],
        ["-5.0 ± 0.0, loss", "diffu-GRPO", "never"],
    ]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda design: design["methods"]["sft"]["learning_rates"].pop(), "same number of learning_rates"),
        (lambda design: design["methods"]["sft"].update(after="nothing"), "'nothing' is missing"),
        (lambda design: design["methods"]["sft"].update(settings={"stepz": 1}), "stepz"),
        (lambda design: design["methods"]["cached"].update(variant_of="cached"), "cached is a variant"),
        (lambda design: design.update(rival="sft"), "rival"),
        (lambda design: design.update(seeds=0), "seeds is 0"),
        (lambda design: design["methods"]["sft"].update(seeds=[1]), "seeds of sft-grpo"),
        (lambda design: design["methods"]["cached"].update(grid={"steps": 4}), "list of values for steps"),
        (lambda design: design["methods"]["cached"].update(grid={"seed": [1, 2]}), "cannot vary seed"),
        (lambda design: design["shared"].update(steps=4), "under all, sft or train"),
        (lambda design: design["tasks"]["sorting"].update(steps=4), "under all or warm-up"),
        (lambda design: design.update(evaluations={"short": {"lenghts": [4]}}), "lenghts"),
    ],
)
def test_a_bad_design_is_refused_by_name(tmp_path, change, cause):
    with pytest.raises(InputError, match=f"(?s)design.yaml: .*{cause}"):
        read_design(StudyConfig(str(tmp_path), design_file(tmp_path, shrink, change)))

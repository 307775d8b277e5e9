import json
import re
from unittest.mock import patch

import pytest
import yaml

from canvasanneal import evaluate, generate, get_task, load_model, reproduce, sample
from canvasanneal.errors import InputError
from canvasanneal.evaluation.subject import Subject
from canvasanneal.experiments.config import ReproduceConfig
from canvasanneal.experiments.plan import plan
from canvasanneal.experiments.tables import read_table
from canvasanneal.models.saving import save_model
from canvasanneal.settings import recipes
from canvasanneal.settings.files import read_settings
from canvasanneal.tasks import Example
from canvasanneal.training.preflight.checks import Setup
from tests.evaluation.support import digit_model, generations, write_bfcl, write_rows
from tests.processes import torchrun

ROWS = {
    "gsm8k": lambda n: {"question": f"{n} + 1?", "answer": f"Add one to {n}.\n#### {n + 1}"},
    "math": lambda n: {"problem": f"{n} + 1?", "solution": rf"Add one. So $\boxed{{{n + 1}}}$."},
    "countdown": lambda n: {"nums": [n, 2, 3], "target": n + 5},
    "xlam": lambda n: {
        "query": str(n),
        "tools": [{"name": "f"}],
        "answers": [{"name": "f", "arguments": {"x": n}}],
        "think": "Call f.",
    },
}
SIZES = {
    "all": {"lora": {"rank": 2}, "batch_size": 2, "sampling": {"block_length": 128, "steps": 2}},
    "sft": {"steps": 1, "optimizer": {"learning_rate": 0.1}},
    "train": {"steps": 2, "group_size": 2},
}


def run(*flags):
    reproduce.main(list(map(str, flags)))


def planned(table, **changes):
    config = ReproduceConfig(table, **changes)
    runs = plan(config, read_table(config))
    return {str(run.folder.relative_to(config.output)): run for run in runs}


@pytest.fixture(scope="module")
def shrunk(tmp_path_factory):
    """Flags for a tiny model and a few rows. The canvases keep the paper's lengths."""
    root = tmp_path_factory.mktemp("shrunk")
    save_model(digit_model(seed=1), root / "model")
    data = {
        task: {
            "train_data": str(write_rows(root / f"{task}.jsonl", map(row, (7, 8, 9)))),
            "eval_data": str(write_rows(root / f"{task}-test.jsonl", map(row, (1, 11)))),
        }
        for task, row in ROWS.items()
    }
    categories = ("simple_python", "simple_java", "simple_javascript", "multiple", "parallel")
    data["bfcl"] = {"eval_data": str(write_bfcl(root / "bfcl", dict.fromkeys(categories, 1)))}
    (root / "sizes.yaml").write_text(yaml.safe_dump(SIZES | {"data": data}))
    return ["--config", root / "sizes.yaml", "--all.model.path", root / "model", "--all.model.device", "cpu"]


@pytest.fixture(scope="module")
def small(shrunk, tmp_path_factory):
    """Two rows of Table 1, finished: their flags and their folder."""
    flags, folder = [*shrunk, "--tasks", "[gsm8k]", "--rows", "[1,6]"], tmp_path_factory.mktemp("small")
    run(*flags, "--output", folder)
    return flags, folder


@pytest.mark.parametrize(("number", "trained", "cells"), [(1, 15, 54), (2, 3, 12), (3, 12, 36), (4, 15, 15)])
def test_every_recipe_of_a_table_runs_and_fills_its_cell(shrunk, tmp_path, capsys, number, trained, cells):
    run(*shrunk, "--table", number, "--output", tmp_path)
    printed = re.findall(r"\| \d+\.\d\d ±\d+\.\d \((\d+\.\d\d)\)", capsys.readouterr().out)
    rows = read_settings(recipes.FOLDER / f"tables/{number}.yaml")["rows"]
    assert sorted(map(float, printed)) == sorted(figure for row in rows for figure in row["paper"])
    assert (len(printed), len(list(tmp_path.glob("*/*/adapter")))) == (cells, trained)
    for folder in tmp_path.glob("*/*/eval-*"):
        adapter = json.loads((folder / "evaluation.json").read_text())["model"]["adapter"]
        assert adapter == (None if folder.parent.name == "base" else str(folder.parent / "adapter"))


def test_the_figures_are_the_papers(shared):
    paper = (shared / "paper.txt").read_text()
    lines = [
        line.split("\t")[1:] for line in paper.splitlines() if re.search(r"\t\d+\.\d\d\t\d+\.\d\d$", line)
    ]
    tables = [read_table(ReproduceConfig(number)) for number in (1, 2, 3, 4)]
    ours = [[f"{figure:.2f}" for figure in row.paper.values()] for table in tables for row in table.rows]
    assert ours == [line[4:] if len(line) == 7 else line for line in lines]  # less Table 2's Tau2 columns


def test_each_row_has_the_curriculum_that_the_paper_describes():
    def curricula(table):
        runs = planned(table, tasks=("bfcl" if table == 2 else "math",)).values()
        found = [run.config.curriculum for run in runs if run.command == "train"]
        return [(c.p_pure, c.masking, c.uniform or (*c.alpha, *c.beta)) for c in found]

    default = (1, 5, 5, 1)
    assert curricula(1) == [(1, "suffix", default), (0.75, "suffix", default)] * 2
    assert curricula(2) == [(1, "suffix", default), (0.25, "suffix", default)]
    assert curricula(3) == [(p_pure, "suffix", (0.25, 1)) for p_pure in (0, 0.25, 0.5, 0.75)]
    schedules = [(0.5, 1), (5, 5, 5, 1), default, (10, 10, 10, 1), (1, 10, 10, 1)]
    assert curricula(4) == [(0.75, "random", schedule) for schedule in schedules]


def test_a_change_reaches_the_runs_that_it_names_and_the_more_particular_wins():
    changes = {
        "all": {"seed": 5, "lora": {"rank": "4"}, "task.train_limit": 1},
        "train": {"seed": 6},
        "data": {"math": {"train_limit": 2}},
    }
    runs = planned(1, rows=(6,), tasks=("gsm8k", "math"), **changes)
    assert [(run.config.seed, run.config.task.train_limit) for run in runs.values()] == [
        (seed, limit) for limit in (1, 2) for seed in (5, 6, 5)
    ]
    assert runs["math/sft"].config.lora.rank == 4


def test_rl_starts_from_sft_and_a_cell_shows_its_own_evaluation(small, capsys):
    flags, folder = small
    settings = read_settings(folder / "gsm8k/sft+canvasanneal/config.yaml")
    assert settings["model"]["adapter"] == str(folder / "gsm8k/sft/adapter")
    path = folder / "gsm8k/base/eval-gsm8k/evaluation.json"
    record = json.loads(path.read_text())
    record["results"][1] |= {"accuracy": 0.5, "interval": [0.4, 0.7]}
    path.write_text(json.dumps(record))
    run(*flags, "--output", folder, "--rows", "[1,4]", "--dry_run")
    printed = capsys.readouterr().out
    assert re.search(r"Base .*\(51.31\) +\| 50.00 ±15.0 \(62.79\)", printed)
    assert re.search(r"CanvasAnneal +\| - \(59.24\)", printed)
    assert re.findall(r"\| (finished|to do|begun)", printed) == ["finished", "to do", "to do"]
    assert "`train.steps 2`" in printed and not (folder / "gsm8k/canvasanneal").exists()


def test_stand_ins_for_the_papers_data_are_named_under_the_table(tmp_path, capsys):
    flags = [
        "--table",
        4,
        "--rows",
        "[1]",
        "--output",
        tmp_path,
        "--dry_run",
        "--data.math.traces",
        "mine.jsonl",
    ]
    run(*flags)
    printed = capsys.readouterr().out
    assert "Traces for countdown, gsm8k are from the data" in printed and "generated problems" in printed
    run(*flags, "--data.countdown.eval_data", "cd3.jsonl")
    assert "generated problems" not in capsys.readouterr().out


def test_a_rerun_loads_no_weights_and_refuses_other_settings(small, capsys):
    flags, folder = small
    with patch.object(Subject, "load", None), patch.object(Setup, "load_policy", None):
        run(*flags, "--output", folder)
        with pytest.raises(SystemExit, match="2"):
            run(*flags, "--output", folder, "--train.steps", 3)
    assert "steps was 2 and is now 3" in capsys.readouterr().err


def test_two_ranks_give_the_same_completions_and_free_each_model(small, tmp_path):
    flags, folder = small
    job = torchrun(2, "tests.experiments.on_ranks", *flags, "--output", tmp_path)
    assert job.returncode == 0, job.stderr
    assert job.stdout.count("## Table 1") == 1
    for system in ("base", "sft+canvasanneal"):
        assert generations(tmp_path / "gsm8k" / system / "eval-gsm8k") == generations(
            folder / "gsm8k" / system / "eval-gsm8k"
        )


def test_evaluate_and_generate_take_model_task_and_canvas_from_a_run(small, capsys):
    trained = small[1] / "gsm8k/sft"
    evaluate.main(["--run", str(trained), "--lengths", "[128]"])
    model = load_model(read_settings(trained / "config.yaml")["model"]["path"], adapter=trained / "adapter")
    task = get_task("gsm8k")
    prompt = model.tokenizer.encode_prompt(task.messages(Example("1 + 1?", None)))
    short, long = (
        model.tokenizer.decode(sample(model, [prompt], length=n, steps=n // 128, block_length=128).tokens[0])
        for n in (128, 256)
    )
    assert generations(trained / "eval-gsm8k")[0]["text"] == short
    assert short != generations(small[1] / "gsm8k/base/eval-gsm8k")[0]["text"]
    capsys.readouterr()
    generate.main(["--run", str(trained), "--prompt", "1 + 1?"])
    assert capsys.readouterr().out == long + "\n"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (["--tasks", "[sudoku]"], "Table 1 has countdown, gsm8k, math"),
        (["--rows", "[7]"], "has rows 1 to 6"),
        (["--all.stepz", 1], "all.stepz is not a setting"),
        (["--train.optimizer.rate", 1], "there is no setting optimizer.rate"),
        (["--train.steps", 0], "steps is 0: it must be an integer of at least 1"),
        (["--data.gsm.traces", "x"], "names no task"),
        (["--data.gsm8k", "x"], "data.gsm8k is given both as a value and as a group"),
        (["--train.recipe", "wd1"], "the table sets it"),
        (["--train.output", "x"], "the table sets it"),
        (["--train.finetune", "full"], "cannot start from an SFT adapter"),
        (["--data.countdown.eval_data", "gone.jsonl"], "gone.jsonl: No such file"),
        (["--data.gsm8k.train_data", "BARE"], "as --data.gsm8k.traces"),
    ],
)
def test_a_fault_in_any_run_is_named_before_the_first_starts(shrunk, tmp_path, capsys, changes, message):
    bare = write_rows(tmp_path / "bare.jsonl", [{"question": "Untraced?", "answer": 2}])
    with pytest.raises(SystemExit, match="2"):
        run(
            *shrunk,
            "--rows",
            "[6]",
            "--output",
            tmp_path / "new",
            *(bare if w == "BARE" else w for w in changes),
        )
    assert message in capsys.readouterr().err
    assert not (tmp_path / "new").exists()


def test_a_tasks_data_is_a_section():
    with pytest.raises(InputError, match=r"data\.gsm8k is a section"):
        planned(1, data={"gsm8k": "x"})

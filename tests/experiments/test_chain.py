"""traces, sft, train and evaluate, one after another."""

import json

import pytest

from canvasanneal import evaluate, sft, traces, train
from canvasanneal.settings import recipes
from tests.evaluation.support import generations


def chain(folder, task, source, data, *more):
    def run(command, *flags):
        command.main(list(map(str, [*data, *flags])))

    written, sizes = folder / "traces.jsonl", ["--steps", 2, "--batch_size", 2, "--evaluate", "false", *more]
    run(traces, "--task.name", task, "--teacher.source", source, "--output", written)
    shared = ["--recipe", f"{task}+small", "--task.traces", written, *sizes]
    run(sft, *shared, "--output", folder / "sft")
    run(
        train,
        *shared,
        "--model.path",
        folder / "sft/model",
        "--curriculum.p_pure",
        0,
        "--output",
        folder / "rl",
    )
    run(evaluate, "--run", folder / "rl", "--task.eval_limit", 2)

    first = json.loads((folder / "rl/metrics.jsonl").read_text().splitlines()[0])
    assert first["guided_fraction"] == 1
    record = json.loads((folder / f"rl/eval-{task}/evaluation.json").read_text())
    assert record["model"]["path"] == str(folder / "rl/model")
    assert [(row["length"], row["error"]) for row in generations(folder / f"rl/eval-{task}")] == [
        (128, None)
    ] * 2


def test_on_generated_sudoku(tmp_path):
    chain(tmp_path, "sudoku", "solver", ["--task.train_limit", 8])


@pytest.mark.parametrize(
    ("task", "training", "held_out"), [("gsm8k", "train", "test"), ("xlam", "think_sample", "train_sample")]
)
def test_on_published_data_and_its_own_traces(shared, tmp_path, task, training, held_out):
    data = ["--task.train_data", shared / f"data/{task}/{training}.jsonl", "--task.train_limit", 50]
    data += ["--task.eval_data", shared / f"data/{task}/{held_out}.jsonl"]
    chain(tmp_path, task, "data", data, "--prompts.max_tokens", 8192, "--sampling.steps", 2)


@pytest.mark.parametrize("name", recipes.names("evaluate"))
def test_a_recipe_that_evaluate_offers_holds_only_its_settings(name):
    with pytest.raises(SystemExit) as stop:
        evaluate.main(["--recipe", name, "--print_config"])
    assert stop.value.code == 0

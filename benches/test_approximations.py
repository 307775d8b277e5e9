"""What each approximation costs in accuracy and gains in speed, with a trained model.

By default the quick start's model is fine-tuned on the spot. For another, set CANVASANNEAL_BENCH_MODEL to its
path, and CANVASANNEAL_BENCH_TASK unless that is gsm8k.
"""

import os
from dataclasses import replace
from functools import partial

import pytest

import canvasanneal as ca
from benches.verdicts import verdicts
from canvasanneal import cli
from canvasanneal.evaluation.statistics import bootstrap_interval
from canvasanneal.models.config import ModelConfig
from canvasanneal.models.loading import resolve_dtype
from canvasanneal.sampling.config import SamplingConfig
from canvasanneal.settings import recipes
from canvasanneal.tasks.config import TaskConfig
from canvasanneal.tasks.loading import load_examples
from canvasanneal.training.config import SftConfig
from canvasanneal.training.runs import fine_tune

MODES = {
    "exact": {},
    "stop early": {"stop_early": True},
    "prefix cache": {"cache": "prefix"},
    "dual cache": {"cache": "dual"},
    "threshold 0.9": {"threshold": 0.9},
    "threshold 0.5": {"threshold": 0.5},
    "dual cache, threshold 0.9, stop early": {"cache": "dual", "threshold": 0.9, "stop_early": True},
}


@pytest.fixture
def subject(tmp_path, effort):
    """(model path, task name, exact settings, examples to use)."""
    if path := os.environ.get("CANVASANNEAL_BENCH_MODEL"):
        task = os.environ.get("CANVASANNEAL_BENCH_TASK", "gsm8k")
        return path, task, SamplingConfig(), {"full": 256, "quick": 32, "smoke": 2}[effort]
    # Stopped well short of mastering the task, where a change of decoding has room to show.
    settings = {"output": str(tmp_path / "run"), "steps": 2 if effort == "smoke" else 300, "evaluate": False}
    settings["sampling"] = {"length": 16, "steps": 16, "block_length": 4}
    config = cli.resolve(SftConfig, [*recipes.load("quickstart", "sft"), settings])
    fine_tune(config)
    exact = replace(config.sampling, temperature=0.0)
    return tmp_path / "run" / "model", "sorting", exact, {"full": 1000, "quick": 200, "smoke": 4}[effort]


def test_approximations(subject, device, effort, race, report):
    path, name, exact, count = subject
    model, task = ca.load_model(path, device, resolve_dtype(ModelConfig(), device)), ca.get_task(name)
    examples = load_examples(TaskConfig(name, eval_limit=count), "eval")
    prompts = [model.tokenizer.encode_prompt(task.messages(example)) for example in examples]
    tokens = {}

    def decode(mode):
        tokens[mode] = ca.sample(model, prompts, exact, **MODES[mode]).tokens

    seconds = race({mode: partial(decode, mode) for mode in MODES}, rounds=3 if effort == "full" else 1)
    texts = {mode: [model.tokenizer.decode(row) for row in rows] for mode, rows in tokens.items()}
    correct = verdicts(task, texts, examples)
    for mode in MODES:
        changes = [new - old for new, old in zip(correct[mode], correct["exact"], strict=True)]
        low, high = bootstrap_interval(changes)
        change = f"{sum(changes) / len(changes):+.1%} ({low:+.1%}, {high:+.1%})"
        row = {
            "decoding": mode,
            "tokens/s": f"{tokens[mode].numel() / seconds[mode]:,.0f}",
            "speed-up": f"{seconds['exact'] / seconds[mode]:.2f}×",
            "accuracy": f"{sum(correct[mode]) / len(examples):.1%}",
            "change (95% interval)": change,
            "same text": f"{sum(map(str.__eq__, texts[mode], texts['exact'])) / len(examples):.1%}",
        }
        report(f"Approximations: {name}, {len(examples)} prompts, greedy, length {exact.length}", row)

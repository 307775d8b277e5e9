"""What int8 costs against fp32 with a trained model: KL a token, and accuracy.

By default the quick start's model is fine-tuned on the spot. For another, set CANVASANNEAL_BENCH_MODEL to its
path and CANVASANNEAL_BENCH_SETTINGS to the flags that `evaluate` takes for its task and canvas, such as
"--recipe countdown+smollm --task.eval_data FILE".
"""

import os
import shlex
from dataclasses import replace

import pytest
import torch

import canvasanneal as ca
from benches.verdicts import verdicts
from canvasanneal import cli
from canvasanneal.evaluation.config import EvaluateConfig
from canvasanneal.evaluation.statistics import bootstrap_interval
from canvasanneal.prompts import encode_problems
from canvasanneal.settings import recipes
from canvasanneal.tasks.loading import build_task, load_examples
from canvasanneal.training.config import SftConfig
from canvasanneal.training.runs import fine_tune

MODES = {"fp32": None, "int8": "int8"}


@pytest.fixture
def subject(tmp_path, effort):
    """The model's path, and settings that name its task and canvas."""
    if path := os.environ.get("CANVASANNEAL_BENCH_MODEL"):
        flags = shlex.split(os.environ.get("CANVASANNEAL_BENCH_SETTINGS", "--recipe gsm8k"))
        parsed = []
        cli.command("evaluate", None, EvaluateConfig, parsed.append)(flags)
        return path, parsed[0]
    settings = {"output": str(tmp_path / "run"), "steps": 2 if effort == "smoke" else 300, "evaluate": False}
    config = cli.resolve(SftConfig, [*recipes.load("quickstart", "sft"), settings])
    fine_tune(config)
    return tmp_path / "run" / "model", config


def step_logprobs(model, prompt, tokens, commit_step):
    """For each token through the first stop token, the whole distribution in the state that committed it."""
    stops = torch.isin(tokens, torch.tensor(list(model.stop_ids)))
    wanted = stops.cumsum(0) - stops.long() == 0
    steps = commit_step[wanted].unique()
    states = [torch.cat([prompt, tokens.masked_fill(commit_step >= step, model.mask_id)]) for step in steps]
    positions = [(wanted & (commit_step == step)).nonzero()[:, 0] + len(prompt) for step in steps]
    clean = [torch.cat([prompt, tokens])] * len(states)
    return model.predict(model.pack(states, positions, clean)).log_softmax(1)


@torch.no_grad()
def test_int8_against_fp32(subject, device, effort, race, report):
    path, config = subject
    models = {mode: ca.load_model(path, device, quantize=quantize) for mode, quantize in MODES.items()}
    task, greedy = build_task(config.task), replace(config.sampling, temperature=0.0, stop_early=True)
    examples = load_examples(config.task, "eval")[: {"full": 256, "quick": 32, "smoke": 2}[effort]]
    problems = encode_problems(examples, task, models["fp32"], greedy.length, config.prompts)
    prompts, rollouts = [problem.prompt for problem in problems], {}

    def decode(mode):
        rollouts[mode] = ca.sample(models[mode], prompts, greedy)

    seconds = race({mode: lambda mode=mode: decode(mode) for mode in MODES}, rounds=1, warmup=0)
    divergences, agreements = [], []
    for row in zip(prompts, rollouts["fp32"].tokens, rollouts["fp32"].commit_step, strict=True):
        exact, rounded = (step_logprobs(model, *row) for model in models.values())
        divergences += (exact.exp() * (exact - rounded)).sum(1).tolist()
        agreements += (exact.argmax(1) == rounded.argmax(1)).tolist()

    texts = {mode: [models[mode].tokenizer.decode(row) for row in rollouts[mode].tokens] for mode in MODES}
    correct = verdicts(task, texts, [problem.example for problem in problems])

    def mean_and_interval(values, sign=""):
        low, high = bootstrap_interval(values)
        return f"{sum(values) / len(values):{sign}.1%} ({low:{sign}.1%}, {high:{sign}.1%})"

    changes = [new - old for new, old in zip(correct["int8"], correct["fp32"], strict=True)]
    against_fp32 = {
        "change": mean_and_interval(changes, "+"),
        "same text": f"{sum(map(str.__eq__, *texts.values())) / len(problems):.1%}",
        "KL, nats a token": f"{sum(divergences) / len(divergences):.4f}",
        "same top token": f"{sum(agreements) / len(agreements):.1%}",
    }
    for mode, quantize in MODES.items():
        report(
            f"int8 against fp32: {task.name}, {len(problems)} prompts, greedy, {len(divergences):,} tokens",
            {"weights": mode, "seconds": f"{seconds[mode]:.1f}"}
            | {"accuracy (95% interval)": mean_and_interval(correct[mode])}
            | (against_fp32 if quantize else {}),
        )

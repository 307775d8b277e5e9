import dataclasses
import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from canvasanneal import __main__ as dispatcher
from canvasanneal import cli, sft, train
from canvasanneal.tasks.config import PromptConfig
from canvasanneal.training.config import TrainConfig

ROOT = Path(__file__).parents[1]


def printed(command, capsys, *flags):
    with pytest.raises(SystemExit) as stop:
        command.main([*flags, "--print_config"])
    assert stop.value.code == 0
    return yaml.safe_load(capsys.readouterr().out)


def test_flags_override_the_file_which_overrides_the_recipe(tmp_path, capsys):
    (tmp_path / "mine.yaml").write_bytes(
        b"\xef\xbb\xbfseed: 1\r\nsteps: 7\r\n\r\noptimizer: {learning_rate: 1e-4}\r\n"
    )
    flags = [
        "--seed",
        "2",
        "--config",
        str(tmp_path / "mine.yaml"),
        "--recipe",
        "quickstart+diffu-grpo",
        "--local_rank=0",
    ]
    found = printed(train, capsys, *flags)
    assert (found["seed"], found["steps"], found["optimizer"]["learning_rate"]) == (2, 7, 1e-4)
    assert (found["task"]["name"], found["curriculum"]["p_pure"]) == ("sorting", 1)


def test_a_task_recipe_is_table_5(capsys):
    rl, supervised = printed(train, capsys, "--recipe", "gsm8k"), printed(sft, capsys, "--recipe", "gsm8k")
    assert (rl["steps"], rl["batch_size"], rl["group_size"], rl["objective"]["clip"]) == (1600, 16, 6, 0.2)
    table = {
        "learning_rate": 3e-6,
        "betas": [0.9, 0.99],
        "weight_decay": 0.1,
        "ramp": 1e-4,
        "schedule": "constant",
    }
    assert table.items() <= rl["optimizer"].items()
    assert {"length": 256, "steps": 128, "cache": None, "threshold": None}.items() <= rl["sampling"].items()
    assert {"p_pure": 0.75, "alpha": [1, 5], "beta": [5, 1], "reserve": 0}.items() <= rl["curriculum"].items()
    assert printed(train, capsys, "--recipe", "xlam")["curriculum"]["p_pure"] == 0.25
    assert (supervised["batch_size"], supervised["epochs"], supervised["optimizer"]["learning_rate"]) == (
        32,
        3,
        1e-5,
    )


HELP = """
import contextlib, importlib, importlib.util, io, json, sys
pages = {}
for command in sys.argv[1:]:
    with contextlib.redirect_stdout(io.StringIO()) as page, contextlib.suppress(SystemExit):
        importlib.import_module("canvasanneal." + command).main(["--help"])
    pages[command] = page.getvalue()
kernels = importlib.util.find_spec("kernels")
print(json.dumps({"pages": pages, "modules": list(sys.modules), "kernels": kernels and kernels.origin}))
"""


@pytest.fixture(scope="module")
def helped():
    """What a fresh interpreter prints and imports for the --help of every command."""
    command = [sys.executable, "-c", HELP, *dispatcher.COMMANDS]
    environment = {**os.environ, "COLUMNS": "10000"}
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=environment))


def test_help_imports_nothing_slow_and_leaves_the_name_kernels_free(helped):
    slow = {"torch", "transformers", "deepspeed", "datasets", "sympy", "openai", "fastapi", "matplotlib"}
    slow |= {"scipy"}
    assert not slow & set(helped["modules"])
    assert not str(helped["kernels"]).startswith(str(ROOT / "kernels"))


@pytest.mark.parametrize("command", dispatcher.COMMANDS)
def test_help_explains_every_setting(helped, command):
    page = re.sub(r"\n {8,}", "  ", helped["pages"][command])  # a long flag's help is on the next line
    options = [line.strip().partition("  ") for line in page.splitlines() if line.startswith("  --")]
    assert len(options) >= 5
    assert [flag for flag, _, words in options if not re.match(r"[^(]{4}", words.strip())] == []


def test_help_lists_every_setting_of_a_run(helped):
    def flags(settings, prefix="--"):
        for name, value in settings.items():
            yield from flags(value, f"{prefix}{name}.") if isinstance(value, dict) else [f"{prefix}{name}"]

    assert set(flags(dataclasses.asdict(TrainConfig()))) <= set(helped["pages"]["train"].split())


def test_a_file_may_name_its_recipe(tmp_path, capsys):
    (tmp_path / "mine.yaml").write_text("recipe: math\ntask.train_limit: 3\n")
    task = printed(train, capsys, "--config", str(tmp_path / "mine.yaml"))["task"]
    assert (task["name"], task["train_limit"]) == ("math", 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("steps:", "steps is empty"),
        ("task:\n# name: math", "task is empty"),
        ("optimizer: {learning_rate: }", "optimizer.learning_rate is empty"),
        ("task: {name: math}\nseed: 1\ntask: {train_limit: 3}", "task is set twice.*line 3"),
        ("steps: 1,000", "steps is '1,000': expected int$"),
        ("output: 7", "output is 7: expected str or null$"),
        ("task: math", "task is a section"),
        ("Steps: 3", "there is no setting Steps"),
        ("task:\n\tname: math", "line 2"),
        ("output: 2024-13-01", "month"),
        ("steps: 1e-3", "steps is '1e-3': expected int"),
        ("steps: 0100", "steps would be read as octal"),
        ("- " * 2000, "recursion"),
        ("config: other.yaml", "there is no setting config"),
        ("", "must hold settings"),
        ("task: {traces: None}", "task.traces is None: write null"),
        ("task:\n  instructions: End with #### and the number", "instructions is cut at its #.*line 2"),
    ],
    ids=range(17),
)
def test_a_bad_file_gets_one_line_with_its_name_and_the_cause(tmp_path, capsys, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(SystemExit, match="2"):
        train.main(["--config", str(tmp_path / "mine.yaml"), "--print_config"])
    assert re.fullmatch(rf"error: \S+mine.yaml.*{message}.*\n", capsys.readouterr().err)


def test_settings_are_read_as_people_write_them(tmp_path, capsys):
    text = "steps: 1_000\ntask:\n  instructions: Add 5 € up  # a comment\n  system_prompt: '~/ is # None'"
    (tmp_path / "mine.yaml").write_text(text, encoding="utf-16")
    found = printed(train, capsys, "--config", str(tmp_path / "mine.yaml"), "--checkpoint_every=0100")
    assert (found["steps"], found["checkpoint_every"]) == (1000, 100)
    assert (found["task"]["instructions"], found["task"]["system_prompt"]) == ("Add 5 € up", "~/ is # None")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--task.rewards", "a.py:f", "--task.rewards=b.py:g"], "--task.rewards is given twice: give a list"),
        (["--task.traces", "None"], "task.traces is None: write null"),
        (["--task.train_data", "data\train.jsonl"], "a backslash begins an escape"),
        (["--recipe", "gsm8k+dream+llada"], "dream and llada each choose their own model.path"),
        (["--task.held_out.hard", "hard.jsonl"], "task.held_out.hard is a section"),
        (
            ["--task.held_out.hard.eval_limit", "x"],
            "task.held_out.hard.eval_limit is 'x': expected int or null",
        ),
        (["--sampling.cache", "none"], "expected one of ['prefix', 'dual', 'auto'] or null"),
        (["--wandb", "--steps", "2"], "wandb is no switch"),
        (["--task.instructions", "Be", "brief"], "'brief' follows no flag"),
        (["--recipe", "wd1+spg"], "wd1 and spg each choose their own objective.name"),
        (["--recipe", "diffu-grpo+igpo"], "diffu-grpo and igpo each choose"),
        (["--recipe", "no-trace-25+no-trace-50"], "curriculum.p_pure"),
        (["--recipe", "gsm8k+quickstart"], "quickstart has a task of its own"),
    ],
)
def test_a_flag_is_never_dropped_or_misread(capsys, flags, message):
    with pytest.raises(SystemExit, match="2"):
        train.main([*flags, "--print_config"])
    assert message in capsys.readouterr().err


def test_the_recipes_of_several_tasks_are_mixed_in_any_order(tmp_path, capsys):
    (tmp_path / "mine.yaml").write_text("task.sources.math.train_limit: 5")
    flags = ["--config", str(tmp_path / "mine.yaml"), "--task.sources.math.weight", "3"]
    found = printed(train, capsys, "--recipe", "dream+gsm8k+math+countdown", *flags)
    assert (found["task"]["name"], found["task"]["train_limit"]) == ("gsm8k+math+countdown", None)
    own = {name: (each["weight"], each["train_limit"]) for name, each in found["task"]["sources"].items()}
    assert own == {"countdown": (None, 7500), "math": (3, 5)}
    assert found["model"]["path"].startswith("Dream-org/")


def test_a_terminal_that_lacks_a_character_does_not_end_the_command(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    cli.command("generate", None, PromptConfig, lambda _: print("μ"))([])
    assert sys.stdout.buffer.getvalue() == b"\\u03bc\n"


def test_the_dispatcher_passes_settings_on(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["canvasanneal", "train", "--help"])
    with pytest.raises(SystemExit):
        dispatcher.main()
    assert "--curriculum.p_pure" in capsys.readouterr().out

"""What a field says of its setting, and the layers as Python gives them."""

from dataclasses import dataclass, field

import pytest
import yaml

import canvasanneal as ca
from canvasanneal import generate
from canvasanneal.errors import InputError
from canvasanneal.models.config import LoraConfig
from canvasanneal.sampling.config import SamplingConfig
from canvasanneal.settings.commands import Command
from canvasanneal.settings.files import as_stored
from canvasanneal.settings.flags import split_flags
from canvasanneal.settings.nested import flatten
from canvasanneal.settings.parsing import resolve
from canvasanneal.settings.paths import as_seen_from
from canvasanneal.settings.traits import FREE, PATH, without
from canvasanneal.teacher.config import TracesConfig
from canvasanneal.training.config import OptimizerConfig, TrainConfig


@pytest.fixture
def configured(monkeypatch):
    """`ca.run`, returning the config that it would have run."""
    monkeypatch.setattr(Command, "run", lambda _, config: config)
    return ca.run


def test_keywords_override_the_file_which_overrides_the_recipe(configured, tmp_path):
    file = tmp_path / "mine.yaml"
    file.write_text("recipe: diffu-grpo\nseed: 1\nsteps: 7\ncallbacks: a.py:f\ntask: {train_limit: 3}")
    config = configured("train", "quickstart", config=file, seed=2, task={"rewards": len})
    assert (config.seed, config.steps, config.batch_size, config.curriculum.p_pure) == (2, 7, 32, 1)
    assert (config.task.name, config.task.train_limit, config.callbacks) == ("sorting", 3, "a.py:f")
    assert config.task.rewards[0].value is len

    file.write_text("steps: many")
    with pytest.raises(InputError, match=r"mine\.yaml: steps is 'many'"):
        configured("train", config=file)
    with pytest.raises(InputError, match=r"^steps is 'few'"):
        configured("train", config=file, steps="few")


def test_a_resumed_run_keeps_its_named_callbacks_and_drops_those_from_python(configured, tmp_path):
    stored = as_stored(TrainConfig(keep_checkpoints=9, callbacks=["<plot>", "a.py:f"]))
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(stored))
    (tmp_path / "run.json").write_text('{"started_in": null}')
    for recipe in (None, "diffu-grpo"):
        config = configured("train", recipe, output=tmp_path, resume=True)
        assert (config.keep_checkpoints, config.callbacks) == (9, ["a.py:f"])


def test_a_setting_decides_the_result_unless_its_field_or_section_says_otherwise():
    stored = {
        "wandb": "project",
        "engine": {"offload": True},
        "model": {"device": "cpu", "dtype": "float32"},
        "objective": {"in_no_class": 1},
        "task": {"sources": {"engine": {"weight": 2}}},
    }
    deciding = flatten(without(TrainConfig, stored, FREE))
    assert list(deciding) == ["model.dtype", "objective.in_no_class", "task.sources.engine.weight"]


def test_only_a_field_that_says_so_names_a_path(tmp_path, monkeypatch):
    @dataclass
    class Config:
        table: str = field(default="", metadata=PATH)
        path: str = ""

    monkeypatch.setenv("HOME", str(tmp_path))
    assert resolve(Config, [{"table": "~/a", "path": "~/a"}]) == Config(f"{tmp_path}/a", "~/a")
    (tmp_path / "a").touch()
    located = as_seen_from(Config, {"table": "a", "path": "a"}, [tmp_path])
    assert located == {"table": str(tmp_path.resolve() / "a"), "path": "a"}


def test_a_flag_is_read_by_its_settings_type():
    words = ["--teacher.request.a.b", "false", "--teacher.request.stop=x # y", "--output", "7"]
    words += ["--task", "{name: math}", "--task.instructions", "{a}: true", "--teacher.max_tokens", "null"]
    config = resolve(TracesConfig, [split_flags(TracesConfig, words)])
    assert config.teacher.request == {"a": {"b": False}, "stop": "x # y"}
    assert (config.output, config.task.name, config.task.instructions) == ("7", "math", "{a}: true")
    assert config.teacher.max_tokens is None


@pytest.mark.parametrize("text", ["#### and the number", "---", "~"])
def test_text_that_is_nothing_to_yaml_stays_text(text):
    task = {"name": "a+b", "instructions": text, "sources": {"a": {"system_prompt": text}}}
    config = resolve(TracesConfig, [{"task": task}]).task
    assert config.instructions == config.sources["a"].system_prompt == text


def test_an_optional_section_refuses_a_value_in_one_line(capsys):
    with pytest.raises(SystemExit, match="2"):
        generate.main(["--task.train_limit", "0"])
    assert capsys.readouterr().err == "error: task.train_limit is 0: it must be an integer of at least 1\n"


@pytest.mark.parametrize(
    ("config_type", "name", "value", "message"),
    [
        (LoraConfig, "rank", 2.5, "lora.rank is 2.5: it must be an integer"),
        (LoraConfig, "alpha", None, "lora.alpha is None: it must be above 0"),
        (LoraConfig, "targets", "mlp", "lora.targets is 'mlp': choose from attention, dense, all"),
        (OptimizerConfig, "learning_rate", float("nan"), "optimizer.learning_rate is nan"),
        (SamplingConfig, "cache", "all", "cache is 'all': choose from prefix, dual, auto"),
        (TrainConfig, "minibatches", 0, "minibatches is 0"),
    ],
)
def test_a_config_that_no_parser_made_keeps_to_its_fields(config_type, name, value, message):
    with pytest.raises(InputError, match=f"^{message}"):
        config_type(**{name: value})


def test_a_whole_number_may_be_written_as_a_power():
    config = resolve(TrainConfig, [{"steps": "1e3", "output": "1e3", "optimizer": {"max_grad_norm": "1e2"}}])
    assert (config.steps, config.output, config.optimizer.max_grad_norm) == (1000, "1e3", 100.0)

import re

import pytest
import torch

from canvasanneal import generate, get_task, sample
from canvasanneal.evaluation import live
from canvasanneal.sampling.batcher import Batcher
from canvasanneal.tasks import Example


@pytest.fixture
def run(model_folder):
    canvas = ["--sampling.length", "16", "--sampling.steps", "8", "--sampling.block_length", "8"]
    return lambda *flags: generate.main(["--model.path", str(model_folder), *canvas, *flags])


@pytest.mark.parametrize("task", [None, "gsm8k"])
def test_the_reply_is_the_samplers(run, model, capsys, task):
    messages = (
        get_task(task).messages(Example("0123", None)) if task else [{"role": "user", "content": "0123"}]
    )
    [tokens] = sample(
        model,
        [model.tokenizer.encode_prompt(messages)],
        length=16,
        steps=8,
        block_length=8,
        temperature=9.0,
        seed=4,
    ).tokens
    run("--prompt", "0123", "--sampling.temperature", "9", "--seed", "4", *["--task.name", task] * bool(task))
    assert tuple(capsys.readouterr()) == (model.tokenizer.decode(tokens) + "\n", "")


def test_a_terminal_sees_the_canvas_fill_and_no_control_characters(run, model, monkeypatch, capsys):
    typed, add, update = model.tokenizer.encode("\x1b]0;[red]"), Batcher.add, live.Live.update
    canvas = torch.cat([typed, torch.full((16 - len(typed),), model.mask_id)])
    monkeypatch.setattr(Batcher, "add", lambda self, prompt, **more: add(self, prompt, canvas=canvas, **more))
    monkeypatch.setattr(live.Live, "update", lambda self, picture: update(self, picture, refresh=True))
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    run("--prompt", "Hello", "--sampling.stop_early", "false")
    shown = capsys.readouterr().err
    assert "\x1b]" not in shown
    masks = [frame.count("░") for frame in re.split(re.escape(r"\x1b]0;[red]"), shown)[1:]]
    assert list(dict.fromkeys(masks)) == [7, 5, 3, 1]


@pytest.mark.parametrize(
    ("flags", "message"), [([], "with --prompt"), (["--prompt", "x" * 65_530], "pass the model's 65536")]
)
def test_bad_prompts_are_named(run, capsys, flags, message):
    with pytest.raises(SystemExit, match="2"):
        run(*flags)
    assert message in capsys.readouterr().err

import re
from unittest.mock import patch

import pytest
import torch
import transformers

from canvasanneal import generate, get_task, sample
from canvasanneal.evaluation import live
from canvasanneal.evaluation.subject import Subject
from canvasanneal.sampling.batcher import Batcher
from canvasanneal.tasks import Example
from tests.models.checkpoints import EOS, MASK, write_checkpoint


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
    monkeypatch.setattr(
        Batcher, "add", lambda self, prompt, **more: add(self, prompt, **more | {"canvas": canvas})
    )
    monkeypatch.setattr(live.Live, "update", lambda self, picture: update(self, picture, refresh=True))
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    run("--prompt", "Hello", "--sampling.stop_early", "false")
    shown = capsys.readouterr().err
    assert "\x1b]" not in shown
    masks = [frame.count("░") for frame in re.split(re.escape(r"\x1b]0;[red]"), shown)[1:]]
    assert list(dict.fromkeys(masks)) == [7, 5, 3, 1]


@pytest.mark.parametrize("prompt", ["0123", None])
def test_gaps_are_filled_and_the_given_text_is_kept(run, model, capsys, prompt):
    """This model often writes an end token, which closes its gap and not the text."""
    encode, masks = model.tokenizer.encode, torch.tensor([model.mask_id])
    ids = model.tokenizer.encode_prompt([{"role": "user", "content": prompt}]) if prompt else encode("")
    end = torch.tensor([model.end_of_turn_id if prompt else model.eos_id])
    canvas = torch.cat([encode("é<|endoftext|>"), torch.cat([masks.repeat(4), encode("z")]).repeat(8), end])
    settings = {"length": len(canvas), "block_length": len(canvas), "tokens_per_step": 2, "temperature": 9.0}
    [tokens] = sample(model, [ids], canvases=[canvas], seed=4, **settings).tokens
    gaps = tokens[canvas == model.mask_id].view(8, 4)
    fillings = list(map(model.tokenizer.decode, gaps))
    assert model.eos_id in gaps and any(fillings)
    flags = "--sampling.temperature", "9", "--seed", "4", *["--prompt", prompt] * bool(prompt)
    run("--canvas", "é<|endoftext|>" + "[MASK:2]<|mask|>[MASK]z" * 8, *flags)
    assert capsys.readouterr().out == f"é<|endoftext|>{'z'.join(fillings)}z\n"


def test_a_masked_lm_fills_a_document_as_transformers_does(tmp_path, capsys):
    theirs = write_checkpoint(tmp_path, "modernbert", tokenizer=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    ids = torch.tensor([*tokenizer("ab[MASK]cd").input_ids, EOS])  # this tokenizer adds no tokens itself
    best = theirs(ids[None]).logits[0, ids == MASK].index_fill(1, torch.tensor(MASK), -torch.inf).argmax()
    capsys.readouterr()
    generate.main(["--model.path", str(tmp_path), "--canvas", "ab[MASK]cd"])
    assert capsys.readouterr().out == f"ab{tokenizer.decode(best)}cd\n"


def test_a_block_model_refuses_a_suffix_before_its_weights_load(tmp_path, capsys):
    write_checkpoint(tmp_path, "sdar", tokenizer=True)
    flags = ["--model.path", str(tmp_path), "--canvas"]
    capsys.readouterr()
    with patch.object(Subject, "load", side_effect=AssertionError), pytest.raises(SystemExit, match="2"):
        generate.main([*flags, "a[MASK:3]z"])
    [line] = capsys.readouterr().err.splitlines()
    assert "blocks of 4 tokens cannot see" in line
    generate.main([*flags, "abc[MASK:6]"])
    assert capsys.readouterr().out.startswith("abc")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "with --prompt"),
        (["--prompt", "x" * 65_530], "pass the model's 65536"),
        (["--canvas", "[MASK]", "--task.name", "gsm8k"], "with --prompt"),
        (["--canvas", "[mask]"], "has no gap"),
        (["--canvas", "[MASK:99999999999]"], "pass the model's 65536"),
        (["--canvas", "xx[MASK:65535]"], "pass the model's 65536"),
    ],
)
def test_bad_prompts_are_named(run, capsys, flags, message):
    with pytest.raises(SystemExit, match="2"):
        run(*flags)
    assert message in capsys.readouterr().err

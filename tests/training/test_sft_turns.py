"""Supervised training on every turn of a transcript."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from canvasanneal import load_model
from canvasanneal.prompts import encode_problems
from canvasanneal.tasks.config import PromptConfig, TaskConfig
from canvasanneal.tasks.loading import build_task
from canvasanneal.training.config import SftConfig
from canvasanneal.training.sft import Supervised, _ending_with, demonstrations, masked_cross_entropy
from tests.models.checkpoints import BLOCK, edit_json, write_checkpoint
from tests.test_turns import WITH_TOOLS

LENGTH = 16
CALL = '<tool_call>{"name": "f", "arguments": {}}</tool_call>'
CALLING = {"role": "assistant", "tool_calls": [{"name": "f"}]}


def chat(second="22"):
    results = [{"role": "tool", "content": text} for text in ("1", second)]
    said = [{"role": "user", "content": "Go"}, CALLING, results[0], CALLING, results[1]]
    return [*said, {"role": "assistant", "content": "Done"}]


@pytest.fixture(scope="module", params=["dream", "sdar", "llama"])
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    write_checkpoint(folder, request.param, tokenizer=True)
    edit_json(folder / "tokenizer_config.json", chat_template=WITH_TOOLS)
    edit_json(folder / "config.json", max_position_embeddings=512)
    return load_model(folder, block_size=None if request.param == "dream" else BLOCK, convert=True)


def stage_of(model, folder, row, **settings):
    (file := folder / "a.jsonl").write_text(json.dumps(row))
    task = build_task(TaskConfig("custom", **settings))
    problems = encode_problems(task.read(file), task, model, LENGTH, PromptConfig())
    config = SftConfig()
    return Supervised(demonstrations(problems, task, model, LENGTH), model, config, config.optimizer, 1, 1)


def taught(model, stage):
    return [model.tokenizer.decode(reply.target) for reply in stage.data[0].replies]


def update(model, stage, budget):
    """The step's loss, and the number of forwards that it took."""
    forwards = []
    engine = SimpleNamespace(update=lambda losses, _: forwards.extend(loss(model) for loss in losses))
    run = replace(stage.run, engine=replace(stage.run.engine, micro_batch_tokens=budget))
    return replace(stage, run=run).update(engine, 1)["loss"], len(forwards)


@torch.no_grad()
def test_the_loss_is_that_of_each_turn_alone_after_all_that_came_before(model, tmp_path):
    stage, tokenizer = stage_of(model, tmp_path, {"messages": chat()}), model.tokenizer
    text, total, length = "<|im_start|>user\nGo<|im_end|>\n<|im_start|>assistant\n", 0.0, 0
    for row, reply, result in zip(stage.noised_batch(1), (CALL, CALL, "Done"), ("1", "22", ""), strict=True):
        prompt, ids = (each.tolist() for each in tokenizer.encode_rendered([text, reply + "<|im_end|>"]))
        padding = -(len(prompt) + len(ids)) % BLOCK if model.block_size else max(LENGTH - len(ids), 0)
        clean = torch.tensor(prompt + ids + [model.eos_id] * padding)
        assert row.positions.min() >= len(prompt)
        noised = clean.index_fill(0, row.positions, model.mask_id)
        size = model.block_size or len(clean)
        for block in (row.positions // size).unique().tolist():
            seen = torch.cat([clean[: block * size], noised[block * size : (block + 1) * size]])
            logits = model.logits(seen, block * size) if model.block_size else model.logits(seen)
            places = row.positions[row.positions // size == block]
            total -= logits.log_softmax(-1)[places, clean[places]].sum().item()
        length += len(clean) - len(prompt)
        text += f"{reply}<|im_end|>\n<|im_start|>tool\n{result}<|im_end|>\n<|im_start|>assistant\n"

    expected = pytest.approx(total / length, rel=1e-4)
    assert update(model, stage, 8192) == (expected, 1)
    assert update(model, stage, 1) == (expected, 1 if model.block_size else 3)


@torch.no_grad()
def test_a_later_result_changes_no_earlier_loss_and_text_is_shared_within_the_count(model, tmp_path):
    losses = []
    for result in ("22", "34"):
        stage = stage_of(model, tmp_path, {"messages": chat(result)})
        rows = stage.noised_batch(1)
        weighted = ([replace(row, weights=row.weights * (row is own)) for row in rows] for own in rows)
        losses.append([masked_cross_entropy(model, each).item() for each in weighted])
    assert losses[0][:2] == losses[1][:2] and losses[0][2] != losses[1][2]

    parts = ([getattr(row, name) for row in rows] for name in ("sequence", "positions", "clean"))
    tokens = len(model.pack(*parts, starts=[reply.start for reply in stage.data[0].replies]).ids_T)
    assert tokens <= stage.data[0].tokens <= tokens + 4 * BLOCK


@pytest.mark.parametrize("model", ["sdar"], indirect=True)
def test_which_turns_are_taught(model, tmp_path):
    def replies(row, **settings):
        return taught(model, stage_of(model, tmp_path, row, **settings))

    said = chat()
    assert replies({"prompt": said[:3], "completion": said[3:]}) == [CALL, "Done"]
    assert replies({"prompt": said[:5], "completion": said[5:]}) == ["Done"]
    assert replies({"messages": said}, data_version=1) == ["Done"]
    assert replies({"messages": [said[-1], *said]}, system_prompt="Be brief.") == [CALL, CALL, "Done"]
    assert replies({"messages": [said[0], CALLING, CALLING, said[2], *said[4:]]}) == [CALL * 2, "Done"]


@pytest.mark.parametrize("model", ["sdar"], indirect=True)
def test_later_turns_read_the_end_token_that_replies_are_taught(model, tmp_path):
    [row] = stage_of(model, tmp_path, {"messages": chat()}).data
    usual = model.tokenizer.decode_all(row.context)
    changed = model.tokenizer.decode_all(_ending_with(row, model.end_of_turn_id, model.eos_id).context)
    assert changed == usual.replace(f"{CALL}<|im_end|>", f"{CALL}<|endoftext|>") != usual

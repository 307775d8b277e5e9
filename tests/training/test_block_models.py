"""Block models through the commands, and the way there from an autoregressive checkpoint."""

import json

import numpy as np
import pytest
import torch

import canvasanneal as ca
from canvasanneal import cli
from canvasanneal.errors import InputError
from canvasanneal.evaluation.config import GenerateConfig
from canvasanneal.evaluation.live import answer
from canvasanneal.methods.loading import OBJECTIVES
from canvasanneal.rl.contexts import Contexts
from canvasanneal.rl.likelihood import IGNORED, View
from canvasanneal.sampling.config import SamplingConfig
from canvasanneal.settings import recipes
from canvasanneal.training.config import SftConfig, TrainConfig
from canvasanneal.training.preflight.checks import prepare
from canvasanneal.training.runs import fine_tune
from canvasanneal.training.sft import Supervised, demonstrations
from tests.models.checkpoints import AUTOREGRESSIVE, BLOCK, BLOCK_FAMILIES, write_checkpoint
from tests.rl.naive import block_by_block
from tests.serving.servers import client_of, say
from tests.training.support import assert_identical, flat, rows, run, state, terminated_at
from tests.training.test_objectives import by_checksum, graded_by, guided_by


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("blocks")
    for family in (*BLOCK_FAMILIES, *AUTOREGRESSIVE):
        write_checkpoint(root / family, family, tokenizer=True)
    return root


def sft_settings(model, output, /, **changes):
    own = {"model": {"path": str(model)}, "output": str(output), "steps": 3, "batch_size": 4}
    small = {"task": {"name": "sorting", "train_limit": 50, "eval_limit": 2}, "lora": {"rank": 2}}
    return cli.resolve(SftConfig, [own, small, {"sampling": {"length": 10, "tokens_per_step": 2}}, changes])


@pytest.mark.parametrize("time_weighting", [False, True])
@pytest.mark.parametrize("family", ["sdar", "llama"])
def test_sft_scores_each_noisy_block_after_the_clean_ones(folders, tmp_path, family, time_weighting):
    config = sft_settings(folders / family, tmp_path, finetune="full")
    setup = prepare(config, convert=True)
    model, data = setup.load_policy(), demonstrations(setup.training, setup.task, setup.skeleton, 10)
    stage, expected = Supervised(data, model, config, config.optimizer, 9, 4, time_weighting), 0.0
    for row in stage.noised_batch(1):
        start, clean = len(row.clean) - len(row.rates), row.clean.numpy()
        canvas, target = row.sequence[start:].numpy(), clean[start:]
        masked = canvas == model.mask_id
        assert len(clean) % BLOCK == 0 and model.end_of_turn_id in target[-BLOCK:]
        view = View(
            Contexts.shared(clean[:start], 1),
            canvas[None],
            np.where(masked, target, IGNORED)[None],
            target[None],
        )
        scores = block_by_block(model.logits, view, BLOCK, model.mask_id)[0].detach().numpy()
        blocks = np.arange(start, len(clean)) // BLOCK
        for inside in (blocks == block for block in set(blocks)):
            assert masked[inside].any()
            expected -= (
                scores[inside].sum() / (masked[inside].mean() if time_weighting else 1) / len(target) / 4
            )
    assert stage.update(setup.engine.start(model), 1)["loss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("family", "finetune"), [("llama", "full"), ("qwen2", "lora"), ("qwen3", "full")])
def test_an_autoregressive_checkpoint_becomes_a_model_like_any_other(folders, tmp_path, family, finetune):
    with pytest.raises(InputError, match="run `canvasanneal sft` on it first"):
        run(folders / family, tmp_path / "rl")
    assert not (tmp_path / "rl").exists()

    result = fine_tune(sft_settings(folders / family, tmp_path / "sft", finetune=finetune))["result"]
    assert result == {"full": "model", "lora": "adapter"}[finetune]
    with terminated_at(2, Supervised):
        fine_tune(sft_settings(folders / family, tmp_path / "cut", finetune=finetune))
    fine_tune(sft_settings(folders / family, tmp_path / "cut", finetune=finetune, resume=True))
    assert_identical(tmp_path / "cut", tmp_path / "sft")

    summary = run(tmp_path / "sft" / "model", tmp_path / "rl", steps=2, finetune="lora")
    assert summary["result"] == "adapter" and summary["backends"]["attention"] == "native"


@pytest.mark.parametrize("family", ["llama", "sdar"])
def test_bare_prompts_are_trained_on_and_saved_with_the_model(folders, tmp_path, family):
    config = sft_settings(folders / family, tmp_path, model={"bare_prompts": True})
    [problem, *_] = prepare(config, convert=True).training
    assert fine_tune(config)["result"] == "adapter"
    exported = ca.run("export", run=str(tmp_path), checkpoint=3, output=str(tmp_path / "exported"))
    for folder, adapter in ((tmp_path / "model", None), (folders / family, exported["path"])):
        tokenizer = ca.load_model(folder, adapter=adapter).tokenizer
        assert torch.equal(tokenizer.encode_prompt(say(problem.example.prompt)), problem.prompt)
        assert tokenizer.decode_all(problem.prompt) == f"{problem.example.prompt}\n"


@pytest.mark.parametrize(
    ("name", "guidance", "family"),
    list(zip(OBJECTIVES, ["igpo", "canvasanneal", "adaptive"] * 2, BLOCK_FAMILIES * 2, strict=False)),
)
def test_each_objective_and_guidance_learns_and_resumes(folders, tmp_path, name, guidance, family):
    changes = {
        "objective": {"name": name, "distillation": 0.1},
        "guidance": guided_by(guidance),
        "sampling": {"length": 14, "temperature": 2.0},
        "finetune": "full" if guidance == "adaptive" else "lora",
        "steps": 3,
        "updates_per_round": 2,
        "curriculum": {"p_pure": 0.0},
        "evaluate": False,
    }
    with graded_by(by_checksum):
        run(folders / family, tmp_path / "whole", changes)
        with terminated_at(1):
            run(folders / family, tmp_path / "cut", changes)
        run(folders / family, tmp_path / "cut", changes, resume=True)
    assert_identical(tmp_path / "cut", tmp_path / "whole")
    log, tensors = rows(tmp_path / "whole"), state(tmp_path / "whole")
    assert log[0]["kl"] == pytest.approx(0, abs=1e-6) and log[0]["guided_fraction"] > 0
    assert log[-1]["kl"] > 1e-6 and not torch.equal(flat(tensors, "weights"), flat(tensors, "reference"))


def test_evaluation_and_generation_keep_the_runs_block_size(folders, tmp_path):
    run(folders / "sdar", tmp_path, {"model": {"block_size": 6}}, steps=1, finetune="lora", evaluate=False)
    record = ca.run("evaluate", run=str(tmp_path), lengths=[9])
    assert (record["conditions"]["block_length"], record["conditions"]["tokens_per_step"]) == (6, 4)
    model = ca.load_model(folders / "sdar", adapter=tmp_path / "adapter", block_size=6)
    [tokens] = ca.sample(
        model, [model.tokenizer.encode_prompt(say("hi"))], length=9, tokens_per_step=2
    ).tokens
    config = GenerateConfig(
        prompt="hi", run=str(tmp_path), sampling=SamplingConfig(length=9, tokens_per_step=2)
    )
    assert answer(config) == model.tokenizer.decode(tokens)
    assert json.loads((tmp_path / "summary.json").read_text())["result"] == "adapter"


def test_the_server_streams_block_by_block(folders):
    model = ca.load_model(folders / "sdar")
    [tokens] = ca.sample(
        model, [model.tokenizer.encode_prompt(say("hi"))], length=30, tokens_per_step=2
    ).tokens
    with client_of(model, SamplingConfig(length=30, tokens_per_step=2)) as client:
        stream = client.chat.completions.create(model="small", messages=say("hi"), stream=True)
        pieces = [piece for chunk in stream if (piece := chunk.choices[0].delta.content)]
    assert "".join(pieces) == model.tokenizer.decode(tokens).strip() and len(pieces) >= 4


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("sdar", {"sampling": {"cache": "prefix"}}, "cache is exact"),
        ("sdar", {"model": {"block_size": 0}}, "block_size is 0"),
        (None, {"model": {"block_size": 4}}, "needs a block model"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(folders, tmp_path, family, changes, cause):
    with pytest.raises(InputError, match=cause):
        run(family and folders / family, tmp_path / "run", changes)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("command", "kind"), [("sft", SftConfig), ("train", TrainConfig)])
def test_the_smollm_recipe_follows_a_tasks(command, kind):
    config = cli.resolve(kind, recipes.load("countdown+smollm", command))
    assert (config.task.name, config.model.path) == ("countdown", "HuggingFaceTB/SmolLM2-135M-Instruct")

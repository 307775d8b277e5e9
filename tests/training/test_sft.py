import json

import pytest
import torch

from canvasanneal import cli, load_model, sample
from canvasanneal import sft as sft_command
from canvasanneal.training.config import OptimizerConfig, SftConfig
from canvasanneal.training.preflight.checks import prepare
from canvasanneal.training.runs import fine_tune
from canvasanneal.training.sft import Supervised, demonstrations
from tests.training.support import assert_identical, rows, run, terminated_at


def settings(model, output, **changes):
    own = {"output": str(output), "model": {"path": str(model), "device": "cpu"}, "evaluate": False}
    small = {"task": {"name": "sorting", "train_limit": 10}, "sampling": {"length": 16, "block_length": 16}}
    short = {"batch_size": 4, "epochs": 3, "lora": {"rank": 4}}
    return cli.resolve(SftConfig, [own, small, short, changes])


def stage_of(config, length=16):
    setup = prepare(config)
    data = demonstrations(setup.training, setup.task, setup.skeleton, length)
    stage = Supervised(data, setup.skeleton, config, config.optimizer, 9, 4, config.time_weighting)
    return setup, stage


@pytest.mark.parametrize("time_weighting", [False, True])
@pytest.mark.parametrize("tokens", [1, 8192])
def test_the_loss_is_eq_2_over_the_solution_and_its_padding(warm, tmp_path, time_weighting, tokens):
    config = settings(warm, tmp_path, time_weighting=time_weighting, engine={"micro_batch_tokens": tokens})
    setup, stage = stage_of(config)
    model, expected, padding_scored = load_model(warm), 0.0, 0
    for row in stage.noised_batch(1):
        prompt, noised = row.sequence[:-16], row.sequence[-16:]
        example = next(problem.example for problem in setup.training if torch.equal(problem.prompt, prompt))
        text = f"<reasoning>{''.join(sorted(example.prompt))}</reasoning>{example.answer}"
        clean = [*model.tokenizer.encode(text).tolist(), model.end_of_turn_id, *[model.eos_id] * 5]
        table = model.logits(row.sequence)[-16:].log_softmax(-1)
        masked = [j for j in range(16) if noised[j] == model.mask_id]
        padding_scored += sum(j > 10 for j in masked)
        expected -= (
            sum(table[j, clean[j]].item() for j in masked) / (row.rates[0] if time_weighting else 1) / 16 / 4
        )
    engine = setup.engine.start(setup.load_policy())
    assert padding_scored and stage.update(engine, 1)["loss"] == pytest.approx(expected, rel=1e-5)


def test_tokens_are_masked_at_their_rows_uniform_rate(warm, tmp_path):
    _, stage = stage_of(settings(warm, tmp_path), length=400)
    noised = [row for step in range(1, 51) for row in stage.noised_batch(step)]
    assert all(abs(len(row.positions) / 400 - row.rates[0]) < 0.11 for row in noised)
    assert sorted(row.rates[0] for row in noised)[25::50] == pytest.approx(
        [0.125, 0.375, 0.625, 0.875], abs=0.1
    )


def test_a_solution_longer_than_the_canvas_is_kept_whole(warm, tmp_path):
    assert {len(row.replies[0].target) for row in stage_of(settings(warm, tmp_path), length=4)[1].data} == {
        11
    }


def test_a_fine_tuned_model_has_learnt_to_stop(warm):
    model = load_model(warm)
    prompts = [
        model.tokenizer.encode_prompt([{"role": "user", "content": f"{n}"}]) for n in (3141592, 2718281)
    ]
    tokens = sample(model, prompts, length=16, steps=2, block_length=8).tokens
    assert torch.isin(tokens[:, 12:], torch.tensor(model.stop_ids)).all()
    assert not torch.isin(tokens[:, :8], torch.tensor(model.stop_ids)).any()


def test_sft_resumes_exactly_and_rl_starts_from_its_adapter(warm, tmp_path):
    fine_tune(settings(warm, tmp_path / "whole", finetune="lora"))
    assert len(rows(tmp_path / "whole")) == 8  # three epochs of ten examples, four at a time
    with terminated_at(3, Supervised):
        fine_tune(settings(warm, tmp_path / "broken", finetune="lora"))
    sft_command.main(["--output", str(tmp_path / "broken"), "--resume"])
    assert_identical(tmp_path / "broken", tmp_path / "whole")

    run(
        warm,
        tmp_path / "rl",
        {"model": {"adapter": str(tmp_path / "whole/adapter")}},
        finetune="lora",
        steps=1,
    )
    assert json.loads((tmp_path / "rl/adapter/adapter_config.json").read_text())["r"] == 4


def test_learning_rates():
    assert [OptimizerConfig().rate_at(step, 1600) for step in (1, 1600)] == [3e-6, 3e-6]
    linear = OptimizerConfig(learning_rate=1, schedule="linear", ramp=0.4)
    assert [linear.rate_at(step, 5) for step in range(1, 6)] == [0.5, 1, 0.75, 0.5, 0.25]

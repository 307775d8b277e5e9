"""What a newcomer meets on a machine with a GPU."""

from unittest.mock import patch

import pytest
import torch

from canvasanneal import cli
from canvasanneal.errors import InputError
from canvasanneal.models import gpus
from canvasanneal.models.loading import resolve_dtype
from canvasanneal.settings import recipes
from canvasanneal.training import trainer
from canvasanneal.training.config import SftConfig, TrainConfig
from canvasanneal.training.grpo.learner import Learner
from canvasanneal.training.preflight.checks import prepare
from canvasanneal.training.preflight.trial import try_update
from canvasanneal.training.sft import Supervised, demonstrations
from tests.training.support import learner, run, settings


@pytest.mark.parametrize("sign", ["dev/nvidia3", "usr/lib/wsl/lib/nvidia-smi"])
def test_a_gpu_that_pytorch_cannot_use_is_an_error_unless_hidden(tmp_path, monkeypatch, sign):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(gpus, "_ROOT", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    (tmp_path / sign).parent.mkdir(parents=True)
    assert not gpus.has_gpu()
    (tmp_path / sign).touch()
    with pytest.raises(InputError, match=r"built for CUDA 13\.0, cannot use .* --model\.device cpu"):
        gpus.has_gpu()
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(InputError, match="built without CUDA"):
        gpus.check_gpu(torch.device("cuda"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not gpus.has_gpu()


def test_an_old_gpu_is_called_slow(caplog):
    def check(capability):
        with patch.multiple(
            torch.cuda,
            is_available=lambda: True,
            device_count=lambda: 1,
            get_device_name=lambda _: "A GPU",
            get_device_capability=lambda _: capability,
        ):
            gpus.check_gpu(torch.device("cuda:0"))

    check((8, 0))
    assert not caplog.messages
    check((7, 5))
    assert "will be slow" in caplog.text


@pytest.mark.parametrize(("command", "kind"), [("train", TrainConfig), ("sft", SftConfig)])
def test_the_quick_start_is_bf16_on_a_gpu_and_fp32_on_a_cpu(command, kind):
    model = cli.resolve(kind, recipes.load("quickstart", command)).model
    dtypes = [resolve_dtype(model, torch.device(name)) for name in ("cuda", "cpu")]
    assert dtypes == [torch.bfloat16, torch.float32]


def assert_a_trial_leaves_no_trace(engine, stage):
    def everything():
        weights = {name: weight.detach().clone() for name, weight in engine.trained.items()}
        return weights | {name: tensor.clone() for name, tensor in engine.state()}

    before, norms, update = everything(), [], engine.update
    with patch.object(engine, "update", lambda *given: norms.append(update(*given)) or norms[-1]):
        try_update(engine, stage)
    assert len(norms) == 1 and 0 < norms[0] < torch.inf
    torch.testing.assert_close(everything(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    "changes",
    [
        {"objective": {"name": "espo"}, "finetune": "lora", "model": {"dtype": "bfloat16"}},
        {"objective": {"name": "trajectory", "prompt_mask_rate": 0}, "minibatches": 2},
    ],
)
def test_a_trial_update_has_a_gradient_and_changes_nothing_that_follows(warm, tmp_path, changes):
    config = settings(warm, tmp_path, changes)
    with learner(config) as (stage, engine):
        expected = stage.step().metrics["grad_norm"], dict(engine.state())
    with learner(config) as (stage, engine):
        assert_a_trial_leaves_no_trace(engine, stage)
        found = stage.step().metrics["grad_norm"], dict(engine.state())
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_supervised_trial_update_changes_nothing(warm, tmp_path):
    config = settings(warm, tmp_path)
    setup = prepare(config)
    data = demonstrations(setup.training, setup.task, setup.skeleton, config.sampling.length)
    stage = Supervised(data, setup.skeleton, config, config.optimizer, steps=3, batch_size=4)
    assert_a_trial_leaves_no_trace(setup.engine.start(setup.load_policy()), stage)


def test_a_fault_of_the_learner_shows_before_the_first_evaluation(warm, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "measure_accuracy", lambda *_, **__: pytest.fail("it evaluated first"))
    with patch.object(Learner, "update", side_effect=MemoryError), pytest.raises(MemoryError):
        run(warm, tmp_path, {"evaluate": True})

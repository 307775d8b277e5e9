"""A whole round of GRPO on the converted SmolLM2, decoded causally, beside TRL's `GRPOTrainer`.

Both sample the same 16 Countdown prompts in groups of 8, up to 32 tokens at temperature 1, and make one AdamW
update of every weight, with no KL penalty. CANVASANNEAL_BENCH_MODEL may name the result of the README's SFT,
whose replies are shorter and share more. Without it, the model is converted on the spot.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import pytest

import canvasanneal as ca
from benches import trl_round
from canvasanneal.errors import InputError
from canvasanneal.models.saving import save_model
from canvasanneal.prompts import encode_problems
from canvasanneal.sampling.batcher import Batcher
from canvasanneal.tasks.config import PromptConfig, TaskConfig
from canvasanneal.tasks.loading import build_task

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPTIMIZER = {"learning_rate": 1e-6, "betas": [0.9, 0.99], "weight_decay": 0.1, "max_grad_norm": 0.2}

pytestmark = pytest.mark.skipif(not find_spec("trl"), reason="TRL is not installed: pip install trl")


@pytest.fixture
def scratch():
    with tempfile.TemporaryDirectory() as folder:  # pytest would keep the gigabytes of checkpoints
        yield Path(folder)


def model_and_prompts(scratch, count, length):
    """Saves the model that both trainers load. Returns its folder, and the prompts as chats and as ids."""
    path = os.environ.get("CANVASANNEAL_BENCH_MODEL", SMOLLM)
    try:
        model = ca.load_model(path, "cpu", convert=True, bare_prompts=True)
    except InputError as error:
        pytest.skip(f"{path} cannot be loaded: {error}")
    save_model(model, scratch / "model")
    task = build_task(TaskConfig("countdown", brief=True))
    problems = encode_problems(task.generate("train")[:count], task, model, length, PromptConfig())
    chats = [task.messages(problem.example) for problem in problems]
    return str(scratch / "model"), chats, [problem.prompt.tolist() for problem in problems]


def our_rounds(job, scratch):
    rounds = []

    def note(step, metrics, model):
        rounds.append(metrics | {"clock": time.perf_counter()})

    rows = [{"prompt": chat} for chat in job["prompts"]]
    ca.run(
        "train",
        output=scratch / "ours",
        model={"path": job["model"], "dtype": job["dtype"], "device": job["device"]},
        task={
            "name": "custom",
            "train_data": rows,
            "eval_data": [{"prompt": [{"role": "user", "content": "unused"}]}],
            "rewards": [f"{trl_round.__file__}:checksum_reward"],
        },
        finetune="full",
        steps=job["rounds"],
        batch_size=len(rows),
        group_size=job["group_size"],
        updates_per_round=1,
        curriculum={"p_pure": 1.0},
        sampling={"length": job["length"], "causal": True, "temperature": 1.0},
        objective={"average": "tokens", "kl_weight": 0.0, "prompt_mask_rate": 0.0},
        optimizer=job["optimizer"],
        engine={"micro_batch_tokens": 4096},
        evaluate=False,
        callbacks=[note],
    )
    return rounds


def trl_result(job, scratch):
    files = scratch / "job.json", scratch / "result.json"
    files[0].write_text(json.dumps(job), encoding="utf-8")
    command = [sys.executable, "-m", "benches.trl_round", *map(str, files)]
    environment = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}
    subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, check=True)
    return json.loads(files[1].read_text(encoding="utf-8"))


def test_a_round_beside_trl(device, baseline_dtype, effort, scratch, report):
    """A round is timed from the end of the one before, so the first only warms up."""
    count, group_size, length = {"full": (16, 8, 32), "quick": (4, 8, 32), "smoke": (2, 2, 4)}[effort]
    model, prompts, ids = model_and_prompts(scratch, count, length)
    job = {"model": model, "prompts": prompts, "group_size": group_size, "length": length}
    job |= {"device": device.type, "dtype": str(baseline_dtype).removeprefix("torch.")}
    job |= {"rounds": 8 if device.type == "cuda" else 2, "optimizer": OPTIMIZER}
    theirs = trl_result(job, scratch)
    with patch.object(Batcher, "add", autospec=True, side_effect=Batcher.add) as add:
        ours = our_rounds(job, scratch)
    assert theirs["prompt_ids"] == ids
    assert {tuple(call.args[1].tolist()) for call in add.call_args_list} == set(map(tuple, ids))
    trainers = {f"TRL {version('trl')}": theirs["rounds"], "ours": ours}

    baseline = None
    for name, rounds in trainers.items():
        assert len(rounds) == job["rounds"] and all(each["grad_norm"] > 0 for each in rounds)
        seconds = statistics.median(after["clock"] - before["clock"] for before, after in pairwise(rounds))
        baseline = baseline or seconds
        reply = statistics.mean(each["completion_length"] for each in rounds[1:])
        row = {"trainer": name, "seconds": f"{seconds:.2f}", "tokens a reply": f"{reply:.1f}"}
        report(
            f"A round of GRPO, {count} groups of {group_size}, {baseline_dtype}",
            row | {"×": f"{baseline / seconds:.2f}"},
        )

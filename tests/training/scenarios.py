"""What each rank of a test job runs: `python -m tests.training.scenarios MODEL FOLDER NAME...`.

One launch runs many scenarios, since starting DeepSpeed costs more than any of them.
"""

import gc
import json
import sys
from itertools import chain, product
from pathlib import Path
from unittest.mock import patch

import torch

from canvasanneal import distributed, ops
from canvasanneal.models.transformer import Transformer
from canvasanneal.sampling.batcher import Batcher
from canvasanneal.training.config import EngineConfig
from canvasanneal.training.runs import train
from tests.episodes.support import FILE
from tests.episodes.support import config_of as agent_config
from tests.models.checkpoints import write_checkpoint
from tests.training import test_objectives
from tests.training.engine_check import check_engine
from tests.training.equation_6 import check_update
from tests.training.support import ROOT, before_step, graded_by, learner, run, settings, terminated_at

LORA = {"finetune": "lora", "lora": {"targets": "all"}, "optimizer": {"learning_rate": 0.01}}
BY_ROUND = {"checkpoint_every": 4}
# Fewer groups and held-out examples than ranks, after a warm-up.
SPARSE = {
    "batch_size": 1,
    "task": {"eval_limit": 1},
    "warmup": {"steps": 2, "batch_size": 1, "learning_rate": 1e-4},
}
ONE_PROMPT = {"batch_size": 1, "evaluate": False, "sampling": {"top_p": 0.95, "remasking": "random"}}
# A rank has no group to plan, retry or score.
GUIDED = {
    guidance: {
        "guidance": test_objectives.guided_by(guidance),
        "objective": {"name": objective, "prefix": "visible", "distillation": 0.5},
        "curriculum": {"p_pure": 0},
        "batch_size": 1,
        "updates_per_round": 2,
        "evaluate": False,
    }
    for guidance, objective in (("adaptive", "espo"), ("igpo", "spg"))
}
GUIDED["trajectory"] = {
    "objective": {"name": "trajectory", "states": 2},
    "sampling": {"cache": "dual"},
    "minibatches": 2,
    "engine": {"micro_batch_tokens": 100},
    "evaluate": False,
}
GUIDED["own"] = {
    "guidance": {"name": f"{ROOT}/examples/own_guidance.py:GUIDANCE"},
    "objective": {"name": f"{ROOT}/examples/credit_by_step.py:OBJECTIVE", "discount": 0.5},
    "callbacks": f"{Path(__file__).with_name('own_functions.py')}:weigh",
    "evaluate": False,
}
_RANDOM = {
    "sampling": {"length": 14, "temperature": 2.0},
    "task": {"rewards": f"{Path(__file__).with_name('own_functions.py')}:checksum"},
}
BLOCKS = {"blocks_full": (_RANDOM | {"steps": 2}, 2), "blocks_lora": (_RANDOM | LORA | {"steps": 2}, 3)}
BLOCKS["blocks_edited"] = (  # the ranks share the one group's rows, and so must exchange their writes
    _RANDOM
    | {
        "sampling": {"length": 7, "temperature": 2.0, "editing_threshold": 0.05, "max_post_steps": 1},
        "objective": {"name": "trajectory", "states": 2},
        "batch_size": 1,
        "steps": 2,
        "evaluate": False,
    },
    2,
)
# One rank has no example of the warm-up, and each samples some of the one group's rows.
UNIFORM = {
    "small_model": {"family": "diffusion-gemma", "canvas": 8, "hidden": 16, "expert_width": 16},
    "task": _RANDOM["task"],
    "warmup": {"steps": 1, "batch_size": 1},
    "objective": {"name": "trajectory"},
    "batch_size": 1,
    "steps": 2,
    "evaluate": False,
}
FIRST_TOKENS = _RANDOM | {"objective": {"name": "trajectory"}, "steps": 1, "batch_size": 3, "evaluate": False}
CAUSAL = (
    _RANDOM,
    {
        "sampling": {"causal": True},
        "objective": {"name": "trajectory", "advantages": "maxrl", "masked_loss": 0.5},
        "steps": 2,
    },
)
EPISODES = [{"guidance": {"name": "adaptive"}, "objective": {"name": "trajectory"}, "evaluate": True}]
BF16 = {"model": {"dtype": "bfloat16"}, "finetune": "lora", "evaluate": False}


def stages(model, folder):
    for stage in (1, 2, 3):
        run(
            model,
            folder / f"zero{stage}",
            BY_ROUND,
            engine={"name": "deepspeed", "zero_stage": stage, "micro_batch_tokens": 40},
        )


def options(model, folder):
    own = {
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
        "train_batch_size": "auto",
    }
    path = folder / f"deepspeed{distributed.rank()}.json"
    path.write_text(json.dumps(own))
    run(
        model,
        folder / "own_json",
        LORA,
        engine={"deepspeed_config": str(path), "checkpoint_activations": True},
    )
    run(model, folder / "offload", BY_ROUND, engine={"offload": True, "micro_batch_tokens": 40})
    run(model, folder / "sparse", SPARSE, engine={"zero_stage": 3})
    for name, changes in GUIDED.items():
        run(model, folder / name, changes, engine={"zero_stage": 3})


def bf16(model, folder):
    for stage in (2, 3):
        engine = {"zero_stage": stage, "micro_batch_tokens": 80}
        run(model, folder / f"bf16_whole{stage}", BF16, engine=engine)
        with terminated_at(3):
            run(model, folder / f"bf16_broken{stage}", BF16, engine=engine)
        run(model, folder / f"bf16_broken{stage}", BF16, engine=engine, resume=True)


def equation(model, folder):
    for tokens in (1, 8192):
        check_update(model, folder / "unused", {"name": "deepspeed", "micro_batch_tokens": tokens})


def engines(model, folder):
    for stage, offload, dtype in product((1, 2, 3), (False, True), (torch.float32, torch.bfloat16)):
        check_engine(model, dtype, EngineConfig("deepspeed", stage, offload))


def masked_lm(model, folder):
    write_checkpoint(folder / "masked_lm", "modernbert")  # transformers writes only on rank 0
    distributed.gather(None)
    check_engine(folder / "masked_lm", torch.float32, EngineConfig("deepspeed", 3))


def blocks(model, folder):
    for name, (changes, stage) in BLOCKS.items():
        run(folder.parent / "llada2", folder / name, changes, engine={"zero_stage": stage})
    run(folder.parent / "nemotron", folder / "first_tokens", FIRST_TOKENS)
    with test_objectives.graded_by(test_objectives.by_checksum):  # so that some replies are right
        run(folder.parent / "converted", folder / "causal", *CAUSAL, engine={"zero_stage": 3})


def uniform(model, folder):
    run(None, folder / "uniform", UNIFORM, engine={"zero_stage": 3})


def one_prompt(model, folder):
    """Each rank samples some of the one group's rows, in every round."""
    with patch.object(Batcher, "add", autospec=True, side_effect=Batcher.add) as add:
        run(model, folder / "one_prompt", ONE_PROMPT)
    mine = [(call.kwargs["key"], row) for call in add.call_args_list for row in call.kwargs["members"]]
    rounds = distributed.gather([(key, row) for key, row in mine if key < 2])
    assert all({key for key, _ in share} == {0, 1} for share in rounds)
    assert sorted(chain(*rounds)) == list(product(range(2), range(4)))


def episodes(model, folder):
    """Of the three ranks, one has no group."""
    train(
        agent_config(folder.parent / "agent", folder / "episodes", *EPISODES, environment=f"{FILE}:Counter")
    )


def lopsided(model, folder):
    """Each rank has experts of its own; or the last has only tied rewards; or all its rows end at once."""
    route, draw, rank = ops.route, Transformer.draw, distributed.rank()

    def own_experts(logits, *choice):
        return route(logits + 50 * (torch.arange(4) // 2 == rank), *choice)

    def end_at_once(policy, *arguments, **options):
        tokens, *logs = draw(policy, *arguments, **options)
        return tokens.fill_(policy.eos_id) if rank else tokens, *logs

    early = {"sampling": {"stop_early": True}, "curriculum": {"p_pure": 1}, "objective": {"kl_weight": 0}}
    for zero_stage, patched in [
        (2, patch.object(ops, "route", own_experts)),
        (2, graded_by(lambda row: rank == row == 0)),
        (3, patch.object(Transformer, "draw", end_at_once)),
    ]:
        config = settings(model, folder / "unused", LORA, early, engine={"zero_stage": zero_stage})
        with learner(config) as (rl, engine), patched:
            assert rl.step().metrics["grad_norm"] > 0
            with engine.whole_policy():
                mine = torch.cat([weight.flatten() for weight in engine.trained.values()])
            assert all(torch.equal(mine, theirs) for theirs in distributed.gather(mine))


def stop(model, folder):
    with terminated_at(2):
        run(model, folder.parent / "moved", LORA)


def go_on(model, folder):
    with terminated_at(5):
        run(model, folder.parent / "moved", LORA, resume=True, engine={"zero_stage": 3})


def fail(model, folder):
    def raise_on_one_rank(_, step):
        if step == 2 and distributed.rank() == 1:
            (folder / "raised").touch()
            raise ZeroDivisionError("only this rank failed")

    with before_step(raise_on_one_rank):
        run(model, folder / "failed")


if __name__ == "__main__":
    gc.freeze()  # DeepSpeed collects garbage several times for each engine
    model, folder, *names = sys.argv[1:]
    for name in names:
        globals()[name](model, Path(folder))
        (Path(folder) / f"{name}.passed").touch()
    distributed.leave()

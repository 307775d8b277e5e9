"""Real processes over gloo, against the plain engine in this one."""

import json
import os
import shutil
from functools import partial
from unittest.mock import patch

import numpy as np
import psutil
import pytest

from canvasanneal import load_model
from canvasanneal.distributed import deal_rows
from canvasanneal.models.saving import save_model
from canvasanneal.training.runs import train
from tests.episodes.support import FILE, config_of, write_agent
from tests.models.checkpoints import write_checkpoint
from tests.processes import run_module, torchrun
from tests.training.scenarios import (
    BLOCKS,
    BY_ROUND,
    CAUSAL,
    EPISODES,
    FIRST_TOKENS,
    GUIDED,
    LORA,
    ONE_PROMPT,
    SPARSE,
    UNIFORM,
)
from tests.training.support import assert_identical, assert_same_training, flat, rows, run, state
from tests.training.test_objectives import by_checksum, graded_by

SCENARIOS = {
    1: ["stages", "equation"],
    2: [
        "stages",
        "equation",
        "options",
        "bf16",
        "engines",
        "masked_lm",
        "blocks",
        "uniform",
        "lopsided",
        "stop",
        "fail",
    ],
    3: ["stages", "one_prompt", "episodes", "go_on"],
}


@pytest.fixture(scope="module")
def jobs(warm, tmp_path_factory):
    """Each job's folder and finished process, by its number of ranks. The lone one has no launcher."""
    root, finished = tmp_path_factory.mktemp("ranks"), {}
    write_checkpoint(root / "llada2", "llada2", tokenizer=True)
    write_checkpoint(root / "nemotron", "nemotron", tokenizer=True)
    write_checkpoint(root / "llama", "llama", tokenizer=True)
    save_model(load_model(root / "llama", convert=True), root / "converted")
    write_agent(root / "agent", "sdar")
    for ranks, names in SCENARIOS.items():
        folder = root / str(ranks)
        folder.mkdir()
        job = "tests.training.scenarios", warm, folder, *names
        with patch.dict(os.environ, OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo"):
            launch = partial(torchrun, ranks, fresh=ranks == 2) if ranks > 1 else run_module
            finished[ranks] = folder, launch(*job, cwd=folder)
        (folder / "ended").touch()
    return finished


def after(jobs, ranks, scenario):
    folder, process = jobs[ranks]
    assert (folder / f"{scenario}.passed").exists(), process.stderr[-6000:]
    return folder


@pytest.fixture(scope="module")
def plain(warm, tmp_path_factory):
    root = tmp_path_factory.mktemp("plain")
    for name, changes in {"full": BY_ROUND, "lora": LORA, "sparse": SPARSE, **GUIDED}.items():
        run(warm, root / name, changes)
    return root


def assert_same_rounds(folder, plain, warm, again):
    """The first round equals the plain engine's, and so does the second from the very same weights.

    From weights that differ by rounding, a draw that falls next to the border of two tokens may take either.
    """
    assert_same_training(folder, plain / "full", step=4)
    shutil.copytree(folder, again, ignore=shutil.ignore_patterns("step-000006", "summary.json", "model"))
    run(warm, again, BY_ROUND, resume=True)
    assert_same_training(folder, again)


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_any_ranks_and_stage_give_the_plain_engines_training(jobs, plain, warm, tmp_path, ranks, stage):
    folder = after(jobs, ranks, "stages") / f"zero{stage}"
    assert_same_rounds(folder, plain, warm, again := tmp_path / "again")
    summary, expected = (json.loads((path / "summary.json").read_text()) for path in (folder, again))
    assert summary["ranks"] == ranks and summary["backends"]["engine"].endswith(f"ZeRO-{stage}")
    assert expected["backends"]["engine"] == "torch"
    assert summary["eval_after"] == expected["eval_after"]
    assert "FutureWarning" not in jobs[ranks][1].stderr


@pytest.mark.parametrize(
    ("name", "expected"),
    [("own_json", "lora"), ("sparse", "sparse"), *zip(GUIDED, GUIDED, strict=True)],
)
def test_engine_options_leave_the_training_unchanged(jobs, plain, name, expected):
    assert_same_training(after(jobs, 2, "options") / name, plain / expected)


def test_offloading_leaves_the_training_unchanged(jobs, plain, warm, tmp_path):
    assert_same_rounds(after(jobs, 2, "options") / "offload", plain, warm, tmp_path / "again")


def test_three_ranks_share_the_rows_of_a_single_prompt(jobs, warm, tmp_path):
    run(warm, tmp_path, ONE_PROMPT)
    assert_same_training(after(jobs, 3, "one_prompt") / "one_prompt", tmp_path)


def test_episodes_train_alike_on_three_ranks(jobs, tmp_path):
    folder = after(jobs, 3, "episodes")
    train(config_of(folder.parent / "agent", tmp_path, *EPISODES, environment=f"{FILE}:Counter"))
    assert_same_training(folder / "episodes", tmp_path)
    assert rows(tmp_path)[0]["turns"] > 1.5


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_model_trains_alike_on_two_ranks(jobs, tmp_path, name):
    folder = after(jobs, 2, "blocks")
    run(folder.parent / "llada2", tmp_path, BLOCKS[name][0])
    assert_same_training(folder / name, tmp_path)


def test_uniform_noise_trains_alike_on_two_ranks(jobs, tmp_path):
    run(None, tmp_path, UNIFORM)
    assert_same_training(after(jobs, 2, "uniform") / "uniform", tmp_path)


def test_first_tokens_that_are_drawn_causally_train_alike_on_two_ranks(jobs, tmp_path):
    folder = after(jobs, 2, "blocks")
    run(folder.parent / "nemotron", tmp_path, FIRST_TOKENS)
    assert_same_training(folder / "first_tokens", tmp_path)


def test_causal_rollouts_train_alike_on_two_ranks(jobs, tmp_path):
    folder = after(jobs, 2, "blocks")
    with graded_by(by_checksum):
        run(folder.parent / "converted", tmp_path, *CAUSAL)
    assert_same_training(folder / "causal", tmp_path)
    assert rows(tmp_path)[0]["masked_loss"] > 0


@pytest.mark.parametrize("stage", [2, 3])
def test_bf16_trains_and_resumes_exactly(jobs, stage):
    folder = after(jobs, 2, "bf16")
    assert_identical(folder / f"bf16_broken{stage}", folder / f"bf16_whole{stage}")
    masters = flat(state(folder / f"bf16_whole{stage}"), "weights")
    assert (masters != masters.bfloat16().float()).float().mean() > 0.9


@pytest.mark.parametrize(
    ("ranks", "scenario"),
    [(1, "equation"), (2, "equation"), (2, "engines"), (2, "masked_lm"), (2, "lopsided")],
)
def test_scenarios_that_check_themselves_on_every_rank(jobs, ranks, scenario):
    after(jobs, ranks, scenario)


def test_a_run_moves_from_two_ranks_to_three_to_the_plain_engine(jobs, plain, warm):
    after(jobs, 2, "stop")
    moved = after(jobs, 3, "go_on").parent / "moved"
    assert len(rows(moved)) == 5
    run(warm, moved, LORA, resume=True)
    assert_same_training(moved, plain / "lora")


def test_an_error_on_one_rank_ends_the_whole_job(jobs):
    folder, process = after(jobs, 2, "stop"), jobs[2][1]
    assert process.returncode != 0 and "ZeroDivisionError: only this rank failed" in process.stderr
    assert (folder / "ended").stat().st_mtime - (folder / "raised").stat().st_mtime < 60
    assert str(folder) not in [other.info["cwd"] for other in psutil.process_iter(["cwd"])]


def test_groups_are_dealt_by_expected_work():
    assert deal_rows([9, 1, 1, 4, 3], 1, 2) == [[0], [1, 2, 3, 4]]
    assert deal_rows([5, 7], 1, 3) == [[1], [0], []]


def test_rows_are_dealt_evenly_and_groups_are_parted_only_for_that():
    assert deal_rows([5], 6, 3) == [[0, 1], [2, 3], [4, 5]]
    assert deal_rows([5, 5], 3, 2) == [[0, 1, 2], [3, 4, 5]]
    assert deal_rows([1, 3], 3, 2) == [[3, 4], [0, 1, 2, 5]]
    assert deal_rows([], 3, 2) == [[], []]
    rng = np.random.default_rng(0)
    for groups, size, ranks in rng.integers(1, 20, (200, 3)).tolist():
        costs = rng.integers(0, 100, groups)
        shares = deal_rows(costs.tolist(), size, ranks)
        assert sorted(row for share in shares for row in share) == list(range(groups * size))
        assert (
            max(costs.repeat(size)[share].sum() for share in shares)
            <= costs.sum() * size / ranks + costs.max()
        )

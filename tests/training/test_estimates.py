"""What a dry run says of a GPU that is not there, of sizes that cannot be, and of gold answers."""

import json
import re
import shutil
from dataclasses import replace
from unittest.mock import patch

import pytest

import canvasanneal as ca
from benches.block_models import gemma_config
from benches.paper_run import skeleton_for
from benches.rollout_model import llada_moe_config, rollout_flops
from benches.step_cost import count_case
from canvasanneal import cli
from canvasanneal.errors import InputError
from canvasanneal.models import loading
from canvasanneal.prompts import Problem
from canvasanneal.settings import recipes
from canvasanneal.tasks.config import TaskConfig
from canvasanneal.tasks.loading import build_task
from canvasanneal.training.config import TrainConfig
from canvasanneal.training.preflight.duration import Gpu, Sizes, seconds_at_peak
from canvasanneal.training.preflight.golds import worked_golds

SORTING = {"name": "sorting", "train_limit": 20, "eval_limit": 10, "instructions": "Sort. " * 30}


@pytest.fixture(scope="module")
def dry_run(warm, tmp_path_factory):
    """Of the paper's settings, on a folder with the full model's config, a tokenizer and no weights."""
    folder = tmp_path_factory.mktemp("estimates") / "model"
    shutil.copytree(warm, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    ids = {
        key: value for key, value in json.loads((warm / "config.json").read_text()).items() if "_id" in key
    }
    (folder / "config.json").write_text(json.dumps(llada_moe_config() | ids))

    def run(gb, model=(), command="train", **more):
        model = {"path": str(folder), **dict(model)}
        with patch.object(loading, "has_gpu", lambda: pytest.fail("it looked for a GPU")):
            return ca.run(command, model=model, task=SORTING, dry_run=True, card_gb=gb, **more)

    return run


@pytest.mark.parametrize(("gb", "quantize", "weights"), [(80, None, 47.1), (40, "int8", 24.3)])
def test_diffusion_gemmas_recipe_fits_one_gpu(warm, tmp_path, gb, quantize, weights):
    """A dry run refuses a run that does not fit."""
    folder = shutil.copytree(warm, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    (folder / "config.json").write_text(json.dumps(gemma_config()))
    model = {"path": str(folder), "quantize": quantize}
    findings = ca.run("train", recipe="diffusion-gemma", model=model, task=SORTING, dry_run=True, card_gb=gb)
    assert gib(findings, "weights") == weights


def gib(findings, use):
    return float(re.search(rf"{use} ([\d.]+)", findings["Memory"])[1])


def test_a_dry_run_answers_for_a_gpu_without_the_gpu_or_the_weights(dry_run):
    roomy = dry_run(80)
    assert "on a GPU of 80 GB" in roomy["Memory"] and gib(roomy, "weights") == 13.8  # 7.39 billion in bf16
    assert hours(roomy, "H100") < hours(roomy, "A100")
    with pytest.raises(InputError, match=r"Try --engine\.checkpoint_activations, --model\.quantize int8"):
        dry_run(24)
    assert "RTX 4090" in dry_run(24, engine={"checkpoint_activations": True})["Time"]
    assert "updates" in dry_run(40, command="sft")["Time"]


def hours(findings, gpu):
    value, unit = re.search(rf"to (\S+) (\w+) on 1 × {gpu}", findings["Time"]).groups()
    return float(value) / (60 if unit == "minutes" else 1)


# Against the default. The dear ones make more rounds or forwards, as their authors' settings do.
MOST = {
    "fast": 0.6,
    "adaptive": 1.2,
    "trajectory": 1.9,
    "espo": 3.2,
    "spg": 3.4,
    "igpo": 4,
    "coupled-grpo": 6.7,
}
METHODS = sorted(path.stem for path in (recipes.FOLDER / "train").glob("*.yaml"))
OF_OTHER_SIZES = {"diffusion-gemma", "quickstart", "quickstart-gemma", "small", "smollm"}


@pytest.fixture(scope="module")
def default_hours(dry_run):
    return hours(dry_run(80), "A100")


@pytest.mark.parametrize("recipe", [name for name in METHODS if name not in OF_OTHER_SIZES])
def test_what_each_recipe_costs_at_the_papers_sizes(dry_run, default_hours, recipe):
    ratio = hours(dry_run(80, recipe=recipe), "A100") / default_hours
    assert ratio <= MOST.get(recipe, 1.05)


@pytest.mark.parametrize("method", ["", "+fast", "+adaptive", "+diffu-grpo"])
@pytest.mark.parametrize(
    ("recipe", "most"), [("quickstart", 60_000), ("gsm8k+small", 200), ("smollm", 40_000)]
)
def test_the_recipes_for_a_cpu_keep_their_rollouts_under_any_guidance(recipe, most, method):
    config = cli.resolve(TrainConfig, recipes.load(recipe + method, "train"))
    rollouts = config.steps // config.updates_per_round * config.batch_size * config.group_size
    assert most / 2 < rollouts <= most


@pytest.mark.parametrize("cache", [None, "prefix", "dual"])
def test_the_time_of_rollouts_follows_a_count_of_every_step(cache):
    config = TrainConfig(steps=12, sampling=replace(TrainConfig().sampling, cache=cache))
    skeleton, gpu = skeleton_for(config), Gpu("a flop a second", 80, 1, 1, 1e30)
    counted = rollout_flops(skeleton.shape, 96, 6, 200, config.sampling, config.lora.rank)
    for ranks in (1, 32):
        parts = seconds_at_peak(skeleton, config, Sizes(12, 200, held_out=96), gpu, ranks)
        assert parts["rollouts"] == pytest.approx(counted / ranks, rel=0.1 if cache else 0.01)
    # Before and after training, one reply to each problem, always without a cache.
    evaluated = 2 * rollout_flops(skeleton.shape, 96, 1, 200, TrainConfig().sampling, config.lora.rank)
    assert parts["evaluation"] == pytest.approx(evaluated / 32, rel=0.02)


def test_where_products_are_free_rollouts_take_the_time_of_their_bytes_or_their_launches():
    config, step = TrainConfig(steps=12), count_case("LLaDA-MoE, exact")
    skeleton, steps = skeleton_for(config), config.sampling.steps
    for bytes_per_second, expected in (1, step.bytes.total()), (1e30, step.launches.total() * 2e-6):
        gpu = Gpu("", 80, 1e30, 1e30, bytes_per_second)
        parts = seconds_at_peak(skeleton, config, Sizes(12, 200), gpu, 1)
        assert parts["rollouts"] == pytest.approx(steps * expected, rel=0.15)


@pytest.mark.parametrize(
    ("gold", "checker", "warns"),
    [
        ("2 + 3 = 5\n#### 5", "exact", True),
        ("Adding them gives $\\boxed{5}$.", "exact", True),
        ("She has two more. 2 + 3 = 5", "math", True),
        ("We add the two numbers " * 5 + "and get 5", "exact", True),
        ("y = 2x + 3", "math", False),
        ("St. Petersburg", "exact", False),
        (json.dumps("a long text " * 9), "json", False),
    ],
)
def test_golds_that_are_worked_solutions_are_noticed(gold, checker, warns):
    task = build_task(TaskConfig("custom", checker=checker))
    assert bool(worked_golds(task, [Problem(ca.Example("?", gold), None)])) == warns


def test_a_dry_run_warns_of_worked_solutions(tmp_path, caplog):
    rows = [
        {"question": f"What is 2 + {n}?", "answer": f"Two more is {n + 2}.\n#### {n + 2}"} for n in (1, 2)
    ]
    (tmp_path / "sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    task = {"train_data": str(tmp_path / "sums.jsonl"), "checker": "exact"}
    findings = ca.run("train", "custom+small", task=task, dry_run=True, evaluate=False)
    for text in (findings["Reward"], caplog.text):
        assert re.search(r"1 of 1 gold answers look like whole worked solutions.*sums\.jsonl:1", text)

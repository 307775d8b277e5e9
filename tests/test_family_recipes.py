"""Each family's recipe decodes as its authors do, and composes with the user's settings."""

import pytest

import canvasanneal as ca
from canvasanneal.errors import InputError
from canvasanneal.evaluation.config import EvaluateConfig, GenerateConfig
from canvasanneal.serving.config import ServeConfig
from canvasanneal.settings.layers import gather
from canvasanneal.settings.parsing import resolve
from canvasanneal.training.config import TrainConfig
from tests.models.checkpoints import random_ids, write_checkpoint

PAPERS = {"block_length": 32, "tokens_per_step": None, "threshold": None, "remasking": "low_confidence"}
ONE_TOKEN = PAPERS | {"tokens_per_step": 1}
AUTHORS = {  # each recipe's family and decoding
    "llada-moe": ("llada-moe", PAPERS),
    "llada": ("llada", ONE_TOKEN),
    "dream": ("dream", ONE_TOKEN | {"block_length": None, "remasking": "entropy"}),
    "sdar": ("sdar", ONE_TOKEN),
    "trado": ("sdar", ONE_TOKEN),
    "llada2": ("llada2", ONE_TOKEN | {"threshold": 0.95}),
    "llada2.1": ("llada2", ONE_TOKEN | {"threshold": 0.7, "editing_threshold": 0.5, "max_post_steps": 16}),
    "nemotron": ("nemotron", ONE_TOKEN | {"threshold": 0.9}),
}
SORTING = {"name": "sorting", "train_limit": 4, "eval_limit": 2}


def sampling_of(recipe, command="train", **typed):
    kind = {"train": TrainConfig, "evaluate": EvaluateConfig}[command]
    return vars(resolve(kind, *gather(kind, command, {"recipe": recipe, **typed})).sampling)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    def written(family):
        write_checkpoint(folder := tmp_path_factory.mktemp(family), family, tokenizer=True)
        return {"path": str(folder)}

    return written


@pytest.mark.parametrize("recipe", AUTHORS)
def test_a_recipe_has_its_authors_decoding_and_passes_a_dry_run(model, recipe):
    family, decoding = AUTHORS[recipe]
    assert (decoding | {"temperature": 0.9}).items() <= sampling_of(f"{recipe}+gsm8k+wd1").items()
    assert (decoding | {"temperature": 0}).items() <= sampling_of(f"gsm8k+{recipe}", "evaluate").items()
    settings = {"model": model(family), "task": SORTING, "sampling": {"length": 64}, "group_size": 2}
    assert "Memory" in ca.run("train", recipe=recipe, dry_run=True, **settings)


@pytest.mark.parametrize(("command", "kind"), [("generate", GenerateConfig), ("serve", ServeConfig)])
def test_a_command_that_only_decodes_takes_a_models_recipe_and_no_tasks(command, kind):
    config = resolve(kind, *gather(kind, command, {"recipe": "trado"}))
    assert "TraDo" in config.model.path and ONE_TOKEN.items() <= vars(config.sampling).items()
    with pytest.raises(InputError, match=r"no recipe 'gsm8k': choose from .*nemotron"):
        gather(kind, command, {"recipe": "gsm8k"})


@pytest.mark.parametrize(
    ("recipe", "given", "also"),
    [
        ("llada", {"steps": 64}, {"tokens_per_step": None}),
        ("llada2", {"steps": 64}, {"tokens_per_step": None, "threshold": None}),
        ("llada2", {"tokens_per_step": 4}, {"threshold": None}),
        ("llada2", {"remasking": "margin"}, {"threshold": None}),
        ("nemotron", {"causal": True}, {"threshold": None}),
        ("nemotron", {"causal": False, "length": 64}, {}),
        ("dream", {"threshold": 0.9, "block_length": 32}, {"remasking": "low_confidence"}),
    ],
)
def test_the_users_decoding_displaces_the_recipes(recipe, given, also):
    assert (AUTHORS[recipe][1] | given | also).items() <= sampling_of(recipe, sampling=given).items()


def test_the_users_steps_displace_those_of_a_canvas():
    found = [
        sampling_of("diffusion-gemma", sampling=given)["steps_per_canvas"] for given in ({}, {"steps": 12})
    ]
    assert found == [48, None]


def test_a_run_hands_on_its_decoding_and_the_users_displaces_it(model, tmp_path):
    settings = {"model": model("llada2"), "task": SORTING, "output": str(tmp_path), "evaluate": False}
    ca.run("sft", recipe="llada2.1", steps=1, batch_size=1, lora={"rank": 2}, **settings)
    unedited = {"threshold": None, "editing_threshold": None}
    for command, given, also in [
        ("evaluate", {}, {}),
        ("train", {}, {}),
        ("evaluate", {"threshold": None}, {}),
        ("evaluate", {"steps": 64}, {"tokens_per_step": None, "threshold": None}),
        ("evaluate", {"remasking": "margin"}, unedited),
    ]:
        found = sampling_of(None, command, run=str(tmp_path), sampling=given)
        assert (AUTHORS["llada2.1"][1] | given | also).items() <= found.items()


def test_a_run_that_began_under_the_earlier_dream_recipe_resumes_with_its_decoding(model, tmp_path):
    settings = {"model": model("dream"), "task": SORTING, "output": str(tmp_path), "evaluate": False}
    settings |= {"batch_size": 1, "lora": {"rank": 2}}
    ca.run("sft", recipe="llada-moe", steps=1, **settings)
    assert ca.run("sft", recipe="dream", steps=2, resume=True, **settings)["steps"] == 2


def test_a_canvas_that_is_one_block_stays_so_at_every_length(model, tmp_path):
    settings = {"recipe": "dream", "model": model("dream"), "task": SORTING, "output": str(tmp_path)}
    settings["sampling"] = {"tokens_per_step": 3}
    record = ca.run("evaluate", lengths=[5, 9], **settings)
    assert [(result["length"], result["steps"]) for result in record["results"]] == [(5, 2), (9, 3)]
    policy, prompts = ca.load_model(settings["model"]["path"]), random_ids(7)
    whole, stated = (ca.sample(policy, prompts, length=9, steps=3, block_length=size) for size in (None, 9))
    assert whole.commit_step.equal(stated.commit_step)

"""Everything that a run can check, and refuse, before it loads weights or writes a file."""

import logging
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Generic, TypeVar

import torch

from canvasanneal import distributed
from canvasanneal.errors import InputError, require
from canvasanneal.models.loading import load_model, load_skeleton, resolve_device, resolve_dtype
from canvasanneal.models.lora import add_lora, lora_parameters
from canvasanneal.models.policy import Policy
from canvasanneal.models.small import build_small_model
from canvasanneal.prompts import Problem, encode_problems
from canvasanneal.sampling.batcher import fit_settings
from canvasanneal.saved.inputs import examples_sha256
from canvasanneal.tasks.base import Split, Task
from canvasanneal.tasks.loading import build_task, load_examples
from canvasanneal.tasks.rewards.functions import Completion
from canvasanneal.tasks.rewards.grading import Grader
from canvasanneal.training.config import RunConfig
from canvasanneal.training.engines.choice import EnginePlan, plan_engine
from canvasanneal.training.keyed import Stream
from canvasanneal.training.outputs.callbacks import Callback, own_callbacks
from canvasanneal.training.outputs.folder import RunFolder
from canvasanneal.training.preflight.golds import gold_reply, worked_golds
from canvasanneal.training.preflight.idle_settings import idle_settings
from canvasanneal.training.preflight.sizes import check_sizes

Config = TypeVar("Config", bound=RunConfig, covariant=True)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Setup(Generic[Config]):
    config: Config
    folder: RunFolder
    device: torch.device
    engine: EnginePlan
    task: Task
    skeleton: Policy
    """The policy's shapes and tokenizer."""
    training: list[Problem]
    validation: list[Problem]
    held_out: list[Problem]
    callbacks: list[Callback]

    def load_policy(self) -> Policy:
        model, dtype = self.config.model, self.skeleton.dtype
        if model.path is None:
            return self.skeleton.to(self.device)
        convert = self.skeleton.origin.converted
        policy = load_model(
            model.path,
            self.device,
            dtype,
            model.adapter,
            model.block_size,
            model.quantize,
            convert=convert,
            bare_prompts=model.bare_prompts,
        )
        return _make_trainable(policy, self.config)

    def data_hashes(self) -> dict[str, str]:
        """By the setting that chose the data: a resumed run must see the same prompts, answers and traces."""
        return {
            "task.train_data": examples_sha256(each.example for each in self.training + self.validation),
            "task.eval_data": examples_sha256(each.example for each in self.held_out),
        }


def prepare(config: Config, convert: bool = False) -> Setup[Config]:  # type: ignore[misc]
    """With `convert`, an autoregressive checkpoint becomes a block model."""
    check_sizes(config)
    # A dry run for a named card needs no card.
    device = torch.device("cpu") if config.card_gb else resolve_device(config.model)
    dtype = resolve_dtype(config.model, torch.device("cuda") if config.card_gb else device)
    distributed.join(device)
    task = build_task(config.task)
    if config.output is None:
        name = distributed.from_leader(f"runs/{task.name}-{datetime.now():%Y%m%d-%H%M%S}")
        config = replace(config, output=name)
    config = replace(config, model=replace(config.model, dtype=str(dtype).removeprefix("torch.")))  # type: ignore[arg-type]
    folder = RunFolder(config)
    folder.check()
    callbacks = own_callbacks(config)
    engine = plan_engine(config, device, dtype)

    model = config.model
    if model.path is None:
        require(model.block_size is None, "model.block_size needs a block model as model.path")
        require(not model.bare_prompts, "model.bare_prompts needs a checkpoint as model.path")
        skeleton = build_small_model(config.small_model, config.seed, task.words).to(dtype)
    else:
        given = model.path, dtype, model.adapter, model.block_size, model.quantize
        skeleton = load_skeleton(
            *given, convert=convert, bare_prompts=model.bare_prompts, weights=not config.card_gb
        )
    if skeleton.tokenizer is None:
        raise InputError(f"model.path {config.model.path} has no tokenizer files, which training needs")
    _make_trainable(skeleton, config)
    fit_settings(skeleton, config.sampling)
    if config.evaluate or config.validation.every:  # accuracy is measured without a threshold
        fit_settings(skeleton, replace(config.sampling, threshold=None))

    def problems(split: Split) -> list[Problem]:
        examples = load_examples(config.task, split)
        return encode_problems(examples, task, skeleton, config.sampling.length, config.prompts)

    training, validation = _set_aside(problems("train"), task, config)
    held_out = problems("eval") if config.evaluate else []
    _warn_of_overlap(task, training, held_out)
    if doubt := worked_golds(task, training + held_out):
        logger.warning(doubt)
    for finding in idle_settings(config, task, skeleton.block_size):
        logger.warning(finding)
    return Setup(config, folder, device, engine, task, skeleton, training, validation, held_out, callbacks)


def try_rewards(setup: Setup[RunConfig], grader: Grader) -> None:
    """Call any reward functions on one group from each split of each source, whose columns may differ."""
    tokenizer = setup.skeleton.tokenizer
    assert tokenizer is not None
    for problem, *_ in (*by_subset(setup.training).values(), *by_subset(setup.held_out).values()):
        if not setup.task.of(problem.example).settings.rewards:
            continue
        text = gold_reply(setup.task, problem.example) or "I do not know."
        ids = [*tokenizer.encode(text).tolist(), setup.skeleton.end_of_turn_id]
        grader.try_out([Completion(text, problem.example, ids)] * getattr(setup.config, "group_size", 1))


def by_subset(problems: list[Problem]) -> dict[str, list[Problem]]:
    subsets: dict[str, list[Problem]] = {}
    for problem in problems:
        subsets.setdefault(problem.example.subset, []).append(problem)
    return subsets


def _warn_of_overlap(task: Task, training: list[Problem], held_out: list[Problem]) -> None:
    identities = {task.identity(problem.example) for problem in held_out}
    seen = identities.intersection(task.identity(problem.example) for problem in training if identities)
    if seen:
        logger.warning("%d of %d held-out problems are also in the training data", len(seen), len(identities))


def _make_trainable(policy: Policy, config: RunConfig) -> Policy:
    if config.finetune == "full":
        policy.requires_grad_()
    elif config.model.adapter:
        for factor in lora_parameters(policy).values():
            factor.requires_grad_()
    else:
        add_lora(policy, config.lora, config.seed)
    require(any(weight.requires_grad for weight in policy.parameters()), "the model has no weights to train")
    policy.checkpoint_activations = config.engine.checkpoint_activations
    return policy


def _set_aside(problems: list[Problem], task: Task, config: RunConfig) -> tuple[list[Problem], list[Problem]]:
    if not config.validation.every:
        return problems, []
    size = config.validation.size
    require(
        size < len(problems),
        f"validation.size {size} leaves none of the {len(problems)} examples to train on",
    )
    # Seed 0 whatever the run's own, so that runs are validated on the same examples.
    chosen = set(Stream.VALIDATION.batch(0, 0, size, len(problems)))
    aside = {task.identity(problems[index].example) for index in chosen}
    kept = [problem for problem in problems if task.identity(problem.example) not in aside]
    require(kept, f"validation.size {size} covers every distinct training problem; lower it")
    return kept, [problems[index] for index in sorted(chosen)]

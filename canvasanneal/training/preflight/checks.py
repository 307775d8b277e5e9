"""Everything that a run can check, and refuse, before it loads weights or writes a file."""

import logging
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Generic, TypeVar

import torch

from canvasanneal import distributed
from canvasanneal.errors import InputError, require
from canvasanneal.models.config import ModelConfig
from canvasanneal.models.files import hub_commit
from canvasanneal.models.loading import load_configured, resolve_device, resolve_dtype
from canvasanneal.models.lora import init_adapter, lora_parameters
from canvasanneal.models.policy import Policy
from canvasanneal.models.small import build_small_model
from canvasanneal.models.tokenizer import Tokenizer
from canvasanneal.prompts import Problem
from canvasanneal.runs.checkpoint import json_sha256
from canvasanneal.runs.export import is_adapter
from canvasanneal.runs.folder import RunRecord, SavedRun
from canvasanneal.runs.inputs import code_sha256, draws_held_out, examples_sha256, weights_sha256
from canvasanneal.runs.lineage import TrainedOn
from canvasanneal.runs.resume import TEMPLATE, check_settings
from canvasanneal.runs.writer import RunFolder
from canvasanneal.sampling.batcher import fit_settings
from canvasanneal.tasks.base import Task
from canvasanneal.tasks.loading import TaskData
from canvasanneal.tasks.rewards.functions import Completion
from canvasanneal.tasks.rewards.grading import Grader
from canvasanneal.training.config import RunConfig
from canvasanneal.training.engines.choice import EnginePlan, plan_engine
from canvasanneal.training.outputs.callbacks import Callback, own_callbacks
from canvasanneal.training.preflight.golds import gold_reply, worked_golds
from canvasanneal.training.preflight.problems import by_subset, choose_problems, uninstructed

Config = TypeVar("Config", bound=RunConfig, covariant=True)
_PROMPTS_HASHED = 64  # as tokens, which shows a changed chat template or tokenizer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Setup(Generic[Config]):
    config: Config
    folder: RunFolder
    device: torch.device
    engine: EnginePlan
    task: Task
    data: TaskData
    skeleton: Policy
    """The policy's shapes, without its weights."""
    tokenizer: Tokenizer
    training: list[Problem]
    validation: list[Problem]
    held_out: list[Problem]
    callbacks: list[Callback]
    record: RunRecord
    """The run's record so far, with what is known before any weights are read."""
    trained_on: TrainedOn

    def load_policy(self) -> Policy:
        model, dtype = _pinned(self.config.model, self.record), self.skeleton.dtype
        if model.path is None:
            return self.skeleton.to(self.device)
        policy = load_configured(model, self.device, dtype, convert=self.skeleton.origin.converted)
        return _make_trainable(policy, self.config)

    def whole_record(self, is_resumed: bool) -> RunRecord:
        """The record, with the hashes of all that the run reads. A resumed run keeps those that it has."""
        config, model = self.config, _pinned(self.config.model, self.record)
        record = replace(self.record, code_sha256=code_sha256(config))
        if not is_resumed:
            record = replace(record, base_sha256=None, adapter_sha256=None, held_out_sha256=None)
        if model.path and not record.base_sha256:
            record = replace(record, base_sha256=weights_sha256(model.path))
        if model.adapter and not record.adapter_sha256:
            record = replace(record, adapter_sha256=weights_sha256(None, model.adapter))
        if not record.held_out_sha256 and (config.evaluate or draws_held_out(config.task)):
            record = replace(record, held_out_sha256=examples_sha256(self.data.scored()))
        return record

    def data_hashes(self) -> dict[str, str]:
        """The data's hashes, by setting: a resumed run must see the same prompts, answers and traces."""
        return {
            "task.train_data": examples_sha256(each.example for each in self.training + self.validation),
            "task.eval_data": examples_sha256(each.example for each in self.held_out),
            TEMPLATE: json_sha256([each.prompt.tolist() for each in self.training[:_PROMPTS_HASHED]]),
        }


def prepare(config: Config, convert: bool = False) -> Setup[Config]:  # type: ignore[misc]
    """A run's checked set-up. Under `convert`, an autoregressive checkpoint becomes a block model."""
    # A dry run for a named GPU needs none.
    device = torch.device("cpu") if config.card_gb else resolve_device(config.model)
    dtype = resolve_dtype(config.model, torch.device("cuda") if config.card_gb else device)
    distributed.join(device)
    task = (data := TaskData(config.task)).task
    if config.output is None:
        name = distributed.from_leader(f"runs/{task.name}-{datetime.now():%Y%m%d-%H%M%S}")
        config = replace(config, output=name)
    config = replace(config, model=replace(config.model, dtype=str(dtype).removeprefix("torch.")))  # type: ignore[arg-type]
    folder = RunFolder(Path(str(config.output)), config.keep_checkpoints)
    folder.check_sources(config.model)
    begun = check_folder(folder, config)
    callbacks = own_callbacks(config)
    engine = plan_engine(config, device, dtype)

    record = _with_revisions(begun.record if begun else RunRecord(), config.model)
    model = _pinned(config.model, record)
    if model.path is None:
        require(model.block_size is None, "model.block_size needs a block model as model.path")
        require(not model.bare_prompts, "model.bare_prompts needs a checkpoint as model.path")
        skeleton = build_small_model(config.small_model, config.seed, task.words).to(dtype)
    else:
        skeleton = load_configured(model, "meta", dtype, convert=convert, weights=not config.card_gb)
    if skeleton.tokenizer is None:
        raise InputError(f"model.path {config.model.path} has no tokenizer files, which training needs")
    _make_trainable(skeleton, config)
    fit_settings(skeleton, config.sampling)
    if config.evaluate or config.validation.every:  # accuracy is measured without a threshold
        fit_settings(skeleton, replace(config.sampling, threshold=None))

    writes_model = (
        config.merge or skeleton.origin.converted or not is_adapter(config.finetune, skeleton.origin)
    )
    require(
        record.writes_model or not writes_model or not (folder.path / "model").exists(),
        f"{folder.path / 'model'} is not this run's own, and would be lost: move it, or leave out --merge",
    )

    training, validation, held_out, trained_on = choose_problems(config, data, skeleton, begun)
    record = replace(
        record, writes_model=record.writes_model or writes_model, uninstructed=uninstructed(task, training)
    )
    if doubt := worked_golds(task, training + held_out):
        logger.warning(doubt)
    shapes, problems = (skeleton, skeleton.tokenizer), (training, validation, held_out)
    return Setup(
        config, folder, device, engine, task, data, *shapes, *problems, callbacks, record, trained_on
    )


def check_folder(folder: RunFolder, config: RunConfig) -> SavedRun | None:
    """The run that these settings resume, if the folder holds one."""
    if begun := folder.begun(config.resume):
        check_settings(begun, config)
    return begun


def try_rewards(setup: Setup[RunConfig], grader: Grader) -> None:
    """Try any tools and reward functions on a group of each source's splits, whose columns may differ."""
    for problem, *_ in (*by_subset(setup.training).values(), *by_subset(setup.held_out).values()):
        settings = setup.task.of(problem.example).settings
        if not (settings.rewards or settings.has_tools):
            continue
        text = gold_reply(setup.task, problem.example) or "I do not know."
        ids = [*setup.tokenizer.encode(text).tolist(), setup.skeleton.end_of_turn_id]
        grader.try_out([Completion(text, problem.example, ids)] * getattr(setup.config, "group_size", 1))


def _with_revisions(record: RunRecord, model: ModelConfig) -> RunRecord:
    """The record, with the commit of each hub id that it has none for yet."""
    wanted = {model.path: "config.json", model.adapter: "adapter_config.json"}
    new = {
        path: hub_commit(path, file) for path, file in wanted.items() if path and path not in record.revisions
    }
    commits = {path: commit for path, commit in distributed.from_leader(new).items() if commit}
    return replace(record, revisions=record.revisions | commits)


def _pinned(model: ModelConfig, record: RunRecord) -> ModelConfig:
    return replace(model, path=record.pinned(model.path), adapter=record.pinned(model.adapter))


def _make_trainable(policy: Policy, config: RunConfig) -> Policy:
    if config.finetune == "full":
        policy.requires_grad_()
    elif config.model.adapter:
        for factor in lora_parameters(policy).values():
            factor.requires_grad_()
    else:
        init_adapter(policy, config.lora, config.seed)
    require(any(weight.requires_grad for weight in policy.parameters()), "the model has no weights to train")
    policy.checkpoint_activations = config.engine.checkpoint_activations
    return policy

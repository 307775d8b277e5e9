"""Settings that follow from where a run starts: another run, an adapter, or its own earlier plan."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from canvasanneal import distributed
from canvasanneal.errors import require
from canvasanneal.models.config import LoraConfig
from canvasanneal.models.layers import LowRank
from canvasanneal.models.loading import resolve_device
from canvasanneal.runs.export import kept_export, loadable, write
from canvasanneal.runs.folder import SavedRun, is_run
from canvasanneal.runs.lineage import with_trained_blocks
from canvasanneal.training.config import RunConfig, SftConfig, TrainConfig
from canvasanneal.training.preflight.checks import Setup

Config = TypeVar("Config", bound=RunConfig)

logger = logging.getLogger(__name__)


@contextmanager
def resolve_start_weights(config: Config) -> Iterator[Config]:
    """The config with the weights that `run` and `checkpoint` choose, in a folder that will not change."""
    if config.run is None:
        begun = resumed_run(config)
        is_settled = begun is not None and not begun.settings["model"].get("block_size")
        yield config if is_settled else replace(config, model=with_trained_blocks(config.model))
        return
    distributed.join(resolve_device(config.model))
    run = SavedRun.open(config.run)
    weights = distributed.from_leader(run.weights(config.checkpoint))
    merge = config.finetune == "full" and run.settings["finetune"] == "lora" and run.base is not None
    with tempfile.TemporaryDirectory() as scratch:  # a dry run leaves nothing behind
        if not config.dry_run:
            weights = weights._replace(source=kept_export(run, weights, merge))
        elif merge or not isinstance(weights.source, Path):
            write(run, weights, Path(scratch) / weights.name, merge)
            weights = weights._replace(source=Path(scratch) / weights.name)
        model = run.model(loadable(run, weights), config.model)
        yield replace(config, run=None, checkpoint=None, model=model)


def resumed_run(config: RunConfig) -> SavedRun | None:
    is_begun = config.resume and config.output and is_run(config.output)
    return SavedRun.open(str(config.output)) if is_begun else None


def keep_first_plan(config: Config) -> Config:
    """The config with the `anneal_steps` that a resumed run began with, and its rules for reading data.

    More steps must not stretch the curriculum, which would go back to more help.
    """
    if (run := resumed_run(config)) is None:
        return config
    versions = {name: run.settings["task"][name] for name in ("data_version", "split_version")}
    config = replace(config, task=replace(config.task, **versions))
    if not isinstance(config, TrainConfig) or run.command != "train":
        return config
    planned = run.settings.get("anneal_steps") or run.settings["steps"]
    require(
        config.anneal_steps in (None, planned),
        f"{run.path} cannot be resumed with other settings: "
        f"anneal_steps was {planned} and is now {config.anneal_steps}",
    )
    return config if planned == config.steps else replace(config, anneal_steps=planned)


def check_length(config: RunConfig, steps: int, examples: int = 0) -> None:
    """A resumed run may be longer than planned, and no shorter. `examples` are those of an SFT epoch."""
    if (run := resumed_run(config)) is None:
        return
    planned = run.settings["steps"]
    if isinstance(config, SftConfig):
        epochs = run.settings["epochs"]
        planned = replace(config, steps=planned, epochs=epochs).steps_over(examples)
        require(
            config.epochs == epochs or config.steps is None,
            f"epochs has no effect while steps is {config.steps}: give more steps, or --steps null",
        )
    require(
        steps >= planned,
        f"{run.path} cannot be resumed with fewer steps: steps was {planned} and is now {steps}",
    )


def refuse_extension(config: RunConfig) -> None:
    """Refuse to extend an experiment's run, which would keep its first schedule and so be another run."""
    if run := resumed_run(config):
        for name in {"steps", "epochs"} & vars(config).keys():
            was, now = run.settings.get(name), getattr(config, name)
            require(was == now, f"{run.path} is of another experiment: {name} was {was} and is now {now}")


def adopt_adapter_lora(setup: Setup[Config]) -> Setup[Config]:
    """The setup with the LoRA settings of its starting adapter, which goes on as it is whatever they say."""
    config, policy = setup.config, setup.skeleton
    if not config.model.adapter:
        return setup
    updates = {name: module for name, module in policy.named_modules() if isinstance(module, LowRank)}
    attention = tuple(f"{name}." for name, is_attention in policy.projections().items() if is_attention)
    update = next(iter(updates.values()))
    targets = "attention" if all(name.startswith(attention) for name in updates) else "all"
    own = LoraConfig(update.rank, float(update.alpha), targets)  # type: ignore[arg-type]
    for name, value in vars(config.lora).items():
        if value not in (getattr(LoraConfig, name), getattr(own, name)):
            message = "lora.%s has no effect with model.adapter, which keeps its own, %s"
            logger.warning(message, name, getattr(own, name))
    return replace(setup, config=replace(config, lora=own))

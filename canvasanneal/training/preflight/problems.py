"""Which problems a run trains on, validates on and is scored on."""

from canvasanneal.errors import require
from canvasanneal.models.policy import Policy
from canvasanneal.prompts import Problem, encode_problems, require_every_source
from canvasanneal.runs.folder import SavedRun
from canvasanneal.runs.lineage import TrainedOn, trained_problems, untrained
from canvasanneal.tasks.base import Example, Task
from canvasanneal.tasks.config import CUSTOM
from canvasanneal.tasks.held_out import all_fingerprints, without
from canvasanneal.tasks.loading import load_examples
from canvasanneal.training.config import RunConfig
from canvasanneal.training.keyed import Stream


def choose_problems(
    config: RunConfig, task: Task, skeleton: Policy, begun: SavedRun | None
) -> tuple[list[Problem], list[Problem], list[Problem], TrainedOn]:
    """The training, validation and held-out problems, and all that the result will have been trained on."""

    def encoded(examples: list[Example]) -> list[Problem]:
        return encode_problems(examples, task, skeleton, config.sampling.length, config.prompts)

    training, validation = _set_aside(
        encoded(load_examples(config.task, "train", config.evaluate)), task, config
    )
    if begun and (stored := TrainedOn.read(begun.path)):
        inherited = stored.inherited
    elif begun and config.task.data_version == 1:  # its scores so far are of the whole held-out set
        inherited = set()
    else:
        inherited = trained_problems(config.model, config.task)
    held_out = (
        encoded(untrained(task, load_examples(config.task, "eval"), inherited)) if config.evaluate else []
    )
    own = all_fingerprints(task, [problem.example for problem in training])
    return training, validation, held_out, TrainedOn(inherited, own)


def by_subset(problems: list[Problem]) -> dict[str, list[Problem]]:
    subsets: dict[str, list[Problem]] = {}
    for problem in problems:
        subsets.setdefault(problem.example.subset, []).append(problem)
    return subsets


def uninstructed(task: Task, training: list[Problem]) -> list[str]:
    """The labels of the sources whose data gives whole replies, and whose prompts so ask for no layout."""
    return [
        label or task.name
        for label, problems in by_subset(training).items()
        if (own := task.of(problems[0].example)).name == CUSTOM
        and own.settings.instructions is None
        and all(own.reply(problem.example) for problem in problems)
    ]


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
    examples, aside = (
        [each.example for each in problems],
        [problems[index].example for index in sorted(chosen)],
    )
    if config.task.data_version == 1:
        identities = set(map(task.identity, aside))
        kept = [problem for problem in problems if task.identity(problem.example) not in identities]
    else:
        left = set(map(id, without(task, examples, all_fingerprints(task, aside))))
        kept = [problem for problem in problems if id(problem.example) in left]
    require(kept, f"validation.size {size} covers every distinct training problem; lower it")
    require_every_source(examples, kept, f"validation.size {size} sets all its problems aside")
    return kept, [problems[index] for index in sorted(chosen)]

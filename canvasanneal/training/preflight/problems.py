"""Which problems a run trains on, validates on and is scored on."""

from canvasanneal.errors import require
from canvasanneal.grouping import grouped
from canvasanneal.models.policy import Policy
from canvasanneal.prompts import Problem, encode_problems
from canvasanneal.runs.folder import SavedRun
from canvasanneal.runs.lineage import TrainedOn, trained_problems, untrained
from canvasanneal.tasks.base import Example, Task
from canvasanneal.tasks.config import CUSTOM
from canvasanneal.tasks.held_out import all_fingerprints, require_every_source, without
from canvasanneal.tasks.loading import TaskData
from canvasanneal.training.config import RunConfig
from canvasanneal.training.keyed import Stream


def choose_problems(
    config: RunConfig, data: TaskData, skeleton: Policy, begun: SavedRun | None
) -> tuple[list[Problem], list[Problem], list[Problem], TrainedOn]:
    """The training, validation and held-out problems, and all that the result will have been trained on."""
    task = data.task

    def encoded(examples: list[Example]) -> list[Problem]:
        return encode_problems(examples, task, skeleton, config.sampling.length, config.prompts)

    gives_way, stored = not begun or begun.record.gives_way, begun and TrainedOn.read(begun.path)
    examples = data.training(config.evaluate, gives_way)
    training, validation = _set_aside(encoded(examples), task, config)
    inherited = stored.inherited if stored else trained_problems(config.model, config.task)
    scored = data.scored() if config.evaluate else []
    held_out = encoded(untrained(task, scored, inherited) if gives_way else scored)
    own = all_fingerprints(task, [problem.example for problem in training])
    return training, validation, held_out, TrainedOn(inherited, own)


def by_subset(problems: list[Problem]) -> dict[str, list[Problem]]:
    return grouped(problems, lambda problem: problem.example.subset)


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
    validation = [problems[index] for index in sorted(chosen)]
    examples, aside = ([each.example for each in some] for some in (problems, validation))
    if config.task.split_version == 1:
        marks = {id(each): (task.of(each).name, task.of(each).identity(each)) for each in examples}
        taken = {marks[id(each)] for each in aside}
        left = [each for each in examples if marks[id(each)] not in taken]
    else:
        left = without(task, examples, all_fingerprints(task, aside))
    require(left, f"validation.size {size} covers every distinct training problem; lower it")
    require_every_source(examples, left, f"validation.size {size} sets all its problems aside")
    kept = set(map(id, left))
    return [problem for problem in problems if id(problem.example) in kept], validation

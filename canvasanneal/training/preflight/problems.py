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

    gives_way, stored = not begun or begun.record.gives_way, begun and TrainedOn.read(begun.path)
    examples = load_examples(config.task, "train", config.evaluate, gives_way)
    training, validation = _set_aside(encoded(examples), task, config)
    inherited = stored.inherited if stored else trained_problems(config.model, config.task)
    scored = load_examples(config.task, "eval") if config.evaluate else []
    held_out = encoded(untrained(task, scored, inherited) if gives_way else scored)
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
    if config.task.split_version == 1:
        identities = set(map(task.identity, aside))
        kept = [problem for problem in problems if task.identity(problem.example) not in identities]
    else:
        left = set(map(id, without(task, examples, all_fingerprints(task, aside))))
        kept = [problem for problem in problems if id(problem.example) in left]
    require(kept, f"validation.size {size} covers every distinct training problem; lower it")
    require_every_source(examples, kept, f"validation.size {size} sets all its problems aside")
    return kept, [problems[index] for index in sorted(chosen)]

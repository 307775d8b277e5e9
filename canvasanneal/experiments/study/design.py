"""What a study compares, and the settings of each of its runs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from canvasanneal import recipes
from canvasanneal.errors import InputError, require
from canvasanneal.experiments.plan import Layer, Resolve
from canvasanneal.training.config import RunConfig, SftConfig, TrainConfig

SHIPPED = recipes.FOLDER / "studies" / "curriculum.yaml"
WARM_UP = "warm-up"
_CONFIGS = {"sft": SftConfig, "train": TrainConfig}


@dataclass(frozen=True)
class StudyConfig:
    output: str = "runs/study"
    """The folder of all runs and results. A rerun goes on from where it stopped."""
    design: str | None = None
    """A YAML file of tasks and methods, laid out like the package's recipes/studies/curriculum.yaml."""
    jobs: int = 2
    """Runs at once, each on one core."""

    def __post_init__(self) -> None:
        require(self.jobs >= 1, f"jobs must be at least 1, not {self.jobs}")


@dataclass(frozen=True)
class StudyMethod:
    label: str
    learning_rates: list[float] = field(default_factory=list)
    """The candidates. Validation accuracy on a seed of its own picks one for each task."""
    command: str = "train"
    recipe: str | None = None
    settings: Layer | None = None
    after: str = WARM_UP
    """The method whose result this one starts from."""
    plotted: bool = True
    variant_of: str | None = None
    """An ablation of that method, whose settings and learning rate it takes and with which it is compared."""


@dataclass(frozen=True)
class Design:
    seeds: int
    evaluate_every: int
    baseline: str
    """The method whose final accuracy the others race to."""
    rival: str
    """The method from which differences are taken, and on which the prefix is measured."""
    shared: dict[str, Layer]
    """Settings for all runs, for sft and for train."""
    tasks: dict[str, dict[str, Layer]]
    """Each task's settings for all runs, and for its warm-up."""
    methods: dict[str, StudyMethod]
    folder: Path
    resolve: Resolve

    @property
    def tuning_seed(self) -> int:
        return self.seeds

    def run_folder(self, task: str, name: str, seed: int, rate: float | None = None) -> Path:
        is_trial = seed == self.tuning_seed and name != WARM_UP
        return self.folder / task / name / (f"rate-{rate}" if is_trial else f"seed-{seed}")

    def warm_up(self, task: str, seed: int) -> RunConfig:
        own = {"output": str(self.run_folder(task, WARM_UP, seed)), "seed": seed, "evaluate": False}
        return self._resolve("sft", task, [self.tasks[task][WARM_UP], own])

    def run(self, task: str, name: str, seed: int, rates: dict[str, float]) -> RunConfig:
        """A method's run at `rates[name]`. A trial never sees the held-out examples."""
        method, is_trial = self.methods[name], seed == self.tuning_seed
        lineage = [self.methods[method.variant_of], method] if method.variant_of else [method]
        start = self.run_folder(task, method.after, seed, rates.get(method.after))
        own = {
            "output": str(self.run_folder(task, name, seed, rates[name])),
            "seed": seed,
            "model": {"path": str(start / "model")},
            "optimizer": {"learning_rate": rates[name]},
            "evaluate": not is_trial,
            "evaluate_every": 0 if is_trial else self.evaluate_every,
        }
        layers = [
            layer
            for each in lineage
            for layer in (
                *(recipes.load(each.recipe, each.command) if each.recipe else []),
                each.settings or {},
            )
        ]
        return self._resolve(method.command, task, [*layers, own])

    def _resolve(self, command: str, task: str, layers: Sequence[Layer]) -> RunConfig:
        beneath = [self.shared["all"], self.shared[command], self.tasks[task]["all"]]
        return self.resolve(_CONFIGS[command], [*beneath, *layers, {"resume": True}])


def read_design(config: StudyConfig, resolve: Resolve) -> Design:
    """Every run's settings are checked here, before the first one starts."""
    path = Path(config.design or SHIPPED)
    fields = recipes.read(path)
    try:
        fields["methods"] = {name: StudyMethod(**method) for name, method in fields["methods"].items()}
        design = Design(**fields, folder=Path(config.output), resolve=resolve)
        _check(design)
    except KeyError as error:
        raise InputError(f"{path}: {error} is missing or unknown") from error
    except (AttributeError, TypeError, InputError) as error:
        raise InputError(f"{path}: {error}") from error
    return design


def _check(design: Design) -> None:
    methods = design.methods
    require(design.seeds >= 2, f"seeds is {design.seeds}: an interval needs at least 2")
    require(design.evaluate_every >= 1, "evaluate_every must be at least 1")
    for role in (design.baseline, design.rival):
        require(
            methods[role].command == "train", f"the baseline and the rival must be RL methods, unlike {role}"
        )
    counts = {len(set(method.learning_rates)) for method in methods.values() if not method.variant_of}
    require(len(counts) == 1 and 0 not in counts, "every method needs the same number of learning_rates")
    for name, method in methods.items():
        require(
            method.after == WARM_UP or methods[method.after].after == WARM_UP,
            f"{name} must start from the warm-up, or from a method that does",
        )
        tuned = methods[method.variant_of or name]
        require(
            not (method.variant_of and (method.learning_rates or tuned.variant_of)),
            f"{name} is a variant: give it no learning_rates, and a method that is no variant itself",
        )
        for task in design.tasks:
            design.run(task, name, 0, {name: tuned.learning_rates[0]})
    for task in design.tasks:
        require(design.warm_up(task, 0).validation.every, "tuning needs validation.every above 0")

"""What a study compares, and the settings of each of its runs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from urllib.parse import quote

from canvasanneal.errors import InputError, require
from canvasanneal.experiments.plan import configure
from canvasanneal.settings import recipes
from canvasanneal.settings.bounds import COUNT, Checked
from canvasanneal.settings.files import read_settings
from canvasanneal.settings.nested import Layer, flatten
from canvasanneal.settings.traits import PATH
from canvasanneal.training.config import RunConfig

SHIPPED = {path.stem: path for path in (recipes.FOLDER / "studies").glob("*.yaml")}
WARM_UP = "warm-up"


@dataclass(frozen=True)
class StudyConfig(Checked):
    output: str = field(default="runs/study", metadata=PATH)
    """The folder of all runs and results. A rerun goes on from where it stopped."""
    design: str = field(default="curriculum", metadata=PATH)
    """A YAML file of tasks, methods and seeds, or a shipped design: curriculum (toy models) or pretrained."""
    jobs: int = field(default=2, metadata=COUNT)
    """Runs at once, each on one core. A single job uses every core."""


@dataclass(frozen=True)
class StudyMethod:
    label: str
    learning_rates: list[float] = field(default_factory=list)
    """The candidates. Validation accuracy on a seed of its own picks one for each task."""
    command: str = "train"
    recipe: str | None = None
    settings: Layer | None = None
    grid: Layer = field(default_factory=dict)
    """A list of values for each swept setting. Every combination becomes a method with one value of each."""
    seeds: list[int] | None = None
    """The seeds that this method runs. By default all of the design's."""
    after: str = WARM_UP
    """The method whose result this one starts from."""
    plotted: bool = True
    variant_of: str | None = None
    """An ablation of that method, whose settings and learning rate it takes and with which it is compared."""


@dataclass(frozen=True)
class Design:
    seeds: int
    baseline: str
    """The method whose final accuracy the others race to, and from which differences are taken."""
    tasks: dict[str, dict[str, Layer]]
    """Each task's settings for all runs, and for any warm-up. A warm-up that names its seed runs once."""
    methods: dict[str, StudyMethod]
    folder: Path
    shared: dict[str, Layer] = field(default_factory=dict)
    """Settings for all runs, for sft and for train."""
    evaluate_every: int = 0
    rival: str | None = None
    """A method from which differences are taken instead, and on which the teacher's prefix is measured."""
    evaluations: dict[str, Layer] = field(default_factory=dict)
    """Settings of the evaluate command, by name. Each scores every run, paired with the run before it."""

    @property
    def tuning_seed(self) -> int:
        return self.seeds

    def seeds_of(self, name: str) -> Sequence[int]:
        return (name != WARM_UP and self.methods[name].seeds) or range(self.seeds)

    def run_folder(self, task: str, name: str, seed: int, rate: float | None = None) -> Path:
        is_trial = seed == self.tuning_seed and name != WARM_UP
        return self.folder / task / name / (f"rate-{rate}" if is_trial else f"seed-{seed}")

    def start(self, task: str, name: str, seed: int, rates: dict[str, float]) -> Path | None:
        """The folder of the run whose result a method's run starts from, if there is one."""
        if (after := self.methods[name].after) != WARM_UP:
            return self.run_folder(task, after, seed, rates.get(after))
        return Path(str(self.warm_up(task, seed).output)) if WARM_UP in self.tasks[task] else None

    def warm_up(self, task: str, seed: int) -> RunConfig:
        settings = {"seed": seed, "evaluate": False} | self.tasks[task][WARM_UP]
        output = str(self.run_folder(task, WARM_UP, settings["seed"]))
        return self._resolve("sft", task, [settings, {"output": output}])

    def run(self, task: str, name: str, seed: int, rates: dict[str, float]) -> RunConfig:
        """A method's run, at `rates[name]` if it is tuned. A trial never sees the held-out examples."""
        method, is_trial = self.methods[name], seed == self.tuning_seed
        lineage = [self.methods[method.variant_of], method] if method.variant_of else [method]
        own: Layer = {
            "output": str(self.run_folder(task, name, seed, rates.get(name))),
            "seed": seed,
            "evaluate": not is_trial,
            "evaluate_every": 0 if is_trial else self.evaluate_every,
        }
        if name in rates:
            own["optimizer.learning_rate"] = rates[name]
        if start := self.start(task, name, seed, rates):
            own["model.path"] = str(start / "model")
        for setting in method.grid:
            require(setting not in own, f"the grid cannot vary {setting}, which this study sets")
        layers = [
            layer
            for each in lineage
            for layer in (
                *(recipes.load(each.recipe, each.command) if each.recipe else []),
                each.settings or {},
                each.grid,
            )
        ]
        return self._resolve(method.command, task, [*layers, own])

    def _resolve(self, command: str, task: str, layers: Sequence[Layer]) -> RunConfig:
        sections = [self.shared.get("all", {}), self.shared.get(command, {}), self.tasks[task].get("all", {})]
        given = [dict(layer) for layer in (*sections, *layers)]
        recipe = "+".join(layer.pop("recipe") for layer in given if "recipe" in layer)
        return configure(command, given[-1] | {"recipe": recipe}, given[:-1])


def read_design(config: StudyConfig) -> Design:
    """Every run's settings are checked here, before the first one starts."""
    path = SHIPPED.get(config.design, Path(config.design))
    fields = read_settings(path)
    try:
        methods = dict(cell for entry in fields["methods"].items() for cell in _combinations(*entry))
        require(methods and fields["tasks"], "a design needs at least one task and one method")
        fields = {"baseline": next(iter(methods))} | fields | {"methods": methods}
        design = Design(**fields, folder=Path(config.output))
        _check(design)
    except KeyError as error:
        raise InputError(f"{path}: {error} is missing or unknown") from error
    except (AttributeError, TypeError, InputError) as error:
        raise InputError(f"{path}: {error}") from error
    return design


def _combinations(name: str, fields: Layer) -> Iterator[tuple[str, StudyMethod]]:
    """A method for each point of its grid, with a name that can be a folder's."""
    labelled: Layer = {"label": name} | fields
    method = StudyMethod(**labelled)
    grid = flatten(method.grid)
    for setting, values in grid.items():
        require(values and isinstance(values, list), f"{name}: the grid needs a list of values for {setting}")
    for values in product(*grid.values()):
        point = dict(zip(grid, values, strict=True))
        marks = [f"{setting}={value}" for setting, value in point.items()]
        folder = ",".join([name, *(quote(mark, safe="=") for mark in marks)])
        yield folder, replace(method, label=", ".join([method.label, *marks]), grid=point)


def _check(design: Design) -> None:
    methods = design.methods
    require(design.seeds >= 1, f"seeds is {design.seeds}: give how many there are, at least 1")
    require(design.baseline in methods, f"the baseline {design.baseline} is none of the methods")
    require(not design.rival or methods[design.rival].command == "train", "the rival must be an RL method")
    require(set(design.shared) <= {"all", "sft", "train"}, "shared holds settings under all, sft or train")
    counts = {len(set(method.learning_rates)) for method in methods.values() if not method.variant_of}
    require(len(counts) <= 1, "every method needs the same number of learning_rates")
    for task, sections in design.tasks.items():
        require(set(sections) <= {"all", WARM_UP}, f"the task {task} holds settings under all or {WARM_UP}")
    for name, method in methods.items():
        require(method.command in ("sft", "train"), f"the command of {name} must be sft or train")
        require(
            method.after == WARM_UP or methods[method.after].after == WARM_UP,
            f"{name} must start from the warm-up, or from a method that does",
        )
        starts = list(design.seeds_of(method.after))
        require(set(design.seeds_of(name)) <= set(starts), f"the seeds of {name} must be among {starts}")
        tuned = methods[method.variant_of or name]
        require(
            not (method.variant_of and (method.learning_rates or tuned.variant_of)),
            f"{name} is a variant: give it no learning_rates, and a method that is no variant itself",
        )
        rates = {name: tuned.learning_rates[0]} if tuned.learning_rates else {}
        for task in design.tasks:
            run = design.run(task, name, 0, rates)
            require(run.validation.every or not rates, "tuning needs validation.every above 0")
    for settings in design.evaluations.values():
        configure("evaluate", settings)

"""Score a model on held-out problems, from a blank canvas. A rerun completes the folder."""

from collections.abc import Sequence
from pathlib import Path

from canvasanneal import cli
from canvasanneal.evaluation.config import EvaluateConfig
from canvasanneal.runs.folder import stored_settings


def main(argv: Sequence[str] | None = None) -> None:
    cli.run(EvaluateConfig, _evaluate, argv, description=__doc__, command="evaluate", fallback=_base_settings)


def _evaluate(config: EvaluateConfig) -> None:
    from canvasanneal import distributed
    from canvasanneal.evaluation.display import describe
    from canvasanneal.evaluation.job import evaluate

    record = evaluate(config)
    if distributed.rank() == 0:
        print(describe(record))
    distributed.leave()


def _base_settings(flags: cli.Layer) -> list[cli.Layer]:
    """Where no model is named, the settings that the folder was begun with."""
    if not flags.get("output") or flags.get("run") or flags.get("model.path"):
        return []
    folder = Path(flags["output"]).expanduser()
    is_begun = (folder / "evaluation.json").is_file() and (folder / "config.yaml").is_file()
    return [stored_settings(folder)] if is_begun else []


if __name__ == "__main__":
    main()

"""The paper's tables, as recipes/tables/ describes them."""

from dataclasses import dataclass
from pathlib import Path

from canvasanneal.errors import require
from canvasanneal.experiments.config import ReproduceConfig
from canvasanneal.settings import recipes
from canvasanneal.settings.files import read_settings


@dataclass(frozen=True)
class Column:
    task: str
    length: int
    trained_on: str
    category: str | None = None


@dataclass(frozen=True)
class TableRow:
    label: str
    paper: dict[Column, float]
    """The paper's figures, in percent."""
    sft: bool = False
    rl: str | None = None
    """The recipe that follows the task's own."""

    @property
    def system(self) -> str:
        """The name of the row's folder."""
        return "+".join(filter(None, ("sft" if self.sft else None, self.rl))) or "base"


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[Column]
    rows: list[TableRow]
    folder: Path

    def run_folder(self, system: str, column: Column) -> Path:
        return self.folder / column.trained_on / system

    def evaluation_folder(self, row: TableRow, column: Column) -> Path:
        return self.run_folder(row.system, column) / f"eval-{column.task}"


def read_table(config: ReproduceConfig) -> Table:
    """The chosen rows and columns."""
    table = read_settings(recipes.FOLDER / "tables" / f"{config.table}.yaml")
    columns = [Column(**{"trained_on": column["task"], **column}) for column in table["columns"]]
    rows = [
        TableRow(**row | {"paper": dict(zip(columns, row["paper"], strict=True))}) for row in table["rows"]
    ]
    if config.tasks is not None:
        tasks = sorted({column.task for column in columns})
        require(
            config.tasks and set(config.tasks) <= set(tasks),
            f"tasks is {list(config.tasks)}; Table {config.table} has {', '.join(tasks)}",
        )
        columns = [column for column in columns if column.task in config.tasks]
    if config.rows is not None:
        require(
            config.rows and all(1 <= number <= len(rows) for number in config.rows),
            f"rows is {list(config.rows)}; Table {config.table} has rows 1 to {len(rows)}",
        )
        rows = [row for number, row in enumerate(rows, 1) if number in config.rows]
    return Table(f"Table {config.table}. {table['title']}", columns, rows, Path(config.output).expanduser())

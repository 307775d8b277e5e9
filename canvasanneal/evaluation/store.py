"""An evaluation's folder, in the formats of docs/formats.md.

Each rank appends to a journal of its own. The leader folds the journals into generations.jsonl before and
after a job, so a kill loses only the completions that were in flight.
"""

import json
from codecs import BOM_UTF8
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, TypeAdapter, ValidationError

from canvasanneal.errors import InputError, require
from canvasanneal.evaluation.replies import Generation, Groups
from canvasanneal.runs.folder import log_lines
from canvasanneal.storage import RERUN, read_text, reporting_disk_errors, write_text

RECORD, GENERATIONS, SETTINGS = "evaluation.json", "generations.jsonl", "config.yaml"
_JOURNALS = "journal-*.jsonl"
_GENERATION = TypeAdapter(Generation)


class Record(BaseModel):
    version: Literal[1] = 1
    model: dict[str, str | None]
    step: int | None = None
    """The training step of the weights, if they are a run's."""
    conditions: dict[str, Any]
    """Everything that decides a completion or its grade. A job that finds others here is refused."""
    examples: int
    left_out: int
    environments: list[dict[str, Any]] = []
    """Each environment in which some of the completions were written."""
    graders: list[dict[str, str]] = []
    results: list[dict[str, Any]] = []


@dataclass(frozen=True)
class EvaluationStore:
    path: Path

    def is_new(self) -> bool:
        """Whether it holds no evaluation yet. Refuses other files that have an evaluation's names."""
        if (self.path / RECORD).exists():
            return False
        taken = [name for name in (SETTINGS, GENERATIONS) if (self.path / name).exists()]
        taken += [journal.name for journal in self.path.glob(_JOURNALS)]
        require(not taken, f"{self.path} holds {', '.join(taken)} but no {RECORD}: choose another --output")
        return True

    def record(self) -> Record:
        path = self.path / RECORD
        require(path.is_file(), f"{self.path} holds no evaluation: it has no {RECORD}")
        with _naming(str(path)):
            return Record.model_validate_json(read_text(path))

    def groups(self, record: Record) -> Groups:
        """The stored groups that are whole, in order. A kill may have cut a journal's last line short."""
        samples, problems = record.conditions["samples"], record.examples + record.left_out
        found: dict[tuple[int, int], dict[int, Generation]] = defaultdict(dict)
        for path in (*sorted(self.path.glob(_JOURNALS)), *self.path.glob(GENERATIONS)):
            for number, line in log_lines(path):
                if path.name != GENERATIONS and not line.endswith(b"\n"):
                    break
                with _naming(place := f"{path}:{number}"):
                    row = _GENERATION.validate_json(line.removeprefix(BOM_UTF8))
                require(0 <= row.index < problems, f"{place}: there is no problem {row.index} of {problems}")
                found[row.length, row.index][row.sample] = row
        return {
            place: [group[sample] for sample in range(samples)]
            for place, group in sorted(found.items())
            if group.keys() == set(range(samples))
        }

    def append(self, rank: int, generations: Iterable[Generation]) -> None:
        path = self.path / _JOURNALS.replace("*", str(rank))
        with reporting_disk_errors(path, RERUN), path.open("a", encoding="utf-8") as journal:
            journal.write(_lines(generations))

    def save_groups(self, groups: Groups) -> None:
        self.write(GENERATIONS, _lines(generation for group in groups.values() for generation in group))
        for journal in self.path.glob(_JOURNALS):
            journal.unlink()

    def save_record(self, record: Record) -> None:
        self.write(RECORD, record.model_dump_json(indent=2) + "\n")

    def write(self, name: str, text: str) -> None:
        write_text(self.path / name, text, RERUN)


def _lines(generations: Iterable[Generation]) -> str:
    return "".join(
        json.dumps(generation.stored(), separators=(",", ":")) + "\n" for generation in generations
    )


@contextmanager
def _naming(source: str) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        field = "".join(f" field {name!r}:" for name in first["loc"][:1])
        raise InputError(f"{source}:{field} {first['msg']}; this release reads format version 1") from None

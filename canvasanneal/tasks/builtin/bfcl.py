"""BFCL (Patil et al., 2025): the six single-turn categories that are scored by AST matching."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from canvasanneal.errors import InputError, require
from canvasanneal.grouping import grouped
from canvasanneal.tasks.answers.bfcl_checker import TYPES, check_calls
from canvasanneal.tasks.answers.replies import stated_calls
from canvasanneal.tasks.answers.tool_calls import (
    INSTRUCTIONS,
    TAGS,
    calls_as_json,
    render_calls,
    tool_prompt,
)
from canvasanneal.tasks.base import Example, Split, Task
from canvasanneal.tasks.data.row import DataRow
from canvasanneal.tasks.data.rows import read_rows

# Each category's language.
CATEGORIES = {
    "simple_python": "python",
    "simple_java": "java",
    "simple_javascript": "javascript",
    "multiple": "python",
    "parallel": "python",
    "parallel_multiple": "python",
}

# bfcl-eval scores only models that it knows by name. This one's reader takes our format unchanged.
EXPORTED_AS = "Qwen/Qwen3-8B-FC"

_WHERE = "the data folder of the bfcl-eval package, or one BFCL_v4_*.json file in it"


class Bfcl(Task):
    name = "bfcl"
    words = TAGS
    instructions = INSTRUCTIONS
    lists_tools = True
    category_means: ClassVar = {"simple": ("simple_python", "simple_java", "simple_javascript")}

    def read(self, path: str | Path, split: Split = "eval") -> list[Example]:
        """The questions of a file or a folder, whose accepted answers lie in possible_answer/ beside them."""
        path = Path(path).expanduser()
        files = [path / f"BFCL_v4_{category}.json" for category in CATEGORIES] if path.is_dir() else [path]
        examples = []
        for file in filter(Path.is_file, files):
            answers = {row.text("id"): row for row in read_rows(file.parent / "possible_answer" / file.name)}
            examples += [_example(row, answers) for row in read_rows(file)]
        require(examples, f"{path} holds no BFCL questions; give {_WHERE}")
        return examples

    def load(self, split: Split) -> list[Example]:
        raise InputError(f"the bfcl task has no default data; set task.{split}_data to {_WHERE}")

    def category(self, example: Example) -> str:
        return _category(example.extra["id"])

    def reward(self, text: str, example: Example) -> dict[str, float]:
        return {"correct": float(self.is_correct(text, example))}

    def is_correct(self, text: str, example: Example) -> bool:
        language = CATEGORIES[self.category(example)]
        return check_calls(stated_calls(text), example.extra["functions"], example.answer, language)

    def extract(self, text: str, example: Example) -> str | None:
        return calls_as_json(calls) if (calls := stated_calls(text)) else None

    def solution(self, example: Example) -> str:
        raise InputError("bfcl is a test set and has no training targets; train on the xlam task")

    def export(self, folder: Path, examples: Sequence[Example], texts: Sequence[str]) -> None:
        """Write what `bfcl evaluate --result-dir FOLDER/bfcl` scores."""
        folder = folder / "bfcl" / EXPORTED_AS.replace("/", "_") / "non_live"
        folder.mkdir(parents=True, exist_ok=True)
        results = (render_calls(stated_calls(text)) for text in texts)
        entries = [{"id": x.extra["id"], "result": calls} for x, calls in zip(examples, results, strict=True)]
        for category, own in grouped(entries, lambda entry: _category(entry["id"])).items():
            lines = "".join(json.dumps(entry) + "\n" for entry in own)
            (folder / f"BFCL_v4_{category}_result.json").write_text(lines, encoding="utf-8")


def _category(question_id: str) -> str:
    return question_id.rpartition("_")[0]


def _example(row: DataRow, answers: dict[str, DataRow]) -> Example:
    question_id = row.text("id")
    if (language := CATEGORIES.get(_category(question_id))) is None:
        raise row.error("id", f"CATEGORY_NUMBER, where the category is one of {', '.join(CATEGORIES)}")
    require(question_id in answers, f"{row.source}: possible_answer/ has no row with the id {question_id}")
    match row.get("question"):
        case [[{"role": "user", "content": str(request)}]]:
            pass
        case _:
            raise row.error("question", "one turn of one user message")
    gold = answers[question_id]
    functions, accepted = row.get("function"), gold.get("ground_truth")
    if not (isinstance(functions, list) and all(map(_is_function, functions))):
        raise row.error("function", "a list of functions, each with a name and typed parameters")
    names = [function["name"] for function in functions]
    if not (isinstance(accepted, list) and accepted and all(_is_answer(call, names) for call in accepted)):
        raise gold.error("ground_truth", "calls of the question's functions, with lists of values")
    shown = functions if language == "python" else [_as_source(function, language) for function in functions]
    extra = {"id": question_id, "functions": functions}
    return Example(tool_prompt(shown, request), accepted, source=row.source, extra=extra)


def _is_function(function: Any) -> bool:
    match function:
        case {"name": str(), "parameters": {"properties": dict(properties), "required": list()}}:
            return all(
                _is_typed(parameter)
                and (TYPES[parameter["type"]] is not list or _is_typed(parameter.get("items")))
                for parameter in properties.values()
            )
    return False


def _is_typed(parameter: Any) -> bool:
    return isinstance(parameter, dict) and str(parameter.get("type")) in TYPES


def _is_answer(call: Any, names: list[str]) -> bool:
    match list(call.items()) if isinstance(call, dict) else None:
        case [(name, dict(options))]:
            return name in names and all(isinstance(values, list) for values in options.values())
    return False


def _as_source(function: dict[str, Any], language: str) -> dict[str, Any]:
    """The function as the model sees it: the scorer wants Java and JavaScript arguments as source text."""
    properties = {
        name: {**parameter, "type": "string", f"{language}_type": parameter["type"]}
        for name, parameter in function["parameters"]["properties"].items()
    }
    note = f"Give every argument as a string of {language} source code."
    return {
        **function,
        "description": f"{function.get('description', '')} {note}",
        "parameters": {**function["parameters"], "properties": properties},
    }

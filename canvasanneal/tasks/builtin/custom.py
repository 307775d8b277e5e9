"""A task made from settings alone: a user's columns, and a checker or reward functions."""

import json
import re
from collections.abc import Hashable
from dataclasses import replace
from pathlib import Path
from typing import Any

from canvasanneal.errors import InputError, require
from canvasanneal.tasks.answers.checkers import CHECKERS
from canvasanneal.tasks.answers.numerals import gold_number
from canvasanneal.tasks.answers.replies import last_box
from canvasanneal.tasks.base import Example, Split, Task
from canvasanneal.tasks.config import CUSTOM, TaskConfig
from canvasanneal.tasks.data.rows import MAX_FIELD_CHARS, DataRow

_PROMPTS = ("prompt", "question", "problem", "messages")
_LOOKS_LIKE_MESSAGES = re.compile(r"""\[\s*\{\s*["'](?:role|content)["']\s*:""")
_MESSAGES = 'text, or a JSON list of messages such as [{"role": "user", "content": "Hello"}]'


class Custom(Task):
    """Unlike a built-in task, it reads on past the spelling of an end token, which may be data."""

    name = CUSTOM

    def __init__(self, settings: TaskConfig | None = None) -> None:
        self.settings = settings = settings or TaskConfig(CUSTOM)
        self.checker = settings.checker or (None if settings.rewards else "exact")
        self.judges = self.checker is not None
        tags = [tag for tag in (settings.trace_tag, settings.answer_tag) if tag]
        self.words = tuple(word for tag in tags for word in (f"<{tag}>", f"</{tag}>"))
        if settings.instructions is not None:
            self.instructions = settings.instructions
        elif self.checker:
            layout = self._reply(self.as_trace("..."), "...")
            request = CHECKERS[self.checker].request
            self.instructions = f"Reply in this layout, with {request} as the answer:\n{layout}"

    def read(self, path: str | Path, split: Split = "train") -> list[Example]:
        examples = super().read(path, split)
        first = examples[0]
        for example in examples:
            if type(example.prompt) is not type(first.prompt):
                raise InputError(
                    f"{example.source}: prompts must be all text or all messages, and {first.source} differs"
                )
        # Reward functions find every column in every batch, as they would in a table.
        blank = dict.fromkeys(name for example in examples for name in example.columns or ())
        if not any(example.columns is not None and len(example.columns) < len(blank) for example in examples):
            return examples
        return [replace(example, columns=blank | dict(example.columns or {})) for example in examples]

    def load(self, split: Split) -> list[Example]:
        raise InputError("the custom task needs your problems as task.train_data")

    def parse(self, row: DataRow) -> Example:
        columns = row.as_written() if self.settings.rewards else None
        return Example(self._prompt(row), self._gold(row), self._trace(row), row.source, columns=columns)

    def identity(self, example: Example) -> Hashable:
        return json.dumps(example.prompt, sort_keys=True)

    def messages(self, example: Example) -> list[dict[str, Any]]:
        if isinstance(example.prompt, str):
            return super().messages(example)
        *earlier, last = example.prompt
        return [*earlier, {**last, "content": f"{self.instructions}\n\n{last['content']}".lstrip()}]

    def teacher_prompt(self, example: Example) -> str:
        if isinstance(example.prompt, str):
            return example.prompt
        return "\n\n".join(f"{message['role'].title()}: {message['content']}" for message in example.prompt)

    def reward(self, text: str, example: Example) -> dict[str, float]:
        """The checker's parts. The Grader adds those of the reward functions."""
        if not self.checker:
            return {}
        is_laid_out = all(text.count(tag) == 1 for tag in self.words)
        is_laid_out = is_laid_out and sorted(self.words, key=text.index) == list(self.words)
        return {"correct": float(self.is_correct(text, example)), "format": 0.1 * is_laid_out}

    def is_correct(self, text: str, example: Example) -> bool:
        if not self.checker or not (answer := self._answer_in(text)):
            return False
        return CHECKERS[self.checker].matches(example.answer, answer)

    def extract(self, text: str, example: Example) -> str | None:
        answer = self._answer_in(text)
        if self.checker in ("number", "math"):
            answer = last_box(answer) or answer
        return (self.checker == "number" and gold_number(answer)) or answer or None

    def leaks(self, trace: str, example: Example) -> bool:
        if example.answer is None:
            return False
        alone = re.compile(rf"(?<![\w.]){re.escape(example.answer)}(?!\w|\.\d)")
        return bool(alone.search(trace)) and not alone.search(self.teacher_prompt(example))

    def solution(self, example: Example) -> str:
        require(
            example.answer is not None,
            f"{example.source}: supervised training needs a gold answer; name it with task.answer_column",
        )
        return self._reply(example.trace or self.as_trace(""), example.answer)

    def _reply(self, trace: str, answer: str) -> str:
        return "\n".join([trace, *self.words[2:3], answer, *self.words[3:]])

    def _answer_in(self, text: str) -> str:
        """What stands in the last answer tags, or else after the reasoning, which may be the teacher's."""
        opening, closing, *answer_tags = self.words
        if answer_tags and answer_tags[0] in text:
            return text.rpartition(answer_tags[0])[2].partition(answer_tags[1])[0].strip()
        rest = text.rpartition(closing)[2]
        return "" if opening in rest else rest.strip()

    def _prompt(self, row: DataRow) -> str | list[dict[str, Any]]:
        names = (self.settings.prompt_column,) if self.settings.prompt_column else _PROMPTS
        if not row.lists(*names):
            raise row.missing(names, "name the column of prompts with task.prompt_column")
        name = next(name for name in names if row.lists(name))  # an empty prompt is not made up for
        value = row.get(name)
        if isinstance(value, str) and _LOOKS_LIKE_MESSAGES.match(value.lstrip()):  # a CSV cell
            try:
                value = json.loads(value)
            except (ValueError, RecursionError):
                raise row.error(name, _MESSAGES) from None
        if not isinstance(value, list | dict):
            return row.text(name)
        if not (isinstance(value, list) and value and all(map(_is_message, value))):
            raise row.error(name, _MESSAGES)
        value = [{**message, "role": message["role"].strip().lower()} for message in value]
        if value[-1]["role"] != "user" or not value[-1]["content"].strip():
            raise row.error(
                name, "messages that end with the user's words; the reply belongs in the answer column"
            )
        if sum(len(message["content"]) for message in value) > MAX_FIELD_CHARS:
            raise row.error(name, f"at most {MAX_FIELD_CHARS:,} characters")
        for message in value:
            row.check_unicode(name, message["content"])
        # Parquet gives every message the keys of all the others.
        return [{key: item for key, item in message.items() if item is not None} for message in value]

    def _gold(self, row: DataRow) -> str | None:
        name = self.settings.answer_column or "answer"
        if not row.lists(name) and (self.checker or self.settings.answer_column):
            raise row.missing((name,), "name the column of gold answers with task.answer_column")
        if not self.checker and not row.has(name):
            return None
        value = row.structure(name) if self.checker == "json" else row.get(name)
        if isinstance(value, list | dict) and self.checker not in ("json", None):
            raise row.error(name, "one answer; for structured answers set task.checker to json")
        if isinstance(value, list | dict | bool):
            row = DataRow({name: json.dumps(value, ensure_ascii=False, default=str)}, row.source)
        text = row.numeral(name) if self.checker in ("number", "math") else row.text(name)
        if not self.checker:
            return text
        if (gold := CHECKERS[self.checker].gold(text)) is None:
            raise row.error(name, CHECKERS[self.checker].expected)
        if self._answer_in(self._reply(self.as_trace(""), gold)) != gold:
            raise row.error(name, "an answer without the reply's own tags in it")
        return gold

    def _trace(self, row: DataRow) -> str | None:
        name = self.settings.trace_column or "trace"
        if self.settings.trace_column and not row.lists(name):
            raise row.missing((name,), "where a row has no trace, leave the field empty or null")
        return self.as_trace(row.text(name)) if row.has(name) else None


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(value.get(key), str) for key in ("role", "content"))

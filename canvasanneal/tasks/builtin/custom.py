"""A task made from settings alone: a user's columns, and a checker or reward functions."""

import hashlib
import json
import logging
import re
from collections.abc import Hashable
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import Any

from canvasanneal.errors import InputError, require
from canvasanneal.plugins import Given
from canvasanneal.tasks.answers.boxes import last_box
from canvasanneal.tasks.answers.checkers import CHECKERS
from canvasanneal.tasks.answers.quantities import has_scale
from canvasanneal.tasks.answers.replies import answer_part, is_cut_off
from canvasanneal.tasks.answers.tool_calls import END_THINK, THINK, tool_prompt
from canvasanneal.tasks.base import Example, Split, Task
from canvasanneal.tasks.config import CUSTOM, TaskConfig
from canvasanneal.tasks.data.chats import Message, read_tools, spelled, thought_of, with_instructions
from canvasanneal.tasks.data.layouts import NO_PROMPT, WORKED_COLUMNS, read_prompt
from canvasanneal.tasks.data.row import DataRow, as_json, field_key
from canvasanneal.tasks.data.transcripts import exchanges

_PADDED_NUMBER = re.compile(r"-?\d+\.\d*0|-?\d(?:\.\d+)?e[-+]\d+")  # 3.0 and 1e-05, as programs write them
_SUPPLIED_ROWS = 2000
_FEW_KINDS, _MANY_COPIES = 20, 10

logger = logging.getLogger(__name__)


class Custom(Task):
    """The user's own task. Unlike the others, it reads on past a spelled end token, which may be data."""

    name = CUSTOM

    def __init__(self, settings: TaskConfig | None = None) -> None:
        self.settings = settings = settings or TaskConfig(CUSTOM)
        self.checker = settings.checker or (
            None if settings.rewards or settings.environment_factory else "exact"
        )
        self.judges = self.checker is not None
        tags = [tag for tag in (settings.trace_tag, settings.answer_tag) if tag]
        self.words = tuple(word for tag in tags for word in (f"<{tag}>", f"</{tag}>"))
        self._has_layout = bool(settings.checker or settings.instructions or not settings.has_tools)
        if settings.instructions is not None:
            self.instructions = settings.instructions
        elif self.checker and self._has_layout:
            layout = self._reply(self.as_trace("..."), "...")
            request = CHECKERS[self.checker].request
            self.instructions = f"Reply in this layout, with {request} as the answer:\n{layout}"

    def read(self, path: str | Path, split: Split = "train") -> list[Example]:
        examples = super().read(path, split)
        if self.settings.environment_factory:
            examples = self._told_apart(examples, split)
        first = examples[0]
        for example in examples:
            if type(example.prompt) is not type(first.prompt):
                raise InputError(
                    f"{example.source}: prompts must be all text or all messages, and {first.source} differs"
                )
        exact = examples if self.checker == "exact" else []
        if padded := next((each for each in exact if _PADDED_NUMBER.fullmatch(each.answer)), None):
            message = "%s: only the spelling %s counts as right; for equal values, set task.checker to number"
            logger.warning(message, padded.source, padded.answer)
        # Reward functions find every column in every batch, as they would in a table.
        blank = dict.fromkeys(name for example in examples for name in example.columns or ())
        if not any(example.columns is not None and len(example.columns) < len(blank) for example in examples):
            return examples
        return [replace(example, columns=blank | dict(example.columns or {})) for example in examples]

    def load(self, split: Split) -> list[Example]:
        """Empty rows, for a lone environment that supplies its own prompts."""
        require(None in self.toolkit.factories, "the custom task needs your problems as task.train_data")
        return self.read(Given("<environment>", [{"prompt": NO_PROMPT}] * _SUPPLIED_ROWS), split)

    def _told_apart(self, examples: list[Example], split: Split) -> list[Example]:
        """An environment reads the whole row, so that is the problem.

        A few rows that are repeated many times only say what kind of problem it is to draw.
        """
        worked = {field_key(name) for name in (self.settings.trace_column or "trace", *WORKED_COLUMNS)}
        rows = [
            {name: value for name, value in (each.columns or {}).items() if field_key(name) not in worked}
            for each in examples
        ]
        marks = [json.dumps(row, sort_keys=True, default=str) for row in rows]
        kinds = len({(mark, each.key) for mark, each in zip(marks, examples, strict=True)})
        if kinds == 1 or kinds <= min(_FEW_KINDS, len(examples) // _MANY_COPIES):
            marks = [f"{split} {place}" for place in range(len(marks))]
        return [
            replace(each, extra=(each.extra or {}) | {"row": hashlib.sha256(mark.encode()).hexdigest()})
            for mark, each in zip(marks, examples, strict=True)
        ]

    def parse(self, row: DataRow) -> Example:
        columns = row.as_written() if self.settings.rewards else None
        prompt, reply, name, transcript, taught = read_prompt(row, self.settings)
        begun = reply["content"] if reply and self._is_begun(row, name, reply) else ""
        reply = None if begun else reply
        parts = {"tools": read_tools(row), "reply": reply, "begun": begun}
        extra = {name: value for name, value in parts.items() if value}
        gold, trace = (
            self._gold(row, exchanges(transcript)[-1][0] if transcript else reply),
            self._trace(row, reply),
        )
        column = self.settings.answer_column or "answer"
        cell = row.get(column) if self.checker == "math" and row.has(column) else None
        keyed_answer = last_box(cell) if isinstance(cell, str) else None
        keyed_prompt = prompt.lstrip() if isinstance(prompt, str) else None
        content = prompt, gold, trace, row.source, extra or None, columns
        return Example(
            *content,
            keyed_answer=keyed_answer,
            keyed_prompt=keyed_prompt,
            transcript=transcript,
            taught_messages=taught,
        )

    def tools(self, example: Example) -> list[dict[str, Any]] | None:
        return (example.extra or {}).get("tools")

    def reply(self, example: Example) -> Message | None:
        return (example.extra or {}).get("reply")

    def begun(self, example: Example) -> str:
        return (example.extra or {}).get("begun", "")

    def identity(self, example: Example) -> Hashable:
        return json.dumps(example.keyed_prompt or example.prompt, sort_keys=True)

    def messages(self, example: Example) -> list[dict[str, Any]]:
        if isinstance(example.prompt, str):
            return super().messages(example)
        # A reply from the data has a layout of its own, so the checker's is not asked for.
        instructions = (self.settings.instructions or "") if self.reply(example) else self.instructions
        return with_instructions(example.prompt, instructions)

    def teacher_prompt(self, example: Example) -> str:
        prompt, tools = example.prompt, self.tools(example)
        if not isinstance(prompt, str):
            prompt = "\n\n".join(f"{message['role'].title()}: {spelled(message)}" for message in prompt)
        return tool_prompt(tools, prompt) if tools else prompt

    def reward(self, text: str, example: Example) -> dict[str, float]:
        """The checker's parts. The Grader adds those of the reward functions."""
        if not self.checker:
            return {}
        is_laid_out = all(text.count(tag) == 1 for tag in self.words)
        is_laid_out = is_laid_out and sorted(self.words, key=text.index) == list(self.words)
        parts = {"correct": float(self.is_correct(text, example))}
        return parts | {"format": 0.1 * is_laid_out} if self._has_layout else parts

    def is_correct(self, text: str, example: Example) -> bool:
        if not self.checker or not (answer := self._stated(text, example)):
            return False
        return CHECKERS[self.checker].matches(example.answer, answer)

    def extract(self, text: str, example: Example) -> str | None:
        answer = self._stated(text, example)
        return (CHECKERS[self.checker].spelled(answer) if self.checker else answer) or None

    def leaks(self, trace: str, example: Example) -> bool:
        if example.answer is None:
            return False
        return _holds(trace, example.answer) and not _holds(self.teacher_prompt(example), example.answer)

    def solution(self, example: Example) -> str:
        if reply := self.reply(example):
            is_bare = example.trace and self.words[1] not in reply["content"]
            return f"{example.trace}\n{spelled(reply)}" if is_bare else spelled(reply)
        require(
            example.answer is not None,
            f"{example.source}: supervised training needs a gold answer; name it with task.answer_column",
        )
        begun = self.begun(example)
        if begun and not any(tag in begun for tag in (*self.words, THINK)):
            return begun + example.answer.removeprefix(begun)
        whole = self._reply(example.trace or self.as_trace(""), example.answer)
        opened = [tag for tag in self.words[::2] if tag in begun]
        return begun + whole.partition(opened[-1])[2] if opened else whole

    def _reply(self, trace: str, answer: str) -> str:
        return "\n".join([trace, *self.words[2:3], answer, *self.words[3:]])

    def _answer_in(self, text: str, cut_off: bool = False) -> str:
        """What stands in the last answer tags, or else after the reasoning, which may be the teacher's."""
        tagged, outside = answer_part(text, cut_off, self.words)
        return outside if tagged is None else tagged

    def _stated(self, text: str, example: Example) -> str:
        answer, gold = self._answer_in(text, is_cut_off(text, self.words)), example.answer or ""
        # Words that the prompt has put before the answer, such as `x=`, are not the model's.
        if (lead := self._answer_in(self.begun(example))) and not gold.startswith(lead):
            answer = answer.removeprefix(lead).strip()
        if not self.checker:
            return answer
        return CHECKERS[self.checker].stated(answer, "" if has_scale(gold) else self.teacher_prompt(example))

    def _is_begun(self, row: DataRow, name: str, reply: Message) -> bool:
        """Whether the assistant's words that end `prompt` are a prefill, as in TRL, and not its answer."""
        if name != "prompt" or reply.get("tool_calls") or self.settings.data_version == 1:
            return False
        if not row.has(column := self.settings.answer_column or "answer"):
            return bool(self.settings.rewards) or self.settings.has_tools
        words, gold = reply["content"].rstrip(), str(row.get(column)).strip()
        is_open = words.endswith(("=", ":", ",", "{", "(", THINK, *self.words[::2]))
        return is_open or not _holds(words, gold)

    def _gold(self, row: DataRow, reply: Message | None) -> str | None:
        name = self.settings.answer_column or "answer"
        if reply and not self.settings.answer_column and not row.has(name):
            return self._gold_in(spelled(reply), row.source)
        if not row.lists(name) and (self.checker or self.settings.answer_column):
            raise row.missing((name,), "name the column of gold answers with task.answer_column")
        if not self.checker and not row.has(name):
            return None
        value = row.structure(name) if self.checker == "json" else row.get(name)
        if isinstance(value, list | dict) and self.checker not in ("json", None):
            raise row.error(name, "one answer; for structured answers set task.checker to json")
        if isinstance(value, list | dict | bool):
            row.check_text(name, value)
            row = DataRow({name: as_json(value)}, row.source)
        text = row.numeral(name) if self.checker in ("number", "math") else row.answer(name)
        if not self.checker:
            return text
        if self.checker == "exact" and type(value) is float:  # a table's number has no spelling of its own
            text = f"{Decimal(text).normalize():f}"
        if (gold := CHECKERS[self.checker].gold(text)) is None:
            raise row.error(name, CHECKERS[self.checker].expected)
        if self._answer_in(self._reply(self.as_trace(""), gold)) != gold:
            raise row.error(name, "an answer without the reply's own tags in it")
        return gold

    def _gold_in(self, reply: str, source: str) -> str:
        answer = self._answer_in(reply) or reply.strip()
        if self.checker in (None, "exact"):
            return answer
        checker = CHECKERS[self.checker]
        if (gold := checker.gold(answer) or checker.gold(last_box(answer) or "")) is None:
            raise InputError(
                f"{source}: the answer in the assistant's last message is not {checker.expected}; "
                "give the gold answer a column, and name it with task.answer_column"
            )
        return gold

    def _trace(self, row: DataRow, reply: Message | None) -> str | None:
        name = self.settings.trace_column or "trace"
        if self.settings.trace_column and not row.lists(name):
            raise row.missing((name,), "where a row has no trace, leave the field empty or null")
        if (trace := self.own_trace(row, name)) or not reply:
            return trace
        if self.words[1] in reply["content"]:
            return self.as_trace(reply["content"])
        thought = thought_of(reply)
        if not thought or END_THINK in reply["content"] or self.settings.data_version == 1:
            return None
        # Such a reply is not asked for the checker's layout, so its thought has the tags that servers know.
        is_chosen = self.settings.trace_tag != TaskConfig.trace_tag
        return self.as_trace(thought) if is_chosen else f"{THINK}\n{thought}\n{END_THINK}"


def _holds(text: str, answer: str) -> bool:
    """Whether the answer stands in the text, and not inside a longer word or number."""
    return bool(re.search(rf"(?<![\w.]){re.escape(answer)}(?!\w|\.\d)", text))

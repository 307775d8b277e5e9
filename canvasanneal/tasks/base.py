"""What every task is made of."""

import hashlib
import json
import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

from canvasanneal.errors import InputError, require
from canvasanneal.tasks.answers.replies import TAGS, before_end, is_cut_off, stated_answer
from canvasanneal.tasks.config import TaskConfig
from canvasanneal.tasks.data.chats import Message, instructed, with_instructions, with_system_prompt
from canvasanneal.tasks.data.row import DataRow
from canvasanneal.tasks.data.rows import read_rows
from canvasanneal.tasks.data.transcripts import parted_observation, read_transcript
from canvasanneal.tasks.environments.toolkit import Offer, Toolkit

Split = Literal["train", "eval"]

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Example:
    prompt: Any
    """The problem, without the task's instructions."""
    answer: Any
    trace: str | None = None
    """A teacher's reasoning, in its tags and without the final answer."""
    source: str = ""
    """The place where it was read, as "file:line"."""
    extra: Any = None
    """Whatever else the task needs, as JSON values."""
    columns: Mapping[str, Any] | None = None
    """The whole row, where reward functions or an environment will want it."""
    subset: str = ""
    """The label of its source or held-out set, in a run that has several."""
    keyed_answer: Any = field(default=None, compare=False, repr=False)
    """The value that `key` hashes for `answer`, so that stored traces and runs outlive a corrected gold."""
    keyed_prompt: Any = field(default=None, compare=False, repr=False)
    """The value that `key` hashes for `prompt`."""
    transcript: list[Message] | None = None
    """A teacher's turns after the prompt, with their calls and any results. It takes the place of `trace`."""
    observation: str = ""
    """What the environment's `reset` added to the prompt in that transcript, where it is known."""
    taught_messages: int = field(default=0, compare=False, repr=False)
    """How many of the prompt's last messages belong to a transcript, whose turns SFT teaches too."""

    @property
    def has_trace(self) -> bool:
        """Whether a teacher has worked on it, in one text or in a transcript."""
        return bool(self.trace or self.transcript)

    @property
    def seed(self) -> int:
        """The seed of the environment in its transcript, which is recorded and replayed on the same draw."""
        return int(self.key[:15], 16)

    @property
    def key(self) -> str:
        """A hash of the content, which finds the example's trace however the data is ordered or stored."""
        keyed = [self.keyed_prompt or self.prompt, self.keyed_answer or self.answer, self.extra]
        content = json.dumps(keyed, sort_keys=True)
        return hashlib.blake2b(content.encode(), digest_size=16).hexdigest()


class Task(ABC):
    """A kind of problem. A subclass whose `name` is that of its file in builtin/ is a built-in task."""

    name: ClassVar[str]
    words: tuple[str, ...] = TAGS
    """The tags of a reply. The first two enclose a trace."""
    instructions: str = ""
    """What the student reads before each problem."""
    teacher_instructions: ClassVar[str] = "Work through the problem step by step."
    """What a trace should hold. The teacher is told its length and tags separately."""
    hub: ClassVar[Mapping[str, str]] = {}
    """Each split's default data, as "owner/name:config:split". A split with none is generated."""
    category_means: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    """Further scores for a report, each the unweighted mean of some categories."""
    time_limit: ClassVar[float] = 30.0
    """Seconds that the Grader allows for one completion."""
    has_brief_form: ClassVar[bool] = False
    """Whether `task.brief` applies."""
    generates_disjoint_splits: ClassVar[bool] = False
    """Whether `generate` is known to give no problem in both splits. A subclass must say so anew."""
    lists_tools: ClassVar[bool] = False
    """Whether tools are written into the user's turn, even where the chat template has a place for them."""
    judges: bool = True
    """False where reward functions alone give the reward and the verdict."""
    settings: TaskConfig = TaskConfig()
    """The run's task settings, which name any reward functions."""

    @abstractmethod
    def reward(self, text: str, example: Example) -> dict[str, float]:
        """The weighted parts of the reward, whose sum is the reward."""

    @abstractmethod
    def is_correct(self, text: str, example: Example) -> bool:
        """Whether a reply is right, which is what accuracy counts."""

    def parse(self, row: DataRow) -> Example | None:
        """A row's example. None skips a row with a known defect of the published data, after a warning."""
        raise InputError(f"{row.source}: the {self.name} task reads no files")

    def generate(self, split: Split) -> list[Example]:
        """Fresh problems, the same on every call."""
        raise InputError(f"the {self.name} task cannot generate problems: give task.{split}_data a file")

    def read(self, path: str | Path, split: Split = "train") -> list[Example]:
        """The examples of a file, in order, or of one split of a data set folder or hub id."""
        default = self.hub.get(split, "")
        location = default if default.partition(":")[0] == str(path) else path
        rows = read_rows(location, "train" if split == "train" else "test", self.settings.data_version > 1)
        examples = []
        for row in rows:
            if row.is_total and self.settings.data_version > 1:
                logger.warning("%s: left out, as a row of totals", row.source)
            elif example := self.parse(row):
                examples.append(self._for_episodes(example, row) if self.settings.has_tools else example)
        require(examples, f"{path} holds no examples")
        return examples

    def _for_episodes(self, example: Example, row: DataRow) -> Example:
        """The example with its row, which an environment is given, and any transcript that it holds."""
        example = replace(example, columns=example.columns or row.as_written())
        if stored := read_transcript(row, self.settings.trace_column or "trace"):
            transcript, asked = parted_observation(stored)
            # A conversation that was saved whole repeats the prompt's last words before the observation.
            words = self.conversation(example)[-1]["content"]
            bare = words.removeprefix(instructed(self.settings.instructions or self.instructions, ""))
            observation = asked.removeprefix(words if asked.startswith(words) else bare)
            example = replace(example, transcript=transcript, observation=observation)
        return replace(example, trace=None) if example.transcript else example

    def load(self, split: Split) -> list[Example]:
        """The task's default data."""
        return self.read(self.hub[split], split) if split in self.hub else self.generate(split)

    def identity(self, example: Example) -> Hashable:
        """A value that two statements of one problem share, so that training can avoid a held-out one."""
        return example.key

    def category(self, example: Example) -> str | None:
        """The part of a benchmark under which the example is also reported."""
        return None

    def is_further(self, example: Example) -> bool:
        """Whether it belongs to a further held-out set, which the overall accuracy leaves out."""
        return False

    def of(self, example: Example) -> "Task":
        """The task that poses and grades the example, which differs from this one only in a mixture."""
        return self

    def gold(self, example: Example) -> str | None:
        """The gold answer, for a reader of the logs."""
        if example.answer is None or isinstance(example.answer, str):
            return example.answer
        return json.dumps(example.answer, ensure_ascii=False, default=str)

    def extract(self, text: str, example: Example) -> str | None:
        """The answer on which the verdict rests, or None if the reply states none."""
        return stated_answer(text, str(example.prompt))

    def export(self, folder: Path, examples: Sequence[Example], texts: Sequence[str]) -> None:
        """Write an evaluation's replies for the benchmark's own scorer, if it has one."""
        return None

    @property
    def is_brief(self) -> bool:
        return self.has_brief_form and self.settings.brief

    def messages(self, example: Example) -> list[dict[str, Any]]:
        instructions = "" if self.is_brief else self.instructions
        return [{"role": "user", "content": instructed(instructions, str(example.prompt))}]

    def conversation(self, example: Example) -> list[dict[str, Any]]:
        """What the model reads: `messages`, with the system prompt and instructions of the settings."""
        messages = self.messages(example)
        asked, system = (self.settings.instructions or "").strip(), self.settings.system_prompt
        if asked and not any(asked in message["content"] for message in messages):
            messages = with_instructions(messages, asked)
        return with_system_prompt(messages, system) if system else messages

    def tools(self, example: Example) -> list[dict[str, Any]] | None:
        """The tools that the chat template is to offer."""
        return None

    @cached_property
    def toolkit(self) -> Toolkit:
        return Toolkit(self.settings)

    def route(self, example: Example) -> tuple[str | None, dict[str, Any]]:
        """The name of the example's environment, and the arguments of its `reset`."""
        row = (
            {"prompt": example.prompt, "answer": example.answer}
            if example.columns is None
            else example.columns
        )
        return self.toolkit.route(row, example.source)

    def added(self, example: Example, observation: str) -> str:
        """What `reset` returned, unless the prompt was cut from a transcript and so ends with it already."""
        is_there = example.transcript and self.conversation(example)[-1]["content"].endswith(observation)
        return "" if is_there else observation

    def offer(self, example: Example) -> Offer:
        """The tools that run in the example's episodes, and whether its environment has a reward."""
        return self.toolkit.offers[self.route(example)[0]]

    def offered_tools(self, example: Example) -> list[dict[str, Any]] | None:
        """The schemas in the prompt: of the tools that run, if there are any, or else `tools`."""
        return (self.offer(example).schemas or None) if self.settings.has_tools else self.tools(example)

    def reply(self, example: Example) -> dict[str, Any] | None:
        """The assistant's message, where the data gives the SFT target whole."""
        return None

    def begun(self, example: Example) -> str:
        """The start of the reply (a prefill), where the prompt gives one for the model to continue."""
        return ""

    def teacher_prompt(self, example: Example) -> str:
        """The problem as a teacher model sees it."""
        return str(example.prompt)

    def solve(self, example: Example) -> str | None:
        """A trace written by a program, for tasks that have a solver."""
        return None

    def leaks(self, trace: str, example: Example) -> bool:
        """Whether a trace gives the final answer away."""
        return str(example.answer) in trace

    def as_trace(self, reasoning: str) -> str:
        opening, closing = self.words[:2]
        # It may be a whole reply, whose answer has to stay off the canvas.
        reasoning, is_closed, _ = reasoning.strip().removeprefix(opening).partition(closing)
        if not is_closed and len(self.words) == 4 and reasoning.endswith(self.words[3]):
            reasoning = reasoning.rsplit(self.words[2], 1)[0]
        reasoning = reasoning.strip()
        return reasoning if self.is_brief else f"{opening}\n{reasoning}\n{closing}"

    def own_trace(self, row: DataRow, *names: str) -> str | None:
        """The row's `trace` field, or one of `names`, with which a file overrides the task's default."""
        first = names[0] if names else "trace"
        if self.settings.has_tools and read_transcript(row, first):
            return None
        if row.has(first) and isinstance(row.get(first), list):
            raise row.error(first, "text; a transcript needs task.tools or task.environment_factory")
        text = row.optional_text(*names or [first])
        if text and row.delimiter == "," and re.fullmatch(r"[-\d.]+", text):
            raise row.error(names or "trace", "reasoning; an earlier cell that holds ',' needs quotes")
        return text and self.as_trace(text)

    def final_answer(self, example: Example) -> str:
        """The gold answer as it stands between the answer tags."""
        return str(example.answer)

    def solution(self, example: Example) -> str:
        """The trace and the gold answer, in the layout that earns the full reward."""
        trace = example.trace or self.as_trace("")
        answer = self.final_answer(example)
        return f"{trace}\n{answer}".lstrip() if self.is_brief else f"{trace}\n<answer>\n{answer}\n</answer>"

    def target(self, example: Example) -> str:
        """What SFT teaches: the solution, without a reasoning block that would be empty."""
        solution, empty = self.solution(example), self.as_trace("")
        is_kept = self.settings.data_version == 1 or self.reply(example) or not solution.startswith(empty)
        return solution if is_kept or not empty else solution.removeprefix(empty).lstrip("\n")

    def in_full(self, text: str) -> str:
        """A reply in the layout that `reward` and `is_correct` read."""
        if not self.is_brief:
            return text
        if is_cut_off(text):  # its last line is not whole, and may not have been the last
            return f"<reasoning>\n{text}"
        trace, _, answer = before_end(text).strip().rpartition("\n")
        return f"<reasoning>\n{trace}\n</reasoning>\n<answer>\n{answer}\n</answer>"

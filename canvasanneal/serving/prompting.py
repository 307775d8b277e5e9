"""A request as the prompt that the model was trained on."""

from dataclasses import dataclass, replace
from typing import Self

from canvasanneal.conversation import Prompt, encode_prompts, has_readable_calls
from canvasanneal.errors import InputError, require
from canvasanneal.evaluation.subject import Subject
from canvasanneal.models.tokenizer import Tokenizer
from canvasanneal.runs.lineage import runs_of
from canvasanneal.serving.protocol import ChatRequest
from canvasanneal.tasks import get_task, task_names
from canvasanneal.tasks.base import Example, Task
from canvasanneal.tasks.config import CUSTOM
from canvasanneal.tasks.data.chats import as_plain_turns


@dataclass(frozen=True)
class Prompting:
    task: Task | None = None
    lists_tools: bool = True
    """Whether tools go into the user's turn, and not to the chat template."""

    @classmethod
    def of(cls, subject: Subject, task: Task | None = None, prefers_list: bool = False) -> Self:
        """The prompting of `task`, or else of the run that holds the weights, or else of the chat template.

        A template whose calls cannot be read back is used only if the model may have been trained on it.
        """
        is_unreadable = not has_readable_calls(subject.tokenizer)
        if task:
            asked = [Example("?", None, subset=label) for label in task.settings.labels]
            forms = {(str(task.of(each).conversation(each)), task.of(each).lists_tools) for each in asked}
            require(
                len(forms) == 1,
                f"the sources of {task.name} pose their problems differently: choose one with --task.name",
            )
            own = task.of(asked[0])
            return cls(
                task, own.lists_tools or (is_unreadable and (own.name != CUSTOM or own.settings.has_tools))
            )
        for run in runs_of(subject.path, subject.adapter):
            settings = run.task()
            names = {*settings.labels, *(source.name for source in settings.sources.values())}
            lists_tools = any(get_task(name).lists_tools for name in task_names() if name in names)
            sources = settings.sources.values()
            has_tools = settings.has_tools or any(each.tools or each.environment_factory for each in sources)
            knows_template = (CUSTOM in names or settings.sources) and not has_tools
            return cls(None, lists_tools or (is_unreadable and not knows_template))
        return cls(None, prefers_list or is_unreadable)

    def prompt(self, request: ChatRequest, tokenizer: Tokenizer) -> Prompt:
        conversation = request.conversation(self.lists_tools)
        if self.task:
            conversation = conversation.posed(self.task)
        try:
            return encode_prompts(tokenizer, [conversation])[0]
        except InputError:  # many templates refuse neighbours of one role, which the API allows
            turns = as_plain_turns(conversation.messages, conversation.tools)
            return encode_prompts(tokenizer, [replace(conversation, messages=turns, tools=None)])[0]

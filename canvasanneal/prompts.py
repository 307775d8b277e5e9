"""Examples as token ids. A prompt is never cut: one that does not fit is refused or left out."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, chain, pairwise, starmap
from typing import TYPE_CHECKING, TypeVar

from canvasanneal.errors import InputError, require
from canvasanneal.tasks.config import PromptConfig
from canvasanneal.tasks.data.chats import Message, as_plain_turns, spelled, uses_tools
from canvasanneal.tasks.data.row import texts_in

if TYPE_CHECKING:
    from torch import Tensor

    from canvasanneal.models.policy import Policy
    from canvasanneal.models.tokenizer import Tokenizer
    from canvasanneal.tasks.base import Example, Task

# The tokenizer takes about a hundred bytes for each token of a batch, so it is given a little at a time.
_BATCH_CHARS, _TEMPLATE_CHARS = 200_000, 100

Item = TypeVar("Item")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Problem:
    example: Example
    prompt: Tensor


def encode_problems(
    examples: Sequence[Example], task: Task, policy: Policy, length: int, config: PromptConfig
) -> list[Problem]:
    """The examples whose prompts leave `policy` room for a canvas of `length`. Its weights are not read."""
    if policy.tokenizer is None:
        raise InputError("the model has no tokenizer files, so it cannot read text")
    room = policy.max_length - length
    require(room > 0, f"a canvas of {length} leaves no room for a prompt in the model's {policy.max_length}")
    limit, source = min(
        (config.max_tokens, "prompts.max_tokens"),
        (room, f"the model's {policy.max_length} positions less a canvas of {length}"),
    )
    tokenizer = policy.tokenizer

    def finding(example: Example, prompt: Tensor) -> str:
        place = example.source or task.name
        return f"{place}: the prompt has {len(prompt)} tokens, over the limit of {limit} ({source})"

    def encode(some: Sequence[Example]) -> Iterator[tuple[Example, Tensor]]:
        chats = (_chat(example, task, tokenizer) for example in some)
        batches = (zip(*batch, strict=True) for batch in _batches(chats, _size))
        prompts = chain.from_iterable(map(_packed, starmap(tokenizer.encode_prompts, batches)))
        for pair in zip(some, prompts, strict=True):
            require(
                len(pair[1]) <= limit or config.too_long == "drop",
                f"{finding(*pair)}. Where prompts are too long, leave them out with --prompts.too_long drop",
            )
            yield pair

    if examples and config.too_long == "refuse":  # the likeliest to be refused goes first
        next(encode([max(examples, key=lambda example: _size([example.prompt, task.tools(example)]))]))
    fitting, first = [], ""
    for example, prompt in encode(examples):
        if len(prompt) <= limit:
            fitting.append(Problem(example, prompt))
        else:
            first = first or finding(example, prompt)
    if first:
        first += f"; {len(examples) - len(fitting)} of {len(examples)} prompts are too long"
        require(fitting, first)
        logger.warning("%s, and are left out", first)
    return fitting


def encode_solutions(examples: Sequence[Example], task: Task, tokenizer: Tokenizer) -> Iterator[Tensor]:
    """The SFT targets. A reply that calls tools is written as the model's template writes it, if it can."""
    solutions = _encode_texts(tokenizer, map(task.solution, examples))
    for example, solution in zip(examples, solutions, strict=True):
        reply = task.reply(example) or {}
        if reply.get("tool_calls") and _shows_tools(tokenizer):
            words = task.solution(example).removesuffix(spelled({**reply, "content": ""})).removesuffix("\n")
            messages, tools = _chat(example, task, tokenizer)
            yield tokenizer.encode_reply(messages, {**reply, "content": words}, tools)
        else:
            yield solution


def token_counts(tokenizer: Tokenizer, texts: Iterable[str]) -> list[int]:
    return list(map(len, _encode_texts(tokenizer, texts)))


def _encode_texts(tokenizer: Tokenizer, texts: Iterable[str]) -> Iterator[Tensor]:
    return chain.from_iterable(_packed(tokenizer.encode_batch(batch)) for batch in _batches(texts, len))


def _chat(example: Example, task: Task, tokenizer: Tokenizer) -> tuple[list[Message], list[Message] | None]:
    messages, tools = task.conversation(example), task.tools(example)
    if (tools or uses_tools(messages)) and not _shows_tools(tokenizer):
        return as_plain_turns(messages, tools), None
    return messages, tools


@lru_cache(maxsize=1)
def _shows_tools(tokenizer: Tokenizer) -> bool:
    """Whether the chat template has a place for tools, calls and results."""
    function = {"name": "f", "description": "?", "parameters": {"type": "object", "properties": {}}}
    call = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {}}}
    messages: list[Message] = [
        {"role": "user", "content": "?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "!", "tool_call_id": call["id"], "name": "f"},
    ]
    try:
        tokenizer.encode_prompt(messages, [{"type": "function", "function": function}])
    except InputError:
        logger.warning("The model's chat template has no place for tools, so they are written into its turns")
        return False
    return True


def _batches(items: Iterable[Item], size: Callable[[Item], int]) -> Iterator[list[Item]]:
    batch, total = [], 0
    for item in items:
        batch.append(item)
        total += size(item) + _TEMPLATE_CHARS
        if total >= _BATCH_CHARS:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def _packed(rows: list[Tensor]) -> list[Tensor]:
    """In one block of memory. Kept apart, they break up the heap, and the tokenizer gets ever slower."""
    import torch

    ids, ends = torch.cat(rows).numpy(), list(accumulate(map(len, rows), initial=0))
    return [torch.from_numpy(ids[start:end]) for start, end in pairwise(ends)]  # a view would pickle them all


def _size(value: object) -> int:
    return sum(map(len, texts_in(value)))

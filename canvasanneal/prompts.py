"""Examples as token ids. A prompt is never cut: one that does not fit is refused or left out."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain, pairwise

import torch
from torch import Tensor

from canvasanneal.conversation import (
    Conversation,
    Opening,
    Prompt,
    encode_prompts,
    encode_reply,
    needs_template,
)
from canvasanneal.errors import require
from canvasanneal.grouping import batched
from canvasanneal.models.policy import Policy
from canvasanneal.models.tokenizer import Tokenizer
from canvasanneal.tasks.base import Example, Task
from canvasanneal.tasks.config import PromptConfig
from canvasanneal.tasks.data.row import texts_in
from canvasanneal.tasks.held_out import require_every_source
from canvasanneal.turns import Turn, conversation_of, encode_turns, for_episode

# The tokenizer takes about a hundred bytes for each token of a batch, so it is given a little at a time.
_BATCH_CHARS, _TEMPLATE_CHARS = 200_000, 100

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Problem:
    example: Example
    prompt: Tensor
    opening: Opening = Opening()  # noqa: RUF009 (a tuple)


def encode_problems(
    examples: Sequence[Example], task: Task, policy: Policy, length: int, config: PromptConfig
) -> list[Problem]:
    """The examples whose prompts leave `policy` room for a canvas of `length`. Its weights are not read."""
    assert policy.tokenizer is not None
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

    def encode(some: Sequence[Example]) -> Iterator[Problem]:
        conversations = (_conversation(task, example, tokenizer) for example in some)
        batches = batched(conversations, lambda x: _size([x.messages, x.tools, x.begun]), _BATCH_CHARS)
        prompts = chain.from_iterable(_packed_prompts(encode_prompts(tokenizer, batch)) for batch in batches)
        for example, (ids, opening) in zip(some, prompts, strict=True):
            require(
                len(ids) <= limit or config.too_long == "drop",
                f"{finding(example, ids)}. Where prompts are too long, leave them out with "
                "--prompts.too_long drop",
            )
            yield Problem(example, ids, opening)

    if examples and config.too_long == "refuse":  # the likeliest to be refused goes first
        next(encode([max(examples, key=lambda each: _size([each.prompt, task.of(each).tools(each)]))]))
    fitting, first = [], ""
    for problem in encode(examples):
        if len(problem.prompt) <= limit:
            fitting.append(problem)
        else:
            first = first or finding(problem.example, problem.prompt)
    if first:
        first += f"; {len(examples) - len(fitting)} of {len(examples)} prompts are too long"
        require(fitting, first)
        kept = [problem.example for problem in fitting]
        require_every_source(examples, kept, f"each of its prompts is over the limit of {limit} ({source})")
        logger.warning("%s, and are left out", first)
    return fitting


def encode_solutions(problems: Sequence[Problem], task: Task, tokenizer: Tokenizer) -> Iterator[Tensor]:
    """The SFT targets, as they go on from their prompts."""
    targets = [task.of(each.example).target(each.example) for each in problems]
    rests = (each.opening.rest(target) for each, target in zip(problems, targets, strict=True))
    for problem, target, plain in zip(problems, targets, _encode_texts(tokenizer, rests), strict=True):
        reply = task.of(problem.example).reply(problem.example)
        if reply and needs_template(tokenizer, said := Conversation.of(task, problem.example), reply):
            yield encode_reply(tokenizer, said, reply, target)
        else:
            yield plain


def encode_transcript(problem: Problem, task: Task, tokenizer: Tokenizer) -> tuple[Tensor, list[Turn]]:
    """The first prompt and the turns that SFT teaches, of a transcript or of a chat with earlier replies."""
    example, own = problem.example, task.of(problem.example)
    said = Conversation.of(task, example)
    if example.transcript:
        prompt = problem.prompt
        turns = encode_turns(tokenizer, for_episode(tokenizer, said), example.transcript)
    else:
        start, target = len(said.messages) - example.taught_messages, own.target(example)
        transcript = [*said.messages[start:], own.reply(example) or {"role": "assistant", "content": target}]
        said = replace(said, messages=said.messages[:start])
        prompt = encode_prompts(tokenizer, [said])[0].ids
        turns = encode_turns(tokenizer, said, transcript, target)
    stored = f" in {own.settings.traces}" if example.transcript and own.settings.traces else ""
    require(
        all(turn.following for turn in turns[:-1]),
        f"{example.source}: its transcript{stored} has calls without their results, which supervised "
        "training needs; add them as messages with the role tool",
    )
    return prompt, turns


def token_counts(tokenizer: Tokenizer, texts: Iterable[str]) -> list[int]:
    return list(map(len, _encode_texts(tokenizer, texts)))


def _encode_texts(tokenizer: Tokenizer, texts: Iterable[str]) -> Iterator[Tensor]:
    for batch in batched(texts, _size, _BATCH_CHARS):
        yield from _packed(tokenizer.encode_batch(batch))


def _conversation(task: Task, example: Example, tokenizer: Tokenizer) -> Conversation:
    said = example.prompt
    words = said[0].get("content") if isinstance(said, list) and said and isinstance(said[0], dict) else said
    require(
        task.settings.data_version == 1 or not isinstance(words, str) or not tokenizer.holds_turns(words),
        f"{example.source}: the prompt is already written in the model's chat template, and would get it "
        "twice; give the user's words alone, or a list of messages",
    )
    return conversation_of(tokenizer, task, example)


def _packed(rows: list[Tensor]) -> list[Tensor]:
    """The rows in one block of memory. Apart, they fragment the heap, and the tokenizer gets ever slower."""
    ids, ends = torch.cat(rows).numpy(), list(accumulate(map(len, rows), initial=0))
    return [torch.from_numpy(ids[start:end]) for start, end in pairwise(ends)]  # a view would pickle them all


def _packed_prompts(prompts: list[Prompt]) -> Iterator[Prompt]:
    return map(Prompt, _packed([each.ids for each in prompts]), (each.opening for each in prompts))


def _size(value: object) -> int:
    return sum(map(len, texts_in(value))) + _TEMPLATE_CHARS

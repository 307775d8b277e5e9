"""A teacher's work as one trace, and a guided canvas cut back into its turns. L is a turn's length."""

from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from canvasanneal.models.policy import Policy
from canvasanneal.prompts import Problem
from canvasanneal.tasks.answers.tool_calls import END_THINK
from canvasanneal.tasks.base import Task
from canvasanneal.turns import conversation_of, encode_turns

_LONGEST_TOKEN = 256  # characters, so that no more of a trace is tokenised than a canvas could hold


class Help(NamedTuple):
    """All that a group can be given."""

    trace: Tensor
    turn_ends: tuple[int, ...] = ()
    """Where in the trace each whole turn ends."""
    results: tuple[Tensor, ...] = ()
    """The ids that follow each of those in the transcript. An episode gets its environment's instead."""

    def blank(self, length: int, reserve: int, mask_id: int) -> Tensor:
        """The canvas that a guidance writes. That of a transcript has room for all its turns."""
        return torch.full((len(self.trace) + reserve if self.turn_ends else length,), mask_id)


def teacher_help(problem: Problem, task: Task, model: Policy, length: int, reserve: int) -> Help:
    """The problem's trace, cut to the canvas less the reserve; or its transcript."""
    if problem.example.transcript:
        return _of_transcript(problem, task, model, length, reserve)
    assert model.tokenizer is not None
    text = problem.opening.rest(problem.example.trace or "")
    return Help(model.tokenizer.encode(text[: length * _LONGEST_TOKEN])[: length - reserve])


def _of_transcript(problem: Problem, task: Task, model: Policy, length: int, reserve: int) -> Help:
    """The turns with calls, up to one that does not fit the canvas, and then the beginning of the next.

    Of the turn that answers, only the reasoning is given, as of any trace.
    """
    tokenizer, example = model.tokenizer, problem.example
    assert tokenizer is not None and example.transcript
    conversation = conversation_of(tokenizer, task, example)
    whole, results, rest = [], [], problem.prompt[:0]
    for message, reply, following in encode_turns(tokenizer, conversation, example.transcript):
        if not message.get("tool_calls"):
            text = tokenizer.decode(reply)
            closings = (END_THINK, task.of(example).words[1])
            end = max(text.find(tag) + len(tag) if tag in text else 0 for tag in closings)
            rest = tokenizer.encode(text[:end])
            break
        if len(reply) >= length:
            rest = reply
            break
        whole.append(functional.pad(reply, (0, 1), value=model.end_of_turn_id))
        results.append(following.ids if following else reply[:0])
    trace = torch.cat([*whole, rest[: length - reserve]])
    return Help(trace, tuple(accumulate(map(len, whole))), tuple(results))


def turn_canvases(canvas: Tensor, turn_ends: tuple[int, ...], length: int, model: Policy) -> list[Tensor]:
    """Each turn's canvas [L]. One given whole is filled up with end tokens, and any other with masks."""
    if not turn_ends:
        return [canvas]
    canvases = []
    for first, end in pairwise((0, *turn_ends, turn_ends[-1] + length)):
        given = canvas[first:end]
        is_whole = end <= min(turn_ends[-1], len(canvas)) and model.mask_id not in given
        filler = model.eos_id if is_whole else model.mask_id
        canvases.append(functional.pad(given, (0, length - len(given)), value=filler))
    return canvases

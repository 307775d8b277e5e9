"""When two examples are one problem, and on which side of the automatic split a problem lies."""

import hashlib
import json
import unicodedata
from collections.abc import Sequence, Set
from itertools import groupby

from canvasanneal.errors import require
from canvasanneal.tasks.base import Example, Task
from canvasanneal.tasks.config import CUSTOM
from canvasanneal.tasks.data.chats import spelled

MOST_SCORED = 256
_FEW_QUESTIONS = 10
_A_TENTH = f"{2**64 // 10:016x}"


def problem_ids(task: Task, examples: Sequence[Example]) -> list[str]:
    """A hash of all that each example shows the model, which is equal for copies whatever their answers."""
    return [_digest(" ".join(_wording(task.of(example), example))) for example in examples]


def fingerprints(task: Task, examples: Sequence[Example]) -> list[set[str]]:
    """Each example's hashes: of its id, its question and its task's identity. One in common makes a copy.

    The question alone is the same as text and as a chat, and under any system message or task. It is left
    out where the problems differ mainly in what surrounds it.
    """
    prints: list[set[str]] = []
    for _, source in groupby(examples, lambda example: example.subset):
        members = list(source)
        kind, ids = task.of(members[0]), problem_ids(task, members)
        settings, questions = zip(*(_wording(kind, example) for example in members), strict=True)
        marks = [ids]
        if len(set(settings)) <= len(set(questions)):
            marks.append(list(map(_digest, questions)))
        if kind.name != CUSTOM and type(kind).identity is not Task.identity:
            marks.append([_digest(f"{kind.name} {kind.identity(example)!r}") for example in members])
        prints += map(set, zip(*marks, strict=True))
    return prints


def all_fingerprints(task: Task, examples: Sequence[Example]) -> set[str]:
    return set().union(*fingerprints(task, examples))


def without(task: Task, examples: Sequence[Example], others: Set[str]) -> list[Example]:
    """The examples that have none of the fingerprints in `others`: decontamination."""
    if not others:
        return list(examples)
    pairs = zip(examples, fingerprints(task, examples), strict=True)
    return [example for example, prints in pairs if others.isdisjoint(prints)]


def require_every_source(examples: Sequence[Example], kept: Sequence[Example], cause: str) -> None:
    """A mixture must not lose a source, whose weight would go to the others."""
    lost = {example.subset for example in examples} - {example.subset for example in kept}
    require(not lost, f"nothing is left of {' or '.join(sorted(lost)) or 'the task'}: {cause}")


def divide(task: Task, examples: Sequence[Example]) -> tuple[list[Example], list[Example]]:
    """Training and held-out examples. A problem's question alone decides, unless that leaves a side empty."""
    is_by_size = task.settings.split_version == 1  # stored runs held out their file's lowest hashes
    ids = [_hash(task.identity(each)) for each in examples] if is_by_size else _sides(task, examples)
    ordered = sorted(set(ids))
    require(ordered[1:], f"{examples[0].source}: one prompt is too few to hold any out; give task.eval_data")
    count = min(MOST_SCORED, len(ordered) // 10) if is_by_size else sum(each < _A_TENTH for each in ordered)
    last = ordered[min(max(count, 1), len(ordered) - 1) - 1]
    sides: tuple[list[Example], list[Example]] = [], []
    for each, example in zip(ids, examples, strict=True):
        sides[each <= last].append(example)
    return sides


def to_score(task: Task, held_out: Sequence[Example], most: int) -> list[Example]:
    """The examples of the `most` problems with the lowest ids, which no order of the rows changes."""
    ids = problem_ids(task, held_out)
    chosen = set(sorted(set(ids))[:most])
    return [example for each, example in zip(ids, held_out, strict=True) if each in chosen]


def _sides(task: Task, examples: Sequence[Example]) -> list[str]:
    """The hash of each question, or the ids if a few questions are asked again and again of other things."""
    ids, asked = problem_ids(task, examples), [_digest(_wording(task, example)[1]) for example in examples]
    return ids if len(set(asked)) < _FEW_QUESTIONS and len(set(ids)) > len(set(asked)) else asked


def _wording(task: Task, example: Example) -> tuple[str, str]:
    """A problem's system message and tools, and its question."""
    prompt, system = example.prompt, ""
    if task.name == CUSTOM and isinstance(prompt, list):
        system = " ".join(turn["content"] for turn in prompt if turn["role"] == "system")
        prompt = " ".join(spelled(turn) for turn in prompt if turn["role"] != "system")
    elif not isinstance(prompt, str) or (task.name != CUSTOM and example.extra is not None):
        prompt = json.dumps([prompt, example.extra], sort_keys=True)
    if task.name == CUSTOM and task.settings.environment_factory:
        prompt += (example.extra or {}).get("row", "")
    tools = task.tools(example) if task.name == CUSTOM else None
    return system + (json.dumps(tools, sort_keys=True) if tools else ""), prompt


def _digest(text: str) -> str:
    return _hash(json.dumps(" ".join(unicodedata.normalize("NFC", text).split())))


def _hash(value: object) -> str:
    return hashlib.blake2b(str(value).encode()).hexdigest()[:16]

"""A task's problems: distinct, the same in every process, and each in one split only.

The splits draw from disjoint seeds, but a small task repeats its problems under any seed. So a problem's hash
also assigns it to one split, whatever the options and however many problems are wanted.
"""

import hashlib
import io
import json
import logging
import random
import time
from collections.abc import Iterator
from contextlib import closing, redirect_stdout
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from itertools import count, islice
from typing import Any

import numpy as np

from canvasanneal.errors import require
from canvasanneal.tasks.base import Example, Split
from canvasanneal.tasks.config import GYM
from canvasanneal.tasks.gym import library
from canvasanneal.tasks.rewards.worker import Failure, Worker

_FIRST_SEED = {"eval": 0, "train": 10**9}
_HELD_OUT_ONE_IN = 4  # with a smaller share, slow generators would take minutes to fill that split
_DRAWS_BEFORE_GIVING_UP = 500
_DATASET_SIZE = 1000  # some tasks make all their problems at once, and differently for each size
_BATCH, _SECONDS_A_PROBLEM, _SILENT_SECONDS = 16, 120.0, 15.0

# Tasks that word one problem in several ways, or disguise it, with the metadata that says which it is.
_DEFINED_BY = {
    "advanced_geometry": ("task_type", "A", "B", "C"),
    "arc_agi": ("task_id",),
    "basic_arithmetic": ("expression",),
    "bf": ("bf_program",),
    "intermediate_integration": ("integrand",),
    "kakurasu": ("row_sums", "col_sums"),
    "polynomial_equations": ("polynomial_expr",),
    "polynomial_multiplication": ("polynomial_expr",),
    "rubiks_cube": ("cube_size", "scramble_moves"),
    "simple_equations": ("equation",),
    "simple_geometry": ("known_angles",),
    "simple_integration": ("integrand",),
    "survo": ("puzzle",),
    "tsumego": ("board",),
}

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class GymExample(Example):
    entry: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """The library's record, for its scorer. It is in no hash, since some hold the day's date."""
    identity: str = ""


@cache
def generate(name: str, options_json: str, split: Split, wanted: int) -> tuple[GymExample, ...]:
    """The first `wanted` problems of the split, or as many as the task has."""
    examples, speak_at = [], time.monotonic() + _SILENT_SECONDS
    draw, check = (
        partial(_draw, name, options_json),
        partial(_dataset, name, options_json, _FIRST_SEED[split]),
    )
    # Several generators walk through sets of strings, whose order differs from one process to the next.
    with closing(Worker(draw, _SECONDS_A_PROBLEM, check, variables={"PYTHONHASHSEED": "0"})) as worker:
        for example in islice(_distinct(worker, name, split), wanted):
            examples.append(example)
            if time.monotonic() > speak_at:
                logger.warning("Generating %s%s: %d of %d so far", GYM, name, len(examples), wanted)
                speak_at = time.monotonic() + 2 * _SILENT_SECONDS
    if len(examples) < wanted:
        logger.warning("%s%s gives only %d distinct %s problems", GYM, name, len(examples), split)
    return tuple(examples)


def _distinct(worker: Worker, name: str, split: Split) -> Iterator[GymExample]:
    """The split's problems in the order of their seeds, until no new one has come for long."""
    seen: set[str] = set()
    newest, cause = _FIRST_SEED[split], "its few problems all belong to the other split"
    for first in count(newest, _BATCH):
        for seed, drawn in enumerate(worker.map([(first + row,) for row in range(_BATCH)]), first):
            if isinstance(drawn, Failure):  # some generators give up on an unlucky seed
                cause = drawn.reason
                require(
                    not drawn.timed_out, f"{GYM}{name} cannot make a problem ({cause}); ease task.options"
                )
            elif drawn.identity not in seen and _split_of(drawn) == split:
                seen.add(drawn.identity)
                newest = seed
                yield drawn
            if seed - newest == _DRAWS_BEFORE_GIVING_UP:
                require(seen, f"{GYM}{name} gives no {split} problem with these task.options: {cause}")
                return


def _split_of(example: GymExample) -> Split:
    return "train" if int(example.identity, 16) % _HELD_OUT_ONE_IN else "eval"


@lru_cache(maxsize=1)
def _dataset(name: str, options_json: str, first_seed: int) -> Any:
    return library.create(name, json.loads(options_json), first_seed, _DATASET_SIZE)


def _draw(name: str, options_json: str, seed: int) -> GymExample:
    first_seed = seed - seed % _DATASET_SIZE
    dataset = _dataset(name, options_json, first_seed)
    random.seed(seed)  # which list_functions uses beside its own generator
    np.random.seed(seed)
    dataset.size = _DATASET_SIZE  # word_ladder ends its set at the first seed that fails
    with redirect_stdout(io.StringIO()):
        entry = dataset[seed - first_seed]
    source = f"{GYM}{name}, seed {seed}"
    identity = hashlib.blake2b(repr(_essence(name, entry)).encode(), digest_size=16).hexdigest()
    return GymExample(
        entry["question"].strip("\n"), _gold(entry), source=source, entry=entry, identity=identity
    )


def _essence(name: str, entry: dict[str, Any]) -> object:
    metadata = entry["metadata"]
    if name in ("countdown", "puzzle24"):
        return sorted(metadata["numbers"]), metadata.get("target")
    if name in _DEFINED_BY:
        return [metadata[key] for key in _DEFINED_BY[name]]
    return " ".join(entry["question"].split())


def _gold(entry: dict[str, Any]) -> str | None:
    """The answer, or the example that a task with many answers gives. boxnet and rush_hour have neither."""
    metadata = entry["metadata"]
    if "Integral(" in (entry["answer"] or ""):  # left unsolved, which is no answer
        from sympy import parse_expr

        return str(parse_expr(entry["answer"]).doit())
    if entry["answer"] is not None:
        return entry["answer"]
    if "possible_answer" in metadata:
        return json.dumps(metadata["possible_answer"])
    return metadata.get("example_correct_answer")

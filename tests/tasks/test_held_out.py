"""Held-out means never trained on."""

import hashlib
import json
import random

import pytest

from canvasanneal.errors import InputError
from canvasanneal.tasks import get_task, task_names
from canvasanneal.tasks.builtin.sorting import Sorting
from canvasanneal.tasks.config import SourceConfig, TaskConfig
from canvasanneal.tasks.held_out import all_fingerprints
from canvasanneal.tasks.loading import Source, load_examples


@pytest.fixture
def file(tmp_path):
    def write(name, numbers, form=str):
        rows = ({"question": form(f"What is {n} + 1?"), "answer": n + 1} for n in numbers)
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return str(tmp_path / f"{name}.jsonl")

    return write


def chat(text):
    return [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"{text} "}]


def sides(config):
    return [{int(each.answer) - 1 for each in load_examples(config, split)} for split in ("train", "eval")]


def test_a_problems_side_does_not_depend_on_its_file(file):
    training, scored = sides(TaskConfig("custom", file("all", range(4000))))
    assert len(scored) == 256 and training.isdisjoint(scored) and 3500 < len(training) < 3700
    rng = random.Random(0)
    for size, form in ((100, str), (400, chat), (1000, str)):
        some = rng.sample(range(4000), size)
        assert sides(TaskConfig("custom", file("some", some * 2, form))) == [
            set(some) & training,
            set(some) - training,
        ]


def test_a_tiny_file_still_has_both_sides(file):
    for first in range(30):
        assert list(map(len, sides(TaskConfig("custom", file("two", [first, first + 1]))))) == [1, 1]


def test_problems_that_differ_only_in_their_system_message_are_told_apart(file):
    def posed(text):
        return [{"role": "system", "content": text}, {"role": "user", "content": "Go."}]

    assert all(len(side) > 10 for side in sides(TaskConfig("custom", file("a", range(300), posed))))


@pytest.mark.parametrize("form", [str, chat])
def test_training_gives_way_to_every_held_out_set(file, form):
    train, test, far = file("train", range(200), form), file("test", range(180, 220)), file("far", [999])
    further = {"gsm8k": SourceConfig(eval_data=test)}
    sources = {"a": SourceConfig(train_data=train, eval_data=far)}
    sources["gsm8k"] = SourceConfig(train_data=file("few", range(5)), eval_data=test)
    for config in (
        TaskConfig("custom", train, test, eval_limit=1),
        TaskConfig("custom", train, far, held_out=further),
        TaskConfig("a+gsm8k", sources=sources),
    ):
        assert sides(config)[0] == set(range(180))


def test_a_source_that_is_left_with_nothing_is_named(file):
    same = file("same", range(5))
    sources = {"a": SourceConfig(train_data=same, eval_data=file("far", [99]))}
    sources["b"] = SourceConfig(train_data=file("b", [7]), eval_data=same)
    with pytest.raises(InputError, match=r"task.sources.a: every training example is also held out"):
        load_examples(TaskConfig("a+b", sources=sources), "train")


def test_a_stored_run_keeps_the_split_that_it_began_with(file):
    def old_hash(n):
        return hashlib.blake2b(json.dumps(f"What is {n} + 1?").encode()).digest()

    train, held_out = file("train", range(200)), set(sorted(range(200), key=old_hash)[:20])
    assert sides(TaskConfig("custom", train, split_version=1)) == [set(range(200)) - held_out, held_out]
    overlapping = TaskConfig("custom", train, file("test", range(9)), split_version=1)
    assert [len(load_examples(overlapping, "train", gives_way=each)) for each in (False, True)] == [200, 191]


def test_the_same_row_is_held_out_whatever_else_its_file_holds(file):
    def posed(text):
        return [
            {"role": "system", "content": text},
            {"role": "user", "content": f"Part {len(text) + ord(text[8])}"},
        ]

    config = TaskConfig("custom", file("all", range(200), posed), file("some", range(10), posed))
    assert sides(config) == [set(range(10, 200)), set(range(10))]


@pytest.mark.parametrize("name", [name for name in task_names() if get_task(name).generates_disjoint_splits])
def test_splits_that_are_taken_on_trust_are_disjoint(name):
    task = get_task(name)
    train, held_out = (all_fingerprints(task, task.generate(split)) for split in ("train", "eval"))
    assert train and held_out and train.isdisjoint(held_out)


def test_a_subclass_does_not_inherit_that_trust():
    class Overlapping(Sorting):
        def generate(self, split):
            return super().generate("train")[: 5 if split == "train" else 2]

    assert len(Source(Overlapping()).training_problems()) == 3

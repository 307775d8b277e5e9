import json

import pytest

from canvasanneal.errors import InputError
from canvasanneal.tasks import Example, get_task
from canvasanneal.tasks.config import TaskConfig
from canvasanneal.tasks.data.trace_file import encode_record
from canvasanneal.tasks.loading import load_examples
from canvasanneal.teacher.store import open_store


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.mark.parametrize("name", ["gsm9k", "rows", "../math", ""])
def test_an_unknown_task_lists_the_known(name):
    with pytest.raises(
        InputError, match=r"countdown, countdown4, custom, digit_countdown, gsm8k, math, .*sudoku"
    ):
        get_task(name)


@pytest.mark.parametrize("settings", [{"train_limit": 0}, {"eval_limit": -1}, {"traces": ""}])
def test_bad_settings(settings):
    with pytest.raises(InputError, match=f"task.{next(iter(settings))}"):
        TaskConfig(**settings)


def test_the_key_is_a_stored_format():
    assert Example("One plus one?", "2", "any trace", "any source").key == "9680e0f3d3a6e42aba63495a771b5454"


@pytest.mark.parametrize(("name", "top"), [("countdown", 1.1), ("sudoku", 1.0)])
def test_generated_splits_are_distinct_and_solvable(name, top):
    task = get_task(name)
    train, held_out = task.generate("train"), task.generate("eval")
    assert held_out == load_examples(TaskConfig(name), "eval")
    assert len({task.identity(example) for example in train + held_out}) == 20_256
    for example in held_out + train[:100]:
        assert sum(task.reward(task.solution(example), example).values()) == pytest.approx(top)


def test_generated_training_data_avoids_a_users_test_file(tmp_path, caplog):
    first, second, *rest = get_task("countdown").generate("train")[:5]
    rows = [{"nums": example.extra[::-1], "target": example.answer} for example in (first, second)]
    config = TaskConfig("countdown", "generated", write_rows(tmp_path / "test.jsonl", rows), train_limit=3)
    examples = load_examples(config, "train")
    assert [example.key for example in examples] == [example.key for example in rest]
    assert all(example.trace.startswith("<reasoning>") for example in examples)
    assert "held out too: 2" in caplog.text


def test_a_training_file_avoids_the_generated_test_set(tmp_path):
    rows = [{"puzzle": get_task("sudoku").generate("eval")[0].prompt}, {"puzzle": "1" + "0" * 15}]
    path = write_rows(tmp_path / "train.jsonl", rows)
    assert [example.prompt for example in load_examples(TaskConfig("sudoku", path), "train")] == [
        rows[1]["puzzle"]
    ]
    with pytest.raises(InputError, match="every training example is also held out"):
        load_examples(TaskConfig("sudoku", path, path), "train")


def test_stored_traces_follow_content_not_position(tmp_path):
    rows = [{"question": f"Twice {n}?", "answer": f"Double it.\n#### {2 * n}"} for n in range(3)]
    examples = get_task("gsm8k").read(write_rows(tmp_path / "a.jsonl", rows))
    records = [encode_record("gsm8k", example.key, f"trace {example.answer}") for example in examples]
    (tmp_path / "traces").write_bytes(records[0] + records[1] + records[2][:-9])
    config = TaskConfig(
        train_data=write_rows(tmp_path / "b.jsonl", rows[::-1]), traces=str(tmp_path / "traces")
    )
    assert [example.trace for example in load_examples(config, "train")] == [None, "trace 2", "trace 0"]


RECORD = encode_record("gsm8k", "other", "trace")


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\r"])
def test_a_record_torn_at_any_byte_costs_only_itself(tmp_path, line_end):
    whole = b"\xef\xbb\xbf" + (RECORD + RECORD.replace(b"other", b"second")).replace(b"\n", line_end)
    for kept in range(len(RECORD) - 1):
        (tmp_path / "traces").write_bytes(whole + RECORD[:kept])
        with open_store(tmp_path / "traces", "gsm8k") as store:
            assert store.traces == {"other": "trace", "second": "trace"}
        assert (tmp_path / "traces").read_bytes() == whole


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (RECORD, "none of its 1 traces"),
        (RECORD.replace(b": 1", b": 2"), "traces:1: field 'version' is 2"),
        (RECORD.replace(b"gsm8k", b"math"), "traces:1: field 'task' is 'math'"),
        (RECORD + RECORD[:20] + b"\n" + RECORD, "traces:2: not a trace record"),
        (b'{"question": "?"}', "traces:1: no field 'version'"),
    ],
)
def test_bad_trace_files(tmp_path, content, message):
    (tmp_path / "traces").write_bytes(content)
    data = write_rows(tmp_path / "a.jsonl", [{"question": "?", "answer": 1}])
    with pytest.raises(InputError, match=message):
        load_examples(TaskConfig(train_data=data, traces=str(tmp_path / "traces")), "train")

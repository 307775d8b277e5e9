"""Files that used to be misread or refused: each gives its right value, or a message."""

import gzip
import json
import pickle

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from canvasanneal.errors import InputError
from canvasanneal.storage import read_saved_text
from canvasanneal.tasks import Example, get_task
from canvasanneal.tasks.config import TaskConfig
from canvasanneal.tasks.data.rows import read_rows
from canvasanneal.tasks.data.trace_file import encode_record, read_traces
from canvasanneal.tasks.loading import build_task
from tests.tasks.fuzzing import seeded


@pytest.fixture
def read(tmp_path):
    def read(name, content, location=None, **settings):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return build_task(TaskConfig("custom", **settings)).read(tmp_path / (location or name))

    return read


def pairs(examples):
    return [(example.prompt, example.answer) for example in examples]


@pytest.mark.parametrize(
    "text",
    [
        "from sympy import *\neq1 = Eq(x + y, 10)",
        "qty\titem\n1\tan apple",
        "Page one\fThe next page",
        "def f():\n\top = 1\nName\ttimes\ttext\na) $5\ne) $6\nnot\nu",
        "    x = 1\n    y = 2",
    ],
)
def test_valid_json_is_read_as_it_is(read, caplog, text):
    task = build_task(TaskConfig("custom", instructions=""))
    for prompt in (text, [{"role": "user", "content": text}]):
        [example] = read("a.jsonl", json.dumps({"prompt": prompt, "answer": 1}))
        assert task.conversation(example) == [{"role": "user", "content": text}]
    assert not caplog.text


def test_an_indented_prompt_keeps_the_key_that_stored_traces_have(read):
    assert (
        read("a.jsonl", json.dumps({"prompt": "  a\n  b", "answer": 1}))[0].key == Example("a\n  b", "1").key
    )


def test_latex_that_is_not_valid_json_is_refused(read):
    with pytest.raises(InputError, match=r"a.jsonl:1: .*two backslashes"):
        read("a.jsonl", r'{"prompt": "?", "answer": "\sqrt{2}"}')


@pytest.mark.parametrize(
    ("name", "text", "answers"),
    [
        ("train.jsonl", ['"007"', "3", '"1.50"'], ["007", "3", "1.50"]),
        ("train.jsonl", ["3", "2.5", "12345678901234567"], ["3", "2.5", "12345678901234567"]),
        ("train.jsonl", ['"2020-01-02"', "3.10", "0.00001"], ["2020-01-02", "3.10", "0.00001"]),
        ("train.csv", "prompt;answer\n?;007\n?;NA\n?;1,5\n", ["007", "NA", "1,5"]),
    ],
)
def test_a_folder_reads_as_its_file_does(read, tmp_path, monkeypatch, name, text, answers):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    if isinstance(text, list):
        text = "".join(f'{{"prompt": "?", "answer": {answer}}}\n' for answer in text)
    examples = read(f"f/{name}", text)
    assert [example.answer for example in examples] == answers
    assert read(f"f/{name}", text, "f") == examples
    assert read(f"f/{name}", text, "f::train[-1:]+train[:1]") == [examples[2], examples[0]]


def test_a_number_keeps_its_digits(read, tmp_path, caplog):
    pi = "3.14159265358979323846"
    assert read("a.jsonl", f'{{"prompt": "?", "answer": [{pi}]}}', checker="json")[0].answer == f"[{pi}]"
    (example,) = read("a.jsonl", f'{{"prompt": "?", "answer": {pi}}}', checker="number", rewards="m:f")
    assert example.answer == pi
    assert type(pickle.loads(pickle.dumps(example)).columns["answer"]) is float

    pq.write_table(pa.table({"prompt": ["?"] * 3, "answer": [300.0, 2.5, 1e-5]}), tmp_path / "a.parquet")
    assert [e.answer for e in get_task("custom").read(tmp_path / "a.parquet")] == ["300", "2.5", "0.00001"]
    assert not caplog.text
    read("a.jsonl", '{"prompt": "?", "answer": 3.0}')
    assert "only the spelling 3.0 counts as right" in caplog.text


@pytest.mark.parametrize(
    "text",
    [
        "question,answer,trace\nWhat is 600+600?,1,200,\n",
        "question,answer,trace\nWhat is 600+600?,1,200,\nWhat is 1+1?,2,\n",
        "question,answer,trace\nWhat is 600+600?,1,200,\nWhat is 600+601?,1,201,\n",
        "question,answer,trace\nWell, why?,No,\nWhy?,Yes,\n",
        "question,answer,\nWhat is 600+600?,1,200\n",
    ],
)
def test_a_cell_that_was_split_is_refused(read, text):
    with pytest.raises(InputError, match=r"a.csv:2: \d cells under \d column names"):
        read("a.csv", text)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.csv", "question,answer\na,1,\nb,2,\n", [("a", "1"), ("b", "2")]),
        ("a.csv", 'question,answer\na,1\n\ufeff"Answer",question\n2,b\n', [("a", "1"), ("b", "2")]),
        ("a.jsonl", '\ufeff{"question": "a", "answer": 1}\n' * 2, [("a", "1")] * 2),
        ("a.tsv", 'question\tanswer\n"Hello" means what?\thi\n', [('"Hello" means what?', "hi")]),
        (
            "a.tsv",
            'question\tanswer\n"To be or not\tHamlet\nWho is 6 ft 2"\tBob\n',
            [('"To be or not', "Hamlet"), ('Who is 6 ft 2"', "Bob")],
        ),
        ("a.tsv", 'question\tanswer\n"Say ""hi"""\t"if x:\n\ty"\n', [('Say "hi"', "if x:\n\ty")]),
        (
            "a.csv",
            "messages,answer\n\"[{'role': 'user', 'content': 'Why?'}]\",1\n",
            [([{"role": "user", "content": "Why?"}], "1")],
        ),
    ],
)
def test_joined_and_quoted_files(read, name, text, expected):
    assert pairs(read(name, text)) == expected


def test_a_decimal_comma_between_tabs_is_in_doubt(read):
    with pytest.raises(InputError, match="reads one way"):
        read("a.tsv", "question\tanswer\n9/8?\t1,125\n", checker="number")


@pytest.mark.parametrize(
    ("trace", "kept"),
    [(missing, None) for missing in ("nan", "N/A", "NULL", float("nan"))]
    + [(f"hm{end}<answer>4</answer>", "<reasoning>\nhm\n</reasoning>") for end in ("</reasoning>", "\n")],
)
def test_missing_traces_and_whole_replies(read, trace, kept):
    assert read("a.jsonl", json.dumps({"prompt": "?", "answer": 4, "trace": trace}))[0].trace == kept


@pytest.mark.parametrize(
    ("encoding", "question"),
    [
        ("cp1252", "What is £3 × 4, in Tom’s café?"),
        ("cp1252", "Wie groß ist die Fläche?"),
        ("cp1252", "¿Cuántos años tiene?"),
        ("cp1250", "Ile jabłek ma Paweł? Sześć."),
        ("cp1251", "Сколько будет два плюс два?"),
        ("cp932", "二たす二はいくつですか"),
        ("utf-16", "二 plus é?"),
    ],
)
def test_windows_encodings_are_read_and_a_guess_is_shown(read, caplog, encoding, question):
    text = f'question,answer\r\n"{question}",4\r\n'
    assert pairs(read("a.csv", text.encode(encoding))) == [(question, "4")]
    assert ("is not UTF-8, so it was read as" in caplog.text) == (encoding != "utf-16")


@seeded(60)
@given(st.text("a ,\n\0\x1b$B~{}+-éÃ£二Ж😀\ufffd\ufeff"))
def test_utf_8_is_never_taken_for_anything_else(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_bytes(f"q,{text}".encode())
    assert read_saved_text(path) == f"q,{text}"


def test_compressed_files(read):
    packed = gzip.compress(b'{"prompt": "a", "answer": 1.50}\n')
    assert pairs(read("a.jsonl.gz", packed * 2)) == [("a", "1.50")] * 2
    assert pairs(read("a.csv.gz", gzip.compress("prompt,answer\né,1".encode("utf-16")))) == [("é", "1")]
    for broken in (packed[:-9], b"plain"):
        with pytest.raises(InputError, match=r"a.jsonl.gz: "):
            read("a.jsonl.gz", broken)


def test_traces_saved_again_as_an_array(tmp_path):
    records = [json.loads(encode_record("math", key, "\frac")) for key in "ab"]
    (tmp_path / "t.json").write_text(json.dumps(records, indent=1), "utf-16")
    assert read_traces(tmp_path / "t.json", "math") == {"a": "rac", "b": "rac"}


def test_deep_nesting_is_refused_where_it_is_read(read):
    with pytest.raises(InputError, match=r"a.jsonl:1: field 'tests'.*100 levels"):
        read("a.jsonl", f'{{"prompt": "?", "tests": {"[" * 600}{"]" * 600}}}', rewards="m:f")


def test_a_gated_data_set_says_how_to_get_in(monkeypatch):
    import datasets

    def refuse(path, *_, **__):  # in the words of datasets.load
        raise datasets.exceptions.DatasetNotFoundError(f"Dataset '{path}' is a gated dataset on the Hub.")

    monkeypatch.setattr(datasets, "load_dataset", refuse)
    with pytest.raises(InputError, match=r"terms at \S+/datasets/owner/name, .*hf auth login"):
        list(read_rows("owner/name::train"))

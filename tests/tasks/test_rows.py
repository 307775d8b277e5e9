import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from canvasanneal.errors import InputError
from canvasanneal.plugins import Given
from canvasanneal.tasks import get_task
from canvasanneal.tasks.config import TaskConfig
from canvasanneal.tasks.data.row import MAX_FIELD_CHARS
from canvasanneal.tasks.data.rows import read_rows
from canvasanneal.tasks.data.text_rows import MAX_ROW_CHARS
from canvasanneal.tasks.loading import build_task
from tests.tasks.fuzzing import seeded

ROWS = [
    {"question": "二 plus\ntwo, or; so?", "answer": "4"},
    {"question": "Ten\u2028hundred?", "answer": "1000"},
]
EXPECTED = [(row["question"], row["answer"]) for row in ROWS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'question,answer\n"二 plus\ntwo, or; so?",4\nTen\u2028hundred?,1000\n'


def read(path, split="train"):
    return [(example.prompt, example.answer) for example in get_task("gsm8k").read(path, split)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", LINES),
        ("a.JSONL", "\ufeff\n" + LINES.replace("\n", "\r\n \r\n")),
        ("a.jsonl", LINES.replace('"4"', "4.0").replace('"1000"', "1000").replace("answer", " Answer")),
        ("a.json", LINES.rstrip()),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.csv", CSV),
        ("a.csv", CSV.replace("1000", "1E+03").replace(",4", ",４")),
        ("a.csv", "\ufeff\r\n" + CSV.replace("\n", "\r\n") + ",\r\n"),
        (
            "a.csv",
            CSV.replace("question,answer", "QUESTION;Answer;").replace('",4', '";4;').replace("?,", "?;"),
        ),
        ("a.csv", CSV.replace("1000", '"1,000"')),
        ("a.csv", "sep=,\n" + CSV),
        ("a.csv", "My sums,\n" + CSV),
        ("a.tsv", CSV.replace("n,a", "n\ta").replace('",4', '"\t4').replace("?,", "?\t")),
    ],
)
def test_files_as_people_save_them(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert read(tmp_path / name) == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES + '\n{"question": "x"', r"a.jsonl:4: this row is not valid JSON"),
        (
            "a.jsonl",
            LINES + '{"question": "x"}',
            r"a.jsonl:3: no field 'answer'; the fields are named 'question'",
        ),
        ("a.jsonl", '{"question": " ", "answer": 1}', r"a.jsonl:1: field 'question'.* is empty"),
        ("a.jsonl", '{"question": [1], "answer": 1}', r"a.jsonl:1: field 'question' is \[1\]; expected text"),
        ("a.jsonl", '{"question": "x", "answer": "1,5"}', r"a.jsonl:1: field 'answer' is '1,5'"),
        ("a.jsonl", '{"question": "x", "answer": NaN}', r"a.jsonl:1: field 'answer' is nan"),
        ("a.jsonl", '{"question": "\\ud83d", "answer": 1}', r"a.jsonl:1: field 'question'.*Unicode"),
        ("a.jsonl", '{"answer": 2, "Answer": 1}', "a.jsonl:1: two fields have the same name"),
        ("a.jsonl", LINES + "7", "a.jsonl:3: expected an object"),
        ("a.jsonl", '{"a":' * 100_000, "a.jsonl:1: this row is not valid JSON"),
        ("a.jsonl", "\n", "holds no examples"),
        ("a.jsonl", json.dumps(ROWS).encode("utf-16-le"), "a.jsonl: "),
        ("a.jsonl", json.dumps({"question": "x" * (MAX_FIELD_CHARS + 1), "answer": 1}), "at most 1,000,000"),
        ("a.jsonl", json.dumps({"other": "x" * MAX_ROW_CHARS}), "a.jsonl:1: a row may have 20,000,000"),
        ("a.json", json.dumps(ROWS)[:-1], "cut short"),
        ("a.json", json.dumps([*ROWS, {}], indent=1), "a.json:10: no field"),
        ("a.csv", CSV + "one, two,3\n", "a.csv:5: 3 cells under 2 column names"),
        ("a.csv", CSV + '"open,3\nb,4\n', "a.csv:5: not valid CSV"),
        ("a.csv", "answer,Answer\n1,2\n", "a.csv:1: two columns have the same name"),
        ("a.csv", "question;answer\nx;1,234\n", "a.csv:2: field 'answer' is '1,234'.*reads one way"),
        ("a.csv", "question;answer\nx;1.200\n", "a.csv:2: field 'answer' is '1.200'.*reads one way"),
        ("a.csv", "question,answer\nx,1.23457E+11\n", "a.csv:2: .*every digit"),
        ("a.csv", "My sums,\nask,say\n", r"a.csv:2: .*named 'my sums' \(by the file's first line"),
        ("a.parquet", "PAR1", "not a readable Parquet file"),
        ("a.xlsx", "", "not a readable workbook"),
        ("a.xls", "", "unknown kind of file"),
        ("a.csv", b"PK\3\4\x14\0", "a.csv is a workbook"),
        ("a.jsonl", None, "a.jsonl: No such file"),
        ("a.parquet", None, "a.parquet: No such file"),
        ("folder", None, "no such file or folder"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_files_are_named_with_line_and_cause(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(InputError, match=message) as caught:
        read(tmp_path / name)
    assert "\n" not in str(caught.value) and len(str(caught.value)) < 500


def test_parquet(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == EXPECTED


@pytest.fixture(params=["file", "data set"])
def stored(request, tmp_path):
    """Stores columns in a Parquet file, or in a data set that is passed from Python."""
    from datasets import Dataset

    def store(**columns):
        if request.param == "data set":
            return Given("<train_data>", Dataset(pa.table(columns)))
        pq.write_table(pa.table(columns), tmp_path / "a.parquet")
        return tmp_path / "a.parquet"

    return store


@pytest.mark.parametrize("kind", [pa.float32(), pa.float64(), pa.decimal128(9, 5)], ids=str)
def test_a_tables_numbers_read_as_they_were_typed(stored, kind):
    typed = ["0.1", "1234.56", "0.00001"]
    table = stored(question=typed, answer=pa.array(typed).cast(kind))
    assert read(table) == list(zip(typed, typed, strict=True))
    assert get_task("math").read(table)[2].answer == "0.00001"


def test_keys_that_a_table_adds_to_objects_are_not_taken_for_gold(stored):
    calls = [[{"name": "f", "arguments": {key: 1}}] for key in "aab"]
    tasks = (
        get_task("xlam"),
        build_task(TaskConfig("custom", prompt_column="query", answer_column="answers", checker="json")),
    )

    def table(answers):
        return stored(query=["?"] * len(answers), tools=["[{}]"] * len(answers), answers=answers)

    for task in tasks:
        with pytest.raises(InputError, match=r":1: field 'answers'.*JSON as text"):
            task.read(table(calls))
        assert task.read(table(calls[:2])) == task.read(table(list(map(json.dumps, calls))))[:2]


@pytest.fixture
def data_set(tmp_path, monkeypatch):
    """A folder laid out like a hub repository, with two configs."""
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    folder, card = tmp_path / "sums", "---\nconfigs:\n"
    for config, rows in {"main": ROWS, "other": ROWS[::-1]}.items():
        (folder / config).mkdir(parents=True)
        card += f"- config_name: {config}\n  data_dir: {config}\n"
        for split, row in zip(("train", "test"), rows, strict=True):
            pq.write_table(pa.Table.from_pylist([row]), folder / config / f"{split}.parquet")
    (folder / "README.md").write_text(card + "---\n")
    return folder


def test_data_sets_by_config_and_split(data_set, monkeypatch):
    assert read(f"{data_set}:main") == EXPECTED[:1]
    assert read(f"{data_set}:main", "eval") == EXPECTED[1:]
    assert read(f"{data_set}:other+main:test") == EXPECTED
    with pytest.raises(InputError, match=r"cannot load this data set.*valid"):
        read(f"{data_set}:main:valid")
    with pytest.raises(InputError, match="cannot load this data set"):
        read(data_set)
    monkeypatch.setattr(type(get_task("gsm8k")), "hub", {"train": f"{data_set}:other:train"})
    assert read(data_set) == EXPECTED[1:]  # the task knows the config of its own data set
    assert get_task("gsm8k").load("train")[0].source == f"{data_set}/other/train.parquet:1"


def test_data_sets_keep_their_values(data_set):
    """The library guesses a CSV's types, and stores mixed values as JSON text."""
    import datasets

    def fields(location):
        return [row.fields for row in read_rows(location)]

    chat = [{"role": "user", "content": "?"}]
    mixed = [{"prompt": chat, "answer": "x"}, {"prompt": [{**chat[0], "name": "n"}], "answer": "y"}]
    files = {"codes/train.csv": "answer\n007\nNA\n", "mixed/train.jsonl": "\n".join(map(json.dumps, mixed))}
    for name, text in files.items():
        (data_set / name).parent.mkdir()
        (data_set / name).write_text(text)
    assert fields(data_set / "codes") == [{"answer": "007"}, {"answer": "NA"}]
    assert fields(f"{data_set}/codes::train[1:]") == [{"answer": "NA"}]

    loaded = datasets.load_dataset(str(data_set / "mixed"), split="train")
    loaded.to_parquet(data_set / "mixed.parquet")
    loaded.save_to_disk(data_set / "saved")
    for name in ("mixed", "mixed.parquet", "saved"):
        assert fields(data_set / name) == list(loaded)
        assert fields(data_set / name)[1] == mixed[1]


FIELDS = ["question", "problem", "answer", "solution", "trace", "nums", "target", "puzzle"]
SCALARS = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("0123,.#- \\boxed{}٣²", max_size=18)
)


@seeded(150)
@given(
    st.sampled_from(["gsm8k", "math", "countdown", "sudoku"]),
    st.sampled_from(["a.json", "a.csv"]),
    st.text('{}[]",;:\n\r\0 answer1')
    | st.fixed_dictionaries(dict.fromkeys(FIELDS, SCALARS | st.lists(SCALARS, max_size=3))).map(json.dumps),
)
def test_any_file_gives_examples_or_a_message(tmp_path_factory, task, name, text):
    path = tmp_path_factory.getbasetemp() / name
    path.write_text(text, encoding="utf-8")
    try:
        assert all(example.prompt and example.key for example in get_task(task).read(path))
    except InputError as error:
        assert str(error).startswith(str(path))

"""Data as people have it: folders, workbooks, other trainers' layouts, and what spreadsheets do to a file."""

import datetime
import json

import datasets
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from canvasanneal.errors import InputError
from canvasanneal.tasks.config import TaskConfig
from canvasanneal.tasks.loading import build_task, load_examples


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def task(name="custom", **settings):
    return build_task(TaskConfig(name, **settings))


def read(file, text, **settings):
    with open(file, "w", encoding="utf-8") as opened:  # noqa: PTH123
        opened.write(text if isinstance(text, str) else json.dumps(text))
    return task(**settings).read(file)


def pairs(examples):
    return [(example.prompt, example.answer) for example in examples]


def folder(root, *names):
    """Each file has one row, whose prompt is the file's name."""
    for name in names:
        (path := root / "f" / name).parent.mkdir(exist_ok=True, parents=True)
        row = {"prompt": name, "answer": "1"}
        path.write_text(f"prompt,answer\n{name},1" if name.endswith("csv") else json.dumps(row))
    return "f"


def prompts(examples):
    return [example.prompt for example in examples]


def test_every_file_of_a_folder_is_read(tmp_path):
    names = ["a.jsonl", "b.jsonl", "c.JSONL", "d.csv", "more/e.json"]
    assert prompts(task().read(folder(tmp_path, *names, ".hidden.json", "README.md"))) == names


@pytest.mark.parametrize(
    "names",
    [
        ["algebra.jsonl", "train_problems.jsonl"],
        ["extra.csv", "train.jsonl"],
        ["old.xls", "a.jsonl"],
        ["b.txt", "a.csv"],
    ],
    ids=str,
)
def test_a_file_that_would_be_left_out_is_named(tmp_path, names):
    with pytest.raises(InputError, match=f"^f/{names[0]} (would not|cannot) be read"):
        task().read(folder(tmp_path, *names))


@pytest.mark.parametrize("held_out", ["test.csv", "validation.jsonl", "test/a.jsonl"])
def test_a_folders_own_split_is_held_out(tmp_path, held_out):
    train = "train/a.jsonl" if "/" in held_out else "train.jsonl"
    config = TaskConfig("custom", folder(tmp_path, train, held_out))
    assert [prompts(load_examples(config, split)) for split in ("train", "eval")] == [[train], [held_out]]


def test_a_saved_data_set_keeps_its_splits():
    easy, hard = ([{"prompt": f"{name}{n}", "answer": "1", name: n} for n in range(2)] for name in "eh")
    splits = {"easy": datasets.Dataset.from_list(easy), "hard": datasets.Dataset.from_list(hard)}
    datasets.DatasetDict(splits).save_to_disk("saved")
    assert prompts(task().read("saved::hard")) == ["h0", "h1"]
    assert prompts(task().read("saved::hard[:1]+easy")) == ["h0", "e0", "e1"]
    for location in ("saved", "saved::train"):
        with pytest.raises(InputError, match="easy, hard"):
            task().read(location)


def workbook(*rows, formats=()):
    book = openpyxl.Workbook()
    for row in (["Question", "Answer"], *rows):
        book.active.append(row)
    for cell, form in formats:
        book.active[cell].number_format = form
    for row in (["answer", "question"], [1, "next"]):
        (book["More"] if "More" in book else book.create_sheet("More")).append(row)
    book.save("a.xlsx")
    return task().read("a.xlsx")


def test_a_workbook_reads_as_it_is_shown():
    rows = [["a", 4.0], ["b", 0.1 + 0.2], [], ["c", "007"], ["d", 7], ["e", 0.5], ["Total", 11.8]]
    found = workbook(*rows, formats=[("B6", "000"), ("B7", "0%")])
    assert workbook(["a", 50], formats=[("B2", '0"%"')])[0].answer == "50%"
    assert pairs(found) == [("a", "4"), ("b", "0.3"), ("c", "007"), ("d", "007"), ("e", "50%"), ("next", "1")]


@pytest.mark.parametrize(
    "cell", ["#DIV/0!", "=1+1", datetime.date(2020, 1, 2), 12345678901234567890], ids=str
)
def test_a_workbooks_cell_in_doubt_is_named(cell):
    with pytest.raises(InputError, match=r"a.xlsx:Sheet:2: field 'answer'"):
        workbook(["a", cell])


LOST = [
    "#N/A",
    "#DIV/0!",
    "#REF!",
    "#NAME?",
    "#WERT!",
    "#¿NOMBRE?",
    "#Н/Д",
    "Err:502",
    "NaN",
    "NULL",
    "1.23457E+11",
    "1.2346E+11",
]
COMMAS = ["2,5", "0,125", "-1.234,5", "2,50 €", "1,5E-05", "2,5 km/h", "x=2,5"]


@pytest.mark.parametrize(
    "settings", [{}, {"checker": "number"}, {"checker": "math"}, {"name": "math"}], ids=str
)
def test_a_spreadsheets_accident_never_becomes_a_gold(settings):
    for delimiter in ";,\t":
        for cell in LOST + [*COMMAS, "None"] * bool(settings):
            with pytest.raises(InputError, match=r"a.csv:2: field 'answer'"):
                read("a.csv", f'question{delimiter}answer\nb{delimiter}"{cell}"', **settings)


def test_an_error_value_is_no_prompt_and_no_trace():
    assert read("a.csv", "question,answer,trace\na,1,#VALUE!")[0].trace is None
    with pytest.raises(InputError, match=r"field 'question'.*spreadsheet's error"):
        read("a.csv", "question,answer\n#NAME?,1")


@pytest.mark.parametrize(
    "rest",
    [
        "question,answer\nb?,2",
        "answer,question\n2,b?",
        "prompt,answer\nb?,2",
        "question,answer,trace,level\nb?,2,Think.,3",
        "b?,2\nTotal,3.625",
        "b?,2\nSumme,3",
        "b?,2\nTotal (2 rows),3",
    ],
)
def test_a_second_header_and_a_row_of_totals_are_not_problems(rest):
    assert pairs(read("a.csv", f"question,answer,trace\na?,1,Hm.\n{rest}")) == [("a?", "1"), ("b?", "2")]


def test_choices_are_no_header_and_a_second_header_of_other_names_is_no_problem():
    assert len(read("a.csv", "question,A,B,C,D,answer\nWhich blood type,A,B,AB,O,C")) == 1
    for header in ("question,gold", "input,output"):
        with pytest.raises(InputError, match=r"a.csv:4: no field"):
            read("a.csv", f"question,answer\na?,1\n{header}\nb?,2")


def test_a_word_whose_number_is_the_sum_of_other_words_is_a_problem():
    assert len(read("a.csv", "question,answer\none,1\ntwo,2\nthree,3")) == 3


@pytest.mark.parametrize("row", ["What is 600+600?,1,200", "If x is 3, what is 2x?,6", "Well, why?,No"])
def test_a_comma_that_would_fill_the_optional_cell_is_refused(row):
    with pytest.raises(InputError, match=r"a.csv:2: .*quotes"):
        read("a.csv", f"question,answer,trace\n{row}")


def test_a_repeated_key_is_refused_and_joined_arrays_are_read():
    with pytest.raises(InputError, match=r"a.jsonl:1: .*'prompt' is given twice"):
        read("a.jsonl", '{"prompt":"a","answer":"1","prompt":"b","answer":"2"}')
    assert len(read("a.json", '[{"prompt": "a", "answer": 1}]\n' * 2)) == 2


@pytest.mark.parametrize("kind", [pa.float32(), pa.float16()], ids=str)
def test_a_narrow_number_inside_an_object_reads_as_typed(kind):
    golds = pa.StructArray.from_arrays([pa.array([0.1]).cast(kind)], ["g"])
    pq.write_table(pa.table({"prompt": ["?"], "rm": golds}), "a.parquet")
    assert task(answer_column="rm.g").read("a.parquet")[0].answer == "0.1"


def turns(*texts):
    return [{"role": role, "content": text} for role, text in (each.split(": ") for each in texts)]


@pytest.mark.parametrize("settings", [{}, {"prompt_column": "instruction"}])
def test_alpaca(settings):
    rows = [
        {"instruction": "Reword this", "input": "It rains", "output": "Rain falls"},
        {
            "instruction": "And now?",
            "input": "",
            "output": "Sun",
            "system": "Be brief",
            "history": [["Hi", "Ho"]],
        },
    ]
    assert pairs(read("a.json", rows, **settings)) == [
        (turns("user: Reword this\n\nIt rains"), "Rain falls"),
        (turns("system: Be brief", "user: Hi", "assistant: Ho", "user: And now?"), "Sun"),
    ]
    assert read("a.json", rows[:1], answer_column="output", **settings)[0].prompt == "Reword this\n\nIt rains"


def test_a_prompt_in_several_columns():
    row = [{"Body": "Al has 2.", "Question": "How many?", "Answer": 2, "Hint": "Count."}]
    assert read("a.json", row)[0].prompt == "Al has 2.\n\nHow many?"
    assert read("a.json", row, prompt_column="Hint+Body")[0].prompt == "Count.\n\nAl has 2."


def test_sharegpt_and_its_successor_read_as_messages():
    call = {"name": "add", "arguments": {"a": 1}}
    said = {"human": "Add", "function_call": json.dumps(call), "observation": "2", "gpt": "It is 2"}
    shared = [{"from": speaker, "value": value} for speaker, value in said.items()]
    roles, kinds = ("user", "assistant", "tool", "assistant"), ("text", "tool_call", "text", "text")
    parts = [
        {"role": role, "content": [{"type": kind, "value": value}]}
        for role, kind, value in zip(roles, kinds, said.values(), strict=True)
    ]
    calling = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]}
    expected = [([*turns("user: Add"), calling, *turns("tool: 2")], "It is 2")]
    assert pairs(read("a.json", [{"conversations": shared}])) == expected
    assert pairs(read("a.json", [{"messages": parts}])) == expected


@pytest.mark.parametrize(
    ("name", "value"), [("image", "figures/1.PNG"), ("Images", [{"bytes": b"\x89PNG", "path": None}])]
)
def test_a_column_of_images_is_refused_unless_the_text_is_asked_for(name, value):
    row = {"problem": "How many sides?", "answer": "3"}
    pq.write_table(pa.Table.from_pylist([row | {name: None}, row | {name: value}]), "shapes.parquet")
    with pytest.raises(InputError, match=rf"parquet:2: field '{name.lower()}' holds an image.*prompt_column"):
        task().read("shapes.parquet")
    assert len(task(prompt_column="problem").read("shapes.parquet")) == 2
    assert pairs(read("a.json", [row | {"image": "python:3.11-slim", "images": []}])) == [tuple(row.values())]

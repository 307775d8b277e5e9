import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from canvasanneal.errors import InputError
from canvasanneal.tasks.config import TaskConfig
from canvasanneal.tasks.data.row import MAX_FIELD_CHARS, DataRow
from canvasanneal.tasks.loading import build_task, load_examples
from tests.tasks.fuzzing import seeded

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Agent?"}]


def custom(**settings):
    return build_task(TaskConfig("custom", **settings))


def example_of(task, **fields):
    return task.parse(DataRow({"prompt": "?", **fields}, "here"))


def write(path, rows):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        with path.open("w", encoding="utf-8-sig", newline="") as file:
            writer = csv.DictWriter(file, rows[0], delimiter=";")
            writer.writeheader()
            for row in rows:
                writer.writerow({k: json.dumps(v) if isinstance(v, list) else v for k, v in row.items()})
    else:
        path.write_text(json.dumps(rows) if path.suffix == ".json" else "\n".join(map(json.dumps, rows)))
    return str(path)


@pytest.mark.parametrize("prompt", ["Агент?\n</s>", CHAT], ids=["text", "chat"])
@pytest.mark.parametrize("kind", ["jsonl", "json", "csv", "parquet"])
def test_named_columns_read_alike_from_every_kind_of_file(tmp_path, kind, prompt):
    rows = [{"Ask": prompt, "Code": "007", "Why": "Bond."}, {"Ask": prompt, "Code": "8", "Why": None}]
    task = custom(prompt_column="ask", answer_column="CODE", trace_column="Why")
    found = [(e.prompt, e.answer, e.trace) for e in task.read(write(tmp_path / f"a.{kind}", rows))]
    assert found == [(prompt, "007", "<reasoning>\nBond.\n</reasoning>"), (prompt, "8", None)]


def test_roles_are_read_whatever_their_case_and_spaces():
    assert example_of(custom(), prompt=[{**CHAT[1], "role": " User"}], answer=1).prompt == CHAT[1:]


def test_instructions_go_before_the_last_user_turn_and_only_where_asked():
    task = custom(instructions="Answer: in digits.")
    example = example_of(task, prompt=CHAT, answer=7)
    assert task.messages(example) == [CHAT[0], {"role": "user", "content": "Answer: in digits.\n\nAgent?"}]
    assert task.teacher_prompt(example) == "System: Be brief.\n\nUser: Agent?"
    assert custom(rewards="m:f").messages(example) == CHAT
    assert "<think>\n...\n</think>\n<answer>" in custom(trace_tag="think").messages(example)[1]["content"]


@pytest.mark.parametrize(
    ("checker", "gold", "right", "wrong"),
    [
        ("exact", "São  Paulo", ["Sa\u0303o Paulo", r"\boxed{São Paulo}"], ["são paulo", "São Paulo?", ""]),
        ("exact", "007", ["007"], ["7"]),
        ("exact", True, ["true"], ["1"]),
        ("exact", "<s>old</s> <|endoftext|>", ["<s>old</s> <|endoftext|>"], ["<s>old"]),
        ("number", "Six.\n#### 1,200", ["$1200.00", "600 * 2 = 1200", "١٢٠٠"], ["7 or 1200", "-1200"]),
        ("number", 0.75, ["3/4", ".75 m^2", r"\boxed{\frac{3}{4}}"], ["0.7500001", "75"]),
        ("number", "-2/6", ["-1/3"], ["-0.333"]),
        ("number", 1e-7, ["0.0000001"], ["0"]),
        ("math", r"So $\boxed{\frac12}$.", ["0.5", r"\boxed{2^{-1}}"], ["2", r"\boxed{9^{9^{9^{9}}}}"]),
        (
            "json",
            {"a": [1, True], "b": "é"},
            ['{"b": "\\u00e9", "a": [1.0, true]}', '```json\n{"a":[1,true],"b":"é"}\n```'],
            ['{"a": [1, 1], "b": "é"}', '{"a": [true, 1], "b": "é"}', "{'a': 1}", "[" * 100_000],
        ),
        ("json", "[0.1, 1e400]", ["[0.10, 10e399]"], ["[0.1, 1e401]", "[0.1, Infinity]"]),
    ],
)
def test_checkers(checker, gold, right, wrong):
    task = custom(checker=checker)
    example = example_of(task, answer=gold)
    assert task.reward(task.solution(example), example) == {"correct": 1.0, "format": 0.1}
    for answer in right + wrong:
        for reply in (f"<answer>\n{answer}\n</answer>", f"<reasoning>3</reasoning> {answer}", answer):
            assert task.reward(reply, example) == {"correct": float(answer in right), "format": 0.0}, reply


def test_the_teachers_reasoning_is_never_taken_for_the_answer():
    task = custom(checker="number", trace_tag="think", answer_tag=None)
    example = example_of(task, answer=4, trace="<think>2 + 2 = 4</think>It is 4.")
    assert task.solution(example) == "<think>\n2 + 2 = 4\n</think>\n4"
    assert task.reward(task.solution(example), example) == {"correct": 1.0, "format": 0.1}
    assert not task.is_correct(example.trace, example) and not task.is_correct("<think>2 + 2 = 4", example)
    assert task.leaks(example.trace, example) and not task.leaks("It is not 4.5 or 44.", example)


@pytest.mark.parametrize(
    ("settings", "row", "message"),
    [
        (
            {},
            {"q": "?", "answer": 1},
            "a.jsonl:2: no field 'prompt' or .* named 'q', 'answer'.*prompt_column",
        ),
        ({}, {"prompt": "?"}, "a.jsonl:2: no field 'answer'.*task.answer_column"),
        ({}, {"prompt": "", "question": "?", "answer": 1}, "a.jsonl:2: field 'prompt' is empty"),
        ({}, {"prompt": "?", "answer": [1]}, "a.jsonl:2: .*task.checker to json"),
        ({}, {"prompt": "?", "answer": "a</answer>"}, "a.jsonl:2: .*own tags"),
        ({}, {"prompt": CHAT, "answer": 1}, "a.jsonl:2: prompts must be all text or all messages"),
        ({}, {"prompt": CHAT[:1], "answer": 1}, "a.jsonl:2: .*end with the user's"),
        ({}, {"prompt": [{"who": "human", "value": "?"}], "answer": 1}, "a.jsonl:2: .*list of messages"),
        ({}, {"prompt": repr(CHAT), "answer": 1}, "a.jsonl:2: .*JSON list of messages"),
        ({}, {"prompt": [{"role": "user", "content": "\ud83d"}], "answer": 1}, "a.jsonl:2: .*Unicode"),
        ({}, {"prompt": [{**CHAT[1], "content": "x" * MAX_FIELD_CHARS}] * 2}, "a.jsonl:2: .*at most"),
        ({}, {"prompt": "?", "answer": ["x" * MAX_FIELD_CHARS]}, "a.jsonl:2: field 'answer'"),
        ({}, {"prompt": "?", "answer": float("nan")}, "a.jsonl:2: field 'answer' is nan"),
        ({"trace_column": "why"}, {}, "a.jsonl:1: no field 'why'"),
        ({"checker": "number"}, {"prompt": "?", "answer": "0,125"}, "a.jsonl:2: field 'answer' is '0,125'"),
        ({"checker": "json"}, {"prompt": "?", "answer": "NaN"}, "a.jsonl:2: .*a JSON value"),
        ({"checker": "math"}, {"prompt": "?", "answer": r"\boxed{}"}, "a.jsonl:2: .*a final answer"),
    ],
    ids=range(17),
)
def test_bad_rows_are_named(tmp_path, settings, row, message):
    with pytest.raises(InputError, match=message):
        custom(**settings).read(write(tmp_path / "a.jsonl", [{"prompt": "?", "answer": 1}, row]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "gsm8k", "prompt_column": "q"}, "set task.name to custom"),
        ({"trace_tag": "<think>"}, "bare name"),
        ({"rewards": ["m:f"], "reward_weights": [1, 2]}, "each of the 1 task.rewards"),
        ({"reward_timeout": 0}, "task.reward_timeout"),
        ({}, "needs your problems as task.train_data"),
        ({"name": "json:loads"}, "not a subclass of Task"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(InputError, match=message):
        load_examples(TaskConfig(**{"name": "custom", **settings}), "train")


def test_a_task_class_by_import_path(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)  # restores sys.path afterwards
    (tmp_path / "doubling_task.py").write_text(
        "import canvasanneal as ca\n"
        "class Doubling(ca.Task):\n"
        "    name = 'doubling'\n"
        "    def generate(self, split): return [ca.Example(len(split), 2 * len(split))]\n"
        "    def reward(self, text, example): return {'correct': self.is_correct(text, example)}\n"
        "    def is_correct(self, text, example): return text == str(example.answer)\n"
    )
    config = TaskConfig(f"{tmp_path}/doubling_task.py:Doubling")
    assert [example.answer for example in load_examples(config, "train")] == [10]


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text('01,./-e"[]{}\\ <>`', max_size=8),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["role", "content"]), inner),
    max_leaves=4,
)


@seeded(150)
@given(st.sampled_from(["exact", "number", "math", "json"]), st.just("?") | VALUES, VALUES)
def test_a_row_is_refused_or_its_gold_reply_is_right(checker, prompt, answer):
    task = custom(checker=checker)
    try:
        example = example_of(task, prompt=prompt, answer=answer)
    except InputError as error:
        assert str(error).startswith("here: ")
    else:
        assert task.is_correct(task.solution(example), example)

import json
import random

import pytest

from canvasanneal.errors import InputError
from canvasanneal.tasks import get_task
from canvasanneal.tasks.answers.bfcl_checker import check_calls
from canvasanneal.tasks.answers.tool_calls import ToolCall, render_calls
from tests.tasks.bfcl_answers import accepted_calls

task = get_task("bfcl")


def function(kind="integer", required=()):
    kind, _, items = kind.partition(" of ")
    properties = {"x": {"type": kind} | ({"items": {"type": items}} if items else {})}
    return {"name": "f", "parameters": {"properties": properties, "required": list(required)}}


@pytest.mark.parametrize(
    ("language", "kind", "options", "passing", "failing"),
    [
        ("python", "integer", [1, 2], [1, 2], [3, 1.0, True, "1"]),
        ("python", "float", [2.0], [2, 2.0], ["2", 10**400]),
        ("python", "boolean", ["", True], [True], [False, 1, "true"]),
        ("python", "string", ["New York, NY"], ["new-york ny"], ["New York", None]),
        ("python", "array of float", [[1.0, 2.0]], [[1.0, 2.0]], [[1, 2], [2.0, 1.0], [1.0], "[1.0, 2.0]"]),
        ("python", "array of string", [["A b"]], [["a_b"]], [["a"], [["a b"]]]),
        ("python", "array of float", ["data['x']"], ["data['x']"], ["DATA['x']", [1.0]]),
        (
            "python",
            "dict",
            [{"a": ["B c"], "o": ["", 1]}],
            [{"a": "bc"}],
            [{}, {"a": "bc", "o": 2}, {"a": "bc", "z": 1}],
        ),
        (
            "python",
            "array of dict",
            [[{"a": [1]}, {"a": [2]}]],
            [[{"a": 1}, {"a": 2}]],
            [[{"a": 2}, {"a": 1}], [1, 2]],
        ),
        ("java", "long", [5], ["5L"], [5, "5", "9" * 5000 + "L"]),
        ("java", "float", [1.5], ["1.5f", "15e-1F"], ["1.5"]),
        ("java", "boolean", [True], ["true"], [True, "True"]),
        ("java", "Array of integer", [[1, 2]], ["new int[] {1, 2,}"], ["[1, 2]", [1, 2]]),
        (
            "java",
            "ArrayList of String",
            [["a", "b"]],
            ['new ArrayList<>(Arrays.asList("a", "b"))', 'new ArrayList<String>() {{ add("a"); add("b"); }}'],
            ["new ArrayList<>()", 'List.of("a", "b")'],
        ),
        (
            "java",
            "HashMap",
            [{"k": [7]}],
            ['new HashMap<>() {{ put("k", 7L); }}'],
            ["new HashMap<>()", '{"k": 7}'],
        ),
        ("javascript", "String", ["a"], ["a", "'a'", '"a"'], ["'a\""]),
        ("javascript", "Bigint", [5], ["5n"], ["5"]),
        (
            "javascript",
            "array of float",
            [[1.0, 2.5]],
            ["[1, 2.5]", "new Array(1.0, 2.5)"],
            ["[1]", "[1, 2.5"],
        ),
        (
            "javascript",
            "array of array",
            [[[1], [2, 3]]],
            ["[[1],\n[2, 3]]"],
            ["[[1, 2], [3]]", "[" + "[1]," * 200],
        ),
        (
            "javascript",
            "dict",
            [{"a": [[1, 2]], "b": [True]}],
            ["{a: [1, 2], 'b': true}"],
            ["{a: [1, 2]}", "{}"],
        ),
    ],
)
def test_values(language, kind, options, passing, failing):
    for value in passing + failing:
        verdict = check_calls(
            [ToolCall("f", {"x": value})], [function(kind)], [{"f": {"x": options}}], language
        )
        assert verdict == any(value is good for good in passing), value


@pytest.mark.parametrize(
    ("calls", "required", "verdict"),
    [
        ([("f", {}), ("f", {"x": 1})], [], True),
        ([("f", {}), ("f", {"x": 1})], ["x"], False),
        ([("f", {"x": 1}), ("f", {"x": 2, "y": 0})], [], False),
        ([("f", {"x": 1}), ("g", {"x": 2})], [], False),
        ([("f", {"x": 1}), ("f", {"x": 1})], [], False),
        ([("f", {}), ("f", {})], [], False),
        ([("f", {"x": 1})], [], False),
        ([("f", {"x": 1}), ("f", {}), ("f", {})], [], False),
    ],
)
def test_calls(calls, required, verdict):
    accepted = [{"f": {"x": [1]}}, {"f": {"x": ["", 2]}}]
    assert (
        check_calls([ToolCall(*call) for call in calls], [function(required=required)], accepted, "python")
        is verdict
    )


def write_data(folder, answer=None, **changes):
    question = {
        "id": "simple_java_0",
        "question": [[{"role": "user", "content": "Go."}]],
        "function": [function()],
    }
    (folder / "possible_answer").mkdir()
    (folder / "BFCL_v4_simple_java.json").write_text(json.dumps(question | changes))
    answer = {"id": "simple_java_0", "ground_truth": answer or [{"f": {"x": [1]}}]}
    (folder / "possible_answer/BFCL_v4_simple_java.json").write_text(json.dumps(answer))
    return folder


def test_a_java_question_asks_for_source_text_and_exports_its_calls(tmp_path):
    [example] = task.read(write_data(tmp_path))
    assert '{"type": "string", "java_type": "integer"}' in example.prompt
    text = '<think>.</think><tool_call>[{"name": "f", "arguments": {"x": "1"}}]</tool_call>'
    assert (task.category(example), task.reward(text, example)) == ("simple_java", {"correct": 1.0})
    assert not task.is_correct(text + "<tool_call>", example)
    task.export(tmp_path, [example], [text])
    [path] = tmp_path.glob("bfcl/*/non_live/BFCL_v4_simple_java_result.json")
    result = '<tool_call>\n{"name": "f", "arguments": {"x": "1"}}\n</tool_call>'
    assert json.loads(path.read_text()) == {"id": "simple_java_0", "result": result}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"id": "live_simple_0"}, "field 'id'"),
        ({"id": "simple_java_1"}, "possible_answer/ has no row"),
        ({"question": "Go."}, "field 'question'"),
        ({"function": [function("Array")]}, "field 'function'"),
        ({"answer": [{"g": {}}]}, "field 'ground_truth'"),
    ],
)
def test_a_bad_row_is_named(tmp_path, changes, message):
    with pytest.raises(InputError, match=f"java.json:1: {message}"):
        task.read(write_data(tmp_path, **changes))


def test_an_empty_folder_says_where_the_data_is(tmp_path):
    with pytest.raises(InputError, match="bfcl-eval"):
        task.read(tmp_path)


def test_real_questions_pass_with_an_accepted_answer(shared):
    rng, examples = random.Random(0), task.read(shared / "data/bfcl")
    never = [
        example.extra["id"]
        for example in examples
        if not any(task.is_correct(render_calls(accepted_calls(example, rng)), example) for _ in range(20))
    ]
    assert len(examples) == 1150
    # The official scorer passes nothing for these: it reads their mixed lists, or one map's text, wrongly.
    assert never == ["simple_java_36", "simple_java_64", "simple_java_65"]

"""Expected values follow GRPOTrainer._calculate_rewards of TRL 1.20."""

import asyncio
import functools
import signal
import threading

import numpy as np
import pytest

from canvasanneal.errors import InputError
from canvasanneal.plugins import Given
from canvasanneal.tasks import Example
from canvasanneal.tasks.config import TaskConfig
from canvasanneal.tasks.loading import build_task
from canvasanneal.tasks.rewards.functions import Completion, TrainerState
from canvasanneal.tasks.rewards.grading import Grade, Grader, logged_means

ROWS = [{"prompt": "One?", "answer": 1, "Kind": "odd"}, {"prompt": "Two?", "answer": 2}]


def task_with(*functions, **settings):
    rewards = [path if isinstance(path, str) else Given("<function>", path) for path in functions]
    return build_task(TaskConfig(**{"name": "custom", "rewards": rewards, **settings}))


def scores(*functions, rows=ROWS, texts="1221", **settings):
    """Two completions for each row."""
    task = task_with(*functions, **settings)
    examples = [example for example in task.read(Given("<rows>", rows)) for _ in range(2)]
    with Grader(task) as grader:
        return grader.submit(list(texts), examples, [[7, 0]] * len(texts), TrainerState(3, 9)).result()


def arguments(**settings):
    calls = []
    scores(lambda **given: calls.append(given) or [0] * 4, **settings)
    (call,) = calls
    return call


def test_one_call_has_the_whole_batch_and_every_column_by_keyword():
    call = arguments()
    assert callable(call.pop("log_metric")) and callable(call.pop("log_extra"))
    assert call == {
        "prompts": ["One?", "One?", "Two?", "Two?"],
        "completions": ["1", "2", "2", "1"],
        "completion_ids": [[7, 0]] * 4,
        "answer": [1, 1, 2, 2],
        "Kind": ["odd", "odd", None, None],
        "kind": ["odd", "odd", None, None],
        "trainer_state": TrainerState(global_step=3, max_steps=9),
    }


def test_a_column_that_this_batch_lacks_is_still_there():
    assert arguments(rows=ROWS[::-1])["Kind"][:2] == [None, None]
    task = task_with(lambda kind: [kind == [None]])
    with Grader(task) as grader:
        assert grader.submit([""], task.read(Given("<rows>", ROWS))[1:]).result()[0].total == 1


def test_chat_prompts_give_chat_completions():
    chats = [{**row, "prompt": [{"role": "user", "content": row["prompt"]}]} for row in ROWS]
    for call in (arguments(rows=chats), arguments(conversational=True)):
        assert call["prompts"][2] == [{"role": "user", "content": "Two?"}]
        assert call["completions"][2] == [{"role": "assistant", "content": "2"}]


def test_weights_none_and_the_pass_mark():
    def first(completions):
        return [1, 0.5, None, float("nan")]

    def second(completions):
        return [np.float32(2), None, True, None]

    assert scores(first, second, reward_weights=[0.5, -1.0]) == [
        Grade({"first": 0.5, "second": -2.0}, True),
        Grade({"first": 0.25}, False),
        Grade({"second": -1.0}, True),
        Grade({}, False, "every reward function returned None", judged=False),
    ]
    assert [score.correct for score in scores(first, pass_mark=0.5)] == [True, True, False, False]


def test_functions_add_to_a_checker_or_a_built_in_task():
    def correct(completions, answer):
        return [float(gold) for gold in answer]

    checked = scores(correct, correct, checker="number")[2]
    assert checked == Grade({"correct": 1, "format": 0, "correct_function": 2, "correct_2": 2}, True)
    built_in = scores(correct, name="gsm8k", texts=["", "", r"\boxed{2}", ""])[2]
    assert (built_in.parts["correct"], built_in.parts["correct_function"]) == (2, 2)


def test_async_functions_run_together_on_one_loop_even_inside_a_notebook():
    meeting, loops = asyncio.Barrier(2), set()

    async def meet(completions, value):
        loops.add(asyncio.get_running_loop())
        await asyncio.wait_for(meeting.wait(), 30)
        return [value] * len(completions)

    class Judge:
        async def __call__(self, completions, **_):
            return await meet(completions, 2)

    async def notebook():
        return [scores(functools.partial(meet, value=1), Judge())[0].parts for _ in range(2)]

    assert asyncio.run(notebook()) == [{"meet": 1, "Judge": 2}] * 2
    assert len(loops) == 1


def test_a_function_passed_as_an_object_may_hold_a_lock_and_set_a_signal():
    lock = threading.Lock()

    def timed(completions):
        with lock:
            signal.signal(signal.SIGUSR1, signal.getsignal(signal.SIGUSR1))  # as math-verify sets its alarm
        return [1] * len(completions)

    assert [score.total for score in scores(timed, checker="exact")] == [2, 1, 2, 1]


def test_logged_values_reach_the_scores():
    def logging(completions, log_metric, log_extra):
        log_metric("size", len(completions))
        log_extra("seen", completions)
        log_extra("half", [1, None, 0, float("nan")])
        return [0] * 4

    found = scores(logging)
    assert found[1].logged == {"size": 4, "seen": "2"}
    assert logged_means(found) == {"size": 4, "half": 0.5}


@pytest.fixture
def module(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "neighbour.py").write_text("SCALE = 10\n")
    (tmp_path / "json.py").write_text("def f(completions): ...\n")
    (tmp_path / "broken.py").write_text("\n1 / 0\n")
    (tmp_path / "mine.py").write_text(
        "import os\n"
        "from neighbour import SCALE\n"
        "def scaled(completions, **_):\n"
        "    if 'spin' in completions: sum(range(10**15))\n"
        "    if 'crash' in completions: os._exit(9)\n"
        "    return [SCALE * float(text) for text in completions]\n"
    )


def test_three_spellings_of_an_import_path(module):
    found = scores("./mine.py:scaled", "mine:scaled", "mine.scaled")
    assert found[1].parts == {"scaled": 20, "scaled_2": 20, "scaled_3": 20}


@pytest.mark.parametrize(
    ("fault", "message"), [("x", "mine.py:6)"), ("spin", "no result within 1 s"), ("crash", "status 9")]
)
def test_a_fault_costs_only_its_own_group(module, caplog, fault, message):
    found = scores("mine:scaled", texts=["1", fault, "2", "3"], checker="number", reward_timeout=1)
    assert [score.total for score in found[2:]] == [21, 30]
    assert all(message in score.error and not score.parts for score in found[:2])
    assert found[0].correct and "one by one" in caplog.text


async def failing(completions):
    raise TimeoutError("the judge is away")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("absent.py:f", "task.rewards: cannot import absent.py: no such file"),
        ("mine.py", "as file.py:name"),
        ("mine:absent", "has no attribute 'absent'"),
        ("mine:SCALE", "is 10, not a function"),
        ("json.py:f", "rename the file"),
        ("broken:f", r"ZeroDivisionError.*broken.py:2\)"),
        ("<judge>", "was passed from Python"),
        (lambda completions, solution: [], "missing a required argument: 'solution'; it can take .*answer"),
        (lambda completions: [text[0]["content"] for text in completions], "set task.conversational"),
        (lambda completions: 1.0, "returned 1.0; expected a list of 1"),
        (lambda completions: [1, 2], "expected a list of 1"),
        (lambda completions: [float("inf")], "finite"),
        (failing, "failing raised TimeoutError: the judge is away"),
    ],
)
def test_a_function_that_cannot_work_is_refused_by_a_trial(module, function, message):
    with Grader(task_with(function)) as grader, pytest.raises(InputError, match=message):
        grader.try_out([Completion("1", Example("?", "1"))])

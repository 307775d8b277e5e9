"""What TRL's own examples rely on."""

import resource
import signal
from contextlib import closing

import psutil
import pytest

from canvasanneal.plugins import Given
from canvasanneal.tasks.answers.tool_calls import ToolCall
from canvasanneal.tasks.base import Example
from canvasanneal.tasks.config import TaskConfig
from canvasanneal.tasks.environments.hosts import Environments
from canvasanneal.tasks.environments.remote import Lost
from canvasanneal.tasks.environments.transcript import Transcript
from canvasanneal.tasks.loading import TaskData, build_task
from tests.episodes.counting import BY_NAME

VALUES = [[(1, "a")], [], "[1]", [{"type": "text", "n": 1}], [{"type": "text", "text": "hi"}], [range(2)]]


def fetch(n: int) -> object:
    """Fetch.

    Args:
        n: Which.
    """
    return VALUES[n] if n >= 0 else signal.signal(signal.SIGALRM, signal.SIG_IGN)


@pytest.fixture
def host():
    environments = Environments(build_task(TaskConfig(name="custom", tools=[Given("fetch", fetch)])))
    yield environments.open(Example("", None))
    environments.close()


def test_a_reward_function_gets_a_list_as_a_list(host):
    transcript = Transcript.of_reply("")
    transcript.add_results(host.call([ToolCall("fetch", {"n": n}) for n in range(len(VALUES))]).result())
    assert [each["content"] for each in transcript.as_completion()[1:]] == [
        *VALUES[:4],
        "hi",
        "[range(0, 2)]",
    ]
    assert transcript.messages[1]["content"] == "[(1, 'a')]"


def test_a_tool_that_needs_the_main_thread_is_no_fault_of_the_models(host):
    with pytest.raises(Lost, match=r"give the tool as FILE\.py:NAME"):
        host.call([ToolCall("fetch", {"n": -1})]).result()


def test_rows_that_only_choose_an_environment_leave_each_one_in_both_splits():
    rows = Given("rows", [{"environment": name} for name in BY_NAME] * 100)
    data = TaskData(TaskConfig(name="custom", train_data=rows, environment_factory=Given("both", BY_NAME)))
    for examples in data.training(), data.scored():
        assert {each.columns["environment"] for each in examples} == set(BY_NAME)


def test_threads_that_no_episode_would_have_are_named(tmp_path, capfd):
    source = (
        "import threading\nthreading.Thread(target=threading.Event().wait, name='client').start()\nf = len"
    )
    (tmp_path / "tools.py").write_text(source)
    environments = Environments(build_task(TaskConfig(name="custom", tools=f"{tmp_path}/tools.py:f")))
    with closing(environments):
        environments.open(Example("", None))
    assert "started threads (client)" in capfd.readouterr().err


def test_a_round_may_hold_more_environments_than_the_soft_limit_on_open_files():
    task, usual = (
        build_task(TaskConfig(name="custom", tools=[Given("fetch", fetch)])),
        resource.getrlimit(resource.RLIMIT_NOFILE),
    )
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft := psutil.Process().num_fds() + 20, usual[1]))
    try:
        with closing(Environments(task)) as environments:
            hosts = [environments.open(Example("", None)) for _ in range(soft)]
            assert hosts[-1].call([ToolCall("fetch", {"n": 2})]).result()[0].content == "[1]"
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, usual)


@pytest.mark.parametrize("asked", [{}, {"checker": "exact"}, {"instructions": "Use the tags."}])
def test_tags_are_paid_for_only_where_they_are_asked_for(asked):
    task, example = build_task(TaskConfig(name="custom", tools="any.py:tool", **asked)), Example("Sum?", "7")
    assert (task.conversation(example)[-1]["content"] != "Sum?") == bool(asked)
    tagged = task.reward("<reasoning>So.</reasoning><answer>7</answer>", example)
    assert (sum(tagged.values()), sum(task.reward("7", example).values())) == (1.1 if asked else 1, 1)

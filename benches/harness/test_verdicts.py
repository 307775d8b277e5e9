from benches.verdicts import verdicts
from canvasanneal.tasks.base import Example
from canvasanneal.tasks.config import TaskConfig
from canvasanneal.tasks.loading import build_task


def test_a_benchmark_reads_a_brief_reply_by_its_last_line():
    task = build_task(TaskConfig("countdown", brief=True))
    example = Example("Numbers: [30, 100, 93]\nTarget: 23", 23, None, "test", [30, 100, 93])
    texts = {"right": ["100-30=70\n93-(100-30)"], "wrong": ["100-30=70\n93+(100-30)"]}
    assert verdicts(task, texts, [example]) == {"right": [True], "wrong": [False]}

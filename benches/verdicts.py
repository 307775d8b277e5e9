"""Right or wrong, by the grader that `evaluate` uses."""

from canvasanneal.tasks.rewards.grading import Grader


def verdicts(task, texts_by_mode, examples):
    with Grader(task) as grader:
        return {
            mode: [grade.correct for grade in grader.submit(texts, examples).result()]
            for mode, texts in texts_by_mode.items()
        }

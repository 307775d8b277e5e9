"""MATH (Hendrycks et al., 2021), scored on MATH-500 (Lightman et al., 2023)."""

import logging
import re
from typing import ClassVar

from canvasanneal.tasks.answers.boxes import last_box
from canvasanneal.tasks.answers.checkers import CHECKERS
from canvasanneal.tasks.answers.math_equality import gold_answer, plainest, same_value
from canvasanneal.tasks.answers.quantities import has_scale
from canvasanneal.tasks.answers.replies import before_end, judged_answer, stated_answer
from canvasanneal.tasks.base import Example, Task
from canvasanneal.tasks.data.row import DataRow

_SUBJECTS = (
    "algebra+counting_and_probability+geometry+intermediate_algebra+number_theory+prealgebra+precalculus"
)
_FIRST_BOX = re.compile(r"\\(?:boxed|fbox)")
_SENTENCE_END = re.compile(r"\.(?:\$\$?|\\\])?(?=\s)|\.\\\]|\\end\{(?:align|eqnarray)\*?\}")

logger = logging.getLogger(__name__)


class Math(Task):
    name = "math"
    has_brief_form = True
    hub: ClassVar = {
        "train": f"EleutherAI/hendrycks_math:{_SUBJECTS}:train",
        "eval": "HuggingFaceH4/MATH-500::test",
    }
    instructions = (
        "Solve the problem. Reply in this layout, with the final answer in a box:\n"
        "<reasoning>\n...\n</reasoning>\n<answer>\n\\boxed{...}\n</answer>"
    )
    teacher_instructions = (
        "Name the idea that solves the problem, then derive the intermediate results in LaTeX. "
        "Stop one step short of the answer, and box nothing."
    )

    def parse(self, row: DataRow) -> Example | None:
        field = "answer" if row.has("answer") or not row.has("solution") else "solution"
        if field == "solution" and last_box(row.text(field)) == "":
            logger.warning("%s: left out, since the solution's box is empty", row.source)
            return None
        is_stated = field == "answer" or last_box(row.text(field))
        if not is_stated or (answer := gold_answer(row.numeral(field))) is None:
            raise row.error(field, CHECKERS["math"].expected)
        trace, last = self.own_trace(row), last_box(row.text(field)) or answer
        if trace is None and (steps := _before_answer(row.optional_text("solution") or "", last)):
            trace = self.as_trace(steps)
        problem = row.text("problem", "question", "prompt")
        return Example(problem, answer, trace, row.source, keyed_answer=last)

    def reward(self, text: str, example: Example) -> dict[str, float]:
        tagged, closed, _ = before_end(text).partition("<answer>")[2].partition("</answer>")
        return {
            "correct": 2.0 * same_value(example.answer, stated_answer(text, _question(example)) or ""),
            "format": 0.5 * bool(closed and last_box(tagged)),
        }

    def is_correct(self, text: str, example: Example) -> bool:
        return same_value(example.answer, judged_answer(text, _question(example)) or "")

    def extract(self, text: str, example: Example) -> str | None:
        return plainest(judged_answer(text, _question(example)) or "") or None

    def final_answer(self, example: Example) -> str:
        return rf"\boxed{{{example.answer}}}"

    def leaks(self, trace: str, example: Example) -> bool:
        is_new = not _states(example.prompt, example.answer)
        return last_box(trace) is not None or (is_new and _states(trace, example.answer))


def _question(example: Example) -> str:
    """The question, whose scale words count as units, or nothing if the gold spells out its own."""
    return "" if has_scale(example.answer) else example.prompt


def _states(text: str, answer: str) -> bool:
    """Whether the answer stands in the text as written, and not inside a longer number, word or group."""
    return answer in text and bool(re.search(rf"(?<![\w.^{{]){re.escape(answer)}(?![\w^}}]|\.\d)", text))


def _before_answer(solution: str, answer: str) -> str:
    """The whole sentences before the first box, less any last ones that state the answer.

    A box in the first sentence leaves the words before it.
    """
    steps = _FIRST_BOX.split(solution, maxsplit=1)[0]
    ends = [end.end() for end in _SENTENCE_END.finditer(steps)]
    while len(ends) > 1 and _states(steps[ends[-2] : ends[-1]], answer):
        ends.pop()
    return steps[: max(ends, default=None)].strip()

"""GSM8K (Cobbe et al., 2021): grade-school word problems whose answer is one number."""

import re
from fractions import Fraction
from typing import ClassVar

from canvasanneal.tasks.answers.numerals import gold_number, numbers_in, spelling
from canvasanneal.tasks.answers.quantities import last_number, read_number, without_unit_scales
from canvasanneal.tasks.answers.replies import (
    after_thought,
    answer_part,
    before_end,
    ends_in_reasoning,
    is_blank,
    is_cut_off,
    judged_answer,
    stated_answer,
    tag_reward,
)
from canvasanneal.tasks.base import Example, Task
from canvasanneal.tasks.data.row import DataRow

_CALCULATOR_NOTE = re.compile(r"<<[^<>]*+>>")
_RESULT = re.compile(r" ?= ?\$? ?(-?\d*+(?:[.,]\d++)*+)(?![\d/]| ?[-+*/x×=] ?[\d$(.])%?")
_ANSWER_OPENS = re.compile(r"</reasoning>\s*+<answer>")
_INTEGER = re.compile(r"-?\d++(?:,\d{3})*+")


class Gsm8k(Task):
    name = "gsm8k"
    has_brief_form = True
    hub: ClassVar = {"train": "openai/gsm8k:main:train", "eval": "openai/gsm8k:main:test"}
    instructions = (
        "Solve the problem. Reply in this layout, with only a number as the answer:\n"
        "<reasoning>\n...\n</reasoning>\n<answer>\n...\n</answer>"
    )
    teacher_instructions = (
        "Work through the word problem step by step, with the intermediate quantities. "
        "Set up the last calculation, but do not carry it out."
    )

    def parse(self, row: DataRow) -> Example:
        worked, _, stated = row.numeral("answer").rpartition("####")
        if (answer := gold_number(stated)) is None:
            raise row.error(
                "answer", "a number such as 1200 or 2.5, alone or after a worked solution and ####"
            )
        question, trace = row.text("question", "problem", "prompt"), self.own_trace(row)
        if trace is None and (steps := _without_answer(worked, Fraction(answer), question)):
            trace = self.as_trace(steps)
        return Example(question, answer, trace, row.source)

    def reward(self, text: str, example: Example) -> dict[str, float]:
        answer, text = stated_answer(text, example.prompt) or "", after_thought(before_end(text)).strip()
        return {
            "correct": 2.0 * (read_number(answer) == Fraction(example.answer)),
            "strict_format": 0.5 * self._is_exact_layout(text),
            "soft_format": 0.5 * _has_tags_in_order(text),
            "int_output": 0.5 * bool(_INTEGER.fullmatch(answer)),
            "xml_count": tag_reward(text, self.words),
        }

    def is_correct(self, text: str, example: Example) -> bool:
        return _judged_value(text, example.prompt) == Fraction(example.answer)

    def extract(self, text: str, example: Example) -> str | None:
        value = _judged_value(text, example.prompt)
        return stated_answer(text, example.prompt) if value is None else spelling(value)

    def leaks(self, trace: str, example: Example) -> bool:
        answer = Fraction(example.answer)
        return answer in numbers_in(trace) and answer not in numbers_in(example.prompt)

    def _is_exact_layout(self, text: str) -> bool:
        return (
            all(text.count(tag) == 1 for tag in self.words)
            and text.startswith("<reasoning>\n")
            and "\n</reasoning>\n<answer>\n" in text
            and text.endswith("\n</answer>")
        )


def _judged_value(text: str, question: str) -> Fraction | None:
    """The reply's number. If it marks no answer, that is its last number, as is usual on GSM8K.

    The reward does not allow this, since that number may be the teacher's.
    """
    if not is_blank(answer := judged_answer(text, question) or "") or is_cut_off(text):
        return read_number(answer)
    reply = before_end(text)
    last_words = reply if ends_in_reasoning(text) else answer_part(reply, cut_off=False)[1]
    return last_number(without_unit_scales(last_words, question))


def _has_tags_in_order(text: str) -> bool:
    middle = _ANSWER_OPENS.search(text.partition("<reasoning>")[2])
    return middle is not None and "</answer>" in middle.string[middle.end() :]


def _without_answer(worked: str, answer: Fraction, question: str) -> str:
    """The steps up to the one that reaches the answer, which keeps its calculation and loses its result."""
    steps = _CALCULATOR_NOTE.sub("", worked).strip().splitlines()
    is_given = answer in numbers_in(question)  # then the number may well be an operand
    while steps:
        last = _RESULT.sub(lambda result: "" if numbers_in(result[1]) == [answer] else result[0], steps[-1])
        if (is_given and last != steps[-1]) or answer not in numbers_in(last) or len(steps) == 1:
            return "\n".join([*steps[:-1], last])
        steps.pop()
    return ""

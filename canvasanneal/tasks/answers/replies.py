"""Finding the answer in a model's reply. Everything here takes time linear in the reply's length."""

import re
from collections.abc import Sequence
from typing import Self

from canvasanneal.tasks.answers.boxes import BOX, boxed_answer, last_box
from canvasanneal.tasks.answers.numerals import numbers_in
from canvasanneal.tasks.answers.quantities import MAX_ANSWER_CHARS, without_counts, without_unit_scales
from canvasanneal.tasks.answers.tool_calls import END_THINK, THINK, ToolCall, parse_reply

TAGS = ("<reasoning>", "</reasoning>", "<answer>", "</answer>")

# Not `</s>` or `[SEP]`, which occur in data. A sampled reply has already been cut at its model's own end ids.
_END_TOKEN = re.compile(r"<\|(?:endoftext|end_of_text|eot_id|role_end|im_end)\|>")
_LAYOUT = re.compile(r"</?[a-z]++>?|boxed")


class Sampled(str):
    """A reply, with what its tokens show and its text does not."""

    cut_off: bool
    """Whether it filled its canvas without an end token (truncation)."""
    given: int
    """How many of its first characters the teacher wrote."""

    def __new__(cls, text: str, cut_off: bool = False, given: int = 0) -> Self:
        reply = super().__new__(cls, text)
        reply.cut_off, reply.given = cut_off, given
        return reply


def before_end(text: str) -> str:
    """The text up to the first end token. The loss ignores what follows, so the reward must too."""
    end = _END_TOKEN.search(text)
    return text[: end.start()] if end else text


def is_cut_off(text: str, tags: Sequence[str] = TAGS) -> bool:
    """Whether the canvas ran out. In a bare text, a tag that is left open shows that."""
    if _END_TOKEN.search(text):
        return False
    if isinstance(text, Sampled):
        return text.cut_off
    last = max((*tags, THINK, END_THINK), key=text.rfind)
    return last in text and not last.startswith("</")


def after_thought(text: str) -> str:
    """The text without a leading <think> block."""
    _, closed, rest = text.partition(END_THINK)
    return rest.lstrip() if closed and text.lstrip().startswith(THINK) else text


def stated_calls(text: str) -> list[ToolCall]:
    """A reply's tool calls: none if any is malformed, or if it was cut off inside its thought."""
    ended = before_end(text)
    is_unfinished = isinstance(text, Sampled) and is_cut_off(text) and END_THINK not in ended
    reply = parse_reply(ended)
    return [] if reply.malformed or (is_unfinished and ended.lstrip().startswith(THINK)) else reply.calls


def answer_part(text: str, cut_off: bool, tags: Sequence[str] = TAGS) -> tuple[str | None, str]:
    """What stands in the last answer tags, if there are any, and all that stands outside the reasoning.

    The reasoning may be the teacher's, and a line that was cut off may be the start of another answer.
    """
    opening, closing, *answer_tags = tags
    for first, last in ((THINK, END_THINK), (opening, closing)):
        reasoning, closed, rest = text.rpartition(last)
        head = reasoning.partition(first)[0] if first in reasoning else ""
        text = (head if answer_tags and answer_tags[0] in head else "") + rest if closed else text
    if cut_off and THINK in text:
        return None, ""
    outside = "" if opening in text or THINK in text else text
    outside = _finished(outside) if cut_off else outside
    if not answer_tags or answer_tags[0] not in text:
        return None, outside.strip()
    tagged, closed, _ = text.rpartition(answer_tags[0])[2].partition(answer_tags[1][:-1])  # even if garbled
    return (_finished(tagged) if cut_off and not closed else tagged).strip(), outside.strip()


def declared(answer: str, question: str = "") -> str:
    """The value that an answer declares: its boxes, or else its text, as the question has it read."""
    answer = without_unit_scales(answer, question)
    answer = boxed_answer(answer) or answer
    return rest if numbers_in(rest := without_counts(answer)) else answer


def stated_answer(text: str, question: str = "") -> str | None:
    """What a reply stands by: what its answer tags declare, or else its last boxes after the reasoning."""
    reply = before_end(text)
    tagged, outside = answer_part(reply, is_cut_off(text))
    answer = declared(tagged, question) if tagged else _last_boxes(outside, question, TAGS[1] in reply)
    return answer if answer and len(answer) <= MAX_ANSWER_CHARS else None


def judged_answer(text: str, question: str = "") -> str | None:
    """The stated answer or, for accuracy alone, the last boxes of a reply that ends with its reasoning."""
    answer = stated_answer(text, question)
    if is_blank(answer or "") and ends_in_reasoning(text):
        return _last_boxes(before_end(text), question, all_count=False) or answer
    return answer


def ends_in_reasoning(text: str) -> bool:
    """Whether a reply came to its end and said nothing outside its reasoning."""
    return not is_cut_off(text) and all(is_blank(part or "") for part in answer_part(before_end(text), False))


def is_blank(answer: str) -> bool:
    return not re.search(r"\w", _LAYOUT.sub("", answer))


def _last_boxes(text: str, question: str, all_count: bool) -> str | None:
    """What the boxes state: all, or only the last paragraph's, since others may box steps or a check."""
    text = without_unit_scales(text, question)
    since = 0
    if not all_count:
        last = max((box.start() for box in BOX.finditer(text)), default=0)
        since, end = max(0, text.rfind("\n\n", 0, last)), text.find("\n\n", last)
        if end > 0 and last_box(text[last:end]):
            text = text[:end]
    answer = boxed_answer(text, since)
    return answer and answer.partition("</answer")[0].strip()


def _finished(text: str) -> str:
    """A text that was cut off, without its last line unless a box is closed there."""
    whole, _, last = text.rpartition("\n")
    return text if "}" in last and last_box(text) else whole


def tag_reward(text: str, tags: tuple[str, ...]) -> float:
    """Appendix A.1's xml_count: 0.125 for each tag that occurs once.

    Text after the last tag costs 0.001 a character, up to that tag's credit.
    """
    reward = 0.125 * sum(text.count(tag) == 1 for tag in tags)
    if text.count(tags[-1]) == 1:
        reward -= min(0.125, 0.001 * len(text.partition(tags[-1])[2].strip()))
    return reward

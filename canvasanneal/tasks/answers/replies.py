"""Finding the answer in a model's reply. Everything here takes time linear in the reply's length."""

import re
from itertools import pairwise

from canvasanneal.tasks.answers.notation import closing_brace
from canvasanneal.tasks.answers.quantities import MAX_ANSWER_CHARS, SCALES, read_number

# Not `</s>` or `[SEP]`, which occur in data. A sampled reply has already been cut at its model's own end ids.
_END_TOKEN = re.compile(r"<\|(?:endoftext|end_of_text|eot_id|role_end|im_end)\|>")
_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*+|\bboxed(?=\{)")  # models drop the backslash at times
_UNBRACED = re.compile(r"[^$\s]*")

# What makes a box only a part of the answer, such as `-\boxed{5}`, `\boxed{5} million` or `\boxed{5} or 6`.
_REACH = 40
_GAP = r"(?:[\s$*,({}]|\\[][() ,]|\\q?quad|\\text\{)*"
_JOINED_BEFORE = re.compile(
    rf"(?:(?:\b(?i:n?or|not|maybe|minus|negative)|n't|!=|≠|\\neq?){_GAP}|^\s*[-\d.]+(?:\s*(?:,|and)\s*)?"
    r"|[-−–](?:\\?\$|\\,|\()+|\\(?:pi|log|ln) ?"
    r"|(?:[-−–+/^√±]|\\(?:pm|times|cdot|div)|\d ?\*) ?|(?:\\sqrt|\\[dt]?frac|[\^}])\{)\Z"
)
_JOINED_AFTER = re.compile(
    rf"{_GAP}(?:or|maybe|perhaps|squared|cubed|is (?:not|wrong|incorrect)|(?:{'|'.join(SCALES)})s?)\b"
    r"|[.:e]?\d| ?(?:[-−+*/,;^_×]|and|to|\\(?:pm|times|cdot|div)) ?\{?-?\d"
    r"| ?(?:[-−+/×]|\\(?:times|cdot) ) ?[b-z]\b"
    r"|(?: |\\[,; ])?(?:\\(?:pi|sqrt|[dt]?frac)|[π²³¼-¾])|[a-zA-Z]\b"
)


def before_end(text: str) -> str:
    """The text up to the first end token. The loss ignores what follows, so the reward must too."""
    end = _END_TOKEN.search(text)
    return text[: end.start()] if end else text


def tagged_answer(text: str) -> str | None:
    """What follows the last `<answer>`, up to `</answer>` or, where the canvas ran out, the end."""
    _, opened, rest = text.rpartition("<answer>")
    return rest.partition("</answer>")[0].strip() if opened else None


def last_box(text: str) -> str | None:
    r"""The content of the last `\boxed{...}`, or None if there is none or it is never closed."""
    start = max((box.end() for box in _BOX.finditer(text)), default=None)
    return None if start is None else _read_box(text, start, len(text))[0]


def boxes(text: str) -> list[str]:
    """The different things that a text boxes, in order. Of nested boxes, the innermost counts."""
    starts = [box.end() for box in _BOX.finditer(text)]
    contents = (_read_box(text, start, stop)[0] for start, stop in pairwise([*starts, len(text)]))
    return list(dict.fromkeys(filter(None, contents)))


def boxed_answer(text: str, since: int = 0) -> str | None:
    """What the boxes from `since` on state: a list if they differ, and their whole text if it adds to one."""
    if (last := max(_BOX.finditer(text), key=re.Match.end, default=None)) is None:
        return None
    content, end = _read_box(text, last.end(), len(text))
    if not content:
        return None
    found = boxes(text[since:])
    if len(found) > 1:
        listed = ", ".join(found)
        if (
            len(listed) > MAX_ANSWER_CHARS
            or len(values := set(map(read_number, found))) > 1
            or None in values
        ):
            return listed
    start = max(0, last.start() - _REACH)
    if _JOINED_BEFORE.search(text[start : last.start()]) or _JOINED_AFTER.match(text[end : end + _REACH]):
        return text[min(since, start) :].strip()
    return content


def stated_answer(text: str) -> str | None:
    """What a reply stands by: the boxes in its answer tags, else their text, else its last boxes."""
    text = before_end(text)
    if tagged := tagged_answer(text):
        answer: str | None = boxed_answer(tagged) or tagged
    else:
        last = max((box.start() for box in _BOX.finditer(text)), default=0)
        before, closed, _ = text[:last].rpartition("</reasoning>")
        if closed:
            answer = boxed_answer(text[len(before + closed) :])
        else:  # earlier paragraphs may box their steps
            answer = boxed_answer(text, max(0, text.rfind("\n\n", 0, last)))
    if not answer or len(answer) > MAX_ANSWER_CHARS:
        return None
    return answer.partition("</answer")[0].strip() or None  # a closing tag that was garbled


def _read_box(text: str, start: int, stop: int) -> tuple[str | None, int]:
    """The content of the box whose command ends at `start`, and where the box ends."""
    if not text.startswith("{", start):  # `\boxed 5`, which LaTeX allows and MATH uses
        content = _UNBRACED.findall(text, start, min(stop, start + MAX_ANSWER_CHARS))[0]
        return content or None, start + len(content)
    end = closing_brace(text, start, stop)
    return (None, stop) if end is None else (text[start + 1 : end].strip(), end + 1)


def tag_reward(text: str, tags: tuple[str, ...]) -> float:
    """Appendix A.1's xml_count: 0.125 for each tag that occurs once.

    Text after the last tag costs 0.001 a character, up to that tag's credit.
    """
    reward = 0.125 * sum(text.count(tag) == 1 for tag in tags)
    if text.count(tags[-1]) == 1:
        reward -= min(0.125, 0.001 * len(text.partition(tags[-1])[2].strip()))
    return reward

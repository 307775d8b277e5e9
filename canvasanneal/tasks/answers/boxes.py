r"""What a text states in `\boxed{}`. Everything here takes time linear in the text's length."""

import re
from itertools import pairwise

from canvasanneal.tasks.answers.notation import closing_brace
from canvasanneal.tasks.answers.numerals import numbers_in
from canvasanneal.tasks.answers.quantities import (
    MAX_ANSWER_CHARS,
    SCALE,
    WORDS_AFTER,
    WORDS_BEFORE,
    read_number,
    without_counts,
)

BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*+|\bboxed(?=\{)")  # models drop the backslash at times
_UNBRACED = re.compile(r"[^$\s]*")

# What makes a box only a part of the answer, such as `x > \boxed{5}`, `\boxed{5} million` or `4 \boxed{5}`.
_REACH = 40
_TYPOGRAPHY = r"[ $*({}]|\\[][() ,;!$]|\\q?quad|\\text\{"
_GAP = rf"(?:{_TYPOGRAPHY})*"
_WIDE_GAP = rf"(?:{_TYPOGRAPHY}|[\s,])*"
_RELATION = r"[<≤≥≠]|[<>!]=|\\not ?=|\\(?:[lgn]eq{0,2}(?:slant)?|[lg]t)(?![a-z])"
_OPERATOR = r"[-−–+/^√±×÷]|\\(?:pm|times|cdot|div)(?![a-z])"
_SIGN_BEFORE = re.compile(
    rf"(?:{WORDS_BEFORE}){_WIDE_GAP}\Z|(?:{_RELATION}|(?<![-=\w/<])>|\b[a-z]>|{_OPERATOR}|\\pi){_GAP}\Z"
    r"|(?:\d ?\* ?|\d\.|(?:\\[dt]?frac|\})\{)\Z"
)
_NUMBER_BEFORE = re.compile(rf"(?<![\w.,=])(?<!= )(\d[\d.,]*(?<!\.))(?:{_TYPOGRAPHY}|[,;]|and|to)*\Z")
_SIGN_AFTER = re.compile(
    rf"{_WIDE_GAP}(?:{WORDS_AFTER}|{SCALE})|{_GAP}(?:{_RELATION}|>)(?![/a-z]*>|/)"
    rf"|[.:e]?\d| ?(?:{_OPERATOR}|[*,;_]|and|to) ?\{{?-?\d"
    rf"| ?(?:{_OPERATOR}) ?(?:[b-z]\b|\(?\d|\\(?!text|[])]))"
    r"|(?: |\\[,; ])?(?:\\(?:pi|sqrt|[dt]?frac)|[π²³¼-¾])|[a-zA-Z]\b|!"
)
_NUMBER_AFTER = re.compile(rf"{_GAP}(\d[\d.,]*)")
_LINE_BEFORE = re.compile(r"(?:\A|\n)(\d+)\s*\Z")
# A box's own working, which is more than one number, and the power of its unit.
_WORKING = re.compile(rf"\A{_GAP}(?:=(?! ?-?[\d.,]++\W*$)|\\approx|≈).*|(?<=[a-z}}])\^\{{?[23]", re.MULTILINE)
# A box among other single words, as in `A, \boxed{B} and C`.
_ITEM_BEFORE = re.compile(r"(?:\b[A-Z],|\A\w+ and) ?\Z")
_ITEM_AFTER = re.compile(r"(?:,| and(?: an?)?) ?\w+ ?(?:,|\.?\s*\Z)| [A-Z]\s*\Z")


def last_box(text: str) -> str | None:
    r"""The content of the last `\boxed{...}`, or None if there is none or it is never closed."""
    start = max((box.end() for box in BOX.finditer(text)), default=None)
    return None if start is None else _read_box(text, start, len(text))[0]


def boxes(text: str) -> list[str]:
    """The different things that a text boxes, in order. Of nested boxes, the innermost counts."""
    starts = [box.end() for box in BOX.finditer(text)]
    contents = (_read_box(text, start, stop)[0] for start, stop in pairwise([*starts, len(text)]))
    return list(dict.fromkeys(filter(None, contents)))


def boxed_answer(text: str, since: int = 0) -> str | None:
    """What the boxes from `since` on state: a list if they differ, and their whole text if it adds to one."""
    if (last := max(BOX.finditer(text), key=re.Match.end, default=None)) is None:
        return None
    content, end = _read_box(text, last.end(), len(text))
    if not content:
        return None
    if len(found := boxes(text[since:])) > 1:
        listed = ", ".join(found)
        values = set(map(read_number, found)) if len(listed) <= MAX_ANSWER_CHARS else {None}
        if len(values) > 1 or None in values:
            return listed
    start = max(0, last.start() - _REACH)
    before, after = text[start : last.start()], text[end:]
    has_sign = _SIGN_BEFORE.search(before) or _SIGN_AFTER.match(after[:_REACH])
    is_item = _ITEM_BEFORE.search(before) or _ITEM_AFTER.match(after[:_REACH])
    if has_sign or is_item or _has_rival(before, content, after):
        return text[min(since, start) :].strip()
    return content


def _has_rival(before: str, content: str, after: str) -> bool:
    """Whether another number touches the box, or a new one has the last word."""
    if not (own := set(numbers_in(content))):
        return False
    left = None if BOX.search(before) else _NUMBER_BEFORE.search(before) or _LINE_BEFORE.search(before)
    right = _NUMBER_AFTER.match(after)
    if left and content.startswith(left[0]):  # a false start, which parallel decoding leaves
        left = None
    if any(not own.issuperset(numbers_in(number[1])) for number in (left, right) if number):
        return True
    # An expression of several numbers may be followed by its value.
    return len(own) == 1 and not own.issuperset(numbers_in(without_counts(_WORKING.sub("", after))))


def _read_box(text: str, start: int, stop: int) -> tuple[str | None, int]:
    """The content of the box whose command ends at `start`, and where the box ends."""
    if not text.startswith("{", start):  # `\boxed 5`, which LaTeX allows and MATH uses
        content = _UNBRACED.findall(text, start, min(stop, start + MAX_ANSWER_CHARS))[0]
        return content or None, start + len(content)
    end = closing_brace(text, start, stop)
    return (None, stop) if end is None else (text[start + 1 : end].strip(), end + 1)

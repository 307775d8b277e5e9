"""Finding the answer in a model's reply. Everything here takes time linear in the reply's length."""

import re

MAX_ANSWER_CHARS = 1_000

# Not `</s>` or `[SEP]`, which occur in data. A sampled reply has already been cut at its model's own end ids.
_END_TOKEN = re.compile(r"<\|(?:endoftext|end_of_text|eot_id|role_end|im_end)\|>")
_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*+|\bboxed(?=\{)")  # models drop the backslash at times
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_UNBRACED = re.compile(r"[^$\s]*")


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
    if start is None:
        return None
    if not text.startswith("{", start):  # `\boxed 5`, which LaTeX allows and MATH uses
        return _UNBRACED.findall(text, start, start + MAX_ANSWER_CHARS)[0] or None
    depth = 0
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[start + 1 : brace.start()].strip()
    return None


def stated_answer(text: str) -> str | None:
    """The one answer that a reply stands by: a box in its answer tags, else their text, else its last box."""
    text = before_end(text)
    tagged = tagged_answer(text)
    answer = (last_box(tagged) or tagged) if tagged else last_box(text)
    return answer if answer and len(answer) <= MAX_ANSWER_CHARS else None


def tag_reward(text: str, tags: tuple[str, ...]) -> float:
    """Appendix A.1's xml_count: 0.125 for each tag that occurs once.

    Text after the last tag costs 0.001 a character, up to that tag's credit.
    """
    reward = 0.125 * sum(text.count(tag) == 1 for tag in tags)
    if text.count(tags[-1]) == 1:
        reward -= min(0.125, 0.001 * len(text.partition(tags[-1])[2].strip()))
    return reward

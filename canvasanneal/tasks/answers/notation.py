"""One spelling for what looks alike on the page, whether it was typed as LaTeX, Markdown or Unicode."""

import re
import unicodedata

TEXT = "\u00a0"
"""The space that `tidy` leaves before words set as text, which tells the unit of `5\\text{m}` from `5m`."""

_SYMBOLS = str.maketrans(
    {
        **dict.fromkeys("−–—‐‑‒﹣", "-"),
        **dict.fromkeys("·⋅∙", r"\cdot "),
        **dict.fromkeys("⁄∕", "/"),
        **dict.fromkeys("º˚", "°"),
        **{"×": r"\times ", "÷": r"\div ", "±": r"\pm ", "≈": r"\approx ", "√": r"\sqrt "},
        **{"≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "∈": r"\in ", "∪": r"\cup ", "∅": r"\emptyset "},
        **{"π": r"\pi ", "∞": r"\infty ", "∶": ":", "٫": ".", "٬": ",", "’": "'", "`": " "},
    }
)
_SCRIPTS = re.compile("([⁰¹²³⁴-⁻ⁿ]+)|([₀-₋]+)|([¼-¾⅐-⅞])")
_THOUSANDS = re.compile(r"(?<=\d)(?:,\\! ?|\{,\} ?|\\,|[\u202f\u2009\u00a0])(?=\d{3}(?!\d))")
_EMPHASIS = re.compile(r"(?<![\w)}*])(\*{1,3}|__)(?=[^\s*])(.+?)(?<=[^\s*])\1(?![\w({*])")
_COMMAND = re.compile(r"\\(?:[a-zA-Z]+|.)", re.DOTALL)
_COMMANDS = {
    **dict.fromkeys([r"\left", r"\right", r"\big", r"\Big", r"\bigl", r"\bigr", r"\Bigl", r"\Bigr"], ""),
    **dict.fromkeys([r"\displaystyle", r"\rm", r"\bf", r"\!"], ""),
    **dict.fromkeys([r"\quad", r"\qquad", *(f"\\{mark}" for mark in ",;:()[] \n")], " "),
    **dict.fromkeys([r"\dfrac", r"\tfrac", r"\cfrac"], r"\frac"),
    **dict.fromkeys([r"\textdegree", r"\degree"], "°"),
    **{r"\%": "%", r"\$": "$", r"\textdollar": "$", r"\pounds": "£", r"\euro": "€"},
    **{r"\lbrace": r"\{", r"\rbrace": r"\}", r"\varnothing": r"\emptyset"},
}
_DOLLAR = re.compile(r"(?<!\\)\$")
_DEGREE = re.compile(r"(?:\{\})?\^ ?(?:\\circ|°|\{ ?(?:\\circ|°) ?\})")
_WRAPPER = re.compile(
    r"(?:\\(text(?:bf|it|rm|normal)?|mbox|mathrm)|\\(?:mathbf|boldsymbol|fbox)|\\?boxed) ?\{"
)
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_ARGUMENT = r" ?(?:\{([^{}]*)\}|([^\W_]|\\pi))"
_SHORT_FRACTION = re.compile(rf"\\frac{_ARGUMENT}{_ARGUMENT}")


def tidy(text: str) -> str:
    """The same value without its typography. The text must be short: this takes quadratic time."""
    text = _THOUSANDS.sub("", _SCRIPTS.sub(_script, text))
    text = re.sub(r"√([\d.]+)", r"\\sqrt{\1}", text).replace("√(", "sqrt(")
    text = unicodedata.normalize("NFKC", text.translate(_SYMBOLS))
    if not text.isascii():  # digits of other scripts, and invisible characters
        text = "".join(str(unicodedata.decimal(c, c)) for c in text if unicodedata.category(c) != "Cf")
    if len(_DOLLAR.findall(text)) % 2 == 0:  # they enclose maths; a lone one is money
        text = _DOLLAR.sub(" ", text)
    text = _COMMAND.sub(lambda command: _COMMANDS.get(command[0], command[0]), text)
    text = _EMPHASIS.sub(r"\2", " ".join(re.sub("(?<!~)~(?!~)", " ", text).replace("{,}", ",").split()))
    text = _SHORT_FRACTION.sub(r"\\frac{\1\2}{\3\4}", _unwrapped(_DEGREE.sub("°", text)))
    return re.sub(r"(?<!\.)\.$", "", text.strip()).strip()


def closing_brace(text: str, opening: int, stop: int) -> int | None:
    """The index of the brace that closes the one at `opening`, if that is before `stop`."""
    depth = 0
    for brace in _BRACE.finditer(text, opening, stop):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return brace.start()
    return None


def _script(match: re.Match[str]) -> str:
    plain = unicodedata.normalize("NFKC", match[0])
    if match[3]:
        return r"\frac{{{}}}{{{}}}".format(*plain.split("⁄"))
    return f"{'^' if match[1] else '_'}{{{plain}}}"


def _unwrapped(text: str) -> str:
    """The text without fonts and boxes. One that is never closed leaves its brace."""
    while wrapper := _WRAPPER.search(text):
        start = wrapper.end()
        end = closing_brace(text, start - 1, len(text))
        inside, rest = ("{" + text[start:], "") if end is None else (text[start:end], text[end + 1 :])
        gap = " " if rest[:1].isalnum() else ""
        text = f"{text[: wrapper.start()]}{TEXT if wrapper[1] else ' '}{inside.strip()}{gap}{rest}"
    return text

"""Values of the Java and JavaScript source text that BFCL asks for as arguments.

Text is matched, never run. Text that is no literal of its type stays text, as for the name of a variable.
The grammar is as shallow as the official scorer's (a comma splits a list even inside quotes), because a
better reader would give scores that cannot be compared with published ones.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_WHOLE = r"-?\d+"
_DECIMAL = rf"{_WHOLE}(?:\.\d+)?"
_SCIENTIFIC = rf"{_DECIMAL}(?:[eE][+-]?\d+)?"
_BOOLEANS = {"true": True, "false": False}

# For each type: its digits, its suffix and its Python type.
_Numbers = dict[str, tuple[str, str, Callable[[str], Any]]]
_JAVA_NUMBERS: _Numbers = {
    **dict.fromkeys(("byte", "short", "integer"), (_WHOLE, "", int)),
    "long": (_WHOLE, "[lL]", int),
    "float": (_SCIENTIFIC, "[fF]", float),
    "double": (_SCIENTIFIC, "", float),
}
_JAVASCRIPT_NUMBERS: _Numbers = {
    "integer": (_WHOLE, "", int),
    "Bigint": (_WHOLE, "n", int),
    "float": (_DECIMAL, "", float),
}


def read_java(source: str, kind: str, item_kind: str = "any") -> Any:
    match kind:
        case "boolean":
            return _BOOLEANS.get(source, source)
        case "Array" if array := re.search(r"new\s+\w+\[]\s*\{([^}\n]*)}", source):
            return [read_java(item, item_kind) for item in _items(array[1]) if item]
        case "ArrayList" if (items := _array_list_items(source)) is not None:
            quoted = item_kind in ("String", "char")
            return [item[1:-1] if quoted else read_java(item, item_kind) for item in items]
        case "HashMap" if new := re.search(r"new\s+HashMap<.*?>\s*\(\)(?:\s*\{([^}]*)})?", source, re.S):
            entries = re.findall(r'put\("(.*?)",\s*([^)\n]*)\)', new[1] or "")
            return {key: _untyped_java(value.strip()) for key, value in entries}
    return _number(source, kind, _JAVA_NUMBERS)


def read_javascript(source: str, kind: str, item_kind: str | None = None) -> Any:
    match kind:
        case "Boolean":
            return _BOOLEANS.get(source, source)
        case "String":
            return source[1:-1] if _is_quoted(source, "\"'") else source
        case "array":
            return _javascript_array(source.strip(), item_kind)
        case "dict":
            return _javascript_object(source.strip())
    return _number(source, kind, _JAVASCRIPT_NUMBERS)


def _array_list_items(source: str) -> list[str] | None:
    new = r"new\s+ArrayList<\w*>"
    if listed := re.search(new + r"\(Arrays\.asList\((.+?)\)\)", source):
        return _items(listed[1])
    if built := re.search(new + r"\(\)(?:\s*\{\{(.+?)}})?", source, re.S):
        return [item.strip() for item in re.findall(r"add\((.+?)\)", built[1] or "")]
    return None


def _javascript_array(source: str, item_kind: str | None) -> Any:
    rows = r"\s*(?:\[[^]\n]*]\s*,\s*)*\[.*?]\s*"
    if table := re.match(rf"\[({rows})]|new\s+Array\(({rows})\)", source):
        cells = re.findall(r"\[(.*?)]", table[1] or table[2])
        return [[_untyped(cell, "\"'") for cell in _items(row)] for row in cells]
    if not (flat := re.match(r"\[([^]\n]*)]|new\s+Array\(([^)\n]*)\)", source)):
        return source
    body = (flat[1] or flat[2] or "").strip()
    items = _items(body) if body else []
    return [read_javascript(item, item_kind) if item_kind else _untyped(item, "\"'") for item in items]


def _javascript_object(source: str) -> Any:
    if not (braces := re.match(r"\{([^}\n]*)}", source)):
        return source
    entries = {}
    # A value runs to the comma before the next key.
    for key, value in re.findall(r"([^:]+):(.*?)(?:$|,(?=[^,]+:))", braces[1]):
        value = value.strip()
        is_array = value.startswith("[") and value.endswith("]")
        entries[key.strip().strip("\"'")] = (
            _javascript_array(value, None) if is_array else _untyped(value.strip("\"'").strip(), "\"'")
        )
    return entries


def _untyped_java(source: str) -> Any:
    for kind in ("long", "float"):
        if not isinstance(number := _number(source, kind, _JAVA_NUMBERS), str):
            return number
    return _untyped(source, '"')


def _untyped(source: str, quotes: str) -> Any:
    if _is_quoted(source, quotes):
        return source[1:-1]
    for convert in (int, float):
        with suppress(ValueError):
            return convert(source)
    return _BOOLEANS.get(source, source)


def _number(source: str, kind: str, numbers: _Numbers) -> Any:
    if kind in numbers:
        digits, suffix, convert = numbers[kind]
        if number := re.match(f"({digits}){suffix}$", source):
            with suppress(ValueError):  # more digits than Python converts
                return convert(number[1])
    return source


def _is_quoted(source: str, quotes: str) -> bool:
    return bool(source) and source[0] == source[-1] and source[0] in quotes


def _items(source: str) -> list[str]:
    return [item.strip() for item in source.split(",")]

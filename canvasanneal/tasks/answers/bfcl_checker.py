"""BFCL's AST matching (Patil et al., 2025), with the verdicts of bfcl-eval 2026.3.23.

An accepted answer lists, for each parameter, the values that pass; "" among them makes it optional.
"""

from typing import Any

from canvasanneal.tasks.answers.bfcl_literals import read_java, read_javascript
from canvasanneal.tasks.answers.matching import in_any_order, in_order
from canvasanneal.tasks.answers.tool_calls import ToolCall

_OPTIONAL = ""
_FOLD = str.maketrans("'", '"', " ,./-_*^")
_READERS = {"java": read_java, "javascript": read_javascript}

# The three languages' type names, by the Python type of their values.
TYPES: dict[str, type] = {
    **dict.fromkeys(("string", "String", "char", "any"), str),
    **dict.fromkeys(("integer", "byte", "short", "long", "Bigint"), int),
    **dict.fromkeys(("float", "double"), float),
    **dict.fromkeys(("boolean", "Boolean"), bool),
    **dict.fromkeys(("array", "tuple", "Array", "ArrayList"), list),
    **dict.fromkeys(("dict", "HashMap"), dict),
}


def check_calls(
    calls: list[ToolCall], functions: list[dict[str, Any]], accepted: list[dict[str, Any]], language: str
) -> bool:
    """Whether the calls, in any order, are the accepted ones.

    The matching is greedy, as in the official scorer: a full one would pass a few more answers.
    """

    def fits(entry: dict[str, Any], call: ToolCall) -> bool:
        [(name, options)] = entry.items()
        schema = next(function for function in functions if function["name"] == name)["parameters"]
        return call.name == name and _arguments_pass(call.arguments, schema, options, language)

    return in_any_order(accepted, calls, fits)


def _arguments_pass(
    arguments: dict[str, Any], schema: dict[str, Any], options: dict[str, list[Any]], language: str
) -> bool:
    needed = {*schema["required"], *(name for name in options if _OPTIONAL not in options[name])}
    allowed = options.keys() & schema["properties"].keys()
    return needed <= arguments.keys() <= allowed and all(
        _value_passes(value, schema["properties"][name], options[name], language)
        for name, value in arguments.items()
    )


def _value_passes(value: Any, parameter: dict[str, Any], options: list[Any], language: str) -> bool:
    declared = TYPES[parameter["type"]]
    item_kind = parameter["items"]["type"] if declared is list else "any"
    if language in _READERS:
        if not isinstance(value, str):
            return False
        value = _READERS[language](value, parameter["type"], item_kind)
    elif declared is float and type(value) is int and value.bit_length() < 1024:
        value = float(value)

    if not _has_type(value, declared, options):
        return False
    if type(value) is list is declared and not any(
        not isinstance(option, list) or all(_has_type(item, TYPES[item_kind], option) for item in value)
        for option in options
    ):
        return False
    if _answer_type(options) not in (None, declared):  # the answer names a variable, so spelling counts
        return value in options
    if declared is dict:
        return any(_dict_passes(value, option) for option in options)
    if declared is list:
        passes = _dict_passes if TYPES[item_kind] is dict else lambda item, gold: _fold(item) == _fold(gold)
        return any(in_order(value, option, passes) for option in options)
    return _fold(value) in map(_fold, options)


def _dict_passes(value: Any, options: Any) -> bool:
    if not (isinstance(value, dict) and isinstance(options, dict)):
        return False
    return value.keys() <= options.keys() and all(
        _fold(value[key]) in map(_fold, choices) if key in value else _OPTIONAL in choices
        for key, choices in options.items()
    )


def _has_type(value: Any, declared: type, options: list[Any]) -> bool:
    return type(value) in (declared, _answer_type(options))


def _answer_type(options: list[Any]) -> type | None:
    return next((type(option) for option in options if option != _OPTIONAL), None)


def _fold(value: Any) -> Any:
    """The value as it is compared: text loses its case, spaces, separators and choice of quote."""
    return value.translate(_FOLD).lower() if isinstance(value, str) else value

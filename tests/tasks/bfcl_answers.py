"""Accepted answers to BFCL questions, and seeded mutations of them."""

import copy
import json

from canvasanneal.tasks.answers.tool_calls import ToolCall
from canvasanneal.tasks.builtin.bfcl import CATEGORIES

STRANGERS = [None, True, False, 0, 1, 1.0, "", "1", "true", [], [""], [1], [[]], [{}], {}, {"k": "v"}]
SOURCE_PIECES = [*" ,'\"[]{}():\nLfn-0", ".0", "e0", ", ", "\n  ", "new Array(", "true"]


def accepted_calls(example, rng):
    language = CATEGORIES[example.extra["id"].rpartition("_")[0]]
    calls = []
    for entry in example.answer:
        [(name, options)] = entry.items()
        schema = next(f for f in example.extra["functions"] if f["name"] == name)["parameters"]
        arguments = _choose(options, rng, schema["required"])
        if language != "python":
            write = _java if language == "java" else _javascript
            arguments = {
                key: write(value, schema["properties"][key], rng) for key, value in arguments.items()
            }
        calls.append(ToolCall(name, arguments))
    return calls


def mutated(calls, rng):
    calls = copy.deepcopy(calls)
    rng.shuffle(calls)
    name, arguments = calls[0].name, calls[0].arguments
    match rng.randrange(12):
        case 0:
            del calls[0]
        case 1:
            calls.append(calls[0])
        case 2:
            calls[0] = ToolCall(rng.choice([name.lower(), name.replace(".", "_"), calls[-1].name]), arguments)
        case 3:
            calls[-1] = calls[0]
        case _:
            calls[0] = ToolCall(name, _mutated_dict(arguments, rng))
    return calls


def _choose(options, rng, required=()):
    chosen = {}
    for key, values in options.items():
        values = values if isinstance(values, list) else [values]
        value = rng.choice([value for value in values if value != "" or key not in required] or [""])
        if value != "":
            chosen[key] = _resolved(value, rng)
    return chosen


def _resolved(value, rng):
    if isinstance(value, list):
        return [_resolved(item, rng) for item in value]
    return _choose(value, rng) if isinstance(value, dict) else value


def _java(value, parameter, rng):
    if isinstance(value, dict):
        puts = " ".join(f"put({json.dumps(key)}, {json.dumps(item)});" for key, item in value.items())
        return f"new HashMap<String, Object>() {{{{ {puts} }}}}"
    if isinstance(value, list):
        quote = parameter["items"]["type"] == "String" and (
            parameter["type"] == "ArrayList" or rng.random() < 0.3
        )
        items = [json.dumps(item) if quote else _java(item, parameter["items"], rng) for item in value]
        if parameter["type"] == "Array":
            return f"new Object[]{{{', '.join(items)}}}"
        adds = " ".join(f"add({item});" for item in items)
        return "new ArrayList<>" + rng.choice(
            [f"(Arrays.asList({', '.join(items)}))", f"() {{{{ {adds} }}}}"]
        )
    return value if isinstance(value, str) else json.dumps(value) + "L" * (parameter["type"] == "long")


def _javascript(value, parameter, rng):
    if isinstance(value, str):
        return f"'{value}'" if parameter["type"] == "String" and rng.random() < 0.5 else value
    source = json.dumps(value)
    return f"new Array({source[1:-1]})" if isinstance(value, list) and rng.random() < 0.3 else source


def _mutated_dict(value, rng):
    if not value or rng.random() < 0.08:
        return value | {"extra": 1}
    key = rng.choice(list(value))
    if rng.random() < 0.12:
        return {other: item for other, item in value.items() if other != key}
    return value | {key: _mutated_value(value[key], rng)}


def _mutated_value(value, rng):
    if rng.random() < 0.15:
        return rng.choice([*STRANGERS, [value], json.dumps(value)])
    if isinstance(value, dict):
        return _mutated_dict(value, rng)
    if isinstance(value, list) and value:
        return rng.choice([value[::-1], value[1:], value * 2, [_mutated_value(value[0], rng), *value[1:]]])
    if isinstance(value, str):
        cut = rng.randint(0, len(value))
        edits = [value[:cut] + rng.choice(SOURCE_PIECES) + value[cut + drop :] for drop in (0, 0, 1)]
        return rng.choice(
            [*edits, value[:cut], value.swapcase(), value.replace(" ", "_"), value.replace('"', "'")]
        )
    if isinstance(value, int | float):
        return rng.choice([int(value), float(value), bool(value), value + 1, -value, str(value)])
    return rng.choice(STRANGERS)

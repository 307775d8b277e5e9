"""YAML files of settings. What YAML would read, silently, otherwise than it was meant is refused."""

import io
import re
from pathlib import Path
from typing import Any

import yaml

from canvasanneal.errors import InputError, require
from canvasanneal.storage import read_saved_text, read_text

WHOLE_POWER = re.compile(r"\d+[eE]\+?\d{1,2}")
"""Such as 1e3, which is a whole number to a person."""
_MOST_VALUES = 100_000
_COMMENT_IN_TEXT = re.compile(r"(?![ \t]{2,}# )[ \t]+#")
_FREE_TEXT = ("instructions", "system_prompt", "prompt")


def read(path: Path) -> dict[str, Any]:
    """A file that the package ships or wrote."""
    return _settings(path, read_text(path), _Loader)


def read_own(path: Path) -> dict[str, Any]:
    """A file that a person wrote."""
    return _settings(path, read_saved_text(path), _OwnLoader)


class _Loader(yaml.SafeLoader):
    def __init__(self, stream: io.StringIO) -> None:
        super().__init__(stream)
        self.text = stream.getvalue()
        self._sizes: dict[yaml.Node, int] = {}

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if node.tag.endswith(":int") and re.fullmatch(r"[-+]?0\d+|.*:.*", node.value):
            raise _refusal(node, f"write {node.value} in quotes, or as a plain decimal number")
        if self._size(node) > _MOST_VALUES:
            raise _refusal(node, f"this holds over {_MOST_VALUES:,} values once its aliases are written out")
        if isinstance(node, yaml.MappingNode):
            names = [key.value for key, _ in node.value]
            for place, (key, _) in enumerate(node.value):
                if names.index(key.value) < place:
                    raise _refusal(key, f"{key.value} is set twice; keep one, with all of its settings")
        return super().construct_object(node, deep=True)  # deep, so that a value cannot contain itself

    def _size(self, node: yaml.Node) -> int:
        if node not in self._sizes and not isinstance(node, yaml.ScalarNode):
            self._sizes[node] = 1  # a value that contains itself is refused when it is built
            parts = node.value if isinstance(node, yaml.SequenceNode) else [part for _, part in node.value]
            self._sizes[node] += sum(map(self._size, parts))
        return self._sizes.get(node, 1)


class _OwnLoader(_Loader):
    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if _is_bare_text(node) and node.value == "None":
            raise _refusal(node, "write null for no value, or 'None' in quotes for the word")
        if _is_bare_text(node) and WHOLE_POWER.fullmatch(node.value):
            return int(float(node.value))
        for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
            is_text = str(key.value).rpartition(".")[2] in _FREE_TEXT and _is_bare_text(value)
            if is_text and _COMMENT_IN_TEXT.match(self.text, value.end_mark.index):
                raise _refusal(
                    value, f"{key.value} is cut at its #, which begins a comment: put it in quotes"
                )
        return super().construct_object(node)


def _is_bare_text(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and node.style is None and node.tag.endswith(":str")


def _refusal(node: yaml.Node, problem: str) -> yaml.YAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def _settings(path: Path, text: str, loader: type[_Loader]) -> dict[str, Any]:
    stream = io.StringIO(text)
    stream.name = str(path)  # for the parser's errors
    try:
        settings = yaml.load(stream, loader)
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise InputError(f"{path} cannot be read as YAML: {error}") from error
    require(isinstance(settings, dict), f"{path} must hold settings as 'name: value' lines")
    return settings

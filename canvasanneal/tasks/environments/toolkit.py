"""A task's tools and environment classes, as the user wrote them."""

import inspect
import reprlib
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from canvasanneal.errors import InputError, one_line, require
from canvasanneal.plugins import Given, describe, import_object
from canvasanneal.tasks.config import TaskConfig

Function = Callable[..., Any]
ROUTING_COLUMN = "environment"


class Offer(NamedTuple):
    """What one kind of episode has."""

    schemas: list[dict[str, Any]]
    has_reward: bool


class Toolkit:
    """Imports the user's code on first use, so that a command which plays no episode does without it."""

    def __init__(self, settings: TaskConfig) -> None:
        self._settings = settings

    def __reduce__(self) -> tuple[type, tuple[TaskConfig]]:
        return Toolkit, (self._settings,)

    @property
    def is_from_python(self) -> bool:
        paths = (*self._settings.tool_paths, self._settings.environment_factory)
        return any(isinstance(path, Given) for path in paths)

    def load(self) -> None:
        _ = self.functions, self.factories

    @cached_property
    def functions(self) -> list[Function]:
        functions: list[Function] = []
        for path in self._settings.tool_paths:
            found = import_object(path, "task.tools")
            for function in found if isinstance(found, list | tuple) else [found]:
                require(
                    callable(function) and hasattr(function, "__name__") and not isinstance(function, type),
                    f"task.tools: {path} is {reprlib.repr(function)}, not a function",
                )
                functions.append(function)
        return functions

    @cached_property
    def factories(self) -> Mapping[str | None, Function]:
        """The makers of environments by name. A lone one has none."""
        if not (path := self._settings.environment_factory):
            return {}
        found = import_object(path, "task.environment_factory")
        factories = found if isinstance(found, Mapping) else {None: found}
        require(
            factories and all(map(callable, factories.values())),
            f"task.environment_factory: {path} is {reprlib.repr(found)}; give a class, a function that makes "
            "an environment, or a dictionary of those",
        )
        return factories

    def route(self, row: Mapping[str, Any], source: str) -> tuple[str | None, dict[str, Any]]:
        """The name of a row's environment, and the arguments of its `reset`."""
        if not self.factories or None in self.factories:
            return None, dict(row)
        name = row.get(ROUTING_COLUMN)
        require(
            isinstance(name, str) and name in self.factories,
            f"{source}: field {ROUTING_COLUMN!r} is {reprlib.repr(name)}; "
            f"task.environment_factory has {', '.join(map(str, self.factories))}",
        )
        return name, {column: value for column, value in row.items() if column != ROUTING_COLUMN}

    def tools(self, environment: Any) -> dict[str, Function]:
        """All that the model may call, by name: the functions, then the environment's public methods."""
        named = [(function.__name__, function) for function in self.functions]
        # Asking the instance would evaluate its properties.
        for name, _ in inspect.getmembers(type(environment), inspect.isfunction):
            if name not in ("reset", "get_reward") and not name.startswith("_"):
                named.append((name, getattr(environment, name)))
        names = [name for name, _ in named]
        for name in names:
            require(names.count(name) == 1, f"task.tools: two tools are called {name}; rename one")
        return dict(named)

    @cached_property
    def offers(self) -> dict[str | None, Offer]:
        return {name: self._offer(factory) for name, factory in self.factories.items()} or {
            None: self._offer(None)
        }

    def _offer(self, factory: Function | None) -> Offer:
        try:
            environment = factory and factory()
        except Exception as error:
            raise InputError(f"task.environment_factory raised {describe(error)}") from error
        require(
            not factory or callable(getattr(environment, "reset", None)),
            f"task.environment_factory: {type(environment).__name__} needs a method reset(self, **row)",
        )
        schemas = [_schema(name, tool) for name, tool in self.tools(environment).items()]
        return Offer(schemas, hasattr(type(environment), "get_reward"))


def _schema(name: str, tool: Function) -> dict[str, Any]:
    from transformers.utils import get_json_schema

    try:
        schema = get_json_schema(tool)
    except Exception as error:  # it evaluates the user's annotations
        raise InputError(
            f"the tool {name} needs type hints and a Google-style docstring, or a name that begins with _ "
            f"if it is a method and no tool: {one_line(error)}"
        ) from error
    return schema | {"function": schema["function"] | {"name": name}}

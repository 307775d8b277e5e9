"""Reading, prompts and rewards. Nothing here knows of tensors."""

from importlib import import_module
from pkgutil import iter_modules

from canvasanneal.errors import require
from canvasanneal.tasks import builtin
from canvasanneal.tasks.base import Example, Task

__all__ = ["Example", "Task", "get_task"]


def task_names() -> list[str]:
    return [module.name for module in iter_modules(builtin.__path__)]


def get_task(name: str) -> Task:
    """The task called `name`, which the file of the same name in builtin/ defines."""
    known = task_names()
    require(name in known, f"task.name is {name!r}; choose one of {', '.join(known)}")
    defined = vars(import_module(f"{builtin.__name__}.{name}")).values()
    return next(kind for kind in defined if isinstance(kind, type) and getattr(kind, "name", None) == name)()

"""Reading, prompts and rewards. Nothing here knows of tensors."""

from importlib import import_module
from pkgutil import iter_modules

from canvasanneal.errors import require
from canvasanneal.tasks import builtin
from canvasanneal.tasks.base import Example, Task
from canvasanneal.tasks.config import GYM, is_gym

__all__ = ["Example", "Task", "get_task"]


def task_names() -> list[str]:
    return [module.name for module in iter_modules(builtin.__path__)]


def get_task(name: str) -> Task:
    """The task called `name`, from the file of that name in builtin/ or from reasoning-gym."""
    if is_gym(name):
        return import_module(f"{__name__}.gym.task").Gym(name)
    known = task_names()
    require(name in known, f"task.name is {name!r}; choose one of {', '.join(known)}, or {GYM}NAME")
    defined = vars(import_module(f"{builtin.__name__}.{name}")).values()
    return next(kind for kind in defined if isinstance(kind, type) and getattr(kind, "name", None) == name)()

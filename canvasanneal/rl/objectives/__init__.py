"""Policy objectives. A file here that defines OBJECTIVE is a choice for `objective.name`."""

from importlib import import_module

from canvasanneal.errors import require
from canvasanneal.plugins import import_object, is_own
from canvasanneal.rl.objectives.parts import Objective


def get_objective(name: str) -> Objective:
    if not is_own(name):
        return import_module(f"{__name__}.{name.replace('-', '_')}").OBJECTIVE
    objective = import_object(name, "objective.name")
    require(isinstance(objective, Objective), f"objective.name: {name} is not a canvasanneal.Objective")
    return objective

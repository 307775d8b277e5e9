"""The only way into reasoning-gym, which is open only to the release whose scorers have been read.

To move to another: read each `score_answer` and all that it calls, bring `scorers.py` and `problems.py` up to
date, change the release and its digest, and run tests/tasks/test_gym.py with CANVASANNEAL_GYM_SWEEP=1.
"""

import hashlib
import warnings
from dataclasses import fields
from difflib import get_close_matches
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from canvasanneal.errors import InputError, first_line, require
from canvasanneal.tasks.config import GYM

RELEASE = "0.1.25"
_SOURCE_DIGEST = "161c0aa8cb0402e94fd01223cd577432537b35fc5eb4160c76909e13b7c39b26"

REFUSED = {
    "codeio": "it makes its problems by running programs that a language model wrote",
    "composite": f"join its parts in task.name instead, as in {GYM}gcd+{GYM}lcm",
    "propositional_logic": "its scorer gives full marks to a copy of a premise",
}
_SET_HERE = {"seed": "each split has its own seeds", "size": "use task.train_limit and task.eval_limit"}
_TAKES = {bool: (bool,), int: (int,), float: (int, float), str: (str,)}


def require_audited_release() -> None:
    """Checks the source and not its version number, which a checkout keeps while its scorers change."""
    install = f"pip install reasoning-gym=={RELEASE}"
    if (spec := find_spec("reasoning_gym")) is None or spec.origin is None:
        raise InputError(f"the {GYM}NAME tasks need the reasoning-gym extra: {install}")
    folder, digest = Path(spec.origin).parent, hashlib.sha256()
    for name in sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*.py")):
        digest.update(name.encode() + hashlib.sha256((folder / name).read_bytes()).digest())
    require(
        digest.hexdigest() == _SOURCE_DIGEST,
        f"{folder} is not release {RELEASE}, the only one whose scorers were checked for safety: {install}",
    )


@cache
def generators() -> dict[str, tuple[type, type]]:
    """Each task's class of problems and class of settings, by name."""
    require_audited_release()
    with warnings.catch_warnings(action="ignore", category=SyntaxWarning):  # from one of its dependencies
        from reasoning_gym.factory import DATASETS
    return DATASETS


def create(name: str, options: dict[str, Any], seed: int, size: int) -> Any:
    """The library's data set of `size` problems, of which number i is drawn from `seed` + i."""
    require(name not in REFUSED, f"{GYM}{name} is not offered: {REFUSED.get(name)}")
    offered = sorted(generators().keys() - REFUSED.keys())
    if name not in offered:
        near = ", ".join(GYM + each for each in get_close_matches(name, offered) or offered)
        raise InputError(f"reasoning-gym has no task {name!r}; choose one of {near}")
    dataset_type, config_type = generators()[name]
    _check_options(name, options, config_type())
    try:
        return dataset_type(config=config_type(**options, seed=seed, size=size))
    except Exception as error:  # it checks settings with assert, and by using them
        raise InputError(f"task.options {options} do not suit {GYM}{name}: {first_line(error)}") from error


def _check_options(name: str, options: dict[str, Any], defaults: Any) -> None:
    known = [each.name for each in fields(defaults) if each.name not in _SET_HERE]
    for option, value in options.items():
        require(option not in _SET_HERE, f"task.options.{option} cannot be set: {_SET_HERE.get(option)}")
        require(option in known, f"{GYM}{name} has no task.options.{option}; it has {', '.join(known)}")
        default = getattr(defaults, option)
        require(
            type(value) in _TAKES.get(type(default), (type(value),)),
            f"task.options.{option} is {value!r}; give a value like its default, {default!r}",
        )

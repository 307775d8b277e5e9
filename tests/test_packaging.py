"""What can be checked without installing. check_install.sh does the rest."""

import ast
import os
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parents[1]
SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text())


def by_name(lines):
    found = [Requirement(line) for line in lines if line and not line.startswith("#")]
    return {canonicalize_name(requirement.name): requirement.specifier for requirement in found}


def versions(specifiers, operator):
    return {
        name: [Version(part.version) for part in specifier if part.operator == operator]
        for name, specifier in specifiers.items()
    }


def test_git_ignores_no_source_file():
    """A pattern for a run's output, such as runs/, can also match a folder of the package."""
    if not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    listing = ["git", "ls-files", "--others", "--ignored", "--exclude-standard", "--", "canvasanneal/*.py"]
    assert subprocess.run(listing, cwd=ROOT, capture_output=True, text=True, check=True).stdout == ""


def test_the_oldest_constraints_are_the_lower_bounds():
    oldest = by_name((ROOT / "constraints-oldest.txt").read_text().splitlines())
    assert versions(by_name(SETTINGS["project"]["dependencies"]), ">=") == versions(oldest, "==")


def test_every_package_that_we_import_is_declared():
    extras = SETTINGS["project"]["optional-dependencies"]
    optional = [line for name, lines in extras.items() if name != "dev" for line in lines]
    declared = by_name([*SETTINGS["project"]["dependencies"], *optional])
    imported = set()
    for path in [*ROOT.glob("canvasanneal/**/*.py"), *ROOT.glob("kernels/*.py")]:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    providers = packages_distributions()
    assert not [
        module
        for module in imported - sys.stdlib_module_names - {"canvasanneal"}
        if not any(canonicalize_name(name) in declared for name in providers.get(module, [module]))
    ]


def test_every_file_in_the_package_is_shipped():
    package = ROOT / "canvasanneal"
    patterns = SETTINGS["tool"]["setuptools"]["package-data"]["canvasanneal"]
    shipped = {path for pattern in patterns for path in package.glob(pattern)}
    for path in package.rglob("*.*"):
        if path.suffix == ".py" and path.parent.name != "kernels":
            assert (path.parent / "__init__.py").exists(), f"a wheel would leave out {path}"
        elif path.suffix not in (".py", ".pyc", ".so") and not path.name.startswith("."):
            assert path in shipped, f"add {path} to package-data"


def test_the_repository_root_does_not_shadow_another_package_named_kernels(tmp_path):
    """Python searches the current folder first, but prefers any package with an __init__.py."""
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels" / "__init__.py").write_text("OWNER = 'someone else'")
    program = """
import importlib.util
import canvasanneal.train, kernels
assert kernels.OWNER == "someone else"
assert importlib.util.find_spec("kernels.moe") is None
assert importlib.util.find_spec("canvasanneal.kernels.moe")
"""
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, env=environment, check=True)

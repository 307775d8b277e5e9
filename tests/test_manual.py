"""Every `bash` block of the manual runs, in order. Any other command, which may need a GPU, a hub or an
endpoint, resolves its settings, and every `python` block uses only names that exist."""

import ast
import builtins
import inspect
import pkgutil
import re
import subprocess
import sys
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import pytest
import yaml
from torch.distributed.run import get_args_parser as torchrun_parser

from canvasanneal import __main__ as dispatcher
from canvasanneal import report, train
from tests import manual
from tests.manual import PAGES, ROOT

TEXTS = {page.name: page.read_text(encoding="utf-8") for page in PAGES}


def pages_with(language):
    return [page for page, text in TEXTS.items() if manual.blocks(text, language)]


def call(name, flags):
    """Runs a command in this process, which has paid for the imports."""
    try:
        with patch.object(sys, "argv", ["canvasanneal", name, *flags]):
            dispatcher.main()
    except SystemExit as stop:
        assert not stop.code, f"{name} {' '.join(flags)} was refused"


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.parametrize("page", pages_with("bash"))
def test_the_commands_run(page):
    for line in (line for block in manual.blocks(TEXTS[page], "bash") for line in manual.shell_lines(block)):
        if re.match(r"(python -m )?canvasanneal\b", line):
            (command,) = manual.commands_in(line)
            call(command.name, command.flags)
        elif not line.startswith("python examples/"):  # tests/examples runs those
            subprocess.run(["bash", "-ec", line], check=True)


@pytest.fixture(scope="module")
def run_folder(tmp_path_factory):
    """A finished run, which stands in for any that the manual names."""
    folder = tmp_path_factory.mktemp("manual") / "run"
    flags = "--steps 2 --warmup.steps 0 --batch_size 2 --task.train_limit 8 --evaluate false --output"
    train.main([*flags.split(), str(folder)])
    return folder


def resolve_harness_settings(flags, run_folder):
    from lm_eval._cli import HarnessCLI

    from canvasanneal import lm_eval

    with patch.object(sys, "argv", ["lm_eval", *flags]):
        given = getattr(HarnessCLI().parse_args(), "model_args", None) or {}
    if given:
        with patch.object(lm_eval.Subject, "find"):  # which would download the model
            lm_eval.CanvasAnnealLM(**given | ({"run": run_folder} if "run" in given else {}))


def resolve_settings(line, page_text, run_folder):
    """Takes each command of the line as far as --print_config does, among the files that the manual shows."""
    for folder in ("examples", "benches"):
        Path(folder).symlink_to(ROOT / folder)
    for text in [*TEXTS.values(), page_text]:
        for name, contents in manual.files_written(text).items():
            Path(name).write_text(contents, encoding="utf-8")
    commands = list(manual.commands_in(line))
    assert commands
    for launcher, name, flags in commands:
        if "torchrun" in launcher:
            torchrun_parser().parse_args([*launcher[launcher.index("torchrun") + 1 :], name])
        for index, (flag, value) in enumerate(pairwise(flags), 1):
            if flag == "--run":
                flags[index] = str(run_folder)
            elif flag == "--config" and not Path(value).exists():
                Path(value).write_text(manual.nearest_yaml(page_text, value), encoding="utf-8")
            elif value in ("N", "STEP"):
                flags[index] = "2"
        if name == "lm_eval":
            resolve_harness_settings(flags, run_folder)
        elif name == "report":  # it has no settings to print
            with patch.object(report, "_report"):
                call(name, flags)
        else:
            call("train" if name == "COMMAND" else name, [*flags, "--print_config"] if flags else ["--help"])


@pytest.mark.parametrize(
    ("page", "line"), [(page, line) for page, text in TEXTS.items() for line in manual.quoted_lines(text)]
)
def test_a_quoted_command_resolves_its_settings(page, line, run_folder):
    resolve_settings(line, TEXTS[page], run_folder)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Run `canvasanneal train\n--stepz 3`.", "stepz"),
        ("Run `sft --recipe quickstrat`.", "quickstrat"),
        ("Run `canvasanneal trian --steps 3`.", "trian"),
        ("```sh\ncd runs && python -m canvasanneal.evaluate --run a \\\n  --samples many\n```", "many"),
        ("```sh\ntorchrun --nproc-per-nod3 8 -m canvasanneal.train --steps 3\n```", "nod3"),
        ("```sh\ncanvasanneal report runs/a --figurez out\n```", "figurez"),
        ("```sh\npython -m canvasanneal.lm_eval --model_args run=a --taskz mmlu\n```", "taskz"),
        ("`canvasanneal train --config own.yaml`\n```yaml\nstepz: 3\n```", "stepz"),
    ],
)
def test_a_wrong_command_is_noticed(text, cause, run_folder, capsys):
    (line,) = manual.quoted_lines(text)
    with pytest.raises((AssertionError, SystemExit)):
        resolve_settings(line, text, run_folder)
    assert cause in capsys.readouterr().err


def check_names(program):
    """Raises unless each name is defined, each import and its attributes exist, and calls of ours bind."""
    compile(program, "<manual>", "exec")
    nodes, imported = list(ast.walk(ast.parse(program))), {}
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                module, top = import_module(alias.name), alias.name.partition(".")[0]
                imported[alias.asname or top] = module if alias.asname else sys.modules[top]
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                imported[alias.asname or alias.name] = pkgutil.resolve_name(f"{node.module}.{alias.name}")

    def value_of(node):
        if isinstance(node, ast.Attribute) and (owner := value_of(node.value)) is not None:
            return getattr(owner, node.attr)
        return imported.get(node.id) if isinstance(node, ast.Name) else None

    names = [node for node in nodes if isinstance(node, ast.Name)]
    defined = {node.id for node in names if isinstance(node.ctx, ast.Store)} | {*imported, *dir(builtins)}
    defined |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    defined |= {getattr(node, "name", None) for node in nodes}  # functions, classes and caught exceptions
    if undefined := {node.id for node in names} - defined:
        raise NameError(undefined)
    for node in nodes:
        function = value_of(node.func if isinstance(node, ast.Call) else node)
        if isinstance(node, ast.Call) and getattr(function, "__module__", "").startswith("canvasanneal"):
            keywords = {keyword.arg: None for keyword in node.keywords if keyword.arg}
            inspect.signature(function).bind_partial(*node.args, **keywords)


@pytest.mark.parametrize("page", pages_with("python"))
def test_the_programs_use_names_that_exist(page):
    check_names("\n".join(manual.blocks(TEXTS[page], "python")))  # a block may go on from an earlier one


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ("ca.sample(", SyntaxError),
        ("ca.sample(model)", NameError),
        ("ca.lode_model('folder')", AttributeError),
        ("from canvasanneal.ops import unmask", AttributeError),
        ("ca.load_model('folder', devise='cpu')", TypeError),
    ],
)
def test_a_wrong_program_is_noticed(line, error):
    with pytest.raises(error):
        check_names(f"import canvasanneal as ca\n{line}")


def test_the_recipes_decode_as_the_manual_says(capsys):
    rows = re.findall(r"^\| (`.*`) \| (`\w+: .*`) \|$", TEXTS["models.md"], re.M)
    assert len(rows) == 6
    for names, settings in rows:
        for name in re.findall(r"`(.*?)`", names):
            call("generate", ["--recipe", name, "--print_config"])
            stated = yaml.safe_load("\n".join(re.findall(r"`(.*?)`", settings)))
            assert stated.items() <= yaml.safe_load(capsys.readouterr().out)["sampling"].items()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", TEXTS[page.name]):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]

"""Every `bash` block of the manual runs, in order. A `sh` block needs a GPU, a hub or an endpoint."""

import re
import shlex
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

from canvasanneal import cli, recipes
from canvasanneal.evaluation.config import GenerateConfig

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
COMMAND = re.compile(r"cat [^\n]*<<'END'\n.*?\nEND$|[^\n]+", re.DOTALL | re.MULTILINE)
OURS = re.compile(r"(?:canvasanneal |python -m canvasanneal\.)(\w+)(.*)")


def commands(page):
    blocks = re.findall(r"^```bash\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    found = [command for block in blocks for command in COMMAND.findall(block.replace("\\\n", ""))]
    return [
        command for command in found if not command.startswith("python examples/")
    ]  # tests/examples runs those


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_the_commands_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for command in commands(page):
        if ours := OURS.fullmatch(command):  # in this process, which has paid for the imports
            try:
                import_module(f"canvasanneal.{ours[1]}").main(shlex.split(ours[2], comments=True))
            except SystemExit as stop:
                assert not stop.code, command
        else:
            subprocess.run(["bash", "-ec", command], check=True)


def test_the_authors_ways_to_decode_are_valid_settings():
    table = re.findall(
        r"^\| (\w+).*`(--sampling.*)` \|$", (ROOT / "docs/models.md").read_text(), re.MULTILINE
    )
    found = []
    for _, flags in table:
        cli.run(GenerateConfig, lambda config: found.append(config.sampling), flags.split())
    assert [family for family, _ in table] == ["SDAR", "LLaDA2", "Dream"]
    sdar, llada2, dream = found
    assert (sdar.tokens_per_step, llada2.threshold) == (1, 0.95)
    assert dream.block_length == dream.steps == dream.length and dream.remasking == "entropy"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_recipes_exist(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]
    for command, recipe in re.findall(r"canvasanneal[ .](\w+) [^\n`]*--recipe ([a-z][\w+-]*)", text):
        assert recipes.load(recipe, command)

"""Finds the commands and programs in a page of the manual."""

import re
import shlex
from itertools import groupby
from pathlib import Path
from textwrap import dedent
from typing import NamedTuple

from canvasanneal.__main__ import COMMANDS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
_LINE = re.compile(r"cat [^\n]*<<'END'\n.*?\nEND$|[^\n]+", re.DOTALL | re.MULTILINE)
_HEREDOC = re.compile(r"^cat > (\S+) <<'END'\n(.*?\n)END$", re.DOTALL | re.MULTILINE)
_SHORT_FORM = re.compile(rf"(?:{'|'.join(COMMANDS)}) --")  # as in `train --recipe gsm8k`
_OURS = re.compile(r"(?:^|[ /])canvasanneal [\w-]|(?:-m|--module) canvasanneal\b")


class Command(NamedTuple):
    launcher: list[str]
    """The words before the package's name, such as `torchrun --nproc-per-node 8 -m`."""
    name: str
    flags: list[str]


def blocks(text, language):
    return [dedent(body) for label, body in _BLOCK.findall(text) if label == language]


def shell_lines(block):
    """The block's lines, with continued lines joined and each here-document kept whole."""
    return _LINE.findall(block.replace("\\\n", ""))


def files_written(text):
    """The contents of each file that the text writes with a here-document, by name."""
    return dict(_HEREDOC.findall(text))


def nearest_yaml(text, name):
    """The YAML block nearest to the first mention of that file."""
    found = [block for block in _BLOCK.finditer(text) if block[1] == "yaml"]
    assert found, f"the page does not show {name}"
    return dedent(min(found, key=lambda block: abs(block.start() - text.index(name)))[2])


def quoted_lines(text):
    """Each line that calls this package, in inline code or in any block but `bash` and `python`."""
    inline = [" ".join(code.split()) for code in re.findall(r"`([^`]+)`", _BLOCK.sub("", text))]
    lines = [f"canvasanneal {code}" if _SHORT_FORM.match(code) else code for code in inline]
    for label, body in _BLOCK.findall(text):
        lines += shell_lines(body) if label not in ("bash", "python") else []
    return [line for line in dict.fromkeys(lines) if _OURS.search(line.partition("#")[0])]


def commands_in(line):
    """This package's commands in a line of shell, which may chain or redirect them."""
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    for _, part in groupby(lexer, lambda word: word in ("&&", "||", "|", ";", "&", ">", ">>")):
        words = [word for word in part if word not in ("...", "…")]
        for index, word in enumerate(words):
            if named := re.fullmatch(r"(?:\S*/)?canvasanneal|canvasanneal\.(\w+)", word):
                rest = words[index + 1 :]
                name, *flags = [named[1], *rest] if named[1] else rest
                yield Command(words[:index], name, flags)
                break

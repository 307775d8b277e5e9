"""Finding a model's folder, and reading the JSON in it."""

import glob
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from canvasanneal.errors import InputError, first_line, require
from canvasanneal.storage import json_object, read_bytes

# What accompanies the weights and is saved again beside them. Python files are copied, never run.
COMPANIONS = (
    "added_tokens.json",
    "chat_template.jinja",
    "generation_config.json",
    "*processor_config.json",
    "special_tokens_map.json",
    "tokenizer*.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "*.model",
    "*.tiktoken",
    "*.py",
    *("LICEN[CS]E*", "[Ll]icen[cs]e*", "*_LICEN[CS]E*", "NOTICE*", "Notice*", "USE_POLICY*"),
)
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
_BLOCKS_IN_NAME = re.compile(r"[-_]b([1-9]\d{0,2})(?![^\W_])")


def find_folder(path: str | Path, patterns: Sequence[str]) -> Path:
    """`path` if it is a folder, otherwise the files of that hub repository that match `patterns`.

    A hub id may end in @REVISION.
    """
    folder = Path(path).expanduser()
    if folder.is_dir():
        return folder
    require(not folder.exists(), f"{path} is a file: give the folder that holds it")
    from huggingface_hub import snapshot_download

    repository, _, revision = str(path).partition("@")
    try:
        return Path(snapshot_download(repository, allow_patterns=list(patterns), revision=revision or None))
    except Exception as error:  # the hub's errors, and its HTTP client's, share no other base
        reason = first_line(error)
        raise InputError(f"{path} is neither a folder nor a hub id that downloads: {reason}") from error


def hub_commit(path: str, file: str) -> str | None:
    """The commit at which a hub id stands, or None for a folder. Only that one file is fetched."""
    if Path(path).expanduser().is_dir():
        return None
    name = find_folder(path, (file,)).name  # of the snapshot
    return name if re.fullmatch("[0-9a-f]{40}", name) else None


def weight_files(folder: Path) -> list[str]:
    """The names of a model's weight files: those in its index, or its single file."""
    if not (folder / INDEX).exists():
        return [SINGLE]
    files = Settings.read(folder / INDEX).get("weight_map")
    valid = isinstance(files, dict) and all(
        isinstance(file, str) and Path(file).name == file for file in files.values()
    )
    require(valid, f"{folder / INDEX}: weight_map must map tensor names to files beside it")
    return sorted(set(files.values()))


def find_weights(path: str | Path) -> Path:
    """The model's folder, with its config, its index and the files that this names."""
    names = weight_files(find_folder(path, ("config.json", INDEX)))
    return find_folder(path, ("config.json", INDEX, *map(glob.escape, names)))


def block_size_in_name(path: str | Path) -> int | None:
    """The block size in a name like SDAR-4B-Chat-b32: of a hub id, a folder, a link or a cached snapshot."""
    for folder in (Path(str(path).partition("@")[0]), Path(os.path.realpath(path))) if path else ():
        name = folder.parents[1].name if folder.parent.name == "snapshots" else folder.name
        if found := _BLOCKS_IN_NAME.search(name):
            return int(found[1])
    return None


def read_companions(folder: Path) -> dict[str, bytes]:
    paths = (path for pattern in COMPANIONS for path in folder.glob(pattern))
    return {path.name: path.read_bytes() for path in paths if path.is_file()}


def write_json(path: Path, values: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")


@dataclass(frozen=True)
class Settings:
    """A JSON object whose errors name the file and the key."""

    source: str
    values: dict[str, Any]

    @classmethod
    def read(cls, path: Path) -> "Settings":
        require(path.is_file(), f"{path} is missing")
        return cls(str(path), json_object(read_bytes(path), path))

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def updated(self, /, **changes: Any) -> "Settings":
        return Settings(self.source, self.values | changes)

    def section(self, key: str) -> "Settings":
        value = self.get(key)
        require(isinstance(value, dict), f"{self.source}: {key} is {json.dumps(value)}, not an object")
        return Settings(f"{self.source}, {key}", value)

    def count(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        value = self.get(key, default)
        kind = "a positive integer" if least == 1 else f"an integer of at least {least}"
        require(type(value) is int and value >= least, f"{self.source}: {key} is {value!r}, not {kind}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        valid = type(value) in (int, float) and value > 0
        require(valid, f"{self.source}: {key} is {value!r}, not a positive number")
        return float(value)

    def implements(self, **choices: Any) -> None:
        """Refuse an option that changes the maths: each must be unset or have its given value (or values)."""
        for key, allowed in choices.items():
            options = allowed if isinstance(allowed, tuple) else (allowed,)
            value = self.get(key, options[0])
            require(
                value in options,
                f"{self.source}: {key} is {json.dumps(value)}; only {json.dumps(options[0])} is implemented",
            )

"""Rows of a folder or a hub data set. No data file of a folder is passed over in silence."""

import glob
import json
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from canvasanneal.errors import InputError, first_line, require
from canvasanneal.storage import read_text
from canvasanneal.tasks.data.files import BATCH_ROWS, KINDS, arrow_rows, file_rows, kind_of
from canvasanneal.tasks.data.row import DataRow

_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
_SAVED_SPLIT, _SAVED_SPLITS = "state.json", "dataset_dict.json"  # as save_to_disk writes them
_NOT_DATA = {"config.json", "dataset_info.json", "dataset_infos.json"}
# Documents, code and settings, which lie beside data.
_BESIDE_DATA = re.compile(
    r"(?i)(?:readme|licen[cs]e|notice|citation|requirements).*"
    r"|.*\.(?:md|rst|pdf|html|png|jpe?g|svg|py|ipynb|sh|ya?ml|toml|log|lock|bib)"
)
_READING_OPTIONS = ("field", "names", "column_names", "skiprows")  # which only the library applies
_USUAL_SPLITS = ("train", "test", "validation")

logger = logging.getLogger(__name__)


def data_set_rows(location: str, split: str, every_file: bool = True) -> Iterator[DataRow]:
    """The rows of "folder or hub id[:config[:split]]". Without `every_file`, the library picks the files."""
    name, configs, named_split = [*location.split(":", 2), "", ""][:3]
    is_folder = Path(name).is_dir()
    require(is_folder or _HUB_ID.fullmatch(name), f"{name}: no such file or folder, and not a hub id")
    for config in configs.split("+"):
        splits = _folder_splits(name, config or None, every_file) if is_folder else {}
        spec = named_split or (_unnamed_split(name, splits, split) if every_file else split)
        wanted = [part.partition("[")[0].strip() for part in spec.split("+")]
        if splits and all(splits.get(each) for each in wanted):
            yield from _sliced({each: _rows_in(splits[each]) for each in wanted}, spec, location)
            continue
        require(
            not splits or set(wanted) <= set(splits),
            f"{location}: cannot load this data set, whose splits are {', '.join(splits)} and not {spec}",
        )
        with _explaining(location):
            data = _load(name, config or None, spec)
        yield from _rows_of(data, f"{name}:{config}:{spec}")


def held_out_split(location: str) -> str | None:
    """The location of the test or validation split of a training folder that is given with none named."""
    folder = Path(location).expanduser()
    splits = _folder_splits(str(folder), None) if ":" not in location and folder.is_dir() else {}
    found = [name for name in _USUAL_SPLITS[1:] if name in splits and "train" in splits]
    return f"{folder}::{found[0]}" if found else None


def _unnamed_split(folder: str, splits: dict[str, list[Path]], usual: str) -> str:
    if len(splits) == 1 and (usual == "test" or "test" not in splits):
        return next(iter(splits))
    require(
        set(splits) <= set(_USUAL_SPLITS),
        f"{folder} has the splits {', '.join(splits)}: name one or more, as in {folder}::{'+'.join(splits)}",
    )
    if usual == "train" and len(splits) == len(_USUAL_SPLITS):
        logger.warning(
            "%s is not trained on; %s::train+validation would read it", splits["validation"], folder
        )
    return usual


def _folder_splits(folder: str, config: str | None, every_file: bool = True) -> dict[str, list[Path]]:
    """Each split's files or saved folder. It has none if only the library can read them."""
    import datasets

    root = Path(folder)
    if (root / _SAVED_SPLIT).is_file():
        return {}
    if every_file and (root / _SAVED_SPLITS).is_file():
        with _explaining(folder):
            return {name: [root / name] for name in json.loads(read_text(root / _SAVED_SPLITS))["splits"]}
    has_configs = (root / "README.md").is_file() and b"\nconfigs:" in (root / "README.md").read_bytes()
    files = [] if config or has_configs or not every_file else _data_files(root)
    if files:
        return _by_their_names(root, files)
    with _explaining(folder):
        settings = datasets.load_dataset_builder(folder, config).config
    has_options = any(getattr(settings, each, None) for each in _READING_OPTIONS)
    listed = {str(name): list(map(Path, paths)) for name, paths in (settings.data_files or {}).items()}
    return {name: paths * (not has_options and all(map(kind_of, paths))) for name, paths in listed.items()}


def _data_files(root: Path) -> list[Path]:
    found = sorted(map(Path, glob.glob("**", root_dir=root, recursive=True)))  # noqa: PTH207 (follows links)
    shown = (root / path for path in found if not any(part.startswith(("__", "~$")) for part in path.parts))
    visible = [path for path in shown if path.name not in _NOT_DATA and not path.is_dir()]
    files = [path for path in visible if kind_of(path)]
    others = [path for path in visible if not kind_of(path) and not _BESIDE_DATA.fullmatch(path.name)]
    require(
        not (files and others),
        f"{_listed(others)} cannot be read: move it out of {root}, or save it as a file that ends in {KINDS}",
    )
    return files


def _by_their_names(root: Path, files: list[Path]) -> dict[str, list[Path]]:
    """Each split's files, as the library assigns them by name. A file that it leaves out is refused."""
    from datasets.data_files import get_data_patterns, resolve_pattern

    base, splits = str(root.resolve()), {}
    with _explaining(str(root)):
        patterns = get_data_patterns(base)
    for name, own in patterns.items():
        matched = set()
        for pattern in own:
            with suppress(FileNotFoundError):
                matched.update(resolve_pattern(pattern, base))
        if found := [path for path in files if f"{base}/{path.relative_to(root)}" in matched]:
            splits[str(name)] = found
    left_out = sorted(set(files).difference(*splits.values()))
    require(
        not (splits and left_out),
        f"{_listed(left_out)} would not be read, since the names of other files in {root} say that they are "
        f"its {' and '.join(splits)} split: rename or move the files, or give one of them",
    )
    return splits or {"train": files}


def _listed(paths: list[Path]) -> str:
    return ", ".join(map(str, paths[:5])) + f" and {len(paths) - 5} more" * (len(paths) > 5)


def _rows_in(paths: list[Path]) -> list[DataRow]:
    rows: list[DataRow] = []
    for path in paths:
        if path.is_dir():
            with _explaining(str(path)):
                saved = _load(str(path), None, "")
            rows += _rows_of(saved, str(path))
        else:
            rows += file_rows(path)
    return rows


def _sliced(rows: dict[str, list[DataRow]], spec: str, location: str) -> Iterator[DataRow]:
    from datasets import ReadInstruction

    with _explaining(location):
        parts = ReadInstruction.from_spec(spec).to_absolute({name: len(rows[name]) for name in rows})
    for part in parts:
        yield from rows[part.splitname][part.from_ : part.to]


def _rows_of(data: Any, place: str) -> Iterable[DataRow]:
    rows = (
        dict(zip(batch, values, strict=True))
        for batch in data.with_format(None).iter(BATCH_ROWS)
        for values in zip(*batch.values(), strict=True)
    )
    return arrow_rows(rows, data.data.schema, place)


def _load(name: str, config: str | None, split: str) -> Any:
    import datasets

    if (Path(name) / _SAVED_SPLIT).is_file():
        return datasets.load_from_disk(name)
    data = datasets.load_dataset(name, config, split=split)
    if data.info.builder_name != "csv":
        return data
    # Left to guess, the library reads 007 as 7.0 and NA as nothing.
    text = datasets.Features(dict.fromkeys(data.column_names, datasets.Value("string")))
    return datasets.load_dataset(name, config, split=split, features=text, na_filter=False)


@contextmanager
def _explaining(location: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the library reports network, format and naming faults with many types
        advice = "give a local file, or owner/name:config:split"
        if re.search(r"\bgated (dataset|repo)", str(error)):
            advice = (
                f"accept its terms at https://huggingface.co/datasets/{location.partition(':')[0]}, "
                "then run `hf auth login` or set HF_TOKEN"
            )
        raise InputError(f"{location}: cannot load this data set ({first_line(error)}); {advice}") from None

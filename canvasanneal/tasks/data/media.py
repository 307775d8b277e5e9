"""Columns that hold an image, audio or video, which these models cannot read."""

import re
from typing import Any

from canvasanneal.errors import require
from canvasanneal.tasks.data.row import DataRow

_COLUMN = re.compile(r"(decoded_)?(image|img|audio|video)s?(_(\d+|path|url|file|bytes|base64)s?)?")
# A file's name, an address or base64. Other text may be, say, the name of a container image.
_REFERENCE = re.compile(
    r"\.(png|jpe?g|gif|webp|bmp|tiff?|svg|wav|mp3|flac|ogg|mp4|mov|webm)\b|^(data|https?):|^[\w+/=]{80}", re.I
)


def refuse_media(row: DataRow) -> None:
    """Refuse a row whose words alone would be only a part of its problem."""
    for name in filter(_COLUMN.fullmatch, row.fields):
        require(
            not _is_media(row.fields[name]),
            f"{row.source}: field {name!r} holds an image, audio or video, and only text is read: remove "
            "that column or, if the text is enough, name the text's column with task.prompt_column",
        )


def _is_media(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return any(map(_is_media, value.values() if isinstance(value, dict) else value))
    if isinstance(value, str):
        return bool(_REFERENCE.search(value))
    return not isinstance(value, int | float | None)

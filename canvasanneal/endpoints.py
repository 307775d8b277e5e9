"""Addresses and keys of OpenAI-compatible endpoints. No message here repeats a value, which may be a key."""

import os
import re
from typing import Any

from canvasanneal.errors import InputError, require

NO_KEY = "none"  # given no key, the client would send $OPENAI_API_KEY to whoever owns the address


def check_url(setting: str, url: str | None) -> None:
    """Refuse an address that could hold a secret, since it is printed and saved."""
    require(
        url is None or re.fullmatch(r"https?://[^\s@?#/][^\s@?#]*", url),
        f"{setting} must look like http://127.0.0.1:8000/v1, with no password or query in it",
    )


def read_key(setting: str, variable: str | None, required: bool = True) -> str | None:
    """The key in an environment variable, from where it reaches no process list and no saved settings."""
    if variable is None:
        return None
    key = os.environ.get(variable, "").strip()
    require(
        key or not required,
        f"{setting} must name an environment variable that holds a key; that one is unset or empty",
    )
    require(
        key.isascii() and key.isprintable(),
        f"${variable} holds a line break or another character that no key has",
    )
    return key or None


def hide_key(text: str, key: str | None) -> str:
    """The text without the key, which servers echo in errors. A short one, like "none", is no secret."""
    return text.replace(key, "[key]") if key and len(key) >= 8 else text


def connect(client_type: Any, setting: str, url: str | None, key: str | None, **options: Any) -> Any:
    """A client of the openai package that sends `key`, and no other account's credentials."""
    import openai

    # The client adds $OPENAI_ORG_ID and $OPENAI_PROJECT_ID, which belong with that key alone.
    is_openais = key == os.environ.get("OPENAI_API_KEY", "").strip()
    headers: dict[str, Any] = dict.fromkeys(
        () if is_openais else ("OpenAI-Organization", "OpenAI-Project"), openai.omit
    )
    headers["Authorization"] = f"Bearer {key or NO_KEY}"  # or one in $OPENAI_CUSTOM_HEADERS would win
    try:
        return client_type(base_url=url, api_key=key or NO_KEY, default_headers=headers, **options)
    except Exception as error:  # the HTTP library's own type
        raise InputError(f"{setting} cannot be used: {error}") from None

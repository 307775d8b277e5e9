"""Changes to a tokenizer's files that leave them in their published form, for any library that read them."""

import json
from collections.abc import Mapping
from typing import Any

from canvasanneal.storage import decode

Files = dict[str, bytes]

_PIPELINE, _CONFIG, TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
_ROLES, _ADDED = "special_tokens_map.json", "added_tokens.json"


def with_mask_token(files: Files, added_tokens: list[dict[str, Any]], mask_id: int) -> Files:
    """The files with a mask token. `added_tokens` are all the tokenizer's, as tokenizer.json lists them."""
    mask = next(token for token in added_tokens if token["id"] == mask_id)
    config, changed = _read(files, _CONFIG) | {"mask_token": mask["content"]}, {}
    if _PIPELINE in files:
        # Ids are given out in order, so the mask needs those before it that only the config declared.
        pipeline = _read(files, _PIPELINE)
        listed = {token["id"]: token for token in (*added_tokens, *pipeline["added_tokens"], mask)}
        changed[_PIPELINE] = pipeline | {"added_tokens": [listed[each] for each in sorted(listed)]}
    if "added_tokens_decoder" in config or _PIPELINE not in files:
        entries = {str(each["id"]): {k: v for k, v in each.items() if k != "id"} for each in added_tokens}
        config["added_tokens_decoder"] = entries | config.get("added_tokens_decoder", {})
    for name, entry in ((_ROLES, {"mask_token": mask["content"]}), (_ADDED, {mask["content"]: mask_id})):
        if name in files:
            changed[name] = _read(files, name) | entry
    return _written(files, changed | {_CONFIG: config})


def with_template(files: Files, template: str) -> Files:
    config = _read(files, _CONFIG)
    changed = {_CONFIG: config | {"chat_template": template}} if "chat_template" in config else {}
    return _written(files, changed) | {TEMPLATE: template.encode()}


def _read(files: Files, name: str) -> dict[str, Any]:
    return json.loads(decode(files.get(name, b"{}")))


def _written(files: Files, changed: Mapping[str, Any]) -> Files:
    return files | {
        name: json.dumps(each, ensure_ascii=False, indent=2).encode() for name, each in changed.items()
    }

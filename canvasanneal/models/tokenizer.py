"""Text to token ids and back, with no remote code."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers
import torch
from torch import Tensor

from canvasanneal.errors import InputError, first_line, require
from canvasanneal.models.chat_template import BARE_TEMPLATE, Messages, Tools, render
from canvasanneal.models.family import Family, find_family
from canvasanneal.models.files import COMPANIONS, Settings, find_folder

NO_MASK = -1  # the `mask_id` of a model that has no mask token. It still marks a position to be filled

# Tags inside a turn. Some vocabularies mark them special, yet traces and tool calls need their ids.
_MARKUP = re.compile(r"</?(think|reasoning|answer|tools|tool_call|tool_response)>|<\|channel>|<channel\|>")
# Gemma 4's tags around a thought. In all text outside this file they are spelt as other models spell them.
_CHANNEL_TAGS = {"<think>": "<|channel>thought", "</think>": "<channel|>"}
# Private-use characters, set inside a special token that was typed as text while the template is applied.
_BREAK = "\ue000\uf8ff\ue000"
_CONTEXT = 8  # tokens, which hold at least one whole character


@dataclass(frozen=True)
class SpecialTokens:
    mask_id: int
    eos_id: int
    end_of_turn_id: int
    """What closes the assistant's turn in the chat form; `eos_id` where there is none."""
    stop_ids: tuple[int, ...]
    """A completion ends at the first of these: the end of the text or of the turn."""


class Tokenizer:
    """A mask, end or turn token typed in a text stays text: only the chat template makes real ones."""

    def __init__(self, backend: Any, special: SpecialTokens) -> None:
        self._backend, self._stop_ids = backend, frozenset(special.stop_ids)
        # The library can mark a token as special but not unmark it, except in its stored form.
        stored = json.loads(backend.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
        self.added_tokens = [dict(token) for token in stored["added_tokens"]]
        for token in stored["added_tokens"]:
            token["special"] = token["id"] in (special.mask_id, *special.stop_ids) or (
                token["special"] and not _MARKUP.fullmatch(token["content"])
            )
        has_channels = any(token["content"] == "<|channel>" for token in stored["added_tokens"])
        self._own_tags = _CHANNEL_TAGS if has_channels else {}
        self._marked, self._literal = map(tokenizers.Tokenizer.from_str, [json.dumps(stored)] * 2)
        self._literal.encode_special_tokens = True
        texts = sorted((token["content"] for token in stored["added_tokens"] if token["special"]), key=len)
        self._special = re.compile(f"({'|'.join(map(re.escape, reversed(texts))) or '(?!)'})")

    def encode(self, text: str) -> Tensor:
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Sequence[str]) -> list[Tensor]:
        return [torch.tensor(ids, dtype=torch.int64) for ids in self._encode(self._literal, texts)]

    def encode_prompt(self, messages: Messages, tools: Tools = None) -> Tensor:
        """The token ids of a conversation under the chat template, up to the generation prompt's end."""
        return self.encode_rendered([self.render(messages, tools)])[0]

    def render(
        self, messages: Messages, tools: Tools = None, *, opens_reply: bool = True, is_checked: bool = True
    ) -> str:
        """The chat template's text, in which all that the conversation holds is `escaped`."""
        shown = self.escaped((messages, tools))
        return self._in_usual_tags(
            render(self._backend, *shown, opens_reply=opens_reply, is_checked=is_checked)
        )

    def escaped(self, value: Any) -> Any:
        """The value, with each text in it marked so that `encode_rendered` makes no special token of it."""
        if isinstance(value, str):
            return self._special.sub(lambda token: token[0][0] + _BREAK + token[0][1:], value)
        if isinstance(value, Mapping):
            return {self.escaped(key): self.escaped(item) for key, item in value.items()}
        return [self.escaped(item) for item in value] if isinstance(value, list | tuple) else value

    def encode_rendered(self, texts: Sequence[str]) -> list[Tensor]:
        """The token ids of texts whose special tokens are real ones, unless they are escaped."""
        return [
            torch.tensor(self._encode_pieces(text) if _BREAK in text else ids, dtype=torch.int64)
            for text, ids in zip(texts, self._encode(self._marked, texts), strict=True)
        ]

    def is_rendered(self, text: str) -> bool:
        """Whether a text begins, and opens the assistant's turn, as the chat template does."""
        head, tail = self._frame
        return bool(self._special.search(head + tail)) and text.startswith(head) and tail in text

    def opens_turn(self, text: str) -> bool:
        """Whether a rendered text ends where the assistant's turn begins."""
        return self.is_rendered(text) and text.rstrip().endswith(self._frame[1])

    def holds_turns(self, text: str) -> bool:
        """Whether a text is rendered, by a template whose first and last marks no user would type."""
        return self.is_rendered(text) and all(map(self._special.search, self._frame))

    def start_text(self, insists: bool = False) -> str:
        """The tokens that the tokenizer puts before a document; if there are none, its BOS if `insists`."""
        framed = self._marked.encode("a")
        start = "".join(framed.tokens[: framed.special_tokens_mask.index(0)])
        return start or (self._backend.bos_token or "") * insists

    def decode(self, ids: Tensor | Sequence[int], after: Sequence[int] = ()) -> str:
        """The text before the first stop token. Other special tokens, such as <think>, are kept.

        It goes on from the tokens `after`, if any are given: some decoders strip a space from a text's start.
        """
        values, context = ids.tolist() if isinstance(ids, Tensor) else list(ids), list(after[-_CONTEXT:])
        text = self._decode(context + values[: self.end(values)])
        return text[len(self._decode(context)) :] if context else text

    def spell(self, ids: Tensor) -> list[str]:
        """Each token's own text, end tokens included."""
        return self._marked.decode_batch(ids[:, None].tolist(), skip_special_tokens=False)

    def decode_all(self, ids: Tensor) -> str:
        """The whole text, stop tokens included."""
        return self._decode(ids.tolist())

    def live_ids(self, ids: Tensor) -> list[int]:
        """The ids up to and including the first stop token."""
        values = ids.tolist()
        return values[: self.end(values) + 1]

    def end(self, ids: Sequence[int]) -> int:
        """The place of the first stop token, or the length if there is none."""
        return next((i for i, value in enumerate(ids) if value in self._stop_ids), len(ids))

    @cached_property
    def _frame(self) -> tuple[str, str]:
        """What the chat template writes first, whoever speaks, and what it writes after the user's words."""
        asked = [{"role": "user", "content": _BREAK}]
        head, _, tail = render(self._backend, asked).partition(_BREAK)
        with suppress(InputError):  # it may allow no system message
            other = render(self._backend, [{"role": "system", "content": "?"}, *asked])
            head = os.path.commonprefix([head, other])  # noqa: RUF071 (of texts, not paths)
        first = self._special.match(head)
        return first[0] if first else head, tail.removesuffix("<think>\n").rstrip()

    def _decode(self, ids: Sequence[int]) -> str:
        return self._in_usual_tags(self._marked.decode(ids, skip_special_tokens=False))

    def _in_usual_tags(self, text: str) -> str:
        for usual, own in self._own_tags.items():
            text = text.replace(own, usual)
        return text

    def _encode(self, pipeline: Any, texts: Sequence[str]) -> list[list[int]]:
        for usual, own in self._own_tags.items():
            texts = [text.replace(usual, own) for text in texts]
        try:
            return [each.ids for each in pipeline.encode_batch_fast(list(texts), add_special_tokens=False)]
        except TypeError as error:  # JSON can spell a lone surrogate, which is not text
            raise InputError("a text to tokenise is not valid Unicode") from error

    def _encode_pieces(self, text: str) -> list[int]:
        """The ids of a text with escapes. The template's special tokens are the split's odd pieces."""
        ids: list[int] = []
        for index, piece in enumerate(self._special.split(text)):
            ids += self._encode(self._marked if index % 2 else self._literal, [piece.replace(_BREAK, "")])[0]
        return ids


def load_tokenizer(path: str | Path) -> Tokenizer:
    """The tokenizer of a model's folder or hub id. No weights are read or downloaded."""
    folder = find_folder(path, ("config.json", *COMPANIONS))
    config = Settings.read(folder / "config.json")
    _, tokenizer = read_vocabulary(folder, config, find_family(config))
    if tokenizer is None:
        raise InputError(f"{path} has no tokenizer: it needs tokenizer.json, vocab.json or vocab.txt")
    return tokenizer


def read_vocabulary(
    folder: Path, config: Settings, family: Family | None, bare_prompts: bool = False
) -> tuple[SpecialTokens, Tokenizer | None]:
    """The special tokens and the tokenizer. An autoregressive model gains a mask at the next free id."""
    backend = _read_backend(folder, family)
    if bare_prompts:
        require(
            backend is not None and backend.eos_token,
            f"bare_prompts needs an end token in {folder}'s tokenizer",
        )
        backend.chat_template = BARE_TEMPLATE
    if family is not None and family.needs_conversion(config):
        if backend is not None:
            backend.add_special_tokens({"mask_token": family.mask_token})
        mask_id = config.count("vocab_size") if backend is None else backend.mask_token_id
        config = config.updated(mask_token_id=mask_id)
    path = folder / "generation_config.json"
    special = find_special_tokens(config, family, backend, Settings.read(path) if path.exists() else None)
    return special, None if backend is None else Tokenizer(backend, special)


def find_special_tokens(
    config: Settings, family: Family | None, backend: Any, generation: Settings | None = None
) -> SpecialTokens:
    """The mask and end tokens, each from the config, else the tokenizer, else the family's name for it."""
    masks, ends, turns = _ids(config, "mask_token_id"), _ids(config, "eos_token_id"), []
    if backend is not None:
        lookup = backend.backend_tokenizer.token_to_id
        masks += [backend.mask_token_id, lookup(family.mask_token) if family and family.mask_token else None]
        ends += [backend.eos_token_id, None if family else backend.sep_token_id]
        turns += [_end_of_turn(backend), lookup(family.end_of_turn) if family else None]
    masks, ends, turns = ([value for value in ids if value is not None] for ids in (masks, ends, turns))
    if not ends and config.get("text_config"):  # where transformers keeps a multimodal model's
        ends = _ids(config.section("text_config"), "eos_token_id")
    if family is not None and family.mask_token is None:  # whatever its tokenizer calls a mask
        masks = [NO_MASK]
    require(masks, f"{config.source}: the model has no mask token; set mask_token_id")
    require(ends, f"{config.source}: the model has no end-of-text token; set eos_token_id")
    stop_ids = tuple(dict.fromkeys(ends + turns + (_ids(generation, "eos_token_id") if generation else [])))
    require(masks[0] not in stop_ids, f"{config.source}: the mask token {masks[0]} is also an end token")
    return SpecialTokens(masks[0], ends[0], (turns or ends)[0], stop_ids)


def _ids(config: Settings, key: str) -> list[Any]:
    value = config.get(key, [])
    ids = value if isinstance(value, list) else [value]
    require(
        all(type(i) is int and i >= 0 for i in ids),
        f"{config.source}: {key} is {json.dumps(value)}, not an id",
    )
    return list(ids)


def _end_of_turn(backend: Any) -> int | None:
    """The special token that the chat template puts after the assistant's words."""
    if not backend.chat_template:
        return None
    turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _BREAK}]
    after = render(backend, turns, opens_reply=False).partition(_BREAK)[2].lstrip()
    tokens = backend.backend_tokenizer.get_added_tokens_decoder()
    return next((i for i, token in tokens.items() if token.special and after.startswith(token.content)), None)


def _read_backend(folder: Path, family: Family | None) -> Any:
    if not any((folder / name).exists() for name in ("tokenizer.json", "vocab.json", "vocab.txt")):
        return None
    import transformers

    try:
        reader = getattr(transformers, family.tokenizer_class if family else "AutoTokenizer")
        backend = reader.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises nothing narrower
        raise InputError(f"{folder}: cannot read the tokenizer: {first_line(error)}") from error
    require(hasattr(backend, "backend_tokenizer"), f"{folder}: the tokenizer needs a tokenizer.json")
    return backend

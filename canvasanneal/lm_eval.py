"""EleutherAI's lm-evaluation-harness, with this package's models as `--model canvasanneal`."""

import functools
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from canvasanneal import cli
from canvasanneal.conversation import Conversation, encode_text, opening_of, render
from canvasanneal.errors import require
from canvasanneal.evaluation.likelihood import log_likelihoods
from canvasanneal.evaluation.subject import Subject
from canvasanneal.grouping import grouped
from canvasanneal.models.config import ModelConfig
from canvasanneal.models.policy import Policy
from canvasanneal.runs.config import RunChoice
from canvasanneal.runs.export import trained_model
from canvasanneal.sampling.batcher import digest, fit_settings
from canvasanneal.sampling.config import SamplingConfig
from canvasanneal.sampling.sampler import sample
from canvasanneal.settings.bounds import COUNT, Checked
from canvasanneal.settings.layers import gather
from canvasanneal.settings.parsing import resolve
from canvasanneal.tasks.answers.tool_calls import END_THINK, THINK
from canvasanneal.terminal import progress

try:
    import lm_eval.models  # noqa: F401 (it lists its own models only while no other is registered)
    from lm_eval.api.instance import Instance
    from lm_eval.api.model import LM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"{error}: install the extra, with pip install 'canvasanneal[lm-eval]'"
    ) from error

_CHUNK = 256  # requests between two reports of progress
_ALIASES = {"pretrained": "path", "peft": "adapter"}  # the harness's names
_OF_REQUEST = ("temperature", "top_p", "top_k")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class HarnessConfig(RunChoice, Checked):
    model: ModelConfig = field(default_factory=ModelConfig)
    sampling: SamplingConfig = field(default_factory=SamplingConfig)
    samples: int = field(default=128, metadata=COUNT)
    """The most maskings of a continuation."""
    seed: int = 0
    add_bos_token: bool | None = None
    """Whether a document begins with the start token. By default the tokenizer decides."""
    think_end_token: str = END_THINK
    """What ends a reply's thought. Only the text after it is the answer."""


@register_model("canvasanneal")
class CanvasAnnealLM(LM):
    """Takes each setting of `HarnessConfig` by its bare name, and a model's `recipe`."""

    def __init__(
        self,
        run: str | Path | None = None,
        batch_size: str | int | None = None,
        max_batch_size: int | None = None,
        trust_remote_code: bool = False,  # the harness passes it on; no code of a model is run either way
        **settings: Any,
    ) -> None:
        super().__init__()
        require(
            int(os.environ.get("WORLD_SIZE", 1)) == 1,
            "each process would score every document: run this once, without a launcher",
        )
        require(
            str(batch_size or 1).partition(":")[0] in ("1", "auto") and not max_batch_size,
            "batches are sized in tokens: leave --batch_size out, or give max_batch_tokens in --model_args",
        )
        self.config = _resolve({"run": run, **settings})
        self.subject = Subject.find(self.config.model, self.config.sampling)
        self.tokenizer, self._device = self.subject.tokenizer, self.subject.device

    @functools.cached_property
    def model(self) -> Policy:
        """The policy, loaded on first use, after the tasks have been read and their lengths checked."""
        return self.subject.load()

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        self._require_likelihoods()
        pairs = [self._pair(*request.args) for request in requests]
        for request, (context, continuation) in zip(requests, pairs, strict=True):
            self._check_room(request, self.subject.skeleton.blocks.end(len(context), len(continuation)))
        return self._answer("loglikelihood", requests, lambda part: self._judge(pairs[part]))

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        self._require_likelihoods()

        def score(part: slice) -> list[float]:
            return [sum(self._bounds(list(self._windows(*request.args)))) for request in requests[part]]

        return self._answer("loglikelihood_rolling", requests, score)

    def generate_until(self, requests: list[Instance]) -> list[str]:
        prompts = [self._context(request.args[0]) for request in requests]
        asked = [self._decoding(request.args[1]) for request in requests]
        repeats: Counter[bytes] = Counter()
        keys = []
        for request, prompt in zip(requests, prompts, strict=True):
            self._check_room(request, len(prompt) + self.config.sampling.length)
            repeats[content := prompt.numpy().tobytes()] += 1
            keys.append(digest(content) + repeats[content])

        def write(part: slice) -> list[str]:
            configs, stops, limits = zip(*asked[part], strict=True)
            rows = self._sample(prompts[part], configs, keys[part])
            return [
                self._answer_in(request.args[0], prompt, row[:limit], until)
                for request, prompt, row, limit, until in zip(
                    requests[part], prompts[part], rows, limits, stops, strict=True
                )
            ]

        return self._answer("generate_until", requests, write)

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """The prompt's text. Without a generation prompt, the last message is the opening of the reply."""
        if add_generation_prompt:
            return render(self.tokenizer, Conversation(chat_history))[0]
        return render(self.tokenizer, Conversation(chat_history[:-1], begun=chat_history[-1]["content"]))[0]

    @property
    def tokenizer_name(self) -> str:
        return self.subject.path.replace("/", "__")

    def get_model_info(self) -> dict[str, Any]:
        """The harness stores this with its results."""
        return {"canvasanneal": asdict(self.config)}

    def _require_likelihoods(self) -> None:
        self.subject.skeleton.require_mask("a task that is scored by likelihood", "choose a generative task")

    def _answer(self, kind: str, requests: list[Instance], work: Callable[[slice], list[Any]]) -> list[Any]:
        results: list[Any] = []
        with progress(kind, len(requests), shown=True) as advance:
            for start in range(0, len(requests), _CHUNK):
                results += work(slice(start, start + _CHUNK))
                for request, result in zip(requests[start:], results[start:], strict=False):
                    self.cache_hook.add_partial(kind, request.args, result)
                advance(len(results) - start)
        return results

    def _judge(self, pairs: list[tuple[Tensor, Tensor]]) -> list[tuple[float, bool]]:
        """A continuation is greedy if a canvas of its length, filled one best token at a time, spells it."""
        canvases = {(context.numpy().tobytes(), len(rest)): context for context, rest in pairs if len(rest)}
        budget = self.config.sampling.max_batch_tokens
        configs = [
            SamplingConfig(size, size, size, max_batch_tokens=budget, cuda_graphs=False)
            for _, size in canvases
        ]
        rows = self._sample(list(canvases.values()), configs, [0] * len(configs))
        greedy = dict(zip(canvases, rows, strict=True))
        return [
            (bound, not len(rest) or torch.equal(greedy[context.numpy().tobytes(), len(rest)], rest))
            for bound, (context, rest) in zip(self._bounds(pairs), pairs, strict=True)
        ]

    def _bounds(self, pairs: list[tuple[Tensor, Tensor]]) -> list[float]:
        config = self.config
        return log_likelihoods(
            self.model, pairs, config.samples, config.seed, config.sampling.max_batch_tokens
        )

    def _sample(
        self, prompts: list[Tensor], configs: Sequence[SamplingConfig], keys: list[int]
    ) -> list[Tensor]:
        rows: dict[int, Tensor] = {}
        for config, indices in grouped(range(len(configs)), configs.__getitem__).items():
            chosen, own_keys = [prompts[i] for i in indices], [keys[i] for i in indices]
            samples = sample(self.model, chosen, config, seed=self.config.seed, keys=own_keys)
            rows.update(zip(indices, samples.tokens, strict=True))
        return [rows[index] for index in range(len(prompts))]

    def _decoding(self, given: dict[str, Any]) -> tuple[SamplingConfig, list[str], int]:
        """A request's sampler, stop strings and most tokens. The canvas is the same for all requests."""
        length = self.config.sampling.length
        options = dict(normalize_gen_kwargs(given, length))
        until, limit, _ = (options.pop(name) for name in ("until", "max_gen_toks", "do_sample"))
        drawing = {name: value for name in _OF_REQUEST if (value := options.pop(name, None))}
        if options:
            _warn_once(f"These generation settings do not apply to a diffusion model: {', '.join(options)}")
        if limit > length:
            _warn_once(
                f"A task allows {limit} tokens, but the canvas has {length}; length= in --model_args sets it"
            )
        sampling = replace(self.config.sampling, **drawing, stop_early=True)
        return fit_settings(self.subject.skeleton, sampling), until, limit

    def _answer_in(self, context: str, prompt: Tensor, tokens: Tensor, stops: list[str]) -> str:
        """What the model wrote after any thought, up to the first of the stop strings."""
        is_new_turn = self.tokenizer.opens_turn(context)
        text = self.tokenizer.decode(tokens, () if is_new_turn else prompt.tolist())
        _, closed, rest = text.rpartition(self.config.think_end_token)
        if closed:
            text = rest.lstrip()
        elif (opening_of(context).text + text).lstrip().startswith(THINK):
            return ""
        return min([text, *(text.partition(stop)[0] for stop in stops if stop)], key=len)

    def _context(self, text: str) -> Tensor:
        """A context's ids. As in the harness, an empty one is the start token, or else the end token."""
        ids = encode_text(self.tokenizer, text, self.config.add_bos_token if text else True)
        return ids if len(ids) else torch.tensor([self.subject.skeleton.eos_id])

    def _pair(self, context: str, continuation: str) -> tuple[Tensor, Tensor]:
        """The whole text's tokens, parted where the context ends. A space belongs to the word after it."""
        kept = context.rstrip(" ")
        continuation = context[len(kept) :] + continuation
        added = self.tokenizer.escaped(continuation) if self.tokenizer.is_rendered(kept) else continuation
        ids, whole = self._context(kept), self._context(kept + added)
        is_parted = kept and torch.equal(whole[: len(ids)], ids)
        return ids, whole[len(ids) :] if is_parted else self.tokenizer.encode(continuation)

    def _windows(self, text: str) -> Iterator[tuple[Tensor, Tensor]]:
        """Each token is scored once. After the first window, half of each is context."""
        width = self.subject.skeleton.max_length
        ids = torch.cat([self._context(""), self.tokenizer.encode(text)])
        yield ids[:1], ids[1:width]
        for start in range(width, len(ids), width // 2):
            yield ids[start - width // 2 : start], ids[start : start + width // 2]

    def _check_room(self, request: Instance, tokens: int) -> None:
        most = self.subject.skeleton.max_length
        require(
            tokens <= most,
            f"document {request.doc_id} of {request.task_name} needs {tokens} tokens, "
            f"and the model takes {most}: lower --num_fewshot, or for generation the canvas's length",
        )


def _resolve(settings: dict[str, Any]) -> HarnessConfig:
    sections: dict[str, Any] = {"model": ModelConfig, "sampling": SamplingConfig}
    places = {own.name: f"{name}.{own.name}" for name, kind in sections.items() for own in fields(kind)}
    places |= {alias: places[name] for alias, name in _ALIASES.items()}
    places["recipe"] = "recipe"
    places |= {own.name: own.name for own in fields(HarnessConfig) if own.name not in sections}
    for name in settings:
        require(name not in _OF_REQUEST, f"{name} is the task's to set: give it in --gen_kwargs")
        require(
            name in places,
            f"--model_args has no setting {name!r}: choose from {', '.join(places)}",
        )
    given = {
        places[name]: str(value) if isinstance(value, Path) else value for name, value in settings.items()
    }
    if given["run"] is None:
        require(
            given.keys() & {"model.path", "recipe"},
            "--model_args needs a model as pretrained=PATH, or a run as run=FOLDER",
        )
    else:
        require(not given.keys() & {"model.path", "model.adapter"}, "give either run, or pretrained and peft")
    config = resolve(HarnessConfig, *gather(HarnessConfig, "lm-eval", given))
    return replace(config, model=trained_model(config.run, config.model, config.checkpoint))


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning(message)


def main() -> None:
    """The harness's own command line."""
    from lm_eval.__main__ import cli_evaluate

    with cli.errors_in_one_line():
        cli_evaluate()


if __name__ == "__main__":
    main()

"""One prompt's canvas, shown as it fills."""

import logging
from itertools import groupby

from rich.console import Console
from rich.live import Live
from rich.text import Text

from canvasanneal.conversation import Conversation, encode_prompts, read_reply
from canvasanneal.errors import InputError, RunError, escape_controls
from canvasanneal.evaluation.config import GenerateConfig
from canvasanneal.evaluation.subject import Subject
from canvasanneal.runs.export import trained_model
from canvasanneal.sampling.batcher import Batcher, digest
from canvasanneal.tasks.base import Example
from canvasanneal.tasks.loading import build_task

logger = logging.getLogger(__name__)


def answer(config: GenerateConfig) -> str:
    """The reply, with the tokens that `sample` gives. The canvas is drawn if stderr is a terminal."""
    if not (config.prompt or "").strip():
        raise InputError("give the question with --prompt")
    model, sampling = trained_model(config.run, config.model, config.checkpoint), config.sampling
    subject = Subject.find(model, sampling)
    conversation = Conversation([{"role": "user", "content": config.prompt}])
    if config.task:
        conversation = Conversation.of(build_task(config.task), Example(config.prompt, None))
        if len(labels := config.task.labels) > 1:
            logger.warning("The prompt is posed as a problem of %s; --task.name chooses another", labels[0])
    [(prompt, opening)] = encode_prompts(subject.tokenizer, [conversation])
    width, most = len(prompt) + sampling.length, subject.skeleton.max_length
    if width > most:
        raise InputError(
            f"the prompt's {len(prompt)} tokens and sampling.length {sampling.length} pass the model's {most}"
        )

    console = Console(stderr=True)
    with (
        Batcher(subject.load(), sampling, 1, width) as batcher,
        Live(console=console, transient=True, refresh_per_second=20) as live,
    ):
        [row] = batcher.add(prompt, seed=config.seed, key=digest(prompt.numpy().tobytes()))
        while batcher:
            if console.is_terminal:
                live.update(_picture(batcher.read(row).tolist(), subject))
            batcher.step()
    if row.error:
        raise RunError(row.error)
    return str(read_reply(subject.tokenizer, opening.text, batcher.read(row).tolist()))


def _picture(canvas: list[int], subject: Subject) -> Text:
    marks = {subject.skeleton.mask_id: "░", **dict.fromkeys(subject.skeleton.stop_ids, "·")}
    picture = Text(overflow="fold")
    for mark, tokens in groupby(canvas, marks.get):
        run = list(tokens)
        picture.append(
            mark * len(run) if mark else escape_controls(subject.tokenizer.decode(run)), mark and "dim"
        )
    return picture

"""One prompt's canvas, shown as it fills."""

import logging
from itertools import groupby

from rich.console import Console
from rich.live import Live
from rich.text import Text

from canvasanneal.conversation import Conversation, Opening, Prompt, encode_prompts, encode_text, read_reply
from canvasanneal.errors import InputError, RunError, escape_controls, require
from canvasanneal.evaluation.config import GenerateConfig
from canvasanneal.evaluation.gaps import as_one_block, close_gaps, encode_gaps
from canvasanneal.evaluation.subject import Subject
from canvasanneal.models.tokenizer import Tokenizer
from canvasanneal.runs.export import trained_model
from canvasanneal.sampling.batcher import Batcher, digest
from canvasanneal.sampling.config import SamplingConfig
from canvasanneal.sampling.sampler import unseen_suffix
from canvasanneal.tasks.base import Example
from canvasanneal.tasks.config import TaskConfig
from canvasanneal.tasks.loading import build_task

logger = logging.getLogger(__name__)


def answer(config: GenerateConfig) -> str:
    """The reply, with the tokens that `sample` gives. The canvas is drawn if stderr is a terminal."""
    question, text = config.prompt if (config.prompt or "").strip() else None, config.canvas
    require(question or text is not None, "give the question with --prompt, or a text with gaps as --canvas")
    require(question or not config.task, "give the task's question with --prompt")
    model, sampling = trained_model(config.run, config.model, config.checkpoint), config.sampling
    if text is not None:  # the length is known only with the tokenizer, and until then any block will do
        sampling = as_one_block(sampling, SamplingConfig.block_length)
    subject = Subject.find(model, sampling)
    (prompt, opening), canvas = _prompt(question, config.task, subject.tokenizer), None
    if text is not None:
        canvas = encode_gaps(subject.skeleton, text, is_reply=bool(question))
        sampling = as_one_block(sampling, len(canvas))
        if why := unseen_suffix(subject.skeleton, sampling, prompt, canvas):
            raise InputError(why)
    width, most = len(prompt) + sampling.length, subject.skeleton.max_length
    if width > most:
        length = "sampling.length" if canvas is None else "the canvas's"
        raise InputError(
            f"the prompt's {len(prompt)} tokens and {length} {sampling.length} pass the model's {most}"
        )

    console = Console(stderr=True)
    with (
        Batcher(subject.load(), sampling, 1, width) as batcher,
        Live(console=console, transient=True, refresh_per_second=20) as live,
    ):
        [row] = batcher.add(prompt, canvas=canvas, seed=config.seed, key=digest(prompt.numpy().tobytes()))
        while batcher:
            if console.is_terminal:
                live.update(_picture(batcher.read(row).tolist(), subject))
            batcher.step()
    if row.error:
        raise RunError(row.error)
    tokens = batcher.read(row).tolist()
    if canvas is not None:
        tokens = close_gaps(subject.skeleton, canvas.tolist(), tokens)
    return str(read_reply(subject.tokenizer, opening.text, tokens))


def _prompt(question: str | None, task: TaskConfig | None, tokenizer: Tokenizer) -> Prompt:
    """The question under the chat template or, with none, what begins a plain document."""
    if question is None:
        return Prompt(encode_text(tokenizer, ""), Opening())
    conversation = Conversation([{"role": "user", "content": question}])
    if task:
        conversation = Conversation.of(build_task(task), Example(question, None))
        if len(labels := task.labels) > 1:
            logger.warning("The prompt is posed as a problem of %s; --task.name chooses another", labels[0])
    return encode_prompts(tokenizer, [conversation])[0]


def _picture(canvas: list[int], subject: Subject) -> Text:
    marks = {subject.skeleton.mask_id: "░", **dict.fromkeys(subject.skeleton.stop_ids, "·")}
    picture = Text(overflow="fold")
    for mark, tokens in groupby(canvas, marks.get):
        run = list(tokens)
        picture.append(
            mark * len(run) if mark else escape_controls(subject.tokenizer.decode(run)), mark and "dim"
        )
    return picture

"""One prompt's canvas, shown as it fills."""

import logging
from contextlib import closing
from dataclasses import replace
from itertools import groupby

from rich.console import Console
from rich.live import Live
from rich.text import Text

from canvasanneal.conversation import Conversation, Opening, Prompt, encode_prompts, encode_text, read_reply
from canvasanneal.episodes import Job, Player
from canvasanneal.errors import InputError, RunError, escape_controls, require
from canvasanneal.evaluation.config import GenerateConfig
from canvasanneal.evaluation.gaps import as_one_block, close_gaps, encode_gaps
from canvasanneal.evaluation.subject import Subject
from canvasanneal.models.tokenizer import Tokenizer
from canvasanneal.prompts import Problem
from canvasanneal.runs.export import trained_model
from canvasanneal.sampling.batcher import digest
from canvasanneal.sampling.sampler import unseen_suffix
from canvasanneal.tasks.base import Example, Task
from canvasanneal.tasks.config import CUSTOM, TaskConfig
from canvasanneal.tasks.environments.hosts import Environments
from canvasanneal.tasks.environments.transcript import Transcript
from canvasanneal.tasks.loading import build_task
from canvasanneal.turns import conversation_of

logger = logging.getLogger(__name__)


def answer(config: GenerateConfig) -> str:
    """The reply that `sample` gives, or an episode's transcript. A terminal shows the canvas filling."""
    question, text = config.prompt if (config.prompt or "").strip() else None, config.canvas
    task = build_task(config.task or TaskConfig(CUSTOM))
    asked = [{"role": "user", "content": question or ""}]
    example = Example(question or "", None, source="the prompt", columns={"prompt": asked, **config.row})
    is_asked = bool(question or task.of(example).settings.environment_factory)  # which may supply the prompt
    require(is_asked or text is not None, "give the question with --prompt, or a text with gaps as --canvas")
    require(is_asked or not config.task, "give the task's question with --prompt")
    model, sampling = trained_model(config.run, config.model, config.checkpoint), config.sampling
    if text is not None:  # the length is known only with the tokenizer, and until then any block will do
        sampling = replace(sampling, block_length=None)
    subject = Subject.find(model, sampling)
    (prompt, opening), canvas = (
        _prompt(example if is_asked else None, task if config.task else None, subject.tokenizer),
        None,
    )
    if text is not None:
        canvas = encode_gaps(subject.skeleton, text, is_reply=is_asked)
        sampling = as_one_block(subject.skeleton, sampling, len(canvas))
        if why := unseen_suffix(subject.skeleton, sampling, prompt, canvas):
            raise InputError(why)
    width, most = len(prompt) + sampling.length, subject.skeleton.max_length
    if width > most:
        length = "sampling.length" if canvas is None else "the canvas's"
        raise InputError(
            f"the prompt's {len(prompt)} tokens and {length} {sampling.length} pass the model's {most}"
        )

    console, problem = Console(stderr=True), Problem(example, prompt, opening)
    job = Job(problem, digest(prompt.numpy().tobytes()), [0], [] if canvas is None else [canvas])
    with (
        closing(Environments(task)) as environments,
        Player(subject.load(), sampling, environments, [job], config.seed) as player,
        Live(console=console, transient=True, refresh_per_second=20) as live,
    ):
        while not (ended := player.step()):
            for drawn in player.canvases() if console.is_terminal else ():
                live.update(_picture(drawn.tolist(), subject))
    if transcript := ended[0].transcript:
        return _as_text(transcript)
    tokens = ended[0].turns[0].tokens.tolist()
    if canvas is not None:
        tokens = close_gaps(subject.skeleton, canvas.tolist(), tokens)
    return str(read_reply(subject.tokenizer, opening.text, tokens))


def _prompt(example: Example | None, task: Task | None, tokenizer: Tokenizer) -> Prompt:
    """The question under the chat template or, with none, what begins a plain document."""
    if example is None:
        return Prompt(encode_text(tokenizer, ""), Opening())
    conversation = Conversation([{"role": "user", "content": example.prompt}])
    if task:
        conversation = conversation_of(tokenizer, task, example)
        if len(labels := task.settings.labels) > 1:
            logger.warning("The prompt is posed as a problem of %s; --task.name chooses another", labels[0])
    return encode_prompts(tokenizer, [conversation])[0]


def _as_text(transcript: Transcript) -> str:
    messages = transcript.logged()["transcript"]
    text = "\n\n".join(f"[{said.get('name', said['role'])}]\n{said['content']}" for said in messages)
    if transcript.error:
        raise RunError(f"the episode was lost after {transcript.turns} turn(s): {transcript.error}")
    if transcript.ending != "answered":
        logger.warning("The episode ended without an answer: %s", transcript.ending)
    return text


def _picture(canvas: list[int], subject: Subject) -> Text:
    marks = {subject.skeleton.mask_id: "░", **dict.fromkeys(subject.skeleton.stop_ids, "·")}
    picture = Text(overflow="fold")
    for mark, tokens in groupby(canvas, marks.get):
        run = list(tokens)
        picture.append(
            mark * len(run) if mark else escape_controls(subject.tokenizer.decode(run)), mark and "dim"
        )
    return picture

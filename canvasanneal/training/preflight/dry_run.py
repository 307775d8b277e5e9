"""What a run would work on, shown without loading weights or writing a file."""

import json
import textwrap
from collections.abc import Sequence
from typing import Any

import torch

from canvasanneal.errors import escape_controls
from canvasanneal.models.policy import Policy
from canvasanneal.prompts import Problem, token_counts
from canvasanneal.rl.canvas import make_canvas
from canvasanneal.tasks.data.chats import spelled
from canvasanneal.tasks.rewards.grading import Grade, Grader
from canvasanneal.teacher.summary import spread
from canvasanneal.training.config import RunConfig, TrainConfig
from canvasanneal.training.grpo.teacher import teacher_help, turn_canvases
from canvasanneal.training.outputs.console import say
from canvasanneal.training.preflight.checks import Setup
from canvasanneal.training.preflight.duration import describe_duration
from canvasanneal.training.preflight.golds import gold_reply, worked_golds
from canvasanneal.training.preflight.memory import Workload, plan_memory
from canvasanneal.training.preflight.problems import by_subset
from canvasanneal.training.stage import Stage
from canvasanneal.turns import conversation_of, encode_observed

_GRADED = 32
_MASK_RATIO = 0.5
_SHOWN_CHARS = 4000


def rehearse(
    setup: Setup[RunConfig], grader: Grader, work: Workload, stages: Sequence[Stage]
) -> dict[str, Any]:
    """Print the findings, and return them by heading."""
    shown = next((problem for problem in setup.training if problem.example.has_trace), setup.training[0])
    example, gold = shown.example, gold_reply(setup.task, shown.example)
    if gold and not isinstance(setup.config, TrainConfig):
        gold = setup.task.of(example).target(example)
    findings = {
        "Examples": _counts(setup),
        "Prompt": f"{example.source}, as the model reads it:\n{setup.tokenizer.decode_all(shown.prompt)}",
        "Canvas": _canvas(setup, shown),
        "Gold reply": gold or "none: the example has no answer",
    }
    if setup.task.of(example).settings.has_tools:
        findings |= _first_turn(setup, grader, shown)
    else:
        findings["Reward"] = _rewards(setup, grader, shown)
    findings["Tokens"] = _lengths(setup)
    if blocks := describe_blocks(setup.skeleton):
        findings["Model"] = blocks
    if setup.config.card_gb or setup.device.type == "cuda":
        gb = setup.config.card_gb or torch.cuda.get_device_properties(setup.device).total_memory / 2**30
        findings["Time"] = describe_duration(setup, stages, gb)
    for heading, text in findings.items():
        _show(heading, text)
    findings["Memory"] = plan_memory(setup.skeleton, setup.config, setup.engine, work, setup.device)
    _show("Memory", findings["Memory"])
    say("This was a dry run: no weights were loaded, and nothing was written.")
    return findings


def describe_blocks(model: Policy) -> str | None:
    size = model.block_size
    return f"A block model, with blocks of {size} by {model.origin.block_source}" if size else None


def _show(heading: str, text: str) -> None:
    if len(text) > _SHOWN_CHARS:
        half = _SHOWN_CHARS // 2
        text = f"{text[:half]} [{len(text) - 2 * half:,} more characters] {text[-half:]}"
    say(f"{heading}\n{textwrap.indent(escape_controls(text), '  ')}\n")


def _counts(setup: Setup[RunConfig]) -> str:
    traced = sum(problem.example.has_trace for problem in setup.training)
    lines = [
        f"{len(setup.training):,} to train on, {traced:,} of them with a trace; "
        f"{len(setup.validation):,} for validation; {len(setup.held_out):,} held out"
    ]
    trained, held = by_subset(setup.training), by_subset(setup.held_out)
    lines += [
        f"{label}: {len(trained.get(label, [])):,} to train on; {len(held.get(label, [])):,} held out"
        for label in trained | held
        if label
    ]
    return "\n".join(lines)


def _canvas(setup: Setup[RunConfig], problem: Problem) -> str:
    config, mask_id = setup.config, setup.skeleton.mask_id
    length = config.sampling.length
    if not isinstance(config, TrainConfig):
        noises = "masks" if setup.skeleton.has_mask else "replaces"
        return f"{length} positions: the gold reply, then end tokens. Each update {noises} some at random"
    if not problem.example.has_trace or config.curriculum.p_pure == 1:
        return f"{length} masks: every group starts from a blank canvas"
    given = teacher_help(problem, setup.task, setup.skeleton, length, config.curriculum.reserve)
    blank = given.blank(length, config.curriculum.reserve, mask_id)
    canvas = make_canvas(given.trace, len(blank), _MASK_RATIO, mask_id)
    lines = [f"at mask ratio {_MASK_RATIO}, by suffix masking:"]
    for turn in turn_canvases(canvas, given.turn_ends, length, setup.skeleton):
        if given.turn_ends and mask_id not in turn:
            lines.append(f"{setup.tokenizer.decode(turn)}[replayed]")
            continue
        kept = turn[turn != mask_id]
        lines.append(f"{setup.tokenizer.decode_all(kept)}[{length - len(kept)} masks]")
        break
    return "\n".join(lines)


def _first_turn(setup: Setup[RunConfig], grader: Grader, shown: Problem) -> dict[str, str]:
    """An episode as it begins. The environment is reset, and no tool is called."""
    example, task = shown.example, setup.task.of(shown.example)
    said = conversation_of(setup.tokenizer, task, example)
    with grader.environments.trial(example) as begun:
        prompt = encode_observed(setup.tokenizer, said, begun.observation).ids
    sources = ["get_reward"] * task.offer(example).has_reward + ["the checker"] * task.judges
    turns = [f"{each['role']}: {spelled(each)}" for each in example.transcript or ()]
    return {
        "Prompt": f"{example.source}, as the model reads it:\n{setup.tokenizer.decode_all(prompt)}",
        "Gold reply": "\n".join(turns) or "none: the example has no transcript",
        "Tools": "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in said.tools or ()),
        "Reward": f"from {', '.join([*sources, *task.settings.reward_paths])}, once an episode has ended",
        "Episodes": f"up to {task.settings.max_episode_tokens:,} tokens after the prompt. The time and "
        "memory below are those of a first turn",
    }


def _rewards(setup: Setup[RunConfig], grader: Grader, shown: Problem) -> str:
    """The rewards of gold replies and of an empty one: if they are alike, the reward teaches nothing."""
    subsets = by_subset([shown, *(problem for problem in setup.training if problem is not shown)])
    examples = [problem.example for subset in subsets.values() for problem in subset[:_GRADED]]
    examples = [example for example in examples if not setup.task.of(example).settings.has_tools]
    solved = [(text, example) for example in examples if (text := gold_reply(setup.task, example))]
    texts, examples = zip(*solved, ("", shown.example), strict=True)  # type: ignore[assignment]
    ids = [[*row.tolist(), setup.skeleton.end_of_turn_id] for row in setup.tokenizer.encode_batch(texts)]
    *golds, empty = grader.submit(texts, examples, ids).result()
    lines = [f"gold reply: {_describe(golds[0])}"] if golds else []
    lines.append(f"empty reply: {_describe(empty)}")
    if golds:
        wrong = [example.source for example, score in zip(examples, golds, strict=False) if not score.correct]
        lines.append(
            f"{len(golds) - len(wrong)} of the first {len(golds)} gold replies count as right"
            + (f"; {wrong[0]} does not" if wrong else "")
        )
    if doubt := worked_golds(setup.task, setup.training + setup.held_out):
        lines.append(f"warning: {doubt}")
    return "\n".join(lines)


def _describe(score: Grade) -> str:
    parts = " + ".join(f"{name} {value:g}" for name, value in score.parts.items())
    return f"no reward ({score.error})" if score.error else f"{score.total:g} = {parts}"


def _lengths(setup: Setup[RunConfig]) -> str:
    length, examples = setup.config.sampling.length, [problem.example for problem in setup.training]
    lines = [f"prompts: {spread([len(problem.prompt) for problem in setup.training])}"]
    for name, texts in {
        "traces": [example.trace for example in examples],
        "gold replies": [gold_reply(setup.task, example) for example in examples],
    }.items():
        if counts := token_counts(setup.tokenizer, filter(None, texts)):
            filling = sum(count >= length for count in counts) / len(counts)
            lines.append(f"{name}: {spread(counts)}; {filling:.1%} fill the canvas of {length}")
    return "\n".join(lines)

"""Examples as token ids. A prompt is never cut: one that does not fit is refused or left out."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from canvasanneal.errors import InputError, require
from canvasanneal.tasks.config import PromptConfig

if TYPE_CHECKING:
    from torch import Tensor

    from canvasanneal.models.policy import Policy
    from canvasanneal.tasks.base import Example, Task

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Problem:
    example: Example
    prompt: Tensor


def encode_problems(
    examples: Sequence[Example], task: Task, policy: Policy, length: int, config: PromptConfig
) -> list[Problem]:
    """The examples whose prompts leave `policy` room for a canvas of `length`. Its weights are not read."""
    if policy.tokenizer is None:
        raise InputError("the model has no tokenizer files, so it cannot read text")
    room = policy.max_length - length
    require(room > 0, f"a canvas of {length} leaves no room for a prompt in the model's {policy.max_length}")
    limit, source = min(
        (config.max_tokens, "prompts.max_tokens"),
        (room, f"the model's {policy.max_length} positions less a canvas of {length}"),
    )
    prompts = policy.tokenizer.encode_prompts([task.conversation(example) for example in examples])
    problems = [Problem(*pair) for pair in zip(examples, prompts, strict=True)]
    fitting = [problem for problem in problems if len(problem.prompt) <= limit]
    if len(fitting) < len(problems):
        first = next(problem for problem in problems if len(problem.prompt) > limit)
        finding = (
            f"{first.example.source or task.name}: the prompt has {len(first.prompt)} tokens, over the "
            f"limit of {limit} ({source}); {len(problems) - len(fitting)} of {len(problems)} "
            "prompts are too long"
        )
        require(fitting, finding)
        require(config.too_long == "drop", f"{finding}. Leave them out with --prompts.too_long drop")
        logger.warning("%s, and are left out", finding)
    return fitting

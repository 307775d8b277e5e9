"""Made-up rollouts, and what an objective makes of them."""

import numpy as np
import torch

from canvasanneal.methods.loading import get_objective, section_type
from canvasanneal.models.blocks import Blocks
from canvasanneal.rl.rollouts import Rollouts, Start
from canvasanneal.rl.views import Viewer
from canvasanneal.tasks import Example

MASK = 999


def rollouts_of(prompts, tokens_BGN, **fields):
    """By default every token is live, counted and the student's, and one is committed in each step."""
    every, blank = torch.ones_like(tokens_BGN, dtype=torch.bool), {"example": Example("", ""), "round": 0}
    blank |= {
        "trace": prompts[0][:0],
        "canvas_N": tokens_BGN[0, 0],
        "progress": 0,
        "rng": np.random.default_rng(0),
    }
    starts = [Start(prompt=prompt, slot=slot, key=slot, **blank) for slot, prompt in enumerate(prompts)]
    usual = {
        "logprobs_BGN": 0.0 * every,
        "live_BGN": every,
        "counted_BGN": every,
        "commit_step_BGN": every.cumsum(2) - 1,
    }
    return Rollouts(starts=starts, tokens_BGN=tokens_BGN, **usual | fields)


def group_of(live=(12, 5, 1, 9), teacher=0):
    places = torch.arange(12).expand(1, len(live), 12)
    return rollouts_of(
        [torch.arange(7)],
        torch.where(places < teacher, places, places + 20 * torch.arange(len(live))[:, None]),
        live_BGN=places < torch.tensor(live)[:, None],
        commit_step_BGN=(places - teacher).clamp(min=-1),
    )


def config_of(name="diffu-grpo", **settings):
    return section_type("objective", name)(name=name, **settings)


def viewer(config, block_size=None):
    return Viewer(get_objective(config.name), config, MASK, 4, Blocks(block_size), 1.0)

"""What Eq. 9 does with the teacher's prefix, measured on one round of guided groups.

Shapes: B groups, G completions a group, N canvas positions.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from canvasanneal.models.policy import Policy
from canvasanneal.rl.config import GuidanceConfig, ObjectiveConfig
from canvasanneal.rl.likelihood import view_logprobs
from canvasanneal.rl.objectives._parts import even_weights
from canvasanneal.rl.views import objective_views
from canvasanneal.tasks.rewards.grading import Grader
from canvasanneal.training.config import TrainConfig
from canvasanneal.training.grpo.stage import Reinforcement
from canvasanneal.training.preflight.checks import prepare

_GROUPS = 256


def measure_prefix(config: TrainConfig) -> dict[str, float]:
    """Gradient norms of Eq. 6's parts, and generated tokens' scores with and without the prefix."""
    config = replace(
        config,
        output=f"{config.output}/unwritten",
        batch_size=_GROUPS,
        updates_per_round=1,
        curriculum=replace(config.curriculum, p_pure=0.0, uniform=(0.0, 1.0)),
        guidance=GuidanceConfig(),
        optimizer=replace(config.optimizer, learning_rate=0.0),
    )
    setup = prepare(config)
    policy = setup.load_policy()
    with Grader(setup.task) as grader:
        stage, engine = Reinforcement(config, setup.training, policy, grader), setup.engine.start(policy)
        stage.update(engine, 1)
    buffer = stage.buffer

    def scores(objective: ObjectiveConfig) -> Tensor:
        rng, block_length = np.random.default_rng(0), config.sampling.block_length
        views = [
            objective_views(problem.prompt.numpy(), group, objective, block_length, policy.mask_id, rng)[0]
            for problem, group in zip(stage.problems_of(0), buffer.groups(), strict=True)
        ]
        return view_logprobs(policy, views).cpu()

    hidden_BGN, visible_BGN = (
        scores(ObjectiveConfig(prompt_mask_rate=0, prefix=way)) for way in ("hidden", "visible")
    )
    weights_BGN = buffer.advantages_BG[..., None] * even_weights(buffer.live_BGN)
    teacher_BGN = buffer.teacher_BGN
    generated_BGN = buffer.live_BGN & ~teacher_BGN & teacher_BGN.any(dim=2, keepdim=True)
    return {
        "prefix_gradient": _gradient_norm(policy, hidden_BGN * weights_BGN * teacher_BGN),
        "uncancelled_gradient": _gradient_norm(policy, hidden_BGN * weights_BGN.abs() * teacher_BGN),
        "generated_gradient": _gradient_norm(policy, hidden_BGN * weights_BGN * generated_BGN),
        "logprob_hidden": hidden_BGN[generated_BGN].mean().item(),
        "logprob_visible": visible_BGN[generated_BGN].mean().item(),
    }


def _gradient_norm(policy: Policy, terms: Tensor) -> float:
    trained = [weight for weight in policy.parameters() if weight.requires_grad]
    return float(torch.nn.utils.get_total_norm(torch.autograd.grad(terms.sum(), trained, retain_graph=True)))

"""What Eq. 9 does with the teacher's prefix, measured on one round of guided groups.

Shapes: B groups, G completions a group, N canvas positions.
"""

from dataclasses import replace

import torch
from torch import Tensor

from canvasanneal.models.policy import Policy
from canvasanneal.rl.config import GuidanceConfig, RatioConfig
from canvasanneal.rl.likelihood import view_logprobs
from canvasanneal.rl.losses import even_weights
from canvasanneal.tasks.rewards.grading import Grader
from canvasanneal.training.config import TrainConfig
from canvasanneal.training.grpo.scorer import Scorer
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
        next(stage.updates(engine, 0))
    rollouts = stage.rollouts

    def scores(objective: RatioConfig) -> Tensor:
        scorer = Scorer(replace(config, objective=objective), policy)
        return view_logprobs(policy, [scorer.views(rollouts, group, 1)[0] for group in range(_GROUPS)]).cpu()

    hidden_BGN, visible_BGN = (
        scores(RatioConfig(prompt_mask_rate=0, prefix=way)) for way in ("hidden", "visible")
    )
    weights_BGN = rollouts.advantages_BG[..., None] * even_weights(rollouts.live_BGN)
    teacher_BGN = rollouts.teacher_BGN
    generated_BGN = rollouts.live_BGN & ~teacher_BGN & teacher_BGN.any(dim=2, keepdim=True)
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

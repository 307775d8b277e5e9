"""What a method is written with. The built-in objectives and guidances import nothing else of the package."""

from canvasanneal.errors import require
from canvasanneal.models.policy import Policy
from canvasanneal.rl.advantages import default_advantages, group_advantages
from canvasanneal.rl.guidance import Guidance
from canvasanneal.rl.losses import even_weights, k3, leave_one_out, ppo_loss, row_weights
from canvasanneal.rl.noise import choose
from canvasanneal.rl.objective import Config, Loss, Maskable, Masking, Objective, Scores
from canvasanneal.rl.rollouts import Rollouts, Start
from canvasanneal.rl.trajectory import merge_steps, steps_of

__all__ = [
    "Config",
    "Guidance",
    "Loss",
    "Maskable",
    "Masking",
    "Objective",
    "Policy",
    "Rollouts",
    "Scores",
    "Start",
    "choose",
    "default_advantages",
    "even_weights",
    "group_advantages",
    "k3",
    "leave_one_out",
    "merge_steps",
    "ppo_loss",
    "require",
    "row_weights",
    "steps_of",
]

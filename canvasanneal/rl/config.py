"""Settings of the policy update, and of the teacher's help."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from canvasanneal.errors import require
from canvasanneal.plugins import is_own
from canvasanneal.settings.traits import CODE

_FILES = Path(__file__).with_name("objectives").glob("[!_]*.py")
OBJECTIVES = sorted({path.stem.replace("_", "-") for path in _FILES} - {"parts"})
GUIDANCES = ["adaptive", "canvasanneal", "igpo"]


def _check_choice(setting: str, name: str, built_in: list[str]) -> None:
    require(
        name in built_in or is_own(name),
        f"{setting} is {name!r}: choose from {', '.join(built_in)}, or give your own as file.py:NAME",
    )


@dataclass(frozen=True)
class ObjectiveConfig:
    """What an update descends. The defaults are Eq. 6 and 9; each other objective's recipe has its own."""

    name: str = field(default="diffu-grpo", metadata=CODE)
    """diffu-grpo, trajectory, wd1, coupled-grpo, espo or spg; or your own Objective, as file.py:NAME."""
    clip: float = 0.2
    """ε: a probability ratio is clipped to 1 ± this. wd1 and spg have no ratio."""
    clip_high: float | None = None
    """A separate ε for the upper clip, as in DAPO. By default `clip`."""
    advantages: Literal["reward", "maxrl"] = "reward"
    """A reward less its group's mean (Eq. 4); or MaxRL's, a verdict of 1 or 0 less the group's pass rate,
    over that rate. The latter weighs a problem more the less often it is solved, and ignores part marks."""
    scale_advantages: bool = False
    """Divide each advantage by the standard deviation of its group's rewards. Eq. 4 does not."""
    average: Literal["completions", "tokens"] | None = None
    """Give each completion the same weight, or each token. By default as the objective was published: tokens
    for coupled-grpo and spg, else completions. wd1 sums instead."""
    kl_weight: float = 0.04
    """β: the weight of the KL penalty toward the policy as RL began. 0 skips the reference pass."""
    prompt_mask_rate: float = 0.15
    """Chance that a prompt token is masked when completions are scored (the q′ of Eq. 3)."""
    prefix: Literal["hidden", "visible"] = "hidden"
    """Score the teacher's tokens as if generated (Eq. 9), or show them and score only the rest."""
    distillation: float = 0.0
    """The weight of a denoising loss on the teacher's tokens, whatever the rewards."""
    masked_loss: float = 0.0
    """The weight of SFT's loss on a right reply of each group, which keeps parallel decoding up with causal
    rollouts."""
    certainty: float | None = None
    """Approximate: a reply's last tokens are not scored if the sampler gave each at least this probability.
    They have next to no gradient, and a block model then need not run them."""
    states: int | None = 8
    """trajectory: the most states scored for a completion, or for a block of a block model. null is all."""
    thinning: Literal["merge", "sample"] = "merge"
    """trajectory: where there are more steps than `states`, merge neighbours, or score a sample of them."""
    correction: float | None = 2.0
    """trajectory: a token is weighed by the learner's probability over the sampler's, up to this. The two
    differ under an approximate cache. null weighs all alike."""
    draws: int = 2
    """Random maskings that espo and spg average for each completion."""
    bound_power: float = 1.5
    """spg's exponent in its upper bound on the likelihood."""
    bound_share: float = 0.5
    """spg's weight on that upper bound, for completions below their group's mean."""

    def __post_init__(self) -> None:
        _check_choice("objective.name", self.name, OBJECTIVES)
        for name in ("clip", "clip_high", "states", "correction", "bound_power", "draws"):
            value = getattr(self, name)
            require(value is None or value > 0, f"objective.{name} must be positive, not {value}")
        for name in ("kl_weight", "distillation", "masked_loss"):
            value = getattr(self, name)
            require(0 <= value < math.inf, f"objective.{name} must be 0 or more, not {value}")
        require(
            self.advantages == "reward" or not self.scale_advantages,
            "objective.advantages maxrl has a scale of its own: set objective.scale_advantages to false",
        )
        require(
            0 <= self.prompt_mask_rate < 1,
            f"objective.prompt_mask_rate must be at least 0 and below 1, not {self.prompt_mask_rate}",
        )
        require(
            self.certainty is None or 0 < self.certainty < 1,
            f"objective.certainty must be above 0 and below 1, such as 0.98, not {self.certainty}",
        )
        require(
            0 <= self.bound_share <= 1, f"objective.bound_share must be from 0 to 1, not {self.bound_share}"
        )


@dataclass(frozen=True)
class GuidanceConfig:
    """How the teacher's traces reach the canvas."""

    name: str = field(default="canvasanneal", metadata=CODE)
    """canvasanneal draws mask ratios from the curriculum. adaptive sets each prompt's own, and takes p_pure,
    masking and reserve from the curriculum. igpo starts blank, retries failed groups around hints, and takes
    only reserve. Or your own Guidance, as file.py:NAME."""
    fade: tuple[float, float] = (0.7, 0.9)
    """adaptive: between these shares of the run, the least mask ratio rises from 0 to 1."""
    hint_share: tuple[float, float] = (0.2, 0.6)
    """igpo: the range from which a retry draws the share of the trace that it is given."""
    hint_length: tuple[int, int] = (5, 10)
    """igpo: the fewest and most tokens in a chunk of the trace."""

    def __post_init__(self) -> None:
        _check_choice("guidance.name", self.name, GUIDANCES)
        require(
            0 <= self.fade[0] < self.fade[1] <= 1,
            f"guidance.fade must be a rising range within [0, 1], not {self.fade}",
        )
        require(
            0 <= self.hint_share[0] <= self.hint_share[1] <= 1,
            f"guidance.hint_share must be a range within [0, 1], not {self.hint_share}",
        )
        require(
            1 <= self.hint_length[0] <= self.hint_length[1],
            f"guidance.hint_length must be a range from 1 up, not {self.hint_length}",
        )

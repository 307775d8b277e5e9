"""The settings that all objectives, or all guidances, have. A method's own options extend them."""

from dataclasses import dataclass, field
from typing import Literal

from canvasanneal.errors import require
from canvasanneal.settings.bounds import NOT_NEGATIVE, POSITIVE, Checked, bound
from canvasanneal.settings.traits import CODE


@dataclass(frozen=True)
class ObjectiveConfig(Checked, section="objective"):
    """What an update descends. The defaults are Eq. 6 and 9; each other objective's recipe has its own."""

    name: str = field(default="diffu-grpo", metadata=CODE)
    """diffu-grpo, trajectory, wd1, coupled-grpo, espo or spg; or your own Objective, as file.py:NAME. Give
    it before --help to see its options."""
    advantages: Literal["reward", "maxrl"] = "reward"
    """A reward less its group's mean (Eq. 4); or MaxRL's, a verdict of 1 or 0 less the group's pass rate,
    over that rate. The latter weighs a problem more the less often it is solved, and ignores part marks."""
    scale_advantages: bool = False
    """Divide each advantage by the standard deviation of its group's rewards. Eq. 4 does not."""
    average: Literal["completions", "tokens"] | None = None
    """Give each completion the same weight, or each token. By default as the objective was published: tokens
    for coupled-grpo and spg, else completions. wd1 sums instead."""
    kl_weight: float = field(default=0.04, metadata=NOT_NEGATIVE)
    """β: the weight of the KL penalty toward the policy as RL began. 0 skips the reference pass."""
    prompt_mask_rate: float = field(default=0.15, metadata=bound("in [0, 1)", lambda rate: 0 <= rate < 1))
    """Chance that a prompt token is masked when completions are scored (the q′ of Eq. 3)."""
    prefix: Literal["hidden", "visible"] = "hidden"
    """Score the teacher's tokens as if generated (Eq. 9), or show them and score only the rest."""
    distillation: float = field(default=0.0, metadata=NOT_NEGATIVE)
    """The weight of a denoising loss on the teacher's tokens, whatever the rewards."""
    masked_loss: float = field(default=0.0, metadata=NOT_NEGATIVE)
    """The weight of SFT's loss on a right reply of each group, which keeps parallel decoding up with causal
    rollouts."""
    certainty: float | None = field(default=None, metadata=bound("above 0 and below 1", lambda p: 0 < p < 1))
    """Approximate: a reply's last tokens are not scored if the sampler gave each at least this probability.
    They have next to no gradient, and a block model then need not run them."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.advantages == "reward" or not self.scale_advantages,
            "objective.advantages maxrl has a scale of its own: set objective.scale_advantages to false",
        )


@dataclass(frozen=True)
class RatioConfig(ObjectiveConfig):
    """What an update descends, if it has a ratio to the old policy. The defaults are Eq. 6 and 9."""

    clip: float = field(default=0.2, metadata=POSITIVE)
    """PPO's ε: a probability ratio is clipped to 1 ± this."""
    clip_high: float | None = field(default=None, metadata=POSITIVE)
    """A separate ε for the upper clip, as in DAPO. By default `clip`."""


@dataclass(frozen=True)
class ReplayConfig(ObjectiveConfig):
    """What an update descends, if it replays the sampler's states."""

    correction: float | None = field(default=2.0, metadata=POSITIVE)
    """Truncated importance sampling: a token is weighed by the learner's probability over the sampler's, up
    to this. The two differ under an approximate cache. null weighs all alike."""


@dataclass(frozen=True)
class GuidanceConfig(Checked, section="guidance"):
    """How the teacher's traces reach the canvas."""

    name: str = field(default="canvasanneal", metadata=CODE)
    """canvasanneal draws mask ratios from the curriculum. adaptive sets each prompt's own, and takes p_pure,
    masking and reserve from the curriculum. igpo starts blank, retries failed groups around hints, and takes
    only reserve. Or your own Guidance, as file.py:NAME."""

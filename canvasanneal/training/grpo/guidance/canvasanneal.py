"""CanvasAnneal: each group's mask ratio is drawn from the curriculum (Eq. 10 and 11)."""

from canvasanneal.rl.rollouts import Start
from canvasanneal.training.grpo.guidance.base import Guidance


class Annealed(Guidance):
    def mask_ratio(self, start: Start) -> float:
        return self.config.curriculum.mask_ratio(start.progress, start.rng)


GUIDANCE = Annealed()

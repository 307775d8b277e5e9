"""CanvasAnneal: each group's mask ratio is drawn from the curriculum (Eq. 10 and 11)."""

from canvasanneal.methods import Guidance, Start


class Annealed(Guidance):
    def mask_ratio(self, start: Start) -> float:
        return self.config.curriculum.mask_ratio(start.progress, start.rng)


GUIDANCE = Annealed()

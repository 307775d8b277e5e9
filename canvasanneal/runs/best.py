"""best/, which is ahead of the checkpoints and so has to go back with them, as the logs do.

A best that is surpassed is set aside as .best-STEP for as long as a checkpoint still counts it the best.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from canvasanneal.runs.folder import BEST, VALIDATION
from canvasanneal.storage import discard, replacing, reporting_disk_errors

Score = dict[str, Any]
"""A validation's `step` and `accuracy`."""
_SET_ASIDE = f".{BEST}-{'[0-9]' * 9}"


@dataclass(frozen=True)
class BestFolder:
    """A run's best/ and the earlier bests set aside. Only the leading rank calls its methods."""

    run: Path

    @contextmanager
    def replacing(self, score: Score, surpassed: Score | None) -> Iterator[Path]:
        with replacing(self.run / BEST, keep_as=self._aside(surpassed) if surpassed else None) as draft:
            yield draft
            (draft / VALIDATION).write_text(json.dumps(score) + "\n", encoding="utf-8")

    def rewind(self, score: Score | None) -> bool:
        """Make best/ what it was at the checkpoint that holds `score`. Returns whether that was possible."""
        best = self.run / BEST
        with reporting_disk_errors(best):
            if score is None or self._aside(score).exists():
                discard(best)
            if score and self._aside(score).exists():
                self._aside(score).rename(best)
            for aside in self.run.glob(_SET_ASIDE):
                if score is None or aside.name > self._aside(score).name:
                    discard(aside)
        return score is None or best.exists()

    def prune(self, scores: Iterable[Score | None]) -> None:
        if set_aside := set(self.run.glob(_SET_ASIDE)):
            with reporting_disk_errors(self.run / BEST):
                for aside in set_aside - {self._aside(score) for score in scores if score}:
                    discard(aside)

    def _aside(self, score: Score) -> Path:
        return self.run / f".{BEST}-{score['step']:09d}"

"""Any of reasoning-gym's tasks, under its name with gym_ before it."""

import json
from collections.abc import Hashable

from canvasanneal.errors import require
from canvasanneal.tasks.answers.replies import answer_part, before_end, is_cut_off
from canvasanneal.tasks.base import Example, Split, Task
from canvasanneal.tasks.config import GYM
from canvasanneal.tasks.gym.problems import GymExample, generate
from canvasanneal.tasks.gym.scorers import has_full_marks

_TRAINING_PROBLEMS, _HELD_OUT_PROBLEMS = 2000, 256


class Gym(Task):
    """The reward is 1 for full marks and otherwise 0, since the library gives part marks to wrong answers."""

    instructions = (
        "Solve the problem. Reply in this layout, with the answer in the form that the problem asks for:\n"
        "<reasoning>\n...\n</reasoning>\n<answer>\n...\n</answer>"
    )

    def __init__(self, name: str) -> None:
        self.name = name  # type: ignore[misc]
        self._generator = name.removeprefix(GYM)

    def generate(self, split: Split) -> list[Example]:
        """As many problems as `task.train_limit` or `task.eval_limit` asks for."""
        wanted = {
            "train": self.settings.train_limit or _TRAINING_PROBLEMS,
            "eval": self.settings.eval_limit or _HELD_OUT_PROBLEMS,
        }
        return list(generate(self._generator, self._options_json, split, wanted[split]))

    def identity(self, example: Example) -> Hashable:
        return example.identity if isinstance(example, GymExample) else example.prompt

    def reward(self, text: str, example: Example) -> dict[str, float]:
        return {"correct": float(self.is_correct(text, example))}

    def is_correct(self, text: str, example: Example) -> bool:
        if (answer := self.extract(text, example)) is None or not isinstance(example, GymExample):
            return False
        return has_full_marks(self._generator, self._options_json, answer, example.entry)

    def extract(self, text: str, example: Example) -> str | None:
        """The text in the answer tags as it stands, since it may be a grid, a list or a sentence."""
        return answer_part(before_end(text), is_cut_off(text))[0]

    def final_answer(self, example: Example) -> str:
        require(
            example.answer is not None, f"{self.name} has no gold answers, which supervised training needs"
        )
        return example.answer

    def leaks(self, trace: str, example: Example) -> bool:
        return bool(example.answer) and example.answer in trace and example.answer not in example.prompt

    @property
    def _options_json(self) -> str:
        return json.dumps(self.settings.options or {}, sort_keys=True)

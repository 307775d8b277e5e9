import re
from dataclasses import dataclass, field
from typing import Any, Literal

from canvasanneal.endpoints import check_url
from canvasanneal.errors import require
from canvasanneal.settings.bounds import COUNT, NOT_NEGATIVE, POSITIVE, Checked, bound
from canvasanneal.settings.traits import PATH
from canvasanneal.tasks.config import TaskConfig


@dataclass(frozen=True)
class TeacherConfig(Checked, section="teacher"):
    """Who writes the traces (Section 4.1)."""

    source: Literal["endpoint", "data", "solver"] = "endpoint"
    """A model behind an OpenAI-compatible endpoint, the data's own solutions, or the task's solver."""
    url: str | None = None
    """The endpoint's base address, up to but without /chat/completions."""
    model: str | None = None
    """The model's name at the endpoint."""
    key_variable: str = "TEACHER_API_KEY"
    """The name of the environment variable that holds the key. A local server needs none."""
    words: int = field(default=200, metadata=COUNT)
    """The length of trace to ask for."""
    max_tokens: int | None = field(default=4096, metadata=COUNT)
    """The most that one reply may cost, hidden thinking included; null leaves it to the endpoint."""
    request: dict[str, Any] = field(default_factory=dict)
    """Further fields for each request, such as {"temperature": 0.7}."""
    concurrency: int = field(default=8, metadata=COUNT)
    """Requests in flight at once."""
    timeout: float = field(default=300.0, metadata=POSITIVE)
    """Seconds of silence after which a request counts as stalled."""
    retries: int = field(default=5, metadata=NOT_NEGATIVE)
    """How often a request is repeated, with backoff, after a rate limit, server error or stall."""
    quota_wait: float = field(default=120.0, metadata=bound("at least 0", lambda wait: wait >= 0))
    """Seconds to go on asking once those retries are spent, while a rate limit lets no request through."""
    attempts: int = field(default=3, metadata=COUNT)
    """The tries to buy for an example while they are refusals, empty or cut off, or episodes that fail."""
    reject_leaks: bool = False
    """Store no trace that gives the final answer away. An endpoint is asked again."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_url("teacher.url", self.url)
        require(
            re.fullmatch(r"[A-Z_][A-Z0-9_]*", self.key_variable),
            "teacher.key_variable must be the name of an environment variable, in capitals, not the key",
        )
        require(
            self.source == "endpoint" or not (self.url or self.model),
            f"teacher.url and teacher.model do not apply when teacher.source is {self.source}",
        )
        fixed = sorted({"model", "messages", "stream"} & set(self.request))
        require(not fixed, f"teacher.request cannot set {', '.join(fixed)}")


@dataclass(frozen=True)
class TracesConfig(Checked):
    output: str | None = field(default=None, metadata=PATH)
    """The file to write, or to complete if it exists. By default task.traces."""
    task: TaskConfig = field(default_factory=TaskConfig)
    teacher: TeacherConfig = field(default_factory=TeacherConfig)
    student: str | None = field(default=None, metadata=PATH)
    """The folder or hub id of the model to be trained, whose tokenizer measures the traces."""
    length: int = field(default=256, metadata=COUNT)
    """The length of the canvas that the traces are meant for."""

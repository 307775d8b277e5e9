from dataclasses import dataclass, field
from typing import Literal

from canvasanneal.endpoints import check_url
from canvasanneal.errors import require
from canvasanneal.models.config import ModelConfig
from canvasanneal.runs.config import RunChoice
from canvasanneal.sampling.config import SamplingConfig
from canvasanneal.settings.bounds import COUNT, Checked
from canvasanneal.settings.traits import PATH
from canvasanneal.tasks.config import TaskConfig

# The paper evaluates tool use at this length.
_SAMPLING = SamplingConfig(length=512, steps=256)


@dataclass(frozen=True)
class ServeConfig(RunChoice, Checked):
    model: ModelConfig = field(default_factory=ModelConfig)
    sampling: SamplingConfig = _SAMPLING
    host: str = "127.0.0.1"
    """The address to listen on. Set key_variable before opening it to other machines."""
    port: int = 8000
    """0 picks a free port."""
    key_variable: str | None = None
    """The environment variable that holds the key which clients must send. By default none is asked for."""
    max_queue: int = field(default=64, metadata=COUNT)
    """The most completions running or waiting. A request beyond that is answered with 429."""
    max_context: int = field(default=8192, metadata=COUNT)
    """The most tokens of prompt and reply, unless the model allows fewer. A cache reserves it per row."""
    max_request_bytes: int = field(default=1_000_000, metadata=COUNT)
    """A larger request is answered with 413."""
    task: TaskConfig | None = None
    """The task whose instructions go before the user's words, as in training. By default there are none."""

    def __post_init__(self) -> None:
        require(self.host, "host is empty; give an address such as 127.0.0.1")
        require(0 <= self.port < 2**16, f"port is {self.port}; it must be from 0 to 65535")
        super().__post_init__()


@dataclass(frozen=True)
class Tau2Config(Checked):
    model: ModelConfig = field(default_factory=ModelConfig)
    sampling: SamplingConfig = _SAMPLING
    output: str = field(default="runs/tau2", metadata=PATH)
    """A new folder for the scores and the harness's conversations and logs."""
    resume: bool = False
    """Go on with the run in output, and play again any conversation that got no grade."""
    harness: str = field(default="tau2", metadata=PATH)
    """The harness's program, which is best installed in an environment of its own."""
    user_url: str | None = None
    """The OpenAI-compatible endpoint that plays the customer, such as http://127.0.0.1:8001/v1."""
    user_model: str | None = None
    """The model to ask for at user_url."""
    user_key_variable: str | None = None
    """The environment variable that holds the key for user_url, if it needs one."""
    judge_url: str | None = None
    """The endpoint of the judge, who grades the model's words in a third of Retail. By default user_url."""
    judge_model: str | None = None
    """The judge's model, by default user_model. Sierra's own scores use gpt-4.1-2025-04-14."""
    judge_key_variable: str | None = None
    """The environment variable that holds the judge's key, if it needs one of its own."""
    domains: tuple[Literal["retail", "airline", "telecom"], ...] = ("retail", "airline", "telecom")
    """The domains to run, as a list such as [airline]."""
    limit: int | None = field(default=None, metadata=COUNT)
    """Run only the first so many tasks of each domain."""
    trials: int = field(default=1, metadata=COUNT)
    """Conversations for each task."""
    max_steps: int = field(default=200, metadata=COUNT)
    """The messages after which a conversation has failed."""
    max_context: int = field(default=32768, metadata=COUNT)
    """The most tokens of conversation and reply, unless the model allows fewer."""
    concurrency: int = field(default=16, metadata=COUNT)
    """Conversations at once; they share the sampler's batches."""
    seed: int = 300
    """The harness's seed. The default is its own."""

    def __post_init__(self) -> None:
        require(0 < len(self.domains) == len(set(self.domains)), "domains must name one or more, each once")
        check_url("user_url", self.user_url)
        check_url("judge_url", self.judge_url)
        require(self.judge_model or not self.judge_url, "judge_url needs judge_model, the model to ask for")
        super().__post_init__()

"""How a canvas is denoised."""

import math
from dataclasses import dataclass, field, replace
from typing import Literal

from canvasanneal.errors import require
from canvasanneal.kernels.constants import Remasking
from canvasanneal.settings.bounds import COUNT, NOT_NEGATIVE, SHARE, Checked, bound
from canvasanneal.settings.traits import FREE, FREE_IN_EVALUATION, INHERITED, ON_THE_CURVE

_TEMPERATURE = bound("from 0 to 1e38", lambda value: 0 <= value <= 1e38)
_SCHEDULE = bound("two numbers above 0", lambda ends: all(0 < end <= 1e38 for end in ends))


@dataclass(frozen=True)
class SamplingConfig(Checked):
    """Remasking by blocks. The defaults are exact."""

    length: int = field(default=256, metadata=INHERITED | FREE_IN_EVALUATION | COUNT)
    """Tokens in a completion."""
    steps: int = field(default=128, metadata=INHERITED | ON_THE_CURVE | FREE_IN_EVALUATION | COUNT)
    """Denoising steps, shared equally among the blocks. A block model commits length / steps tokens in
    each, rounded up."""
    block_length: int | None = field(default=32, metadata=INHERITED | ON_THE_CURVE | COUNT)
    """Tokens in a block; blocks are filled from left to right. A block model has its own. null makes the
    canvas one block, whatever its length."""
    temperature: float = field(default=0.0, metadata=_TEMPERATURE)
    """0 takes the most likely token."""
    cache: Literal["prefix", "dual", "auto"] | None = None
    """Approximate: within a block, keep a KV cache of the positions before it (prefix) or all around it
    (dual). auto is dual for a model that can use it."""
    threshold: float | None = field(default=None, metadata=INHERITED | NOT_NEGATIVE)
    """Approximate: commit the best position and all at least this confident, in place of `steps`."""
    stop_early: bool = field(default=False, metadata=FREE_IN_EVALUATION)
    """Stop a row once an end token and everything before it are committed, and fill the rest with EOS."""
    max_batch_tokens: int | None = field(default=None, metadata=FREE | COUNT)
    """Prompt and canvas tokens denoised at once; by default chosen from the device's memory."""
    cuda_graphs: bool = field(default=True, metadata=FREE)
    """On a GPU, replay each step as a CUDA graph."""
    tokens_per_step: int | None = field(default=None, metadata=INHERITED | ON_THE_CURVE | COUNT)
    """Commit this many tokens in each step, or all that the block has left, in place of `steps`."""
    top_p: float = field(default=1.0, metadata=bound("above 0 and at most 1", lambda share: 0 < share <= 1))
    """Draw from the fewest best tokens that hold this much probability, after temperature and top_k."""
    top_k: int | None = field(default=None, metadata=COUNT)
    """Draw from this many best tokens."""
    remasking: Remasking = field(default="low_confidence", metadata=INHERITED)
    """Which draws of a step are committed: the most probable (low_confidence), those at the positions of
    least entropy, those with the widest margin between the two best tokens, or random ones."""
    causal: bool = False
    """Write one token at a time from left to right, as an autoregressive model does. Only for a model whose
    finished text is causal, as a converted one's is. Training still measures accuracy by blocks."""
    editing_threshold: float | None = field(default=None, metadata=INHERITED | ON_THE_CURVE | SHARE)
    """Token editing, as in LLaDA2.1: each step also draws anew for the tokens that it has written in the open
    block, and overwrites one whose draw is more confident than this."""
    max_post_steps: int = field(default=16, metadata=INHERITED | NOT_NEGATIVE)
    """With editing, the most steps of a block after its last mask is filled. It closes sooner if a step edits
    nothing."""
    steps_per_canvas: int | None = field(default=None, metadata=INHERITED | ON_THE_CURVE | COUNT)
    """Under uniform noise (DiffusionGemma), the most steps of each canvas, in place of `steps`."""
    entropy_bound: float = field(default=0.1, metadata=INHERITED | ON_THE_CURVE | NOT_NEGATIVE)
    """Under uniform noise, a step keeps a draw if the entropies below its own sum to at most this."""
    stop_entropy: float = field(default=0.005, metadata=INHERITED | ON_THE_CURVE | NOT_NEGATIVE)
    """Under uniform noise, a canvas stops once its argmax repeats and its mean entropy is below this."""
    temperature_schedule: tuple[float, float] = field(
        default=(0.8, 0.4), metadata=INHERITED | ON_THE_CURVE | _SCHEDULE
    )
    """Under uniform noise, the temperature moves evenly between these over a canvas's most steps. A
    `temperature` of 0 replies with the last step's argmax. Any other multiplies these, and replies with
    its draws."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.threshold is None or self.remasking == "low_confidence",
            f"threshold commits by confidence, so it cannot be used with remasking={self.remasking!r}",
        )
        require(
            self.threshold is None or not self.causal,
            "threshold chooses among a block's positions, so it cannot be used with causal",
        )
        require(
            not self.edits or self.remasking == "low_confidence",
            f"editing_threshold edits by confidence, so it cannot be used with remasking={self.remasking!r}",
        )

    @property
    def edits(self) -> bool:
        return self.editing_threshold is not None

    def fitted(self, block_size: int | None) -> "SamplingConfig":
        """These settings as a model with that block size runs them. Those that it cannot run are refused."""
        each = self.tokens_per_step or math.ceil(self.length / self.steps)
        if block_size:
            require(
                self.cache in (None, "auto"),
                f"cache={self.cache!r} is an approximation for bidirectional models; "
                "a block model's cache is exact and always on, so leave sampling.cache unset",
            )
            if self.steps_per_canvas:
                return replace(self, block_length=block_size, cache=None)
            if self.causal:
                return replace(self, block_length=1, tokens_per_step=1, cache=None)
            return replace(self, block_length=block_size, tokens_per_step=each, cache=None)
        if self.block_length is None:
            return replace(self, block_length=self.length, tokens_per_step=each).fitted(None)
        blocks, rest = divmod(self.length, self.block_length)
        require(not rest, f"length {self.length} must be a multiple of block_length {self.block_length}")
        require(
            self.threshold is not None or self.tokens_per_step or self.steps % blocks == 0,
            f"steps {self.steps} must be a multiple of the {blocks} blocks (length / block_length)",
        )
        return replace(self, cache="dual") if self.cache == "auto" else self

    @property
    def block_tokens(self) -> int:
        """The length of a block, for fitted settings."""
        return self.block_length or self.length

    @property
    def steps_per_block(self) -> int:
        """The denoising steps of a block, for fitted settings. With a threshold, the most it can take."""
        if self.steps_per_canvas:
            return self.steps_per_canvas
        if self.threshold is not None:
            return self.block_tokens
        if self.tokens_per_step:
            return math.ceil(self.block_tokens / self.tokens_per_step)
        return self.steps * self.block_tokens // self.length

"""Settings of the two training commands. The defaults are the paper's (Table 5), else d1's."""

import math
from dataclasses import dataclass, field
from typing import Literal

from canvasanneal.errors import require
from canvasanneal.models.config import LoraConfig, ModelConfig, SmallModelConfig
from canvasanneal.rl.config import GuidanceConfig, RatioConfig
from canvasanneal.rl.curriculum import Curriculum
from canvasanneal.runs.config import RunChoice
from canvasanneal.sampling.config import SamplingConfig
from canvasanneal.settings.bounds import COUNT, FINITE_POSITIVE, NOT_NEGATIVE, POSITIVE, SHARE, Checked, bound
from canvasanneal.settings.traits import CODE, FREE, INHERITED, MAY_GROW, OF_ONE_CALL, OF_ONE_RUN, PATH
from canvasanneal.tasks.config import PromptConfig, TaskConfig

_DECAYS = bound("in [0, 1)", lambda rates: all(0 <= rate < 1 for rate in rates))


@dataclass(frozen=True)
class OptimizerConfig(Checked, section="optimizer"):
    """AdamW, on fp32 copies of the trained weights."""

    learning_rate: float = field(default=3e-6, metadata=NOT_NEGATIVE)
    """The peak learning rate."""
    schedule: Literal["constant", "linear"] = "constant"
    """The learning-rate schedule: after the ramp the rate stays at its peak, or falls evenly to zero."""
    ramp: float = field(default=0.0001, metadata=SHARE)
    """The learning-rate warm-up: the share of the steps over which the rate rises to its peak."""
    betas: tuple[float, float] = field(default=(0.9, 0.99), metadata=_DECAYS)
    """Decay rates of the gradient's first and second moments."""
    weight_decay: float = field(default=0.1, metadata=NOT_NEGATIVE)
    """Decoupled weight decay."""
    max_grad_norm: float = field(default=0.2, metadata=POSITIVE)
    """The gradient is scaled down to this norm."""

    def rate_at(self, step: int, steps: int) -> float:
        """The learning rate of update `step`, counted from 1."""
        ramp_steps = max(1, math.ceil(self.ramp * steps))
        share = min(1.0, step / ramp_steps)
        if self.schedule == "linear":
            share = min(share, (steps + 1 - step) / (steps + 1 - ramp_steps))
        return self.learning_rate * share


@dataclass(frozen=True)
class EngineConfig(Checked, section="engine"):
    """How an update is computed. None of this changes its result beyond rounding."""

    name: Literal["auto", "torch", "deepspeed"] = "auto"
    """auto takes DeepSpeed under torchrun or deepspeed, or when a setting needs it; else plain PyTorch."""
    zero_stage: Literal[1, 2, 3] = 2
    """What DeepSpeed shards: the optimizer (1), also gradients (2), also weights outside rollouts (3)."""
    offload: bool = False
    """Keep the optimizer's state in host memory, with DeepSpeed."""
    deepspeed_config: str | None = field(default=None, metadata=PATH)
    """A DeepSpeed JSON file, laid over the settings above."""
    micro_batch_tokens: int = field(default=8192, metadata=COUNT)
    """Tokens in one forward and backward pass. A longer completion or example runs alone."""
    checkpoint_activations: bool = False
    """Recompute each layer in the backward pass, to save memory."""
    check_memory: bool = True
    """Refuse a run whose estimated memory exceeds the device's."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.name != "torch" or not self.needs_deepspeed,
            "engine.zero_stage, engine.offload and engine.deepspeed_config need engine.name deepspeed",
        )

    @property
    def needs_deepspeed(self) -> bool:
        return self.zero_stage != 2 or self.offload or self.deepspeed_config is not None


@dataclass(frozen=True)
class ValidationConfig(Checked, section="validation"):
    """Periodic evaluation on examples set aside from the training data."""

    every: int = field(default=0, metadata=NOT_NEGATIVE)
    """Steps between evaluations. 0 sets nothing aside."""
    size: int = field(default=256, metadata=COUNT)
    """How many training examples to set aside."""


@dataclass(frozen=True)
class WarmupConfig(Checked, section="warmup"):
    """Supervised steps on traces and answers, before RL."""

    steps: int = field(default=0, metadata=NOT_NEGATIVE)
    """How many updates."""
    batch_size: int = field(default=32, metadata=COUNT)
    """Examples in an update, over all ranks."""
    learning_rate: float = field(default=1e-5, metadata=NOT_NEGATIVE)
    """The peak rate. It rises over the first twentieth of the steps, then falls to zero."""


@dataclass(frozen=True)
class RunConfig(RunChoice, Checked):
    """What RL and SFT have in common."""

    version: Literal[1] = 1
    """The format of these settings, and of the run folder that stores them."""
    output: str | None = field(default=None, metadata=FREE | OF_ONE_CALL | PATH)
    """The run's folder. By default a new one under runs/."""
    resume: bool = field(default=False, metadata=FREE | OF_ONE_CALL)
    """Continue the run in --output, or start it if nothing was saved. More steps extend it."""
    dry_run: bool = field(default=False, metadata=FREE | OF_ONE_CALL)
    """Show a prompt, a canvas, rewards, lengths and the memory estimate; load no weights, write nothing."""
    card_gb: float | None = field(default=None, metadata=FREE | OF_ONE_CALL | FINITE_POSITIVE)
    """The GB of a GPU, such as 24, 40 or 80, for which dry_run estimates memory and time without one."""
    seed: int = 0
    """Fixes the data order, every draw, and the weights of a new adapter or small model."""
    finetune: Literal["lora", "full"] = "lora"
    """Train an adapter, or all weights."""
    merge: bool = field(default=False, metadata=FREE)
    """Beside adapter/, also write model/ with the adapter merged in."""
    evaluate: bool = True
    """Measure held-out accuracy before and after training."""
    evaluate_every: int = field(default=0, metadata=FREE | NOT_NEGATIVE)
    """Also log held-out accuracy every so many steps, for a curve. To choose a model, use validation."""
    checkpoint_every: int = field(default=100, metadata=FREE | COUNT)
    """Steps between checkpoints. One is also written at the end, and on SIGTERM."""
    keep_checkpoints: int = field(default=2, metadata=FREE | COUNT)
    """How many of the newest checkpoints to keep."""
    tensorboard: bool = field(default=False, metadata=FREE)
    """Also write metrics to the run's tensorboard/ folder."""
    wandb: str | None = field(default=None, metadata=FREE)
    """Also send metrics to this Weights & Biases project."""
    callbacks: list[str] | str = field(default_factory=list, metadata=FREE | CODE)
    """One function or a list, as file.py:function, called with (step, metrics, model) after each update."""
    model: ModelConfig = field(default_factory=ModelConfig, metadata=OF_ONE_RUN)
    small_model: SmallModelConfig = field(default_factory=SmallModelConfig, metadata=OF_ONE_RUN)
    lora: LoraConfig = field(default_factory=LoraConfig)
    task: TaskConfig = field(default_factory=TaskConfig, metadata=INHERITED)
    prompts: PromptConfig = field(default_factory=PromptConfig, metadata=INHERITED)
    sampling: SamplingConfig = field(default=SamplingConfig(temperature=0.9))
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    engine: EngineConfig = field(default_factory=EngineConfig, metadata=FREE)
    validation: ValidationConfig = field(default_factory=ValidationConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.dry_run or not self.card_gb, "card_gb names the GPU of an estimate: add --dry_run")
        require(self.evaluate or not self.evaluate_every, "evaluate_every needs evaluate to be true")
        require(0 <= self.seed < 2**63, f"seed must be from 0 to 2^63 - 1, not {self.seed}")
        require(self.output or not self.resume, "--resume needs the run's folder as --output")
        require(self.model.dtype != "float16", "model.dtype float16 cannot be trained; use bfloat16")
        if self.model.quantize:
            require(self.model.path or self.run, "model.quantize needs a checkpoint as model.path")
            require(
                self.finetune == "lora", "model.quantize freezes the weights that it holds: set finetune lora"
            )
        if self.model.adapter:
            require(self.model.path, "model.adapter needs its base model as model.path")
            require(
                self.finetune == "lora", "model.adapter goes on training as an adapter: set finetune lora"
            )


@dataclass(frozen=True)
class TrainConfig(RunConfig):
    """CanvasAnneal (Algorithm 1)."""

    steps: int = field(default=1600, metadata=MAY_GROW | COUNT)
    """K: optimizer updates."""
    anneal_steps: int | None = field(default=None, metadata=MAY_GROW | OF_ONE_RUN | COUNT)
    """The steps over which the teacher's help is withdrawn; later ones stay as at its end. By default steps,
    as first planned."""
    batch_size: int = field(default=16, metadata=COUNT)
    """B: prompts in a round of rollouts, over all ranks."""
    group_size: int = field(default=6, metadata=bound("at least 2", lambda size: size >= 2))
    """G: completions for each prompt."""
    updates_per_round: int = field(default=12, metadata=COUNT)
    """μ: updates made from one round of rollouts."""
    minibatches: int | None = field(default=1, metadata=COUNT)
    """Each update learns from one of this many parts of its round, in turn. 1 is the whole round. null is a
    part for each update, so that a completion is learned from once."""
    log_all_groups: bool = field(default=False, metadata=FREE)
    """Write every group of each round to samples.jsonl, and not only one pure and one guided group."""
    curriculum: Curriculum = field(default_factory=Curriculum)
    guidance: GuidanceConfig = field(default_factory=GuidanceConfig)
    objective: RatioConfig = field(default_factory=RatioConfig)
    warmup: WarmupConfig = field(default_factory=WarmupConfig, metadata=OF_ONE_RUN)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.updates_per_round % self.parts == 0,
            f"updates_per_round {self.updates_per_round} must be a multiple of minibatches "
            f"{self.parts}, so that every completion is learned from equally often",
        )
        require(
            self.parts <= self.batch_size * self.group_size,
            f"minibatches {self.parts} exceeds a round's completions, batch_size × group_size",
        )
        require(
            self.curriculum.reserve < self.sampling.length,
            f"curriculum.reserve {self.curriculum.reserve} must be below sampling.length "
            f"{self.sampling.length}, or no trace has room",
        )
        require(
            self.sampling.temperature > 0, "sampling.temperature must be above 0, or a group's rows all tie"
        )

    @property
    def parts(self) -> int:
        """The number of minibatches in a round."""
        return self.minibatches or self.updates_per_round

    def steps_of(self, number: int) -> range:
        """The updates that round `number`, counted from 0, feeds."""
        first = number * self.updates_per_round + 1
        return range(first, min(first + self.updates_per_round, self.steps + 1))

    def progress(self, number: int) -> float:
        """ρ = k / K at a round's first update, and 1 once the curriculum is over."""
        return min(1.0, self.steps_of(number).start / (self.anneal_steps or self.steps))

    def ends_curriculum(self, number: int) -> bool:
        """Whether a round feeds the curriculum's last step, or comes after it."""
        return self.steps_of(number).stop > (self.anneal_steps or self.steps)


@dataclass(frozen=True)
class SftConfig(RunConfig):
    """Supervised fine-tuning on traces and answers (Eq. 2)."""

    optimizer: OptimizerConfig = field(
        default=OptimizerConfig(learning_rate=1e-5, schedule="linear", betas=(0.9, 0.999), max_grad_norm=1.0)
    )
    epochs: float = field(default=3.0, metadata=MAY_GROW | FINITE_POSITIVE)
    """Passes over the data."""
    steps: int | None = field(default=None, metadata=MAY_GROW | COUNT)
    """Optimizer updates, instead of epochs."""
    batch_size: int = field(default=32, metadata=COUNT)
    """Examples in an update, over all ranks."""
    time_weighting: bool = False
    """Divide an example's loss by its masking rate, as LLaDA's bound does. Eq. 2 does not."""

    def steps_over(self, examples: int) -> int:
        return self.steps or math.ceil(self.epochs * examples / self.batch_size)

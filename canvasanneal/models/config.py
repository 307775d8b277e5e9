"""Which model to load, and how to adapt it."""

import math
from dataclasses import asdict, dataclass, field
from typing import Literal

from canvasanneal.errors import require
from canvasanneal.settings.traits import FREE, INHERITED, ON_THE_CURVE, PATH


def check_block_size(value: int | None, name: str) -> None:
    valid = value is None or (type(value) is int and value >= 1)
    require(valid, f"{name} is {value!r}: it must be an integer of at least 1")


def check_quantize(value: str | None, name: str) -> None:
    require(value in (None, "int8"), f"{name} is {value!r}: use int8, or leave it unset")


@dataclass(frozen=True)
class ModelConfig:
    """The model to load."""

    path: str | None = field(default=None, metadata=PATH)
    """A folder or hub id of a diffusion LM or a masked LM; sft also takes Llama, Qwen2 and Qwen3."""
    adapter: str | None = field(default=None, metadata=PATH)
    """A folder or hub id of a LoRA adapter in PEFT's format."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = field(default="auto", metadata=INHERITED)
    """The precision of the weights; auto is bfloat16 on a GPU and float32 on a CPU."""
    device: str = field(default="auto", metadata=FREE)
    """cpu, cuda or cuda:N; auto takes this process's GPU where there is one."""
    block_size: int | None = field(default=None, metadata=INHERITED)
    """The tokens in a block of a block model; by default as its adapter, config or name says."""
    quantize: Literal["int8"] | None = field(default=None, metadata=INHERITED | ON_THE_CURVE)
    """Hold and multiply the experts, MLPs and projections in int8. It is approximate, and trains by LoRA."""
    bare_prompts: bool = False
    """Replace the chat template with one that has no roles and no system message of its own, which spares a
    short prompt most of its tokens. SFT has to teach the form, and the trained model is saved with it."""

    def __post_init__(self) -> None:
        check_quantize(self.quantize, "model.quantize")
        check_block_size(self.block_size, "model.block_size")
        dtypes = ("auto", "float32", "bfloat16", "float16")
        require(self.dtype in dtypes, f"model.dtype is {self.dtype!r}: choose from {', '.join(dtypes)}")
        require(
            self.device in ("auto", "cpu", "cuda")
            or (self.device[:5] == "cuda:" and self.device[5:].isdigit()),
            f"model.device is {self.device!r}: use auto, cpu, cuda or cuda:N",
        )


@dataclass(frozen=True)
class LoraConfig:
    """A low-rank adapter."""

    rank: int = 128
    """The rank of each update."""
    alpha: float = 64.0
    """Updates are scaled by alpha / rank."""
    targets: Literal["attention", "all"] = "attention"
    """Adapt the attention projections, or the experts and MLPs as well."""

    def __post_init__(self) -> None:
        require(self.rank >= 1, f"lora.rank is {self.rank}: it must be at least 1")
        require(0 < self.alpha < math.inf, f"lora.alpha is {self.alpha}: it must be positive and finite")
        require(
            self.targets in ("attention", "all"), f"lora.targets is {self.targets!r}: use attention or all"
        )


@dataclass(frozen=True)
class SmallModelConfig:
    """A LLaDA-MoE that is built on the spot, with random weights."""

    hidden: int = 64
    """The width of the residual stream."""
    layers: int = 2
    """The number of transformer layers."""
    heads: int = 4
    """The number of attention heads."""
    experts: int = 4
    """The number of experts in a layer."""
    top_k: int = 2
    """The number of experts that a token goes to."""
    expert_width: int = 64
    """The inner width of an expert."""

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            require(value >= 1, f"the small model's {name} is {value}: it must be at least 1")
        require(
            self.hidden % (2 * self.heads) == 0,
            f"the small model's hidden is {self.hidden}: use a multiple of twice its {self.heads} heads",
        )
        require(
            self.top_k <= self.experts,
            f"the small model's top_k is {self.top_k}: it cannot exceed its {self.experts} experts",
        )

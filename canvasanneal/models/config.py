"""Which model to load, and how to adapt it."""

import re
from dataclasses import dataclass, field
from typing import Literal

from canvasanneal.errors import require
from canvasanneal.settings.bounds import COUNT, FINITE_POSITIVE, Checked, bound
from canvasanneal.settings.traits import FREE, INHERITED, ON_THE_CURVE, PATH

_DEVICE = bound("auto, cpu, cuda or cuda:N", re.compile(r"auto|cpu|cuda(:\d+)?").fullmatch)


def check_block_size(value: int | None, name: str) -> None:
    valid = value is None or (type(value) is int and value >= 1)
    require(valid, f"{name} is {value!r}: it must be an integer of at least 1")


def check_quantize(value: str | None, name: str) -> None:
    require(value in (None, "int8"), f"{name} is {value!r}: use int8, or leave it unset")


@dataclass(frozen=True)
class ModelConfig(Checked, section="model"):
    """The model to load."""

    path: str | None = field(default=None, metadata=PATH)
    """A folder or hub id of a diffusion LM or a masked LM; sft also takes Llama, Qwen2 and Qwen3."""
    adapter: str | None = field(default=None, metadata=PATH)
    """A folder or hub id of a LoRA adapter in PEFT's format."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = field(default="auto", metadata=INHERITED)
    """The precision of the weights; auto is bfloat16 on a GPU and float32 on a CPU."""
    device: str = field(default="auto", metadata=FREE | _DEVICE)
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
        super().__post_init__()


@dataclass(frozen=True)
class LoraConfig(Checked, section="lora"):
    """A low-rank adapter."""

    rank: int = field(default=128, metadata=COUNT)
    """The rank of each update."""
    alpha: float = field(default=64.0, metadata=FINITE_POSITIVE)
    """Updates are scaled by alpha / rank."""
    targets: Literal["attention", "dense", "all"] = "attention"
    """Adapt the attention projections; with dense, the layers' dense MLPs too; with all, the experts too."""


@dataclass(frozen=True)
class SmallModelConfig(Checked, section="small_model"):
    """A model that is built on the spot, with random weights."""

    hidden: int = field(default=64, metadata=COUNT)
    """The width of the residual stream."""
    layers: int = field(default=2, metadata=COUNT)
    """The number of transformer layers."""
    heads: int = field(default=4, metadata=COUNT)
    """The number of attention heads."""
    experts: int = field(default=4, metadata=COUNT)
    """The number of experts in a layer."""
    top_k: int = field(default=2, metadata=COUNT)
    """The number of experts that a token goes to."""
    expert_width: int = field(default=64, metadata=COUNT)
    """The inner width of an expert."""
    family: Literal["llada-moe", "diffusion-gemma"] = "llada-moe"
    """The model whose form it has."""
    canvas: int = field(default=12, metadata=COUNT)
    """The tokens in a canvas of a diffusion-gemma."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.hidden % (2 * self.heads) == 0,
            f"the small model's hidden is {self.hidden}: use a multiple of twice its {self.heads} heads",
        )
        require(
            self.top_k <= self.experts,
            f"the small model's top_k is {self.top_k}: it cannot exceed its {self.experts} experts",
        )

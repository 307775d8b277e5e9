"""What the loader knows about a family of checkpoints. Each file in families/ defines one `FAMILY`."""

import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

from canvasanneal.errors import require
from canvasanneal.models import families
from canvasanneal.models.blocks import NO_BLOCKS, Blocks
from canvasanneal.models.files import Settings
from canvasanneal.models.rotary import QueryScaling, Rotary, read_rotary
from canvasanneal.ops.route import check_groups

# In the config of an autoregressive family, this says that the checkpoint has been converted.
BLOCK_VERSION_KEY, BLOCK_VERSION = "canvasanneal_block_version", 1


@dataclass(frozen=True)
class Grouping:
    """A router that scores by sigmoids and chooses within the best groups: see `ops.group_route`."""

    groups: int
    top_groups: int
    scale: float


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """The shape of a pre-norm transformer with RoPE, RMSNorm and SwiGLU."""

    vocab_size: int
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    """The width of the dense MLP, or of one expert."""
    max_length: int
    rotary: Rotary
    norm_eps: float
    query_scaling: QueryScaling | None = None
    experts: int = 0
    top_k: int = 0
    renormalize: bool = False
    """Whether the chosen experts' weights are divided by their sum."""
    grouping: Grouping | None = None
    """None for a softmax router."""
    shared_width: int = 0
    """The width of an MLP beside the experts, which every token passes."""
    dense_layers: Sequence[int] = ()
    """Layers that have an MLP of `dense_width` in place of experts."""
    dense_width: int = 0
    qk_norm: bool = False
    fused_qkv: bool = False
    """Whether a checkpoint stores Q, K and V as one weight, which LoRA then adapts as one."""
    qkv_bias: bool = False
    tied_head: bool = False
    shift: int = 0
    """Position i is predicted by the output at max(i - shift, 0)."""
    blocks: Blocks = NO_BLOCKS
    next_token_weight: float = 0.0
    """The weight that its authors give the next-token loss, beside the masked tokens' 1."""

    def __post_init__(self) -> None:
        require(
            self.heads % self.kv_heads == 0,
            f"config.json: {self.kv_heads} key-value heads do not divide {self.heads} attention heads",
        )
        require(
            self.head_dim > 0 and self.head_dim % 2 == 0,
            f"config.json: RoPE needs an even head size, not {self.head_dim}",
        )
        require(
            (self.blocks.size or 1) <= self.max_length,
            f"block_size is {self.blocks.size}: this model takes at most {self.max_length} tokens",
        )
        require(
            self.top_k <= self.experts, f"config.json: cannot pick {self.top_k} of {self.experts} experts"
        )
        if self.grouping is not None:
            check_groups(
                "config.json", self.experts, self.top_k, self.grouping.groups, self.grouping.top_groups
            )


def llama_name(name: str) -> str:
    """The transformer's modules are named as in Llama, without its outer `model`."""
    return name if name.startswith("lm_head") else f"model.{name}"


@dataclass(frozen=True, kw_only=True)
class Family:
    architectures: tuple[str, ...]
    """The values of `architectures` in config.json that mean this family."""
    read_architecture: Callable[[Settings], Architecture]
    model: Callable[..., Any] | None = None
    """The subclass of `Transformer` that runs it, if it has a layer of its own."""
    mask_token: str | None
    """Looked up in the vocabulary if neither the config nor the tokenizer declares a mask.

    None in a family whose noise is random tokens.
    """
    end_of_turn: str
    published_name: Callable[[str], str] = llama_name
    """The name that a module or parameter of the transformer has in a checkpoint."""
    tokenizer_class: str = "PreTrainedTokenizerFast"
    """The class of transformers that reads its tokenizer without the checkpoint's own code."""
    blocks: Blocks = NO_BLOCKS
    """Its blocks, with the size that they have where a config states none."""
    block_key: str = "block_size"
    """The key of config.json that holds that size."""
    names_its_block: bool = False
    """Whether a checkpoint with another block says so in its name alone, as -b32."""
    autoregressive: bool = False
    """Whether its published checkpoints must be converted to block diffusion."""
    stacks_experts: bool = False
    """Whether a checkpoint holds a layer's experts as two tensors, `gate_up_proj` and `down_proj`."""
    carried: tuple[str, ...] = ()
    """How the names begin of tensors that are never run, but are saved as they came: a vision tower's."""
    twins: tuple[str, str] | None = None
    """How the names begin of modules that transformers holds twice, on one weight, and of their twins."""

    def architecture(self, config: Settings) -> Architecture:
        shape = self.read_architecture(config)
        if self.blocks.size is None:
            return shape
        return replace(
            shape, blocks=self.blocks._replace(size=config.count(self.block_key, self.blocks.size))
        )

    def needs_conversion(self, config: Settings) -> bool:
        return self.autoregressive and config.get(BLOCK_VERSION_KEY) is None


def llama_architecture(
    config: Settings,
    *,
    default_head_dim: int | None = None,
    rope: Callable[[Settings, int], Rotary] = read_rotary,
    **particulars: Any,
) -> Architecture:
    """Read the keys that a config shares with Llama's."""
    config.implements(hidden_act="silu", use_sliding_window=False)
    kinds = config.get("layer_types", [])
    require(
        isinstance(kinds, list) and all(kind == "full_attention" for kind in kinds),
        f"{config.source}: layer_types must all be full_attention; sliding windows are not implemented",
    )
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    head_dim = config.count("head_dim", default_head_dim or hidden // heads)
    return Architecture(
        vocab_size=config.count("vocab_size"),
        hidden=hidden,
        layers=config.count("num_hidden_layers"),
        heads=heads,
        kv_heads=config.count("num_key_value_heads", heads),
        head_dim=head_dim,
        max_length=config.count("max_position_embeddings"),
        rotary=rope(config, head_dim),
        norm_eps=config.number("rms_norm_eps"),
        tied_head=bool(config.get("tie_word_embeddings")),
        **particulars,
    )


def known_families() -> dict[str, Family]:
    modules = (
        import_module(f"{families.__name__}.{m.name}") for m in pkgutil.iter_modules(families.__path__)
    )
    return {name: module.FAMILY for module in modules for name in module.FAMILY.architectures}


def find_family(config: Settings) -> Family | None:
    """Told by `architectures`, since families share a `model_type`."""
    known = known_families()
    return next((known[name] for name in config.get("architectures", ()) if name in known), None)

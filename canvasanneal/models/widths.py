"""A model's widths, as the kernels' self-check takes them."""

from dataclasses import replace

from canvasanneal.models.gemma import GemmaArchitecture
from canvasanneal.models.layers import DenseMlp, Experts, Linear, LowRank
from canvasanneal.models.policy import Policy
from canvasanneal.models.transformer import Transformer
from canvasanneal.ops.selfcheck import GemmaHeads, Projection, Widths

_LARGE_PASS = 1 << 16  # queries times heads
_LARGE_PRODUCT = 2_053  # tokens, with which a projection takes its largest default tile


def widths_of(policy: Policy) -> Widths:
    """The widths and heads for which the model's kernels are compiled. A skeleton will do."""
    if not isinstance(policy, Transformer):  # a masked LM's own layers run none of the kernels
        return Widths(
            vocabulary=policy.vocab_size,
            softcap=None,
            rotations=(),
            attention=(),
            sandwich=False,
            mlp_widths=(),
            experts=0,
        )
    shape, grouping, modules = policy.shape, policy.shape.grouping, list(policy.modules())
    projections = {
        Projection(
            part.shape[0],
            part.shape[1],
            part.bias is not None,
            part.lora.rank if part.lora else 0,
            tuple(part.parts.values()),
        )
        for part in modules
        if isinstance(part, Linear)
    }
    in_experts = [inner for part in modules if isinstance(part, Experts) for inner in part.modules()]
    widths = Widths(
        hidden=shape.hidden,
        vocabulary=shape.vocab_size,
        softcap=None,
        heads=shape.heads,
        key_heads=shape.kv_heads,
        head_width=shape.head_dim,
        rotations=((shape.rotary.size, shape.qk_norm),),
        attention=("block_attention" if shape.blocks.size else "attention",),
        sandwich=False,
        projections=tuple(sorted(projections)),
        mlp_widths=tuple(sorted({part.down_proj.shape[1] for part in modules if isinstance(part, DenseMlp)})),
        experts=shape.experts,
        top_k=shape.top_k,
        expert_width=shape.mlp_width,
        expert_rank=max((part.rank for part in in_experts if isinstance(part, LowRank)), default=0),
        renormalize=shape.renormalize,
        groupings=(None if grouping is None else (grouping.groups, grouping.top_groups),),
        tokens=_LARGE_PRODUCT,
        queries=_LARGE_PASS // shape.heads + 1,
    )
    if not isinstance(shape, GemmaArchitecture):
        return widths
    kinds = {GemmaHeads(kind.kv_heads, kind.head_dim, kind.window is None) for kind in shape.attention}
    return replace(
        widths,
        rotations=(),
        attention=(),
        gemma_heads=tuple(sorted(kinds)),
        sandwich=True,
        gelu=True,
        softcap=shape.logit_cap,
    )

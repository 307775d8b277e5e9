"""DiffusionGemma's text model: one stack that reads finished text causally, and denoises a canvas after it.

transformers calls those two roles the encoder and the decoder. They share every weight but a layer's scalar.
Shapes as in transformer.py, and C cells of a KV cache, S ranges of keys a token, L layers.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from canvasanneal import ops
from canvasanneal.errors import InputError
from canvasanneal.models.family import Architecture, Family
from canvasanneal.models.layers import DenseMlp, Experts, Linear, Scalar, SoftmaxRouter, Weight, parameter
from canvasanneal.models.packing import Batch, Spanned
from canvasanneal.models.policy import Origin
from canvasanneal.models.rotary import Rope, Rotary
from canvasanneal.models.transformer import Transformer
from canvasanneal.ops import Quantized
from canvasanneal.ops.fused import fused_rms_norm
from canvasanneal.ops.rope import rope_into_cache
from canvasanneal.ops.sandwich import Branches, sandwich_norm


class Heads(NamedTuple):
    """One kind of attention."""

    kv_heads: int
    head_dim: int
    rotary: Rotary
    window: int | None
    """None in a full layer, which also takes its values from the keys' projection."""


@dataclass(frozen=True, kw_only=True)
class GemmaArchitecture(Architecture):
    """Its heads are those of the layer with the most keys, and `shared_width` is the dense MLP's."""

    attention: Sequence[Heads]
    """The kind of each layer."""
    logit_cap: float


class _View(NamedTuple):
    """What the layers of one kind see in a pass."""

    rope: Rope
    spans_TS2: Tensor


def within_window(batch: Spanned, window: int) -> Tensor:
    """The ranges of keys [T, S, 2], without those over `window - 1` before a token, or before its canvas."""
    assert batch.canvas_from_T is not None
    anchor_T = torch.where(batch.canvas_from_T < 0, batch.positions_T, batch.canvas_from_T)
    start_TS, end_TS = batch.spans_TS2.unbind(2)
    length_TS = (end_TS - start_TS).clamp(min=0)
    first_position_TS = length_TS.cumsum(1) - length_TS
    dropped_TS = (anchor_T[:, None] - (window - 1) - first_position_TS).clamp(min=0)
    return torch.stack([start_TS + dropped_TS.minimum(length_TS).int(), end_TS], 2)


def _lent(weights: Sequence[Weight], op: Callable[..., Any], x: Any, *taken: Tensor) -> Any:
    """op(x, *weights). Each is lent from within its own `forward`, where ZeRO-3 has gathered it."""
    if not weights:
        return op(x, *taken)
    return weights[0](lambda x, weight: _lent(weights[1:], op, x, *taken, weight), x)


def _unweighted_norm(x: Tensor, eps: float) -> Tensor:
    return ops.rms_norm(x, x.new_ones(x.shape[-1]), eps)


class GemmaAttention(nn.Module):
    def __init__(self, shape: GemmaArchitecture, index: int) -> None:
        super().__init__()
        self.index, self.eps, self.kind = index, shape.norm_eps, shape.attention[index]
        self.values_from_keys = self.kind.window is None
        self.head_dim = width = self.kind.head_dim
        self.heads = [shape.heads, self.kind.kv_heads, self.kind.kv_heads][: 3 - self.values_from_keys]
        parts = {f"{name}_proj": heads * width for name, heads in zip("qkv", self.heads, strict=False)}
        self.qkv_proj = Linear(parameter(sum(parts.values()), shape.hidden), parts=parts)
        self.o_proj = Linear(parameter(shape.hidden, shape.heads * width))
        self.q_norm, self.k_norm = Weight(width), Weight(width)

    def forward(
        self, x_TD: Tensor, quantized: Quantized | None, batch: Spanned, view: _View, only_reads: bool
    ) -> Tensor:
        def asking(x: Tensor) -> Tensor:
            return x.index_select(0, batch.read_R) if only_reads else x

        qkv_TXK = self.qkv_proj(x_TD, quantized).unflatten(1, (-1, self.head_dim))
        positions_T, angles = batch.positions_T, (*view.rope, self.eps)
        if batch.cache is None or batch.cells_T is None:
            q_THK, *others = qkv_TXK.split(self.heads, 1)
            keys = self.k_norm(ops.qk_norm_rope, others[0], after=(positions_T, *angles))
            values = _unweighted_norm(others[-1], self.eps)
            q_THK = self.q_norm(ops.qk_norm_rope, asking(q_THK), after=(asking(positions_T), *angles))
        else:  # only the sampler has a cache, and it never runs on sharded weights
            keys, values = self._own_part(batch.cache).unbind()
            norms, cache = (self.q_norm.weight, self.k_norm.weight), (batch.cells_T, keys, values)
            inputs = qkv_TXK, *norms, positions_T, *angles
            q_THK = asking(rope_into_cache(*inputs, *cache, self.values_from_keys, normalizes_values=True))
        return self.o_proj(ops.block_attention(q_THK, keys, values, asking(view.spans_TS2), 1.0).flatten(1))

    def _own_part(self, cache: Tensor) -> Tensor:
        """This layer's keys and values, [2, C, G, K]: as much of each cell as its heads fill."""
        heads = self.kind.kv_heads, self.head_dim
        return cache[self.index].flatten(2)[..., : heads[0] * heads[1]].unflatten(2, heads)


class GemmaLayer(nn.Module):
    """It starts after its first norm and ends after the next layer's, as transformer.py's layer does."""

    def __init__(self, shape: GemmaArchitecture, index: int) -> None:
        super().__init__()
        self.eps, self.top_k, self.last = shape.norm_eps, shape.top_k, index == shape.layers - 1
        norm = partial(Weight, shape.hidden)
        self.input_layernorm, self.post_attention_layernorm = norm(), norm()
        self.self_attn = GemmaAttention(shape, index)
        self.pre_feedforward_layernorm, self.post_feedforward_layernorm_1 = norm(), norm()
        self.mlp = DenseMlp(shape.hidden, shape.shared_width, gelu=True)
        self.router_norm, self.router = norm(), SoftmaxRouter(shape)
        self.expert_scales = Weight(shape.experts)
        self.pre_feedforward_layernorm_2, self.post_feedforward_layernorm_2 = norm(), norm()
        self.experts = Experts(shape.experts, shape.hidden, shape.mlp_width, gelu=True)
        self.post_feedforward_layernorm = norm()
        self.canvas_scalar, self.text_scalar = Scalar(), Scalar()

    def forward(
        self,
        x_TD: Tensor,
        quantized: Quantized | None,
        stream_TD: Tensor,
        next_norm: Weight,
        batch: Spanned,
        view: _View,
        gain_T: Tensor,
    ) -> tuple[Tensor, Quantized | None, Tensor]:
        int8 = quantized is not None
        x_TD = self.self_attn(x_TD, quantized, batch, view, self.last)
        if self.last:  # tokens that the head does not read give just keys and values
            stream_TD, gain_T = stream_TD.index_select(0, batch.read_R), gain_T.index_select(0, batch.read_R)

        def after_attention(
            x_TD: Tensor, post: Tensor, dense: Tensor, experts: Tensor, router: Tensor
        ) -> Any:
            readers = dense, experts, router * len(router) ** -0.5
            return sandwich_norm(x_TD, post, stream_TD, None, readers, self.eps, 2 * int8)

        norms = (
            self.post_attention_layernorm,
            self.pre_feedforward_layernorm,
            self.pre_feedforward_layernorm_2,
        )
        stream_TD, inputs, in_int8 = _lent((*norms, self.router_norm), after_attention, x_TD)
        dense_TD = self.mlp(inputs[0], *in_int8[:1])
        routed = self.experts(inputs[1], *self.expert_scales(self.router, inputs[2]), *in_int8[1:])

        def after_mlps(dense_TD: Tensor, dense: Tensor, experts: Tensor, post: Tensor, reader: Tensor) -> Any:
            branches, quantizes = Branches(routed, experts, dense_TD, dense), int(int8 and not self.last)
            return sandwich_norm(branches, post, stream_TD, gain_T, [reader], self.eps, quantizes)

        norms = (
            self.post_feedforward_layernorm_1,
            self.post_feedforward_layernorm_2,
            self.post_feedforward_layernorm,
        )
        new_stream_TD, (x_TD,), in_int8 = _lent((*norms, next_norm), after_mlps, dense_TD)
        return x_TD, in_int8[0] if in_int8 else None, new_stream_TD


class DiffusionGemma(Transformer):
    shape: GemmaArchitecture
    layer_type = GemmaLayer

    def __init__(self, shape: GemmaArchitecture, family: Family, origin: Origin) -> None:
        super().__init__(shape, family, origin)
        self.logit_cap = shape.logit_cap
        self.signal_norm = Weight(shape.hidden)
        self.self_conditioning = DenseMlp(shape.hidden, shape.shared_width, gelu=True)

    def hidden(self, batch: Batch) -> Tensor:
        """[R, D] inputs of the head."""
        assert isinstance(batch, Spanned) and batch.canvas_from_T is not None
        layers, is_canvas_T = cast(Sequence[GemmaLayer], self.layers), batch.canvas_from_T >= 0
        views = {kind: self._view(batch, kind) for kind in dict.fromkeys(self.shape.attention)}
        scalars = [scalar.value for layer in layers for scalar in (layer.canvas_scalar, layer.text_scalar)]
        gains_LT = torch.where(is_canvas_T, *torch.cat(scalars).view(-1, 2).split(1, 1))
        first_norm, *next_norms = *(layer.input_layernorm for layer in layers), self.norm
        settings = self.shape.norm_eps, self.quantize is not None
        state = first_norm(fused_rms_norm, self._embed(batch, is_canvas_T), None, after=settings)
        for layer, next_norm, gain_T in zip(layers, next_norms, gains_LT, strict=True):
            state = self._run(layer, *state, next_norm, batch, views[layer.self_attn.kind], gain_T)
        return state[0]

    def _view(self, batch: Spanned, kind: Heads) -> _View:
        spans_TS2 = batch.spans_TS2 if kind.window is None else within_window(batch, kind.window)
        return _View(kind.rotary.tables(batch.extent, spans_TS2.device), spans_TS2)

    def _embed(self, batch: Spanned, is_canvas_T: Tensor) -> Tensor:
        """The first residual stream, [T, D]. The MLP runs even on no signal: ZeRO's ranks must do alike."""
        x_TD, eps = self.embed_tokens(functional.embedding, batch.ids_T), self.shape.norm_eps
        scale = x_TD.new_full((), self.hidden_size**0.5)  # rounded to the weights' dtype, as in training
        x_TD = x_TD * scale
        signal_TD = torch.zeros_like(x_TD) if batch.signal_TD is None else batch.signal_TD * scale
        added_TD = self.self_conditioning(self.signal_norm(ops.rms_norm, signal_TD, after=(eps,)))
        return torch.where(is_canvas_T[:, None], _unweighted_norm(x_TD + added_TD, eps), x_TD)

    def predict(self, batch: Batch) -> Tensor:
        return (super().predict(batch).float() / self.logit_cap).tanh() * self.logit_cap

    def score(self, batch: Batch, targets: Tensor, temperature_R: Tensor | None) -> Tensor:
        temperature = 1.0 if temperature_R is None else temperature_R
        op = partial(ops.linear_logprobs, temperature=temperature, softcap=self.logit_cap)
        return self.lm_head(op, self.hidden(batch), after=(targets,))

    def redraw(
        self, batch: Batch, keys_R: Tensor, temperature_R: Tensor | float, average: bool = True
    ) -> ops.Draws:
        """A draw at each read, with its entropy, the argmax and the next step's self-conditioning signal."""
        op = partial(ops.linear_draw, temperature=temperature_R, softcap=self.logit_cap, average=average)
        return self.lm_head(op, self.hidden(batch), after=(keys_R,))

    def draw(self, *_: Any, **__: Any) -> tuple[Tensor, ...]:
        raise InputError("DiffusionGemma has no mask token, so it cannot be sampled by unmasking")

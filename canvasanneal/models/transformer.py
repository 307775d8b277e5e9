"""One transformer for every family, on packed sequences.

Shapes: T tokens, R tokens whose outputs are read, D hidden size, H heads, G key-value heads, K head size,
X = H + 2G.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from canvasanneal import ops
from canvasanneal.models.family import Architecture, Family
from canvasanneal.models.layers import DenseMlp, Experts, Linear, SoftmaxRouter, SparseMlp, Weight, parameter
from canvasanneal.models.packing import Batch
from canvasanneal.models.policy import Origin, Policy, tempered
from canvasanneal.models.rotary import Rope
from canvasanneal.ops import Quantized
from canvasanneal.ops.fused import fused_rms_norm
from canvasanneal.ops.rope import rope_into_cache
from canvasanneal.ops.sampling import head_draw


class Attention(nn.Module):
    def __init__(self, shape: Architecture, index: int) -> None:
        super().__init__()
        self.index, self.eps, self.head_dim = index, shape.norm_eps, shape.head_dim
        self.query_scaling = shape.query_scaling
        self.heads = [shape.heads, shape.kv_heads, shape.kv_heads]
        parts = {
            f"{name}_proj": heads * shape.head_dim for name, heads in zip("qkv", self.heads, strict=True)
        }
        width = sum(parts.values())
        self.qkv_proj = Linear(
            parameter(width, shape.hidden),
            parameter(width) if shape.qkv_bias else None,
            None if shape.fused_qkv else parts,
        )
        self.o_proj = Linear(parameter(shape.hidden, shape.heads * shape.head_dim))
        self.q_norm = Weight(shape.head_dim) if shape.qk_norm else None
        self.k_norm = Weight(shape.head_dim) if shape.qk_norm else None

    def forward(
        self, x_TD: Tensor, quantized: Quantized | None, batch: Batch, rope: Rope, only_reads: bool
    ) -> Tensor:
        def asking(x: Tensor) -> Tensor:
            return x.index_select(0, batch.read_R) if only_reads else x

        qkv_TXK, positions_T = (
            self.qkv_proj(x_TD, quantized).unflatten(1, (-1, self.head_dim)),
            batch.positions_T,
        )
        if batch.cache is None or batch.cells_T is None:
            q_THK, k_TGK, values = qkv_TXK.split(self.heads, 1)
            keys = self._rotate(k_TGK, self.k_norm, positions_T, rope)
            q_THK = self._rotate(asking(q_THK), self.q_norm, asking(positions_T), rope)
        else:  # only the sampler has a cache, and it never runs on sharded weights
            keys, values = batch.cache[self.index].unbind()
            q_scale, k_scale = (None if norm is None else norm.weight for norm in (self.q_norm, self.k_norm))
            angles = positions_T, *rope, self.eps
            q_THK = asking(rope_into_cache(qkv_TXK, q_scale, k_scale, *angles, batch.cells_T, keys, values))
        if self.query_scaling is not None:
            q_THK = self.query_scaling.apply(q_THK, asking(positions_T), batch.extent)
        return self.o_proj(batch.attend(q_THK, keys, values, only_reads).flatten(1))

    def _rotate(self, x_THK: Tensor, norm: Weight | None, positions_T: Tensor, rope: Rope) -> Tensor:
        rest = positions_T, *rope, self.eps
        return (
            ops.qk_norm_rope(x_THK, None, *rest)
            if norm is None
            else norm(ops.qk_norm_rope, x_THK, after=rest)
        )


class Layer(nn.Module):
    """It starts after its first norm and ends after the next layer's, which adds its output to the stream."""

    def __init__(self, shape: Architecture, index: int) -> None:
        super().__init__()
        self.eps = shape.norm_eps
        self.last = index == shape.layers - 1
        self.input_layernorm = Weight(shape.hidden)
        self.self_attn = Attention(shape, index)
        self.post_attention_layernorm = Weight(shape.hidden)
        self.mlp = (
            SparseMlp(shape)
            if shape.experts and index not in shape.dense_layers
            else DenseMlp(shape.hidden, shape.dense_width or shape.mlp_width)
        )

    def forward(
        self,
        x_TD: Tensor,
        quantized: Quantized | None,
        stream_TD: Tensor,
        next_norm: Weight,
        batch: Batch,
        rope: Rope,
    ) -> tuple[Tensor, Quantized | None, Tensor]:
        int8 = quantized is not None
        # Only the head follows the last layer, so tokens that it does not read give just keys and values.
        x_TD = self.self_attn(x_TD, quantized, batch, rope, self.last)
        if self.last:
            stream_TD = stream_TD.index_select(0, batch.read_R)
        norm = self.post_attention_layernorm
        x_TD, quantized, stream_TD = norm(fused_rms_norm, x_TD, stream_TD, after=(self.eps, int8))
        y = self.mlp(x_TD, quantized)
        return next_norm(fused_rms_norm, y, stream_TD, after=(self.eps, int8 and not self.last))


class Transformer(Policy):
    layer_type: Callable[..., nn.Module] = Layer

    def __init__(self, shape: Architecture, family: Family, origin: Origin) -> None:
        super().__init__(origin)
        self.shape, self.family = shape, family
        self.vocab_size, self.hidden_size, self.num_layers = shape.vocab_size, shape.hidden, shape.layers
        self.shift, self.blocks = shape.shift, shape.blocks
        self.next_token_weight = shape.next_token_weight
        self.max_length = shape.blocks.first(shape.max_length)
        self.embed_tokens = Weight(shape.vocab_size, shape.hidden)
        self.layers = nn.ModuleList(self.layer_type(shape, index) for index in range(shape.layers))
        self.norm = Weight(shape.hidden)
        self.lm_head = Weight(shape.vocab_size, shape.hidden)
        if shape.tied_head:
            self.lm_head.weight = self.embed_tokens.weight

    def hidden(self, batch: Batch) -> Tensor:
        """[R, D] inputs of the head."""
        # Cheap enough to make for each pass, which leaves no buffer for a cast to round.
        rope = self.shape.rotary.tables(batch.extent, batch.ids_T.device)
        first_norm, *next_norms = *(cast(Layer, layer).input_layernorm for layer in self.layers), self.norm
        settings = self.shape.norm_eps, self.quantize is not None
        state = first_norm(
            fused_rms_norm, self.embed_tokens(functional.embedding, batch.ids_T), None, after=settings
        )
        for layer, next_norm in zip(self.layers, next_norms, strict=True):
            state = self._run(layer, *state, next_norm, batch, rope)
        return state[0]

    def _run(self, layer: nn.Module, *inputs: Any) -> Any:
        if self.checkpoint_activations and torch.is_grad_enabled():
            return checkpoint(layer, *inputs, use_reentrant=False, preserve_rng_state=False)
        return layer(*inputs)

    def predict(self, batch: Batch) -> Tensor:
        return self.lm_head(ops.linear, self.hidden(batch))

    def score(self, batch: Batch, targets: Tensor, temperature_R: Tensor | None) -> Tensor:
        return self.lm_head(
            ops.linear_logprobs, tempered(self.hidden(batch), temperature_R), after=(targets,)
        )

    def draw(
        self, batch: Batch, pick_N: Tensor, keys_N: Tensor, temperature_N: Tensor, **options: Any
    ) -> tuple[Tensor, ...]:
        op = partial(head_draw, mask_id=self.mask_id, temperature=temperature_N, pick_N=pick_N, **options)
        return self.lm_head(op, self.hidden(batch), after=(keys_N,))

    def published_name(self, name: str) -> str:
        return self.family.published_name(name)

    def projections(self) -> dict[str, bool]:
        return {
            name: ".self_attn." in name
            for name, module in self.named_modules()
            if isinstance(module, Experts | Linear | SoftmaxRouter)
        }

    def cache_shape(self, cells: int) -> tuple[int, ...]:
        return (self.shape.layers, 2, cells, self.shape.kv_heads, self.shape.head_dim)

    @property
    def static(self) -> bool:
        return True

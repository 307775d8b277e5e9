"""What the sampler and the learner ask of a model.

Shapes: L positions of a sequence, R positions that are predicted, G targets for each, V vocabulary.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from canvasanneal.errors import InputError, require
from canvasanneal.models.blocks import NO_BLOCKS, Layout, lay_out_blocks, lay_out_open_block, share_reads
from canvasanneal.models.packing import Batch, Ids, Spanned, pack
from canvasanneal.models.shards import Stored
from canvasanneal.models.signals import Signals, place_signals
from canvasanneal.models.tokenizer import NO_MASK, SpecialTokens, Tokenizer
from canvasanneal.ops.logprobs import IGNORED


@dataclass(frozen=True)
class Origin:
    """What a checkpoint holds besides its weights, kept so that it can be saved as it came."""

    path: str | None
    config: dict[str, Any]
    special: SpecialTokens
    tokenizer: Tokenizer | None = None
    companions: dict[str, bytes] = field(default_factory=dict, repr=False)
    converted: bool = False
    """Given a mask token or a chat template while loading, so the files at `path` are not this model."""
    bare_prompts: bool = False
    block_source: str = ""
    """The source of a block model's block size."""
    stored: dict[str, Stored] = field(default_factory=dict, repr=False)
    """The file of each tensor, for a quantised model to find its unrounded weights again."""
    carried: dict[str, Tensor] = field(default_factory=dict, repr=False)
    """Tensors that are only saved again, such as a vision tower's. They stay on the host."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "Origin":
        return self


class Policy(nn.Module, ABC):
    """A mask predictor. It has no dropout, in either of a module's modes."""

    vocab_size: int
    hidden_size: int
    num_layers: int
    max_length: int
    shift = 0
    """Position i is predicted by the output at max(i - shift, 0)."""
    blocks = NO_BLOCKS
    """A block model attends both ways only within these."""
    next_token_weight = 0.0
    """The weight in SFT of the next-token loss, which keeps a model's causal predictions trained."""
    quantize: str | None = None
    """The quantisation of the experts, MLPs and projections: int8, or None."""
    checkpoint_activations = False
    """Keep only each layer's input for the backward pass, and compute the rest again."""

    def __init__(self, origin: Origin) -> None:
        super().__init__()
        self.origin = origin
        self.tokenizer = origin.tokenizer
        self.mask_id = origin.special.mask_id
        self.eos_id = origin.special.eos_id
        self.end_of_turn_id = origin.special.end_of_turn_id
        self.stop_ids = origin.special.stop_ids

    @property
    def block_size(self) -> int | None:
        return self.blocks.size

    @property
    def has_mask(self) -> bool:
        """Whether its noise is a mask token, and not random tokens."""
        return self.mask_id != NO_MASK

    @property
    def has_causal_text(self) -> bool:
        """Whether finished text attends only backwards, so that it can also be written a token at a time."""
        return self.blocks.causal_text

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    def forward(
        self,
        sequences: Sequence[Ids],
        positions: Sequence[Ids],
        targets: Ids,
        clean: Sequence[Ids] | None = None,
        temperature_R: np.ndarray | None = None,
        causal: Sequence[bool] | None = None,
        starts: Sequence[int] | None = None,
        signals: Signals | None = None,
    ) -> Tensor:
        """fp32 log-probs of `targets` ([R] or [R, G]; -100 gives 0) at `positions` of each sequence.

        A block model reads a position's own block from the sequence, and the blocks before it from `clean`,
        the finished sequences, if those are given. Of a sequence that is `causal`, a model with causal text
        reads all the clean tokens before the position instead. `starts` are the lengths of the prompts, which
        a model that counts its blocks from the reply needs. `signals` are for a self-conditioned model.
        """
        moved, targets = partial(torch.as_tensor, device=self.device), _array(targets)
        if not self.block_size or not targets.size:
            batch = self.pack(sequences, positions, clean, causal, starts)
            return self.score(batch, moved(targets), None if temperature_R is None else moved(temperature_R))
        # Equal states may differ in their signals.
        layout = self._lay_out(sequences, positions, clean, causal, starts, shares_states=signals is None)
        require(len(targets) == len(layout.read_R), "give a row of targets for each position")
        self._check_vocabulary(targets[targets != IGNORED], "target")
        tempers_R = np.ones(len(targets)) if temperature_R is None else temperature_R
        targets_RG = targets.reshape(len(targets), -1)
        first_U, targets_UK, place_RG = share_reads(layout.read_R, tempers_R, targets_RG, IGNORED)
        spanned = self._spanned(layout._replace(read_R=layout.read_R[first_U]))
        if signals is not None:
            signal_TD = torch.zeros(len(layout.ids_T), self.hidden_size, dtype=self.dtype, device=self.device)
            place_signals(signal_TD, signals, layout, list(map(len, positions)))
            spanned = replace(spanned, signal_TD=signal_TD)
        logprobs_UK = self.score(
            spanned,
            moved(targets_UK),
            None if temperature_R is None else moved(tempers_R[first_U]),
        )
        return logprobs_UK.flatten().index_select(0, moved(place_RG.ravel())).view(targets.shape)

    def logits(self, ids: Tensor, open_from: int | None = None) -> Tensor:
        """Logits [L, V] for ids [L]; row i predicts position i.

        With `open_from`, earlier positions are finished text, and the rest is one open block. Causal text
        predicts each of its tokens from those before it. A bidirectional model treats both parts alike.
        """
        self.check_ids([ids], "sequence")
        require(
            open_from is None or 0 <= open_from <= len(ids),
            f"open_from is {open_from}: use a position from 0 to the sequence's length, {len(ids)}",
        )
        positions = [np.arange(len(ids))]
        if open_from is None or not self.block_size:
            return self.predict(self.pack([ids], positions, starts=[0]))
        (state,), _ = self._checked([ids], positions, None)
        return self.predict(self._spanned(lay_out_open_block(state, open_from, self.blocks, self.shift)))

    def check_ids(self, sequences: Sequence[Tensor], what: str, has_gaps: bool = False) -> None:
        """Refuse anything but rows of this model's token ids, and `mask_id` if they may have gaps."""
        for index, ids in enumerate(sequences):
            if not isinstance(ids, Tensor) or ids.ndim != 1 or (ids.is_floating_point() and len(ids)):
                raise InputError(f"{what} {index} must be a 1-D tensor of integer token ids")
        ids_T = np.concatenate(list(map(_array, sequences)))
        self._check_vocabulary(ids_T[ids_T != self.mask_id] if has_gaps else ids_T, what)

    def require_mask(self, what: str, remedy: str = "") -> None:
        """Refuse something that cannot be done under uniform noise."""
        require(
            self.has_mask,
            f"{what} needs a mask token, and this model's noise is random tokens{remedy and ': '}{remedy}",
        )

    def _check_vocabulary(self, ids_T: np.ndarray, what: str) -> None:
        outside = ids_T[(ids_T < 0) | (ids_T >= self.vocab_size)]
        if len(outside):
            raise InputError(
                f"a {what} holds id {int(outside[0])}, outside the vocabulary of {self.vocab_size}"
            )

    def pack(
        self,
        sequences: Sequence[Ids],
        positions: Sequence[Ids],
        clean: Sequence[Ids] | None = None,
        causal: Sequence[bool] | None = None,
        starts: Sequence[int] | None = None,
    ) -> Batch:
        """A pass that predicts what `forward` scores, laid out as this model needs it."""
        if self.block_size:
            return self._spanned(self._lay_out(sequences, positions, clean, causal, starts))
        return pack(*self._checked(sequences, positions, causal), self.shift, self.device)

    def _checked(
        self, sequences: Sequence[Ids], positions: Sequence[Ids], causal: Sequence[bool] | None
    ) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """The sequences and the positions, as arrays."""
        states, wanted = list(map(_array, sequences)), list(map(_array, positions))
        require(
            self.has_causal_text or not any(causal or ()),
            "causal needs a model whose finished text is causal",
        )
        require(len(sequences) == len(positions) > 0, "give at least one sequence, and positions for each")
        self._check_vocabulary(np.concatenate(states), "sequence")
        lengths = np.array(list(map(len, states)))
        for length in (lengths.min(), lengths.max()):
            if not 0 < length <= self.blocks.end(self.max_length - 1, 1):  # with the last block's masks
                raise InputError(f"a sequence has {length} tokens: this model takes 1 to {self.max_length}")
        wanted_R = np.concatenate(wanted)
        inside_R = (wanted_R >= 0) & (wanted_R < lengths.repeat(list(map(len, wanted))))
        require(inside_R.all(), "a position lies outside its sequence")
        return states, wanted

    def _lay_out(
        self,
        sequences: Sequence[Ids],
        positions: Sequence[Ids],
        clean: Sequence[Ids] | None,
        causal: Sequence[bool] | None,
        starts: Sequence[int] | None,
        shares_states: bool = True,
    ) -> Layout:
        states, wanted = self._checked(sequences, positions, causal)
        texts = states if clean is None else list(map(_array, clean))
        self._check_vocabulary(np.concatenate(texts), "clean sequence")
        require(list(map(len, texts)) == list(map(len, states)), "clean must be shaped as the sequences")
        causal = causal or [False] * len(states)
        if not self.blocks.from_reply:
            starts = [0] * len(states)
        elif starts is None or len(starts) != len(states):
            raise InputError("this model counts blocks from each reply: give starts, the prompts' lengths")
        require(
            all(
                is_causal or wanted_R.min(initial=start) >= start
                for wanted_R, start, is_causal in zip(wanted, starts, causal, strict=True)
            ),
            "a position lies in the prompt, where this model has no blocks",
        )
        return lay_out_blocks(states, texts, wanted, starts, self.blocks, self.shift, causal, shares_states)

    def _spanned(self, layout: Layout) -> Spanned:
        moved = {name: torch.from_numpy(array).to(self.device) for name, array in layout._asdict().items()}
        return Spanned(**moved, extent=int(layout.positions_T.max()) + 1)

    @abstractmethod
    def predict(self, batch: Batch) -> Tensor:
        """Logits [R, V]."""

    @abstractmethod
    def score(self, batch: Batch, targets: Tensor, temperature_R: Tensor | None) -> Tensor:
        """Log-probabilities of `targets`, shaped like them."""

    @abstractmethod
    def draw(
        self, batch: Batch, pick_N: Tensor, keys_N: Tensor, temperature_N: Tensor, **options: Any
    ) -> tuple[Tensor, ...]:
        """What `ops.sampling.draw` gives for each of N draws; draw n is from read row `pick_N[n]`."""

    @abstractmethod
    def published_name(self, name: str) -> str:
        """The name that one of this policy's modules or parameters has in a checkpoint."""

    @abstractmethod
    def projections(self) -> dict[str, bool]:
        """The modules that LoRA can adapt, by name, and whether each is part of attention."""

    def cache_shape(self, cells: int) -> tuple[int, ...] | None:
        """The shape of a KV cache for that many tokens, or None if this model cannot use one."""
        return None

    @property
    def static(self) -> bool:
        """Whether a pass makes no host sync, so that it can be captured in a CUDA graph."""
        return False


def _array(ids: Ids) -> np.ndarray:
    return np.asarray(ids.numpy(force=True) if isinstance(ids, Tensor) else ids, np.int64)


def tempered(x_RX: Tensor, temperature_R: Tensor | None) -> Tensor:
    """Logits at a temperature, or the inputs from which a linear head gives those."""
    return x_RX if temperature_R is None else (x_RX / temperature_R[:, None]).to(x_RX.dtype)

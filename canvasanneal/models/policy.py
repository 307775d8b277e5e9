"""What the sampler and the learner ask of a model.

Shapes: L positions of a sequence, R positions that are predicted, G targets for each, V vocabulary.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from canvasanneal.errors import InputError, require
from canvasanneal.models.blocks import Layout, lay_out_blocks, share_reads
from canvasanneal.models.packing import Batch, Spanned, pack
from canvasanneal.models.shards import Stored
from canvasanneal.models.tokenizer import SpecialTokens, Tokenizer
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
    """Where a block model's block size came from."""
    stored: dict[str, Stored] = field(default_factory=dict, repr=False)
    """Where each tensor was read, for a quantised model to find its unrounded weights again."""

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
    block_size: int | None = None
    """A block model attends both ways only within blocks of this size, counted from the prompt's start."""
    quantize: str | None = None
    """It is int8 where the experts, MLPs and projections are held and multiplied so."""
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
    def has_causal_text(self) -> bool:
        """Whether finished text attends only backwards, so that it can also be written a token at a time."""
        return bool(self.block_size and self.shift)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    def forward(
        self,
        sequences: Sequence[Tensor],
        positions: Sequence[Tensor],
        targets: Tensor,
        clean: Sequence[Tensor] | None = None,
        temperature_R: Tensor | None = None,
        causal: Sequence[bool] | None = None,
    ) -> Tensor:
        """fp32 log-probs of `targets` ([R] or [R, G]; -100 gives 0) at `positions` of each sequence.

        A block model reads a position's own block from the sequence, and the blocks before it from `clean`,
        the finished sequences, if those are given. Of a sequence that is `causal`, a model with causal text
        reads all the clean tokens before the position instead.
        """
        device = self.device
        if not self.block_size or not targets.numel():
            batch, targets = self.pack(sequences, positions, clean, causal), targets.to(device, torch.int64)
            return self.score(batch, targets, None if temperature_R is None else temperature_R.to(device))
        layout = self._lay_out(sequences, positions, clean, causal)
        require(len(targets) == len(layout.read_R), "give a row of targets for each position")
        self.check_ids([targets[targets != IGNORED]], "target")
        tempers_R = np.ones(len(targets)) if temperature_R is None else temperature_R.numpy(force=True)
        targets_RG = targets.numpy(force=True).astype(np.int64).reshape(len(targets), -1)
        first_U, targets_UK, place_RG = share_reads(layout.read_R, tempers_R, targets_RG, IGNORED)
        logprobs_UK = self.score(
            self._spanned(layout._replace(read_R=layout.read_R[first_U])),
            torch.from_numpy(targets_UK).to(device),
            None if temperature_R is None else torch.from_numpy(tempers_R[first_U]).to(device),
        )
        return (
            logprobs_UK.flatten()
            .index_select(0, torch.from_numpy(place_RG.ravel()).to(device))
            .view(targets.shape)
        )

    def logits(self, ids: Tensor) -> Tensor:
        """[L] -> [L, V]; row i predicts position i."""
        return self.predict(self.pack([ids], [torch.arange(ids.numel())]))

    def check_ids(self, sequences: Sequence[Tensor], what: str) -> None:
        """Refuse anything but rows of this model's token ids."""
        for index, ids in enumerate(sequences):
            if not isinstance(ids, Tensor) or ids.ndim != 1 or (ids.is_floating_point() and len(ids)):
                raise InputError(f"{what} {index} must be a 1-D tensor of integer token ids")
        # The sampler checks prompts one at a time, and on a few ids NumPy is several times quicker.
        ids_T = (sequences[0] if len(sequences) == 1 else torch.cat(list(sequences))).numpy(force=True)
        outside = ids_T[(ids_T < 0) | (ids_T >= self.vocab_size)]
        if len(outside):
            raise InputError(
                f"a {what} holds id {int(outside[0])}, outside the vocabulary of {self.vocab_size}"
            )

    def pack(
        self,
        sequences: Sequence[Tensor],
        positions: Sequence[Tensor],
        clean: Sequence[Tensor] | None = None,
        causal: Sequence[bool] | None = None,
    ) -> Batch:
        """A pass that predicts what `forward` scores, laid out as this model needs it."""
        if self.block_size:
            return self._spanned(self._lay_out(sequences, positions, clean, causal))
        self._check_pass(sequences, positions, causal)
        return pack(sequences, positions, self.shift, self.device)

    def _check_pass(
        self, sequences: Sequence[Tensor], positions: Sequence[Tensor], causal: Sequence[bool] | None
    ) -> None:
        require(
            self.has_causal_text or not any(causal or ()),
            "causal needs a model whose finished text is causal",
        )
        require(len(sequences) == len(positions) > 0, "give at least one sequence, and positions for each")
        self.check_ids(sequences, "sequence")
        lengths = np.array([ids.shape[0] for ids in sequences])
        for length in (lengths.min(), lengths.max()):
            if not 0 < length <= self.max_length:
                raise InputError(f"a sequence has {length} tokens: this model takes 1 to {self.max_length}")
        wanted_R = torch.cat(list(positions)).numpy(force=True)
        inside_R = (wanted_R >= 0) & (wanted_R < lengths.repeat([row.shape[0] for row in positions]))
        require(inside_R.all(), "a position lies outside its sequence")

    def _lay_out(
        self,
        sequences: Sequence[Tensor],
        positions: Sequence[Tensor],
        clean: Sequence[Tensor] | None,
        causal: Sequence[bool] | None,
    ) -> Layout:
        assert self.block_size
        self._check_pass(sequences, positions, causal)
        if clean is not None:
            self.check_ids(clean, "clean sequence")
            require(
                list(map(len, clean)) == list(map(len, sequences)), "clean must be shaped as the sequences"
            )
        states, texts, wanted = (
            [row.numpy(force=True).astype(np.int64) for row in rows]
            for rows in (sequences, sequences if clean is None else clean, positions)
        )
        return lay_out_blocks(
            states, texts, wanted, self.block_size, self.shift, causal or [False] * len(states)
        )

    def _spanned(self, layout: Layout) -> Spanned:
        ids_T, positions_T, spans_TS2, read_R = (torch.from_numpy(array).to(self.device) for array in layout)
        return Spanned(ids_T, positions_T, spans_TS2, read_R, extent=int(layout.positions_T.max()) + 1)

    @abstractmethod
    def predict(self, batch: Batch) -> Tensor:
        """[R, V] logits."""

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
        """The shape of a key-value cache for that many tokens, or None if this model cannot use one."""
        return None

    @property
    def static(self) -> bool:
        """Whether a pass makes no host sync, so that it can be captured in a CUDA graph."""
        return False


def tempered(x_RX: Tensor, temperature_R: Tensor | None) -> Tensor:
    """Logits at a temperature, or the inputs from which a linear head gives those."""
    return x_RX if temperature_R is None else (x_RX / temperature_R[:, None]).to(x_RX.dtype)

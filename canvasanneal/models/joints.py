"""Projections that share one product, and so one parameter, but are stored apart.

q, k and v are the rows of `qkv_proj`, and gate and up those of `gate_up_proj`; so are their LoRA factors.
Checkpoints, adapters and saved models hold each under its own name, as `q_proj.weight` or `up_proj.lora.a`.
"""

from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate, groupby
from typing import NamedTuple

from torch import Tensor, nn

from canvasanneal.models.layers import Linear, LowRank


class Piece(NamedTuple):
    """Where a stored tensor lies: in rows `start` to `end` of a parameter's `rows`, or in all of it."""

    parameter: str
    start: int = 0
    end: int = 0
    rows: int = 0

    def of(self, whole: Tensor) -> Tensor:
        """A view of the parameter, or of a tensor laid out as it is, such as a gradient."""
        if not self.rows:
            return whole
        return whole.narrow(_row_dim(whole), self.start, self.end - self.start)


class StoredTensors:
    """A model's parameters as they are stored. It reads no weight, which ZeRO-3 may have sharded."""

    def __init__(self, model: nn.Module) -> None:
        self.pieces: dict[str, Piece] = {}
        """By stored name, in the order that separate modules would give."""
        names = (name for name, _ in model.named_parameters())
        for joint, group in groupby(names, lambda name: name.rpartition(".")[0].removesuffix(".lora")):
            found = [piece for name in group for piece in _pieces(model, joint, name)]
            self.pieces |= {name: piece for _, name, piece in sorted(found, key=lambda entry: entry[0])}
        self._names: dict[str, list[str]] = {}
        for name, piece in self.pieces.items():
            self._names.setdefault(piece.parameter, []).append(name)

    def split(self, parameter: str, whole: Tensor, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
        """The stored names of a parameter, each with its view of `whole`."""
        return ((prefix + name, self.pieces[name].of(whole)) for name in self._names[parameter])

    def join(self, parameter: str, read: Callable[[str], Tensor], prefix: str = "") -> Tensor:
        """A parameter's value, from what `read` gives for its stored names. Rows that none holds are zero."""
        whole = None
        for name in self._names[parameter]:
            piece, part = self.pieces[name], read(prefix + name)
            if not piece.rows:
                return part
            if whole is None:
                shape = list(part.shape)
                shape[_row_dim(part)] = piece.rows
                whole = part.new_zeros(shape)
            piece.of(whole).copy_(part)
        assert whole is not None
        return whole

    def joined(self, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Stored tensors by the names of their parameters. One that the model lacks keeps its name."""
        parameters = dict.fromkeys(self.pieces[name].parameter for name in stored if name in self.pieces)
        unknown = {name: tensor for name, tensor in stored.items() if name not in self.pieces}
        return {name: self.join(name, stored.__getitem__) for name in parameters} | unknown


def stored_views(model: nn.Module, weights: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
    """Views of the parameters by stored name. `weights` stand in for the parameters that they name."""
    values = {**dict(model.named_parameters()), **(weights or {})}
    return {
        name: piece.of(values[piece.parameter].detach())
        for name, piece in StoredTensors(model).pieces.items()
    }


def stored_factors(model: nn.Module, weights: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
    """The `stored_views` of an adapter's A and B."""
    return {name: view for name, view in stored_views(model, weights).items() if ".lora." in name}


def _row_dim(tensor: Tensor) -> int:
    """A bias has only rows, and a stack of experts has them second."""
    return max(tensor.ndim - 2, 0)


def _pieces(model: nn.Module, joint: str, name: str) -> Iterator[tuple[int, str, Piece]]:
    """The place among its joint's parts, the stored name and the piece of each part of a parameter."""
    owner, _, leaf = name.rpartition(".")
    module = model.get_submodule(owner)
    if not isinstance(module, Linear | LowRank) or not module.parts:
        yield 0, name, Piece(name)
        return
    heights = list(module.parts.values())
    if isinstance(module, LowRank) and leaf == "a":
        heights = [module.rank] * len(heights)
    starts = [0, *accumulate(heights)]
    for index, part in enumerate(module.parts):
        if isinstance(module, Linear) or part in module.targets:
            stored = f"{joint.rpartition('.')[0]}.{part}{name.removeprefix(joint)}"
            yield index, stored, Piece(name, starts[index], starts[index + 1], starts[-1])

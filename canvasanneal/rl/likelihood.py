"""Log-probabilities of completions under a masking, of which the one-step likelihood is the simplest.

Shapes: G completions a group, N canvas positions, P prompt tokens, D distinct inputs, W views.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from canvasanneal.errors import require
from canvasanneal.models.blocks import whole_blocks
from canvasanneal.models.policy import Policy

IGNORED = -100


@dataclass(frozen=True)
class View:
    """A group as the model is shown it, and the tokens that it is asked for."""

    prompt_P: np.ndarray
    canvas_GN: np.ndarray
    targets_GN: np.ndarray
    """IGNORED where nothing is scored."""
    clean_GN: np.ndarray
    """The finished completions, of which a block model sees the blocks before the one that it predicts."""
    rate: float = 1.0
    """The chance with which positions were masked, for objectives that weigh by it."""

    @cached_property
    def scored_GN(self) -> np.ndarray:
        return self.targets_GN != IGNORED

    def only(self, rows_G: np.ndarray) -> "View":
        return replace(self, targets_GN=np.where(rows_G[:, None], self.targets_GN, IGNORED))

    @cached_property
    def inputs(self) -> list[list[int]]:
        """The scored rows that share each distinct canvas, and so one forward."""
        rows: dict[bytes, list[int]] = {}
        for row in np.flatnonzero(self.scored_GN.any(axis=1)).tolist():
            rows.setdefault(self.canvas_GN[row].tobytes(), []).append(row)
        return list(rows.values())

    def tokens(self, block_size: int | None) -> int:
        """What scoring this view costs a model with that block size, at most."""
        prompt, length = len(self.prompt_P), self.canvas_GN.shape[1]
        if not block_size:
            return len(self.inputs) * (prompt + length)
        reach_G = (self.scored_GN * np.arange(1 + block_size, length + 1 + block_size)).max(axis=1)
        return prompt + 2 * int(reach_G.sum())


def one_step_logprobs(model: Policy, prompt: Tensor, completions: Tensor) -> Tensor:
    """Eq. 3 and 9: log-probabilities [G, N] of completions [G, N], each token from the prompt and N masks.

    The caller has already masked the prompt. Every completion sees the same input, so one forward serves.
    A block model scores each block fully masked, given the clean blocks before it, also in one forward.
    """
    require(prompt.ndim == 1, f"prompt must have shape [P], not {list(prompt.shape)}")
    require(completions.ndim == 2, f"completions must have shape [G, N], not {list(completions.shape)}")
    model.check_ids([prompt], "prompt")
    model.check_ids([completions[completions != IGNORED]], "completion")
    prompt_P, targets_GN = (ids.to("cpu", torch.int64).numpy() for ids in (prompt, completions))
    return view_logprobs(model, [blank_view(prompt_P, targets_GN, model.mask_id)])[0]


def blank_view(prompt_P: np.ndarray, targets_GN: np.ndarray, mask_id: int) -> View:
    blank_GN = np.full_like(targets_GN, mask_id)
    return View(prompt_P, blank_GN, targets_GN, np.where(targets_GN == IGNORED, blank_GN, targets_GN))


def view_logprobs(model: Policy, views: Sequence[View]) -> Tensor:
    """[W, G, N] from one packed forward. IGNORED targets score 0."""
    return (_by_blocks if model.block_size else _by_canvases)(model, views)


def _by_blocks(model: Policy, views: Sequence[View]) -> Tensor:
    rows = [(view, row) for view in views for row in range(len(view.targets_GN))]
    targets_WGN = np.stack([view.targets_GN for view in views])
    read_WGN = targets_WGN != IGNORED
    read_WGN[0, 0, 0] |= not read_WGN.any()  # with nothing to score, the kernels still get a row
    logprobs = model(
        [as_sampled(model, view.prompt_P, view.canvas_GN[row]) for view, row in rows],
        [
            torch.from_numpy(len(view.prompt_P) + np.flatnonzero(read_N))
            for (view, _), read_N in zip(rows, read_WGN.reshape(len(rows), -1), strict=True)
        ],
        torch.from_numpy(targets_WGN[read_WGN]),
        [as_sampled(model, view.prompt_P, view.clean_GN[row]) for view, row in rows],
    )
    slots = torch.from_numpy(np.flatnonzero(read_WGN)).to(logprobs.device)
    return logprobs.new_zeros(read_WGN.size).index_copy(0, slots, logprobs).view(read_WGN.shape)


def as_sampled(model: Policy, prompt_P: np.ndarray, canvas_N: np.ndarray) -> Tensor:
    """The sequence that the sampler runs: for a block model, with masks to the end of the last block."""
    length = len(prompt_P) + len(canvas_N)
    rest = np.full(whole_blocks(length, model.block_size) - length, model.mask_id)
    return torch.from_numpy(np.concatenate([prompt_P, canvas_N, rest]))


def _by_canvases(model: Policy, views: Sequence[View]) -> Tensor:
    size, length = views[0].targets_GN.shape
    inputs = [(place, view, rows) for place, view in enumerate(views) for rows in view.inputs]
    inputs = inputs or [(0, views[0], [0])]
    targets_DGN = np.full((len(inputs), size, length), IGNORED)
    input_WG = np.zeros((len(views), size), dtype=np.int64)
    for index, (place, view, rows) in enumerate(inputs):
        targets_DGN[index, rows] = view.targets_GN[rows]
        input_WG[place, rows] = index
    read_DN = (targets_DGN != IGNORED).any(axis=1)
    read_DN[0, 0] |= not read_DN.any()  # with nothing to score, the kernels still get a row

    logprobs = model(
        [as_sampled(model, view.prompt_P, view.canvas_GN[rows[0]]) for _, view, rows in inputs],
        [
            torch.from_numpy(len(view.prompt_P) + np.flatnonzero(read_N))
            for (_, view, _), read_N in zip(inputs, read_DN, strict=True)
        ],
        torch.from_numpy(targets_DGN.transpose(0, 2, 1)[read_DN]),
    )

    device = logprobs.device
    slots = torch.from_numpy(np.flatnonzero(read_DN)).to(device)
    spread_DNG = logprobs.new_zeros(read_DN.size, size).index_copy(0, slots, logprobs).view(-1, length, size)
    scored_WGN = torch.from_numpy(np.stack([view.scored_GN for view in views])).to(device)
    rows = torch.from_numpy(input_WG).to(device), torch.arange(size, device=device)
    return spread_DNG.transpose(1, 2)[rows].where(scored_WGN, 0)


def live_positions(completions: Tensor, stop_ids: Collection[int]) -> Tensor:
    """Which positions of completions [..., N] lie up to and including the first end token: N_i of them."""
    stops = torch.isin(completions, torch.tensor(list(stop_ids))).long()
    return stops.cumsum(dim=-1) == stops

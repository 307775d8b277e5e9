"""Log-probabilities of completions under a masking, of which the one-step likelihood is the simplest.

Shapes: G completions a group, N canvas positions, P prompt tokens, S states, W views, E scored tokens,
R positions that the head reads.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from canvasanneal.errors import require
from canvasanneal.models.blocks import whole_blocks
from canvasanneal.models.policy import Policy

IGNORED = -100


class States(NamedTuple):
    """The canvases in which a view scores something."""

    row_S: np.ndarray
    canvas_SN: np.ndarray
    scored_SN: np.ndarray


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
    order_GN: np.ndarray | None = None
    """The order of decoding, if any: a token is scored with the tokens of lower order filled in."""
    temperature: float = 1.0
    in_own_state_GN: np.ndarray | bool = False
    """The tokens scored in the sampler's own state, where the two log-probabilities should agree."""
    causal: bool = False
    """Each token is predicted from all the clean text before it, as a causal sampler drew it."""

    @cached_property
    def scored_GN(self) -> np.ndarray:
        return self.targets_GN != IGNORED

    @property
    def replayed_GN(self) -> np.ndarray:
        return self.scored_GN & self.in_own_state_GN

    def only(self, rows_G: np.ndarray) -> "View":
        return (
            self
            if rows_G.all()
            else replace(self, targets_GN=np.where(rows_G[:, None], self.targets_GN, IGNORED))
        )

    @cached_property
    def states(self) -> States:
        if self.order_GN is None or self.causal:
            row_S = np.flatnonzero(self.scored_GN.any(axis=1))
            return States(row_S, self.canvas_GN[row_S], self.scored_GN[row_S])
        orders = self.order_GN.max(initial=0) + 1
        keys_E = self.scored_GN.nonzero()[0] * orders + self.order_GN[self.scored_GN]
        row_S, order_S = np.divmod(np.unique(keys_E), orders)
        later_SN = self.order_GN[row_S] - order_S[:, None]
        canvas_SN = np.where(later_SN < 0, self.clean_GN[row_S], self.canvas_GN[row_S])
        return States(row_S, canvas_SN, self.scored_GN[row_S] & (later_SN == 0))

    @cached_property
    def inputs(self) -> list[list[int]]:
        """The states that share each distinct canvas, and so one forward."""
        states: dict[bytes, list[int]] = {}
        for state, canvas_N in enumerate(self.states.canvas_SN):
            states.setdefault(canvas_N.tobytes(), []).append(state)
        return list(states.values())

    def tokens(self, block_size: int | None) -> int:
        """What scoring this view costs a model with that block size, at most."""
        prompt, length = len(self.prompt_P), self.canvas_GN.shape[1]
        if not block_size:
            return len(self.inputs) * (prompt + length)
        clean = prompt + int((self.scored_GN * np.arange(length)).max(axis=1).sum())
        if self.causal:
            return clean + (not prompt) * len(self.states.row_S)
        state_E, position_E = self.states.scored_SN.nonzero()
        blocks = len(np.unique(state_E * (prompt + length) + (prompt + position_E) // block_size))
        return clean + blocks * block_size


def one_step_logprobs(model: Policy, prompt: Tensor, completions: Tensor) -> Tensor:
    """Eq. 3 and 9: log-probabilities [G, N] of completions [G, N], each token from the prompt and N masks.

    The caller has already masked the prompt. Every completion sees the same input, so one forward serves.
    A block model scores each block fully masked, given the clean blocks before it, also in one forward.
    """
    return view_logprobs(model, [blank_view(*as_arrays(model, prompt, completions), model.mask_id)])[0]


def one_step_entropy(model: Policy, prompt: Tensor, tokens_N: Tensor, causal: bool) -> Tensor:
    """The entropy [N] of the one-step prediction, or of the causal one, at each position of a completion."""
    prompt_P, clean_N = prompt.numpy(), tokens_N.numpy()
    blank, clean = (as_sampled(model, prompt_P, x) for x in (np.full_like(clean_N, model.mask_id), clean_N))
    batch = model.pack([blank], [len(prompt_P) + np.arange(len(clean_N))], [clean], [causal])
    return torch.special.entr(model.predict(batch).float().softmax(dim=1)).sum(dim=1).cpu()


def as_arrays(model: Policy, prompt: Tensor, completions: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """A caller's prompt and completions, checked."""
    require(prompt.ndim == 1, f"prompt must have shape [P], not {list(prompt.shape)}")
    require(completions.ndim == 2, f"completions must have shape [G, N], not {list(completions.shape)}")
    model.check_ids([prompt], "prompt")
    model.check_ids([completions[completions != IGNORED]], "completion")
    return prompt.to("cpu", torch.int64).numpy(), completions.to("cpu", torch.int64).numpy()


def blank_view(prompt_P: np.ndarray, targets_GN: np.ndarray, mask_id: int, causal: bool = False) -> View:
    blank_GN = np.full_like(targets_GN, mask_id)
    clean_GN = np.where(targets_GN == IGNORED, blank_GN, targets_GN)
    return View(prompt_P, blank_GN, targets_GN, clean_GN, causal=causal)


def view_logprobs(model: Policy, views: Sequence[View]) -> Tensor:
    """Log-probabilities [W, G, N] from one packed forward. IGNORED targets score 0."""
    targets_WGN, (size, length) = np.stack([view.targets_GN for view in views]), views[0].targets_GN.shape
    inputs: list[tuple[View, int]] = []  # a sequence each: a state of a view
    entries = []
    for place, view in enumerate(views):
        input_S = np.empty_like(view.states.row_S)
        # A block model finds what is shared by itself, block by block.
        for states in np.arange(len(input_S))[:, None] if model.block_size else view.inputs:
            input_S[states] = len(inputs)
            inputs.append((view, states[0]))
        state_E, position_E = view.states.scored_SN.nonzero()
        entries.append(
            (np.full_like(state_E, place), view.states.row_S[state_E], position_E, input_S[state_E])
        )
    if not inputs:  # the kernels, and ZeRO-3's collectives, still get a row
        nothing = model([np.array([model.mask_id])], [np.array([0])], np.array([IGNORED]))
        return nothing.expand(targets_WGN.shape)

    view_E, row_E, position_E, input_E = map(np.concatenate, zip(*entries, strict=True))
    reads_R, read_E = np.unique(input_E * length + position_E, return_inverse=True)
    input_R, position_R = np.divmod(reads_R, length)
    column_E = np.zeros_like(row_E) if model.block_size else row_E
    targets_RG = np.full((len(reads_R), 1 if model.block_size else size), IGNORED)
    targets_RG[read_E, column_E] = targets_WGN[view_E, row_E, position_E]
    position_R += np.array([len(view.prompt_P) for view, _ in inputs])[input_R]
    temperature_R = np.array([view.temperature for view, _ in inputs], np.float32)[input_R]
    texts = ((view.prompt_P, view.clean_GN[view.states.row_S[state]]) for view, state in inputs)
    logprobs_RG = model(
        [as_sampled(model, view.prompt_P, view.states.canvas_SN[state]) for view, state in inputs],
        np.split(position_R, np.bincount(input_R).cumsum()[:-1]),
        targets_RG,
        [as_sampled(model, *text) for text in texts] if model.block_size else None,
        None if (temperature_R == 1).all() else temperature_R,
        [view.causal for view, _ in inputs],
    )
    source_E, place_E = (
        torch.from_numpy(np.ravel_multi_index(*where)).to(logprobs_RG.device)
        for where in (
            ((read_E, column_E), targets_RG.shape),
            ((view_E, row_E, position_E), targets_WGN.shape),
        )
    )
    spread = logprobs_RG.new_zeros(targets_WGN.size)
    return spread.index_copy(0, place_E, logprobs_RG.flatten().index_select(0, source_E)).view(
        targets_WGN.shape
    )


def as_sampled(model: Policy, prompt_P: np.ndarray, canvas_N: np.ndarray) -> np.ndarray:
    """The sequence that the sampler runs: for a block model, with masks to the end of the last block."""
    length = len(prompt_P) + len(canvas_N)
    rest = (
        [np.full(whole_blocks(length, model.block_size) - length, model.mask_id)] if model.block_size else []
    )
    return np.concatenate([prompt_P, canvas_N, *rest])


def live_positions(completions: Tensor, stop_ids: Collection[int]) -> Tensor:
    """Which positions of completions [..., N] lie up to and including the first end token: N_i of them."""
    stops = torch.isin(completions, torch.tensor(list(stop_ids))).long()
    return stops.cumsum(dim=-1) == stops


def before_certain_end(logprobs: Tensor, live: Tensor, certainty: float | None) -> Tensor:
    """Which positions of completions [..., N] lie up to the last live token of a lower probability."""
    if certainty is None:
        return torch.ones_like(live)
    return (live & (logprobs.exp() < certainty)).flip(-1).cumsum(dim=-1).flip(-1) > 0

"""Log-probabilities of completions under a masking, of which the one-step likelihood is the simplest.

Shapes: G completions a group, L canvas positions, N those of all a completion's turns, P prompt tokens,
S states, W views, E scored tokens, R positions that the head reads.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from canvasanneal.errors import require
from canvasanneal.models.blocks import Blocks
from canvasanneal.models.policy import Policy
from canvasanneal.rl.contexts import Contexts

IGNORED = -100


class States(NamedTuple):
    """The canvases in which a view scores something."""

    turn_S: np.ndarray
    """Each one's turn, counted through the group. With one turn a completion, that is its row."""
    canvas_SL: np.ndarray | list[np.ndarray]
    """A recorded state may go on to the end of its last block."""
    targets_SL: np.ndarray
    """IGNORED where the state scores nothing."""
    temperature_SL: np.ndarray
    signals: Sequence[dict[int, Tensor]]
    """Each one's self-conditioning signals, by the place in its sequence of the block that takes them."""

    @property
    def scored_SL(self) -> np.ndarray:
        return self.targets_SL != IGNORED


@dataclass(frozen=True)
class View:
    """A group as the model is shown it, and the tokens that it is asked for."""

    contexts: Contexts
    canvas_GN: np.ndarray
    targets_GN: np.ndarray
    """IGNORED where nothing is scored."""
    clean_GN: np.ndarray
    """The finished completions, of which a block model sees the blocks before the one that it predicts."""
    rate: float = 1.0
    """The chance with which positions were masked, for objectives that weigh by it."""
    order_GN: np.ndarray | None = None
    """The order of decoding, if any: a token is scored with its turn's tokens of lower order filled in."""
    temperature: float = 1.0
    in_own_state_GN: np.ndarray | bool = False
    """The tokens scored in the sampler's own state, where the two log-probabilities should agree."""
    causal: bool = False
    """Each token is predicted from all the clean text before it, as a causal sampler drew it."""
    sampled_GN: np.ndarray | None = None
    """The sampler's log-probabilities of what is scored, in a view of rollouts."""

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
        turn_S, canvas_SL, scored_SL = self._maskings()
        targets_SL = np.where(scored_SL, self.contexts.by_turn(self.targets_GN)[turn_S], IGNORED)
        temperature_SL = np.full(scored_SL.shape, self.temperature, np.float32)
        return States(turn_S, canvas_SL, targets_SL, temperature_SL, [{}] * len(turn_S))

    def _maskings(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each state's turn, its canvas and the positions that it scores."""
        canvas_TL, clean_TL, scored_TL = map(
            self.contexts.by_turn, (self.canvas_GN, self.clean_GN, self.scored_GN)
        )
        if self.order_GN is None or self.causal:
            turn_S = np.flatnonzero(scored_TL.any(axis=1))
            return turn_S, canvas_TL[turn_S], scored_TL[turn_S]
        order_TL, orders = self.contexts.by_turn(self.order_GN), self.order_GN.max(initial=0) + 1
        keys_E = scored_TL.nonzero()[0] * orders + order_TL[scored_TL]
        turn_S, order_S = np.divmod(np.unique(keys_E), orders)
        later_SL = order_TL[turn_S] - order_S[:, None]
        canvas_SL = np.where(later_SL < 0, clean_TL[turn_S], canvas_TL[turn_S])
        return turn_S, canvas_SL, scored_TL[turn_S] & (later_SL == 0)

    def content(self) -> bytes:
        """Bytes that are equal for views of one run only if those have equal scores."""
        contexts = self.contexts.history_GC, self.contexts.length_GT
        arrays = *contexts, self.canvas_GN, self.targets_GN, self.clean_GN, self.order_GN
        return b"".join(x.tobytes() for x in arrays if x is not None)

    @cached_property
    def inputs(self) -> list[list[int]]:
        """The states that share each distinct context and canvas, and so one forward."""
        states: dict[tuple[int, bytes], list[int]] = {}
        first_T, turn_S = self.contexts.first_equal, self.states.turn_S.tolist()
        for state, canvas_L in enumerate(self.states.canvas_SL):
            states.setdefault((first_T[turn_S[state]], canvas_L.tobytes()), []).append(state)
        return list(states.values())

    def tokens(self, blocks: Blocks) -> int:
        """What scoring this view costs a model with those blocks, at most."""
        length_GT, length = self.contexts.length_GT, self.states.targets_SL.shape[1]
        context_S = length_GT.ravel()[self.states.turn_S]
        if not blocks.size:
            return int(context_S[[states[0] for states in self.inputs]].sum()) + len(self.inputs) * length
        scored_TL = self.contexts.by_turn(self.scored_GN)
        reach_G = np.where(scored_TL.any(axis=1).reshape(length_GT.shape), length_GT, 0).max(axis=1)
        clean = self.contexts.distinct_tokens(reach_G) + int(
            (scored_TL * np.arange(length)).max(axis=1).sum()
        )
        if self.causal:
            return clean + int((context_S == 0).sum())
        state_E, position_E = self.states.scored_SL.nonzero()
        block_E = ((context_S - blocks.first(context_S))[state_E] + position_E) // blocks.size
        return clean + len(np.unique(state_E * (length + 1) + block_E)) * blocks.size


def one_step_logprobs(model: Policy, prompt: Tensor, completions: Tensor) -> Tensor:
    """Eq. 3 and 9: log-probabilities [G, N] of completions [G, N], each token from the prompt and N masks.

    The caller has already masked the prompt. Every completion sees the same input, so one forward serves.
    A block model scores each block fully masked, given the clean blocks before it, also in one forward.
    If it draws a block's first token causally, that token is scored so, and shown to the block's others.
    """
    model.require_mask("the one-step likelihood")
    return view_logprobs(model, [blank_view(*as_arrays(model, prompt, completions), model.mask_id)])[0]


def one_step_entropy(model: Policy, prompt_P: np.ndarray, clean_L: np.ndarray, causal: bool) -> Tensor:
    """The entropy [L] of the one-step prediction, or of the causal one, at each position of a turn."""
    blank, clean = (as_sampled(model, prompt_P, x) for x in (np.full_like(clean_L, model.mask_id), clean_L))
    batch = model.pack([blank], [len(prompt_P) + np.arange(len(clean_L))], [clean], [causal], [len(prompt_P)])
    return torch.special.entr(model.predict(batch).float().softmax(dim=1)).sum(dim=1).cpu()


def as_arrays(model: Policy, prompt: Tensor, completions: Tensor) -> tuple[Contexts, np.ndarray]:
    """A caller's prompt and completions, checked."""
    require(prompt.ndim == 1, f"prompt must have shape [P], not {list(prompt.shape)}")
    require(completions.ndim == 2, f"completions must have shape [G, N], not {list(completions.shape)}")
    model.check_ids([prompt], "prompt")
    model.check_ids([completions[completions != IGNORED]], "completion")
    prompt_P, tokens_GN = (ids.to("cpu", torch.int64).numpy() for ids in (prompt, completions))
    return Contexts.shared(prompt_P, len(tokens_GN)), tokens_GN


def blank_view(contexts: Contexts, targets_GN: np.ndarray, mask_id: int, causal: bool = False) -> View:
    blank_GN = np.full_like(targets_GN, mask_id)
    clean_GN = np.where(targets_GN == IGNORED, blank_GN, targets_GN)
    return View(contexts, blank_GN, targets_GN, clean_GN, causal=causal)


def view_logprobs(model: Policy, views: Sequence[View]) -> Tensor:
    """Log-probabilities [W, G, N] from one packed forward. IGNORED targets score 0."""
    shape = len(views), *views[0].targets_GN.shape
    turns, length = views[0].contexts.by_turn(views[0].targets_GN).shape
    inputs: list[tuple[View, int]] = []  # a sequence each: a state of a view
    entries = []
    for place, view in enumerate(views):
        input_S, column_S = np.zeros((2, len(view.states.turn_S)), np.int64)
        # A block model finds what is shared by itself, block by block.
        for states in np.arange(len(input_S))[:, None] if model.block_size else view.inputs:
            input_S[states], column_S[states] = len(inputs), np.arange(len(states))
            inputs.append((view, states[0]))
        state_E, position_E = view.states.scored_SL.nonzero()
        place_E = (place * turns + view.states.turn_S[state_E]) * length + position_E
        asked = (x_SL[state_E, position_E] for x_SL in (view.states.targets_SL, view.states.temperature_SL))
        entries.append((place_E, position_E, input_S[state_E], column_S[state_E], *asked))
    if not inputs:  # the kernels, and ZeRO-3's collectives, still get a row
        nothing = model([np.array([model.eos_id])], [np.array([0])], np.array([IGNORED]), starts=[0])
        return nothing.expand(shape)

    place_E, position_E, input_E, column_E, target_E, temperature_E = map(
        np.concatenate, zip(*entries, strict=True)
    )
    reads_R, first_R, read_E = np.unique(
        input_E * length + position_E, return_index=True, return_inverse=True
    )
    input_R, position_R = np.divmod(reads_R, length)
    # A GPU compiles its kernels for each number of targets.
    columns = 1 if model.block_size else max(shape[1], column_E.max() + 1)
    targets_RG = np.full((len(reads_R), columns), IGNORED)
    targets_RG[read_E, column_E] = target_E
    prompts = [view.contexts[int(view.states.turn_S[state])] for view, state in inputs]
    position_R += np.array(list(map(len, prompts)))[input_R]
    temperature_R = temperature_E[first_R]
    canvases = (view.states.canvas_SL[state] for view, state in inputs)
    texts = (view.contexts.by_turn(view.clean_GN)[view.states.turn_S[state]] for view, state in inputs)
    signals = [view.states.signals[state] for view, state in inputs]
    logprobs_RG = model(
        list(map(partial(as_sampled, model), prompts, canvases)),
        np.split(position_R, np.bincount(input_R).cumsum()[:-1]),
        targets_RG,
        list(map(partial(as_sampled, model), prompts, texts)) if model.block_size else None,
        None if (temperature_R == 1).all() else temperature_R,
        [view.causal for view, _ in inputs],
        list(map(len, prompts)),
        **({"signals": signals} if any(signals) else {}),
    )
    source_E = torch.from_numpy(read_E * columns + column_E).to(logprobs_RG.device)
    return _add_up(logprobs_RG.flatten().index_select(0, source_E), place_E, math.prod(shape)).view(shape)


def _add_up(values_E: Tensor, place_E: np.ndarray, places: int) -> Tensor:
    """The sum of the values at each place. On a GPU, `index_add` would add them in no fixed order."""
    order_E = place_E.argsort(kind="stable")
    layer_E = np.empty_like(place_E)
    layer_E[order_E] = np.arange(len(place_E)) - np.searchsorted(place_E[order_E], place_E[order_E])
    cell_E = torch.from_numpy(layer_E * places + place_E).to(values_E.device)
    layers = values_E.new_zeros((layer_E.max() + 1) * places).index_copy(0, cell_E, values_E)
    return layers.view(-1, places).sum(dim=0)


def as_sampled(model: Policy, prompt_P: np.ndarray, canvas_L: np.ndarray) -> np.ndarray:
    """The sequence that the sampler runs: for a block model, with masks to the end of the last block."""
    beyond = model.blocks.end(len(prompt_P), len(canvas_L)) - len(prompt_P) - len(canvas_L)
    rest = [np.full(beyond, model.mask_id if model.has_mask else model.eos_id)] if beyond else []
    return np.concatenate([prompt_P, canvas_L, *rest])


def live_positions(completions: Tensor, stop_ids: Collection[int]) -> Tensor:
    """Which positions of completions [..., N] lie up to and including the first end token: N_i of them."""
    stops = torch.isin(completions, torch.tensor(list(stop_ids))).long()
    return stops.cumsum(dim=-1) == stops


def before_certain_end(logprobs: Tensor, live: Tensor, certainty: float | None) -> Tensor:
    """Which positions of completions [..., N] lie up to the last live token of a lower probability."""
    if certainty is None:
        return torch.ones_like(live)
    return (live & (logprobs.exp() < certainty)).flip(-1).cumsum(dim=-1).flip(-1) > 0

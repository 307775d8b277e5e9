"""Continuous batching: rows join and leave between steps, and each follows its own schedule."""

import hashlib
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from canvasanneal.errors import InputError, require
from canvasanneal.models.blocks import whole_blocks
from canvasanneal.models.policy import Policy
from canvasanneal.sampling.block_schedule import BlockSchedule
from canvasanneal.sampling.budget import default_batch_tokens
from canvasanneal.sampling.config import SamplingConfig
from canvasanneal.sampling.runner import borrow_runner, return_runner, upload
from canvasanneal.sampling.schedule import Ints, Schedule, mix
from canvasanneal.sampling.step import State

_COPY_BYTES = 64 << 20  # of the cache, at a time


@dataclass(frozen=True, eq=False)
class _Group:
    cells: Ints
    """The prompt, then the canvas, and for a block model masks to the end of its last block."""
    start: int
    first_mask: int
    config: SamplingConfig
    key: int

    @property
    def canvas(self) -> slice:
        return slice(self.start, self.start + self.config.length)

    @property
    def limit(self) -> int:
        """The end of what is filled.

        Greedy decoding fills a last block past the canvas, as the published samplers do. Draws stay on the
        canvas, since their likelihood must follow from the tokens that are returned.
        """
        return self.canvas.stop if self.config.temperature else len(self.cells)


@dataclass(eq=False)
class Row:
    """One completion. Its tensors, which `Samples` explains, are set when it is done."""

    _group: _Group = field(repr=False)
    _member: int
    _slot: int | None = None
    tokens: Tensor | None = None
    commit_step: Tensor | None = None
    logprobs: Tensor | None = None
    entropy: Tensor | None = None
    error: str | None = None
    """Why the row ended without a usable result."""


class Batcher:
    """Denoises up to `rows` rows of up to `width` tokens, prompt included; further rows wait their turn.

    Settings that `add` does not take are the same for all rows. Use it from one thread.
    """

    def __init__(self, model: Policy, config: SamplingConfig, rows: int, width: int) -> None:
        config = fit_settings(model, config)
        require(rows >= 1, f"a batch needs room for at least one row, not {rows}")
        self.model, self.config, self.width = model, config, width
        budget = config.max_batch_tokens or default_batch_tokens(model, config.cache is not None)
        # An approximate cache gives every slot its full width; otherwise a row costs only its own tokens.
        rows = min(rows, max(1, budget // (width if config.cache else config.block_length)))
        cells = max(whole_blocks(width, model.block_size), config.block_length)
        self._runner = borrow_runner(model, config, rows, cells)
        slots, cells = self._state.tokens_SW.shape
        kind = BlockSchedule if model.block_size else Schedule
        self._schedule = kind(slots - 1, cells, config, model.shift, budget)
        self._free = list(reversed(range(rows)))
        self._waiting: deque[Row] = deque()
        self._running: dict[int, Row] = {}

    @property
    def _state(self) -> State:
        return self._runner.state

    def __enter__(self) -> "Batcher":
        return self

    def __exit__(self, *error: object) -> None:
        """Keep any CUDA graphs for the model's next batcher."""
        return_runner(self.model, self._runner)

    def __len__(self) -> int:
        """Rows that are waiting or running."""
        return len(self._waiting) + len(self._running)

    def add(
        self,
        prompt: Tensor,
        *,
        canvas: Tensor | None = None,
        group_size: int = 1,
        members: Sequence[int] | None = None,
        seed: int = 0,
        key: int = 0,
        length: int | None = None,
        steps: int | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
    ) -> list[Row]:
        """Queue a group's rows, or only those `members`. `seed`, `key` and a row's place fix its noise."""
        given = {"length": length, "steps": steps, "temperature": temperature, "top_p": top_p, "top_k": top_k}
        own: dict = {name: value for name, value in given.items() if value is not None}
        config = replace(self.config, **own).fitted(self.model.block_size) if own else self.config
        require(group_size >= 1, f"group_size is {group_size}: it must be at least 1")
        self.model.check_ids([prompt], "prompt")
        start, limit = prompt.shape[0], min(self.width, self.model.max_length)
        if start + config.length > limit:
            raise InputError(
                f"a prompt of {start} tokens and a length of {config.length} pass the limit of {limit} tokens"
            )
        size = config.block_length if self.model.block_size else 1
        cells = np.full(whole_blocks(start + config.length, size), self.model.mask_id, np.int64)
        cells[:start] = prompt.numpy(force=True)
        require(
            self.model.mask_id not in cells[start - start % size : start],
            "a prompt has a mask in the block that it shares with the canvas, where it would be filled",
        )
        if canvas is not None:
            self.model.check_ids([canvas], "canvas")
            if canvas.shape[0] != config.length:
                raise InputError(f"a canvas has {len(canvas)} tokens, but length is {config.length}")
            cells[start : start + config.length] = canvas.numpy(force=True)
        first_mask = start + int((cells[start:] == self.model.mask_id).argmax())
        group = _Group(cells, start, first_mask, config, digest(f"{int(seed)} {int(key)}".encode()))
        rows = [Row(group, member) for member in (range(group_size) if members is None else members)]
        self._waiting.extend(rows)
        return rows

    def step(self) -> list[Row]:
        """Advance every running row by one step. Returns the rows that ended, with a result or an error."""
        ended = self._admit()
        if not self._running:
            return ended
        schedule, thresholded = self._schedule, self.config.threshold is not None
        plan, longest = schedule.plan(self._runner.padded)
        self._runner.run(self.model, plan, longest)
        slots, left_S = np.flatnonzero(schedule.left_S), schedule.left_S - plan.k_S
        stopped_S, tokens_BW = np.zeros(len(left_S), bool), None
        # Only these make the next step depend on the tokens, and so wait for the device.
        if thresholded or self.config.stop_early or schedule.has_followers:
            tokens_SW = self._state.tokens_SW
            tokens_BW = tokens_SW.index_select(0, upload(slots, tokens_SW.device)).cpu().numpy()
            if thresholded:
                block_BL = schedule.block_start()[slots, None] + np.arange(self.config.block_length)
                is_mask_BL = np.take_along_axis(tokens_BW, block_BL, 1) == self.model.mask_id
                left_S[slots] = (is_mask_BL & (block_BL < schedule.limit_S[slots, None])).sum(1)
            if self.config.stop_early:
                stopped_S[slots] = self._text_is_complete(slots, tokens_BW)
        stopped_S[schedule.advance(left_S)] = True
        if tokens_BW is not None:
            going_on_B = ~stopped_S[slots]
            self._copy_cells(*schedule.regroup(slots[going_on_B], tokens_BW[going_on_B]))
        if stopped_S.any():
            ended += self._retire(np.flatnonzero(stopped_S), plan.step_S)
        return ended

    def finished_length(self, row: Row) -> int:
        """How many leading tokens of a row are in finished blocks. This does not read the device."""
        if row.tokens is not None:
            return len(row.tokens)
        if row._slot is None:
            return 0
        return max(0, int(self._schedule.block_start()[row._slot]) - row._group.start)

    def read(self, row: Row) -> Tensor:
        """A copy of the row's canvas as it stands, on the CPU. Also brings `row.error` up to date."""
        if row.tokens is not None:
            return row.tokens.clone()
        if row._slot is None:
            return torch.tensor(row._group.cells[row._group.canvas])
        row.error = _failure(int(self._state.failed_at_S[row._slot]))
        return self._state.tokens_SW[row._slot, row._group.canvas].to("cpu", copy=True)

    def cancel(self, row: Row) -> None:
        """Drop a row that is waiting or running. One that has ended is left as it is."""
        if row._slot is not None:
            self._copy_cells(*self._schedule.hand_over(row._slot))
            self._vacate(np.array([row._slot]))
        elif row in self._waiting:
            self._waiting.remove(row)

    def _admit(self) -> list[Row]:
        """Seat waiting rows, in order, while they fit. Returns those that had no mask to fill."""
        schedule, rows = self._schedule, []
        while self._waiting and self._free:
            group = self._waiting[0]._group
            if not schedule.reserve(self._free[-1], group, group.first_mask, len(group.cells)):
                break
            row = self._waiting.popleft()
            row._slot = self._free.pop()
            self._running[row._slot] = row
            rows.append(row)
        if not rows:
            return []
        if isinstance(schedule, BlockSchedule):
            self._runner.extend_cache(self.model, schedule.pool.reached, schedule.pool.size)
        self._runner.follow(self.model)
        tokens_BW, facts = np.full((len(rows), schedule.width), self.model.eos_id), []
        leaders: dict[_Group, int | None] = {}
        for index, row in enumerate(rows):
            group = row._group
            tokens_BW[index, : len(group.cells)] = group.cells
            leader = leaders.setdefault(group, row._slot)
            steps = group.config.steps_per_block
            facts.append((row._slot, leader, group.start, group.limit, steps, group.key, row._member))
        slots, leader_B, start_B, limit_B, steps_B, key_B, member_B = np.array(facts, np.int64).T.copy()
        cell_W = np.arange(schedule.width)
        masked_BW = (
            (tokens_BW == self.model.mask_id) & (cell_W >= start_B[:, None]) & (cell_W < limit_B[:, None])
        )
        schedule.admit(slots, start_B, steps_B, mix(key_B, member_B), masked_BW, leader_B)
        self._runner.seat(slots, tokens_BW, [row._group.config for row in rows], self.model.vocab_size)
        full = slots[schedule.left_S[slots] == 0]
        return self._retire(full, schedule.step_S) if len(full) else []

    def _copy_cells(self, sources: Ints, targets: Ints) -> None:
        if (cache := self._state.cache) is None or not len(sources):
            return
        source_C, target_C = upload(sources, cache.device), upload(targets, cache.device)
        parts = -(-len(sources) * cache[:, :, 0].nbytes // _COPY_BYTES)
        for part_LCGK in cache.flatten(0, 1).chunk(parts):
            part_LCGK.index_copy_(1, target_C, part_LCGK.index_select(1, source_C))

    def _text_is_complete(self, slots: Ints, tokens_BW: Ints) -> np.ndarray:
        """Which of these rows have an end token with no mask before it."""
        schedule, cell_W = self._schedule, np.arange(self._schedule.width)
        canvas_BW = (cell_W >= schedule.start_S[slots, None]) & (cell_W < schedule.end_S[slots, None])
        stop_BW = np.isin(tokens_BW, self.model.stop_ids) & canvas_BW
        first_B = (stop_BW | ((tokens_BW == self.model.mask_id) & canvas_BW)).argmax(1)
        return stop_BW[np.arange(len(slots)), first_B]

    def _retire(self, slots: Ints, step_S: Ints) -> list[Row]:
        state = self._state
        slots_B = upload(slots, state.tokens_SW.device)
        records = state.tokens_SW, state.commit_step_SW, state.logprobs_SW, state.entropy_SW
        *results, failed_at_B = (
            x.index_select(0, slots_B).cpu().numpy() for x in (*records, state.failed_at_S)
        )
        unfilled_BW = results[0] == self.model.mask_id  # left by an early stop
        fillings: tuple[int | Ints, ...] = self.model.eos_id, step_S[slots, None], 0, 0
        for x_BW, filling in zip(results, fillings, strict=True):
            np.copyto(x_BW, filling, where=unfilled_BW)
        rows = self._vacate(slots)
        for index, row in enumerate(rows):
            row.tokens, row.commit_step, row.logprobs, row.entropy = (
                torch.from_numpy(x_BW[index, row._group.canvas]) for x_BW in results
            )
            row.error = _failure(failed_at_B[index])
        return rows

    def _vacate(self, slots: Ints) -> list[Row]:
        self._schedule.free(slots)
        rows = [self._running.pop(slot) for slot in slots.tolist()]
        self._free += reversed(slots.tolist())
        for row in rows:
            row._slot = None
        return rows


def fit_settings(model: Policy, config: SamplingConfig) -> SamplingConfig:
    """The settings as this model runs them, or a refusal. A skeleton will do."""
    require(
        model.has_causal_text or not config.causal,
        "sampling.causal needs a model whose finished text is causal, such as one that sft converted from an "
        "autoregressive checkpoint; this one's attends both ways, so set it to false",
    )
    if model.cache_shape(1) is None:
        require(
            config.cache in (None, "auto"),
            f"cache={config.cache!r} cannot be used with a masked LM, which keeps no keys and values",
        )
        config = replace(config, cache=None)
    return config.fitted(model.block_size)


def text_settings(model: Policy, config: SamplingConfig) -> SamplingConfig:
    """For work that reads a completion up to its end token, at which a block model's rows always stop."""
    return replace(config, stop_early=True) if model.block_size else config


def _failure(step: int) -> str | None:
    return None if step < 0 else f"the model's logits were not finite (NaN or inf) at denoising step {step}"


def digest(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest()) >> 2

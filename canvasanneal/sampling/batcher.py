"""Continuous batching: rows join and leave between steps, and each follows its own schedule."""

import hashlib
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from canvasanneal.errors import InputError, require
from canvasanneal.models.policy import Policy
from canvasanneal.sampling.block_schedule import BlockSchedule
from canvasanneal.sampling.budget import default_batch_tokens, spare_cells
from canvasanneal.sampling.config import SamplingConfig
from canvasanneal.sampling.editing import EditingRecords
from canvasanneal.sampling.records import Launched, Records
from canvasanneal.sampling.runner import borrow_runner, download, is_asynchronous, return_runner, upload
from canvasanneal.sampling.schedule import Ints, Schedule, mix
from canvasanneal.sampling.step import State
from canvasanneal.sampling.uniform.records import UniformRecords
from canvasanneal.sampling.uniform.schedule import UniformSchedule
from canvasanneal.sampling.uniform.settings import fit_noise
from canvasanneal.writes import Writes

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
    writes: Writes | None = None
    error: str | None = None
    """Why the row ended without a usable result."""


class Batcher:
    """Denoises up to `rows` rows of up to `width` tokens, prompt included; further rows wait their turn.

    Settings that `add` does not take are the same for all rows. Use it from one thread, and for one version
    of the weights: a block model's rows reuse the keys of earlier prompts and replies (prefix caching).

    On a GPU the host reads a step's tokens after it has queued the next, unless it needs them to plan that
    one. Rows then end, and show their progress, one step late, with the same results.

    Under uniform noise a step's record is large, so a row's `writes` hold at most `recorded_steps` of each
    canvas: the last, and a keyed sample of the others.
    """

    def __init__(
        self, model: Policy, config: SamplingConfig, rows: int, width: int, recorded_steps: int = 0
    ) -> None:
        config = fit_settings(model, config)
        require(rows >= 1, f"a batch needs room for at least one row, not {rows}")
        self.model, self.config, self.width = model, config, width
        budget = config.max_batch_tokens or default_batch_tokens(model, config.cache is not None)
        # An approximate cache gives every slot its full width; otherwise a row costs only its own tokens.
        rows = min(rows, max(1, budget // (width if config.cache else config.block_tokens)))
        self._blocks = model.blocks._replace(size=model.block_size and config.block_tokens)
        cells = max(self._blocks.end(width - 1, 1), config.block_tokens)
        self._runner = borrow_runner(model, config, rows, cells)
        slots, cells = self._state.tokens_SW.shape
        block_kind = (
            BlockSchedule if model.has_mask else partial(UniformSchedule, vocab_size=model.vocab_size)
        )
        kind = partial(block_kind, blocks=self._blocks) if model.block_size else Schedule
        self._schedule: Schedule = kind(slots - 1, cells, config, model.shift, budget)
        self._is_asynchronous = is_asynchronous(model.device)
        self._records = _records_for(model, config, rows, cells, recorded_steps)
        self._unread: deque[Launched] = deque()
        self._free = list(reversed(range(rows)))
        self._waiting: deque[Row] = deque()
        self._running: dict[int, Row] = {}
        self.tokens_run = 0
        """How many tokens have gone through the model, with any filler."""

    @property
    def _state(self) -> State:
        return self._runner.state

    @property
    def cells_held(self) -> int:
        """How many cells of a block model's KV cache hold text, or are set aside for a running row."""
        return self._schedule.prefixes.pool.held if isinstance(self._schedule, BlockSchedule) else 0

    @property
    def cache_bytes(self) -> int:
        """The memory that the KV cache takes, free cells included."""
        return 0 if self._state.cache is None else self._state.cache.nbytes

    def __enter__(self) -> "Batcher":
        return self

    def __exit__(self, *error: object) -> None:
        """Keep any CUDA graphs for the model's next batcher, unless their cache took the learner's memory."""
        if isinstance(schedule := self._schedule, BlockSchedule) and self._state.cache is not None:
            prefixes = schedule.prefixes
            if prefixes.most_in_use + 1 < min(self._state.cache.shape[2], prefixes.pool.size):
                return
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
        config = fit_settings(self.model, replace(self.config, **own)) if own else self.config
        require(group_size >= 1, f"group_size is {group_size}: it must be at least 1")
        self.model.check_ids([prompt], "prompt")
        start, limit = prompt.shape[0], min(self.width, self.model.max_length)
        if start + config.length > limit:
            raise InputError(
                f"a prompt of {start} tokens and a length of {config.length} pass the limit of {limit} tokens"
            )
        cells = np.full(self._blocks.end(start, config.length), self.model.mask_id, np.int64)
        cells[:start] = prompt.numpy(force=True)
        require(
            self.model.mask_id not in cells[self._blocks.first(start) : start],
            "a prompt has a mask in the block that it shares with the canvas, where it would be filled",
        )
        if canvas is not None:
            self.model.check_ids([canvas], "canvas", has_gaps=True)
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
        ended, schedule = self._admit(), self._schedule
        if isinstance(schedule, UniformSchedule):
            return ended + self._redraw(schedule)
        if schedule.left_S.any():
            self._unread.append(self._launch())
        needs_tokens = self._plans_from_tokens()
        lag = int(self._is_asynchronous and not needs_tokens)
        while len(self._unread) > (lag if schedule.left_S.any() else 0):
            ended += self._take_in(self._unread.popleft())
        going_on = schedule.left_S.nonzero()[0]
        if needs_tokens:
            tokens_BN = self._records.canvases(going_on, schedule.end_S[going_on])
            self._copy_cells(*schedule.regroup(going_on, tokens_BN))
        elif schedule.has_followers:
            self._copy_cells(*schedule.part(going_on))
        return ended

    def finished_length(self, row: Row) -> int:
        """How many leading tokens of a row are in finished blocks."""
        if row.tokens is not None:
            return len(row.tokens)
        if row._slot is None:
            return 0
        return max(0, int(self._records.finished_S[row._slot]) - row._group.start)

    def read(self, row: Row) -> Tensor:
        """A copy of the row's canvas as it stands, on the CPU. Also brings `row.error` up to date."""
        if row.tokens is not None:
            return row.tokens.clone()
        if row._slot is None:
            return torch.tensor(row._group.cells[row._group.canvas])
        row.error = self._records.error(row._slot)
        return torch.tensor(self._records.tokens_SW[row._slot, row._group.canvas])

    def cancel(self, row: Row) -> None:
        """Drop a row that is waiting or running. One that has ended is left as it is."""
        if row._slot is not None:
            self._copy_cells(*self._schedule.hand_over(row._slot))
            self._vacate(np.array([row._slot]))
        elif row in self._waiting:
            self._waiting.remove(row)

    def expect_turns(self) -> None:
        """Let finished text take spare memory too, unless `max_batch_tokens` is set. Call it before a step.

        Otherwise rows that are waiting would evict an episode's history while its tool runs.
        """
        assert not self._running
        if isinstance(schedule := self._schedule, BlockSchedule) and not self.config.max_batch_tokens:
            schedule.prefixes = schedule.prefixes.emptied(spare_cells(self.model))

    def clear_cache(self) -> None:
        """Forget all stored text, as is due after a step that raised. Cancel every row first."""
        assert not self._running
        if isinstance(schedule := self._schedule, BlockSchedule):
            schedule.prefixes = schedule.prefixes.emptied()

    def _admit(self) -> list[Row]:
        """Seat waiting rows, in order, while they fit. Returns those that had no mask to fill."""
        schedule, rows = self._schedule, []
        while self._waiting and self._free:
            group = self._waiting[0]._group
            if not schedule.reserve(self._free[-1], group, group.cells, group.start, group.first_mask):
                break
            row = self._waiting.popleft()
            row._slot = self._free.pop()
            self._running[row._slot] = row
            rows.append(row)
        if not rows:
            return []
        if isinstance(schedule, BlockSchedule):
            pool = schedule.prefixes.pool
            self._runner.extend_cache(self.model, pool.reached, pool.size)
            self._copy_cells(*schedule.prefixes.moves())
        self._runner.follow(self.model)
        width = max(len(row._group.cells) for row in rows)
        tokens_BW, facts = np.full((len(rows), width), self.model.eos_id), []
        leaders: dict[_Group, int | None] = {}
        for index, row in enumerate(rows):
            group = row._group
            tokens_BW[index, : len(group.cells)] = group.cells
            leader = leaders.setdefault(group, row._slot)
            steps = group.config.steps_per_block
            facts.append((row._slot, leader, group.start, group.limit, steps, group.key, row._member))
        slots, leader_B, start_B, limit_B, steps_B, key_B, member_B = np.array(facts, np.int64).T.copy()
        cell_W = np.arange(width)
        masked_BW = (
            (tokens_BW == self.model.mask_id) & (cell_W >= start_B[:, None]) & (cell_W < limit_B[:, None])
        )
        schedule.admit(slots, start_B, steps_B, mix(key_B, member_B), masked_BW, leader_B)
        if isinstance(schedule, UniformSchedule):
            schedule.seat(slots, tokens_BW, [row._group.config.temperature for row in rows])
        self._runner.seat(slots, tokens_BW, [row._group.config for row in rows], self.model.vocab_size)
        self._records.seat(slots, tokens_BW, start_B, schedule.end_S[slots], schedule.block_start()[slots])
        full = slots[schedule.left_S[slots] == 0]
        return self._retire(full, schedule.step_S)

    def _launch(self) -> Launched:
        schedule = self._schedule
        plan, longest = schedule.plan(self._runner.padded)
        self._runner.run(self.model, plan, longest)
        self.tokens_run += len(plan.cells_T)
        fetch = download(self._state.block_SL, self._state.draws_SL3)
        running_S, step_S = schedule.left_S > 0, schedule.step_number()
        if self.config.threshold is None and not self.config.edits:
            left_S = schedule.left_S - plan.k_S
        else:
            block_SL, _ = fetch()
            to_fill_SL = np.arange(block_SL.shape[1]) < (schedule.limit_S - schedule.block_start())[:, None]
            left_S = ((block_SL == self.model.mask_id) & to_fill_SL).sum(1) * running_S
            if isinstance(records := self._records, EditingRecords):
                slots = running_S.nonzero()[0]
                closes_B = records.closes(slots, plan.block_S[slots], block_SL[slots], left_S[slots])
                left_S[slots] = schedule.left_S[slots] * ~closes_B
        schedule.advance(left_S)
        return Launched(fetch, running_S, plan.block_S, step_S, schedule.block_start(), schedule.left_S == 0)

    def _redraw(self, schedule: UniformSchedule) -> list[Row]:
        """A step under uniform noise, whose draws the host needs at once. Returns the rows that ended."""
        records, predictions, step_S = self._records, self._state.predictions, schedule.step_number()
        assert isinstance(records, UniformRecords) and predictions
        if not schedule.left_S.any():
            return []
        plan, longest = schedule.plan_canvases(self._runner.padded, records.tokens_SW)
        self._runner.run(self.model, plan, longest)
        self.tokens_run += len(plan.ids_T)
        step = schedule.settle(*download(predictions.tokens_SL2, predictions.figures_SL2)())
        records.write_canvases(step, schedule.block_start(), predictions.signal_SLD)
        ends_B = schedule.left_S[step.slot_B] == 0
        if self.config.stop_early:
            ends_B |= records.text_is_complete(step.slot_B)
        return self._retire(step.slot_B[ends_B], step_S)

    def _plans_from_tokens(self) -> bool:
        """Whether the next step is planned from this one's tokens, which then have to be waited for.

        A block model's steps are so short that, by estimate, a GPU loses more by idling than by running a row
        once past its end, or equal rows apart. With a threshold it would waste a step in every block.
        """
        if self.config.threshold is not None or self.config.edits:
            return True
        if self.model.block_size and self._is_asynchronous:
            return False
        return self.config.stop_early or self._schedule.has_followers

    def _take_in(self, step: Launched) -> list[Row]:
        """Record a step. Returns the rows that ended with it."""
        slots = step.running_S.nonzero()[0]
        if not len(slots):
            return []
        self._records.write(slots, step)
        ends_B = step.is_last_S[slots]
        if self.config.stop_early:
            ends_B |= self._records.text_is_complete(slots)
        ending, schedule = slots[ends_B], self._schedule
        if len(ending) and self.model.block_size and schedule.has_followers:
            # A follower that ends before its leader needs the keys of its reply, to leave them in the cache.
            self._copy_cells(*schedule.part(ending[~np.isin(schedule.leader_S[ending], ending)]))
        return self._retire(ending, step.step_S)

    def _copy_cells(self, sources: Ints, targets: Ints) -> None:
        if (cache := self._state.cache) is None or not len(sources):
            return
        source_C, target_C = upload(sources, cache.device), upload(targets, cache.device)
        parts = -(-len(sources) * cache[:, :, 0].nbytes // _COPY_BYTES)
        for part_LCGK in cache.flatten(0, 1).chunk(parts):
            part_LCGK.index_copy_(1, target_C, part_LCGK.index_select(1, source_C))

    def _retire(self, slots: Ints, step_S: Ints) -> list[Row]:
        rows = self._vacate(slots) if len(slots) else []
        for slot, row in zip(slots.tolist(), rows, strict=True):
            results = self._records.results(slot, row._group.canvas, step_S[slot])
            row.tokens, row.commit_step, row.logprobs, row.entropy = map(torch.from_numpy, results)
            if isinstance(self._records, EditingRecords):
                row.writes = self._records.writes(slot, row._group.config.temperature)
                row.logprobs = row.writes.summed(row._group.config.length)
            elif isinstance(self._records, UniformRecords) and row._group.config.temperature:
                row.writes = self._records.writes(slot)  # an argmax is no draw, and has no likelihood
            row.error = self._records.error(slot)
        return rows

    def _vacate(self, slots: Ints) -> list[Row]:
        if isinstance(schedule := self._schedule, BlockSchedule):
            for slot in slots.tolist():
                schedule.keep(slot, self._records.text(slot))
        schedule.free(slots)
        for step in self._unread:
            step.running_S[slots] = False
        rows = [self._running.pop(slot) for slot in slots.tolist()]
        self._free += reversed(slots.tolist())
        for row in rows:
            row._slot = None
        return rows


def _records_for(
    model: Policy, config: SamplingConfig, rows: int, cells: int, recorded_steps: int
) -> Records:
    if not model.has_mask:
        return UniformRecords(model, rows, cells, recorded_steps)
    return EditingRecords(model, rows, cells, config) if config.edits else Records(model, rows, cells)


def fit_settings(model: Policy, config: SamplingConfig) -> SamplingConfig:
    """The settings as this model runs them, or a refusal. A skeleton will do."""
    config = fit_noise(model, config)
    require(
        model.has_causal_text or not config.causal,
        "sampling.causal needs a model whose finished text is causal, such as one that sft converted from an "
        "autoregressive checkpoint; this one's attends both ways, so set it to false",
    )
    require(
        not config.edits or (model.block_size and not model.has_causal_text),
        "sampling.editing_threshold needs a block model whose finished blocks attend both ways, such as "
        "LLaDA2.1; this one is not, so leave it unset",
    )
    if model.cache_shape(1) is None:
        require(
            config.cache in (None, "auto"),
            f"cache={config.cache!r} cannot be used with a masked LM, which keeps no keys and values",
        )
        config = replace(config, cache=None)
    return config.fitted(model.block_size)


def text_settings(model: Policy, config: SamplingConfig) -> SamplingConfig:
    """The settings for reading a completion up to its end token, where a block model's rows stop."""
    return replace(config, stop_early=True) if model.block_size else config


def digest(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest()) >> 2

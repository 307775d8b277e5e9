"""Counts how the steps of a run's rollouts would reach a GPU, with a stand-in for the model."""

from typing import NamedTuple
from unittest import mock

import numpy as np
import torch

from canvasanneal.models.blocks import Blocks
from canvasanneal.rl.canvas import make_canvas
from canvasanneal.rl.curriculum import Curriculum
from canvasanneal.sampling import batcher, runner
from canvasanneal.sampling.config import SamplingConfig

GROUP, LENGTH, EOS, MASK = 6, 256, 0, 1


class Step(NamedTuple):
    tokens: int
    filler: int
    is_replayed: bool


class Writer:
    """Fills masks from the left with its slot's own token, so that rows part at once, and then with EOS."""

    shift, mask_id, eos_id, stop_ids, vocab_size, max_length = 0, MASK, EOS, (EOS,), 1000, 4096
    device, dtype, static, has_causal_text = torch.device("cpu"), torch.bfloat16, True, False
    has_mask = True

    def __init__(self, block_size):
        self.block_size, self.blocks, self.reply_ends_S = block_size, Blocks(block_size), None

    def parameters(self):
        return ()

    def cache_shape(self, cells):
        return 1, 2, cells, 1, 1

    def check_ids(self, sequences, what, has_gaps=False):
        pass

    def denoise(self, state, plan, longest):
        tokens, width = state.tokens_SW.numpy().ravel(), state.tokens_SW.shape[1]
        cells_SL = plan.block_S.numpy()[:, None] + np.arange(state.fixed.block_length)
        block_SL = tokens[cells_SL]
        is_mask_SL = block_SL == MASK
        slot_C, column_C = (is_mask_SL & (is_mask_SL.cumsum(1) <= plan.k_S.numpy()[:, None])).nonzero()
        cell_C = cells_SL[slot_C, column_C]
        written_C = np.where(cell_C % width < self.reply_ends_S[slot_C], slot_C + 2, EOS)
        tokens[cell_C] = block_SL[slot_C, column_C] = written_C
        state.block_SL.numpy()[:] = block_SL


def count_steps(rounds, rows, block_size=None, **settings):
    """Each `Step` of so many rounds of the default curriculum, and the number of graph captures.

    Prompts have 90 to 200 tokens, traces 80 to 256 tokens, and replies 100 to 256.
    """
    model, steps, captures, random = Writer(block_size), [], [], np.random.default_rng(0)
    config = SamplingConfig(temperature=0.9, max_batch_tokens=65536, stop_early=bool(block_size), **settings)

    def denoise(model, state, plan, longest, is_replayed=False):
        spare = int(plan.block_S[-1])
        filler = int((plan.cells_T.numpy() == spare).sum())
        steps.append(Step(len(plan.cells_T), filler, is_replayed))
        model.denoise(state, plan, longest)

    def capture(self, step):
        captures.append(step)
        return lambda: step(is_replayed=True)

    with (
        mock.patch.multiple(runner, denoise=denoise, _can_capture=lambda _: True),
        mock.patch.object(runner.GraphRunner, "_capture", capture),
    ):
        for number in range(rounds):
            prompts = random.integers(90, 201, rows // GROUP)
            model.reply_ends_S = prompts.repeat(GROUP) + random.integers(100, LENGTH + 1, rows)
            with batcher.Batcher(model, config, rows, int(prompts.max()) + LENGTH) as batch:
                for key, length in enumerate(prompts):
                    trace = torch.full((random.integers(80, LENGTH + 1),), 2)
                    ratio = Curriculum().mask_ratio(number / rounds, random)
                    canvas = make_canvas(trace, LENGTH, ratio, MASK)
                    batch.add(torch.full((length,), 2), canvas=canvas, group_size=GROUP, key=key)
                while batch:
                    batch.step()
    return steps, len(captures)

"""What a model is asked when recorded steps are replayed, for a record with signals in an episode's turns."""

from types import SimpleNamespace

import numpy as np
import torch

from canvasanneal.models.blocks import Blocks
from canvasanneal.rl.likelihood import view_logprobs
from canvasanneal.rl.rollouts import Rollouts
from canvasanneal.writes import Writes
from tests.rl.groups import config_of, rollouts_of, viewer


class Echo(SimpleNamespace):
    """Scores a draw by digits that name its token, the token in its place, its signal and temperature."""

    def __call__(self, sequences, positions, targets, clean, temperature_R, *_, signals):
        seen = [
            100 * ids[at] + 10 * own[at - at % 2].item()
            for ids, wanted, own in zip(sequences, positions, signals, strict=True)
            for at in wanted
        ]
        return torch.tensor(1000 * targets + (seen + temperature_R)[:, None])


def writes_of(starts, before, tokens):
    step_K, tokens_KL = torch.arange(len(starts)), torch.tensor(tokens)
    return Writes(
        step_K=step_K,
        start_K=torch.tensor(starts),
        before_KL=torch.tensor(before),
        tokens_KL=tokens_KL,
        logprobs_KL=(tokens_KL >= 0) * -1.0,
        temperature_K=2.0 + step_K,
        signal_KLD=(1.0 + step_K).view(-1, 1, 1),
    )


def test_each_draw_is_scored_with_its_own_turn_state_signal_and_temperature_also_after_a_restart():
    first = writes_of(
        [0, 0, 2], [[1, 2], [3, 4], [5, 6]], [[3, -100], [7, 8], [9, 1]]
    )  # ends past the canvas
    second = writes_of([-1, 1], [[4, 2], [6, 7]], [[-100, 5], [-100, 3]])  # begins in its context
    made = rollouts_of(
        [torch.arange(2)],
        torch.tensor([[[7, 8, 9, 5, 6, 3]]]),
        history_BGC=torch.tensor([[[0, 1, 7, 8, 9, 0, 4]]]),
        context_BGT=torch.tensor([[[2, 7]]]),
        writes={(0, 0, 0): first, (0, 0, 1): second},
    )
    stored = dict(made.tensors())
    restored = Rollouts.restore(made.starts, stored.__getitem__, sorted(stored, reverse=True))
    model = Echo(block_size=2, blocks=Blocks(2), mask_id=0, has_mask=True)
    [view] = viewer(config_of("trajectory"), 2).views(restored, 0, np.random.default_rng(0))
    assert view_logprobs(model, [view]).flatten().tolist() == [3112 + 7323, 8423, 9534, 5212, 0, 3723]
    assert view.sampled_GN.tolist() == [[-2, -1, -1, -1, 0, -1]]

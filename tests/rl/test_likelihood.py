import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import canvasanneal as ca
from canvasanneal.errors import InputError
from canvasanneal.models.blocks import NO_BLOCKS
from canvasanneal.models.config import SmallModelConfig
from canvasanneal.models.small import build_small_model
from canvasanneal.rl.contexts import Contexts
from canvasanneal.rl.likelihood import IGNORED, View, live_positions, view_logprobs


@pytest.mark.parametrize("family", ["llada-moe", "llada", "dream"])
def test_golden_logprobs(shared, family):
    folder = shared / "golden" / family
    model, tensors = ca.load_model(folder), load_file(folder / "cases.safetensors")
    cases = json.loads((folder / "cases.json").read_text())
    for name in (case["name"] for case in cases["logprobs"]):
        found = ca.one_step_logprobs(
            model, tensors[f"{name}.prompt_ids"], tensors[f"{name}.completion_ids"][None]
        )
        torch.testing.assert_close(found[0], tensors[f"{name}.logprobs"], atol=cases["atol"], rtol=0)


def test_one_forward_scores_the_whole_group():
    model, forwards = build_small_model(SmallModelConfig(), seed=0), []
    prompt, completions = torch.arange(5), torch.arange(21).view(3, 7)
    completions[1, 4:] = completions[:, 6] = IGNORED
    logprobs = model.logits(torch.cat([prompt, torch.full((7,), model.mask_id)]))[5:].log_softmax(-1)
    expected = logprobs[torch.arange(7), completions.clamp(min=0)] * (completions != IGNORED)

    model.layers[0].register_forward_pre_hook(lambda _, inputs: forwards.append(len(inputs[0])))
    torch.testing.assert_close(ca.one_step_logprobs(model, prompt, completions), expected)
    assert forwards == [12]


def test_the_loss_covers_a_completion_through_its_first_end_token():
    completions = torch.tensor([[1, 8, 2, 9], [9, 9, 9, 9], [1, 2, 3, 4]])
    expected = [[1, 1, 0, 0], [1, 0, 0, 0], [1, 1, 1, 1]]
    assert live_positions(completions, (8, 9)).tolist() == expected


def test_rows_share_a_forward_only_where_they_are_shown_the_same_canvas():
    model, rng = build_small_model(SmallModelConfig(), seed=0), np.random.default_rng(0)
    views = []
    for prompt_length in (3, 6):
        tokens, masked = rng.integers(0, 200, (4, 5)), rng.random((4, 5)) < 0.5
        masked[1] = masked[3] = True
        masked[2] = False
        canvas, targets = np.where(masked, model.mask_id, tokens), np.where(masked, tokens, IGNORED)
        views.append(View(Contexts.shared(np.arange(prompt_length), 4), canvas, targets, tokens))
    assert [view.tokens(NO_BLOCKS) for view in views] == [
        2 * 8,
        2 * 11,
    ]  # a row with no target does not run

    for view, found in zip(views, view_logprobs(model, views), strict=True):
        for canvas, targets, row in zip(view.canvas_GN, view.targets_GN, found, strict=True):
            table = model.logits(torch.tensor([*view.contexts[0], *canvas]))[-5:].log_softmax(-1)
            expected = [0.0 if token == IGNORED else table[j, token] for j, token in enumerate(targets)]
            torch.testing.assert_close(row, torch.tensor(expected))


@pytest.mark.parametrize("completions", [torch.tensor([[1.5]]), torch.tensor([[-1]]), torch.tensor([[9999]])])
def test_completions_must_be_token_ids(completions):
    with pytest.raises(InputError, match="completion"):
        ca.one_step_logprobs(build_small_model(SmallModelConfig(), seed=0), torch.arange(3), completions)

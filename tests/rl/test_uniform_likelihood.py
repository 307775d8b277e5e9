"""Under uniform noise a trajectory's likelihood is a plain product, by enumeration of all that can happen."""

import json
from collections import Counter, defaultdict
from itertools import product

import pytest
import torch

import canvasanneal as ca
from canvasanneal.writes import Writes
from tests.models.gemma_checkpoint import write_gemma

VOCAB, SIZE, ROWS, BOUND = 3, 2, 1500, 0.9
PROMPT, CANVASES = torch.tensor([2, 0, 1]), list(product(range(VOCAB), repeat=SIZE))
TEMPERATURES = 1.6, 1.2  # twice the schedule's, over two steps


def tiny_models(folder):
    reference = write_gemma(folder, SIZE, vocab_size=VOCAB)
    reference.model.decoder.norm.weight.mul_(0.25)  # so that many trajectories are likely
    reference.save_pretrained(folder)
    for name in "tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json":
        (folder / name).unlink()
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"eos_token_id": 1}))
    return ca.load_model(folder), reference


def every_trajectory(reference):
    """The chance of each (noise, kept draws, second canvas, reply), summed over the draws that are rejected.

    Also each first canvas's signal. The model and the rule for keeping draws are transformers'.
    """
    from transformers.models.diffusion_gemma import generation_diffusion_gemma as theirs

    rule = theirs.EntropyBoundSampler(theirs.EntropyBoundSamplerConfig(BOUND), SIZE, VOCAB, 2)
    canvases, count = torch.tensor(CANVASES), len(CANVASES)
    first = reference(input_ids=PROMPT.repeat(count, 1), decoder_input_ids=canvases).logits / TEMPERATURES[0]
    second = reference(
        input_ids=PROMPT.repeat(count**2, 1),
        decoder_input_ids=canvases.repeat(count, 1),
        self_conditioning_logits=first.repeat_interleave(count, 0),
    ).logits.unflatten(0, (count, count))
    rule.accept_canvas(canvases, canvases, first, 2)
    firsts, seconds = (x.double().softmax(-1).tolist() for x in (first, second / TEMPERATURES[1]))
    chances = defaultdict(float)
    for (index, start), drawn, noise, reply in product(enumerate(CANVASES), CANVASES, CANVASES, CANVASES):
        keeps = rule.accepted_token_mask[index].tolist()
        kept = tuple(token if keep else -100 for token, keep in zip(drawn, keeps, strict=True))
        shown = tuple(new if token < 0 else token for token, new in zip(kept, noise, strict=True))
        chance, last = count**-2, seconds[index][CANVASES.index(shown)]
        for at in range(SIZE):
            chance *= firsts[index][at][drawn[at]] * last[at][reply[at]]
        chances[start, kept, shown, reply] += chance
    signals = first.softmax(-1) @ reference.lm_head.weight
    return chances, dict(zip(CANVASES, signals, strict=True))


def test_the_product_over_kept_draws_is_the_chance_of_a_trajectory(tmp_path):
    model, reference = tiny_models(tmp_path)
    chances, signals = every_trajectory(reference)
    assert sum(chances.values()) == pytest.approx(1)
    assert {kept.count(-100) for _, kept, _, _ in chances} == {0, 1}, "only some steps must reject a draw"
    writes = [
        Writes(
            step_K=torch.arange(2),
            start_K=torch.zeros(2, dtype=torch.int64),
            before_KL=torch.tensor([start, shown]),
            tokens_KL=torch.tensor([kept, reply]),
            logprobs_KL=torch.zeros(2, SIZE),
            temperature_K=torch.tensor(TEMPERATURES),
            signal_KLD=torch.stack([0 * signals[start], signals[start]]),
        )
        for start, kept, shown, reply in chances
    ]
    replies = torch.tensor([reply for *_, reply in chances])
    logprobs = ca.trajectory_logprobs(model, PROMPT, replies, torch.ones_like(replies), writes=writes)
    # The noise's own chance is a constant, whatever the weights.
    noise = torch.tensor([VOCAB ** -(SIZE + kept.count(-100)) for _, kept, _, _ in chances])
    expected = torch.tensor(list(chances.values()))
    torch.testing.assert_close(logprobs.sum(1).exp() * noise, expected, rtol=1e-3, atol=0)

    settings = {"length": SIZE, "steps": 2, "temperature": 2.0, "entropy_bound": BOUND}
    samples = ca.sample(model, [PROMPT], group_size=ROWS, **settings)
    seen = Counter(
        tuple(map(tuple, torch.stack([each.before_KL, each.tokens_KL], 1).flatten(0, 1).tolist()))
        for each in samples.writes
    )
    assert seen.keys() <= chances.keys()
    assert torch.equal(samples.tokens, torch.stack([each.tokens_KL[1] for each in samples.writes]))
    # Pearson's statistic, with the rare trajectories pooled, lies within four standard deviations.
    common = [trajectory for trajectory, chance in chances.items() if ROWS * chance >= 5]
    counts = torch.tensor([[seen[each], ROWS * chances[each]] for each in common])
    found, due = torch.cat([counts, ROWS - counts.sum(0, keepdim=True)]).T
    assert len(common) > 20 and ((found - due) ** 2 / due).sum() < len(common) + 4 * (2 * len(common)) ** 0.5

import numpy as np
import pytest
import torch
from scipy.stats import chi2_contingency, chisquare

import canvasanneal as ca
from canvasanneal.errors import InputError, RunError
from canvasanneal.sampling.config import SamplingConfig
from tests.models.checkpoints import FAMILIES, MASK, VOCAB, random_ids
from tests.sampling.naive import naive_sample

PROMPTS = random_ids(9, 1, 26, 3)
MODES = [
    {},
    {"cache": "prefix"},
    {"cache": "dual"},
    {"threshold": 0.5},
    {"cache": "dual", "threshold": 0.5},
]


def canvases(length, *prefixes):
    traces = random_ids(*prefixes, seed=5)
    return [torch.cat([trace, torch.full((length - len(trace),), MASK)]) for trace in traces]


def assert_same(out, expected):
    assert out.tokens.tolist() == [tokens.tolist() for tokens, _ in expected]
    assert out.commit_step.tolist() == [steps.tolist() for _, steps in expected]


def passes(model):
    """Collects (tokens, outputs read) for each forward pass."""
    tokens, reads = [], []
    model.layers[0].mlp.register_forward_hook(lambda _, inputs, output: tokens.append(len(output)))
    model.layers[-1].mlp.register_forward_hook(lambda _, inputs, output: reads.append(len(output)))
    return tokens, reads


@pytest.mark.parametrize("mode", MODES, ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_ragged_batch_with_teacher_prefixes_equals_the_naive_loop(checkpoint, family, mode):
    source, starts = checkpoint(family), canvases(24, 5, 0, 17, 24)
    starts[0][[10, 23]] = 7  # any position can be given
    out = ca.sample(
        source.load(), PROMPTS, length=24, steps=9, block_length=8, canvases=starts, group_size=2, **mode
    )
    expected = [naive_sample(source, *row, 9, 8, **mode) for row in zip(PROMPTS, starts, strict=True)]
    assert_same(out, [row for row in expected for _ in range(2)])


@pytest.mark.parametrize("cache", [None, "prefix", "dual"])
def test_dream_without_a_prompt_predicts_position_zero_from_itself(checkpoint, cache):
    source, [canvas], [prompt] = checkpoint("dream"), canvases(8, 0), random_ids(0)
    canvas[6] = 7  # on nothing but masks, every position would tie
    out = ca.sample(
        source.load(),
        [PROMPTS[0], prompt],
        length=8,
        steps=8,
        block_length=4,
        canvases=[canvas] * 2,
        cache=cache,
    )
    assert_same(out, [naive_sample(source, ids, canvas, 8, 4, cache) for ids in (PROMPTS[0], prompt)])


def test_each_approximation_changes_something_here(checkpoint):
    """Otherwise the comparison above would hold for a sampler that ignored them."""
    for family in FAMILIES:
        model = checkpoint(family).load()
        results = [ca.sample(model, PROMPTS, length=24, steps=9, block_length=8, **mode) for mode in MODES]
        assert len({str(out.tokens.tolist()) for out in results}) == len(MODES)
        assert 1 < (results[3].commit_step[:, :8].max(1).values + 1).float().mean() < 8


@pytest.mark.parametrize("mode", [{}, {"threshold": 0.02}], ids=str)
def test_a_masked_lm_equals_the_naive_loop(checkpoint, mode):
    source, starts = checkpoint("modernbert"), canvases(16, 5, 0, 9, 0)
    out = ca.sample(
        source.load(), PROMPTS, length=16, steps=6, block_length=8, canvases=starts, group_size=2, **mode
    )
    expected = [naive_sample(source, *row, 6, 8, **mode) for row in zip(PROMPTS, starts, strict=True)]
    assert_same(out, [row for row in expected for _ in range(2)])


@pytest.mark.parametrize("seed", range(12))
def test_random_settings_equal_the_naive_loop(checkpoint, seed):
    rng, source = np.random.default_rng(seed), checkpoint(FAMILIES[seed % 3])
    block, blocks, per_block = (int(rng.integers(1, top)) for top in (7, 4, 9))
    length, steps, mode = block * blocks, per_block * blocks, MODES[seed % 5]
    prompts = random_ids(*rng.integers(0, 12, 3).tolist(), seed=seed)
    starts = [
        ids.masked_fill(torch.tensor(rng.random(length) < 0.7), MASK) for ids in random_ids(*[length] * 3)
    ]
    budget = int(rng.integers(1, 70))
    out = ca.sample(
        source.load(),
        prompts,
        length=length,
        steps=steps,
        block_length=block,
        canvases=starts,
        max_batch_tokens=budget,
        **mode,
    )
    assert_same(
        out, [naive_sample(source, *row, steps, block, **mode) for row in zip(prompts, starts, strict=True)]
    )


@pytest.mark.parametrize("mode", [{}, {"cache": "dual", "threshold": 0.5}], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_stopping_early_keeps_the_text_and_saves_work(checkpoint, family, mode):
    source, starts = checkpoint(family), canvases(24, 0, 0, 3, 0)
    model, (tokens, _) = (model := source.load()), passes(model)
    full = ca.sample(model, PROMPTS, length=24, steps=12, block_length=8, canvases=starts, **mode).tokens
    work, model.stop_ids = sum(tokens), (model.eos_id, int(full[0, 3]), int(full[2, 12]))
    out = ca.sample(
        model, PROMPTS, length=24, steps=12, block_length=8, canvases=starts, stop_early=True, **mode
    )
    rows = zip(PROMPTS, starts, strict=True)
    assert_same(out, [naive_sample(source, *row, 12, 8, stop_ids=model.stop_ids, **mode) for row in rows])
    text = torch.isin(full, torch.tensor(model.stop_ids)).cumsum(1) == 0
    assert torch.equal(out.tokens[text], full[text])
    assert sum(tokens) - work < work


@pytest.mark.parametrize("mode", [{}, {"cache": "prefix"}, {"cache": "dual", "threshold": 0.5}], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_tokens_do_not_depend_on_the_batch(checkpoint, family, mode, temperature):
    model, prompts = checkpoint(family).load(), random_ids(4, 54, 9, 1, 17, 6, 30)
    starts = canvases(8, 0, 3, 0, 5, 0, 0, 1)

    def run(order, **options):
        chosen = {"prompts": [prompts[i] for i in order], "canvases": [starts[i] for i in order]}
        settings = {
            "length": 8,
            "steps": 4,
            "block_length": 4,
            "temperature": temperature,
            "group_size": 3,
            "seed": 11,
        }
        out = ca.sample(model, **chosen, **settings, **mode, **options)
        return dict(zip(order, out.tokens.view(-1, 24).tolist(), strict=True))

    together = run(range(7))
    assert run([3, 0, 6, 1, 5, 2, 4]) == together
    assert run(range(7), max_batch_tokens=130) == together  # groups are split, and rows join midway
    assert run([2]) | run([4, 1]) == {i: together[i] for i in (1, 2, 4)}


def test_noise_differs_by_seed_key_row_and_repeat_and_uses_no_global_state(checkpoint):
    model, state = checkpoint("llada").load(), torch.get_rng_state()

    def run(**options):
        return ca.sample(
            model,
            PROMPTS[:1] * 2,
            length=8,
            steps=2,
            block_length=8,
            temperature=3.0,
            **{"group_size": 2} | options,
        ).tokens.tolist()

    rows = run() + run(seed=1) + run(seed=-(2**70)) + run(keys=[0, 1]) + run(keys=[2, 3], seed=1)
    assert len(set(map(tuple, rows))) == len(rows)
    assert run(keys=[5, 5])[:2] == run(keys=[5, 5])[2:]
    assert run(group_size=3)[:2] == run()[:2]
    assert torch.equal(torch.get_rng_state(), state)


def test_draws_follow_the_tempered_distribution_and_are_independent(checkpoint):
    source, prompt, rows = checkpoint("dream"), PROMPTS[3], 4000
    logits = source.logits(torch.cat([prompt, torch.full((2,), MASK)]))[-2:].detach().double()
    logits[:, MASK] = -torch.inf
    tokens = ca.sample(
        source.load(), [prompt], length=2, steps=1, block_length=2, temperature=1.7, group_size=rows
    ).tokens
    assert MASK not in tokens
    for drawn, probability in zip(tokens.T, (logits / 1.7).softmax(1), strict=True):
        expected, seen = probability * rows, drawn.bincount(minlength=VOCAB)
        common = expected >= 5
        bins = [[*counts[common].tolist(), counts[~common].sum().item()] for counts in (seen, expected)]
        assert chisquare(*bins).pvalue > 1e-3
    low = tokens <= tokens.median(0).values
    assert chi2_contingency((2 * low[:, 0] + low[:, 1]).bincount().view(2, 2)).pvalue > 1e-3


def test_only_needed_work_is_done(checkpoint):
    model = checkpoint("llada-moe").load()
    tokens, reads = passes(model)
    # Four steps a block. The second group has one mask left in its first block, and leaves after five steps.
    ca.sample(
        model,
        random_ids(4, 14),
        length=16,
        steps=8,
        block_length=8,
        temperature=1.0,
        canvases=canvases(16, 0, 7),
        group_size=3,
    )
    assert tokens == [20 + 30] + [3 * (20 + 30)] * 4 + [3 * 20] * 3
    assert reads == [8 + 1] + [3 * n for n in (6 + 8, 4 + 6, 2 + 4, 8 + 2, 6, 4, 2)]


@pytest.mark.parametrize(("cache", "sizes"), [("prefix", [20, 16, 20, 8]), ("dual", [20, 8, 20, 8])])
def test_a_cache_runs_only_its_window(checkpoint, cache, sizes):
    model = checkpoint("llada").load()
    tokens, _ = passes(model)
    ca.sample(model, random_ids(4), length=16, steps=4, block_length=8, cache=cache)
    assert tokens == sizes


def test_keywords_replace_the_settings_of_a_config(checkpoint):
    model, config = checkpoint("llada").load(), SamplingConfig(length=8, steps=8, block_length=4)
    assert ca.sample(model, PROMPTS[:1], config, steps=2).commit_step.tolist() == [[0] * 4 + [1] * 4]
    with pytest.raises(InputError, match="by name"):
        ca.sample(model, PROMPTS, 8)


def test_a_batch_keeps_to_its_budget(checkpoint):
    model = checkpoint("llada").load()
    tokens, _ = passes(model)
    ca.sample(
        model,
        random_ids(*range(1, 12)),
        length=8,
        steps=2,
        block_length=8,
        temperature=1.0,
        group_size=2,
        max_batch_tokens=50,
    )
    assert 35 < max(tokens) <= 50


@pytest.mark.parametrize("mode", [{}, {"threshold": 0.9}, {"stop_early": True}], ids=str)
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_logits_that_are_not_finite_name_their_step(checkpoint, mode, value):
    model, calls = checkpoint("llada-moe").load(), []

    def spoil(module, inputs):
        calls.append(None)
        if len(calls) == 3:
            module.weight[5] = value

    model.lm_head.register_forward_pre_hook(spoil)
    with pytest.raises(RunError, match=r"not finite.*step 2, for prompt 0"):
        ca.sample(model, PROMPTS[:1], length=8, steps=4, block_length=8, temperature=1.0, **mode)


def test_inputs_are_left_alone_and_results_are_ordinary_tensors(checkpoint):
    model, starts = checkpoint("llada").load().requires_grad_(), canvases(8, 2)
    prompt = torch.tensor([4, MASK, 9], dtype=torch.int32)
    out = ca.sample(model, [prompt], length=8, steps=4, block_length=8, canvases=starts)
    assert (prompt.tolist(), starts[0].tolist()) == ([4, MASK, 9], canvases(8, 2)[0].tolist())
    model([out.tokens[0]], [torch.arange(8)], out.tokens[0]).sum().backward()
    assert ca.sample(model, [], length=8, steps=4, block_length=8).tokens.shape == (0, 8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"length": 12}, "length 12 must be a multiple of block_length 8"),
        ({"steps": 3}, "steps 3 must be a multiple of the 2 blocks"),
        ({"steps": 0}, "steps is 0"),
        ({"temperature": -1.0}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"cache": "full"}, "cache is 'full'"),
        ({"threshold": -0.1}, "threshold"),
        ({"temperature": 1e39}, "temperature"),
        ({"top_p": 0}, "top_p is 0"),
        ({"top_k": 0}, "top_k is 0"),
        ({"remasking": "best"}, "choose from low_confidence"),
        ({"remasking": "margin", "threshold": 0.9}, "cannot be used with remasking='margin'"),
        ({"rows": [1]}, r"rows must lie in \[0, 1\)"),
        ({"group_size": 0}, "group_size"),
        ({"max_batch_tokens": 0}, "max_batch_tokens"),
        ({"keys": [1, 2]}, "2 keys for 1 prompts"),
        ({"canvases": []}, "0 canvases for 1 prompts"),
        ({"canvases": canvases(8, 0)}, "a canvas has 8 tokens, but length is 16"),
        ({"canvases": [torch.full((16,), VOCAB)]}, "canvas holds id"),
        ({"prompts": [[1, 2]]}, "prompt 0 must be a 1-D tensor"),
        ({"prompts": random_ids(3, 497)}, "497 tokens and a length of 16 pass the limit of 512"),
    ],
)
def test_bad_arguments(checkpoint, options, message):
    arguments = {"prompts": PROMPTS[:1], "length": 16, "steps": 4, "block_length": 8} | options
    with pytest.raises(InputError, match=message):
        ca.sample(checkpoint("llada").load(), **arguments)


def test_a_masked_lm_refuses_a_cache_by_name(checkpoint):
    with pytest.raises(InputError, match="cache='dual' cannot be used with a masked LM"):
        ca.sample(checkpoint("modernbert").load(), PROMPTS, length=8, steps=4, block_length=8, cache="dual")

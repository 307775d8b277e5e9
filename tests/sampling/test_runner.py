"""The path that CUDA graphs replay. On a CPU, a traced step stands in for a captured one."""

import dataclasses
import gc
import inspect
from dataclasses import replace
from itertools import product
from unittest import mock

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import canvasanneal as ca
from canvasanneal import ops
from canvasanneal.models.blocks import Blocks
from canvasanneal.models.config import LoraConfig
from canvasanneal.models.lora import init_adapter
from canvasanneal.ops.backends import use_backend
from canvasanneal.sampling import runner
from canvasanneal.sampling import schedule as scheduling
from canvasanneal.sampling.block_schedule import BlockSchedule
from canvasanneal.sampling.config import SamplingConfig
from canvasanneal.sampling.schedule import Schedule
from canvasanneal.sampling.step import denoise
from tests.kernels.sanitizer import DEVICE, poisoned_memory, sanitized_launches
from tests.models.checkpoints import BLOCK_FAMILIES, FAMILIES, random_ids
from tests.sampling.queued import asynchronous
from tests.sampling.test_sampler import MODES, PROMPTS, canvases


class Tape(TorchDispatchMode):
    """Records ops as a graph does: with their scalars frozen, and their inputs at fixed addresses."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        inputs = tree_map(lambda x: (id(x), x, x.detach()) if torch.is_tensor(x) else x, (args, kwargs or {}))
        result = op(*args, **kwargs or {})
        self.calls.append((op, inputs, result))
        return result

    def replay(self):
        made = {}

        def recorded(x):
            return isinstance(x, tuple) and len(x) == 3 and isinstance(x[0], int) and torch.is_tensor(x[1])

        for op, inputs, result in self.calls:
            args, kwargs = tree_map(
                lambda x: made.get(x[0], x[2]) if recorded(x) else x, inputs, is_leaf=recorded
            )
            made.update(zip(map(id, tree_leaves(result)), tree_leaves(op(*args, **kwargs)), strict=True))


@pytest.fixture
def captures(monkeypatch):
    tapes = []

    def capture(self, step):
        state = [value for value in tree_leaves(vars(self.state)) if torch.is_tensor(value)]
        before = [tensor.clone() for tensor in state]
        with Tape() as tape:
            step()
        for tensor, value in zip(state, before, strict=True):  # capturing runs nothing
            tensor.copy_(value)
        tapes.append(tape)
        return tape.replay

    monkeypatch.setattr(runner, "_can_capture", lambda model: True)
    monkeypatch.setattr(runner.GraphRunner, "_capture", capture)
    return tapes


def pad_up_to(tokens, monkeypatch):
    for module in runner, scheduling:
        monkeypatch.setattr(module, "MOST_PADDED_TOKENS", tokens)


def assert_graphs_equal_eager(model, prompts=PROMPTS, **options):
    starts = canvases(16, 5, 0, 9, 0)[: len(prompts)]
    graphed, eager = (
        ca.sample(
            model,
            prompts,
            length=16,
            steps=8,
            block_length=8,
            temperature=0.8,
            canvases=starts,
            group_size=2,
            cuda_graphs=on,
            **options,
        )
        for on in (True, False)
    )
    assert torch.equal(graphed.tokens, eager.tokens)
    assert torch.equal(graphed.commit_step, eager.commit_step)


@pytest.mark.parametrize("mode", MODES, ids=str)
@pytest.mark.parametrize("family", ["llada-moe", "dream"])
def test_padded_replays_equal_eager_steps(checkpoint, captures, family, mode):
    model = checkpoint(family).load()
    assert_graphs_equal_eager(model, **mode)
    assert_graphs_equal_eager(model, PROMPTS[::-1], seed=2, **mode)
    assert captures
    assert_graphs_equal_eager(model, random_ids(12, 2), seed=1, **mode)  # in the buffers of the larger batch
    assert_graphs_equal_eager(model, random_ids(90), **mode)  # too wide for them


@pytest.mark.parametrize(
    ("family", "mode"),
    [
        *product(
            ["llada2", "llama", "nemotron"],
            [{}, {"threshold": 0.5}, {"stop_early": True, "max_batch_tokens": 70}],
        ),
        ("llada2", {"editing_threshold": 0.2, "max_post_steps": 1}),
    ],
    ids=str,
)
def test_a_block_models_replays_equal_its_eager_steps(checkpoint, captures, family, mode):
    model = checkpoint(family).load()

    def check(prompts):
        graphed, eager = (
            ca.sample(
                model, prompts, length=14, steps=7, temperature=0.8, group_size=2, cuda_graphs=on, **mode
            )
            for on in (True, False)
        )
        assert torch.equal(graphed.tokens, eager.tokens)
        assert torch.equal(graphed.commit_step, eager.commit_step)

    with poisoned_memory():
        check(random_ids(2, 3, 1, 2))
        assert captures
        check(PROMPTS)  # in the same buffers, but for a cache that has to grow


@pytest.mark.parametrize(("family", "cache"), [("llada-moe", "dual"), ("llada2", None)])
def test_steps_that_fill_their_bucket_get_no_filler_between_large_direct_ones(
    checkpoint, captures, monkeypatch, family, cache
):
    """Their reads still need filler, which must find keys that were written."""
    model, ran = checkpoint(family).load(), []
    block = model.block_size or 8
    prompts = random_ids(*[2 * block] * (64 // block))
    settings = {"length": 2 * block, "tokens_per_step": 1, "block_length": block, "cache": cache}
    pad_up_to(64, monkeypatch)
    monkeypatch.setattr(
        runner, "denoise", lambda *arguments: ran.append(len(arguments[2].cells_T)) or denoise(*arguments)
    )
    with poisoned_memory(), asynchronous():
        graphed, eager = (
            ca.sample(model, prompts, temperature=0.8, cuda_graphs=on, **settings) for on in (True, False)
        )
    assert captures and min(ran[:3]) == 64 < max(ran[:3])
    torch.testing.assert_close(dataclasses.asdict(graphed), dataclasses.asdict(eager), atol=1e-4, rtol=0)


def test_causal_replays_equal_eager_steps_while_rows_part(checkpoint, captures):
    model = checkpoint("llama").load()
    with poisoned_memory():
        graphed, eager = (
            ca.sample(
                model, PROMPTS, length=14, temperature=0.4, group_size=9, causal=True, cuda_graphs=on
            ).tokens
            for on in (True, False)
        )
    assert captures and torch.equal(graphed, eager)


@pytest.mark.parametrize("family", ["llada", "sdar"])
def test_draws_are_padded_when_their_reads_need_no_filler(checkpoint, captures, family):
    """64 shared reads fill a bucket, and the 576 draws from them do not."""
    model = checkpoint(family).load()
    block = model.block_size or 8
    prompts = random_ids(*[block] * (64 // block))
    graphed, eager = (
        ca.sample(
            model,
            prompts,
            length=block,
            steps=2,
            block_length=block,
            temperature=0.8,
            group_size=9,
            cuda_graphs=on,
        ).tokens
        for on in (True, False)
    )
    assert torch.equal(graphed, eager)


@pytest.mark.parametrize(
    ("kind", "cache"), [(Schedule, None), (Schedule, "prefix"), (Schedule, "dual"), (BlockSchedule, None)]
)
def test_every_index_of_a_padded_plan_is_in_range(kind, cache):
    """On a GPU, one that is not would end the process."""
    random, width = np.random.default_rng(0), 64
    for _ in range(50):
        block, groups, size, shift = 1 << random.integers(1, 5), *random.integers([1, 1, 0], [40, 10, 2])
        slots, config = np.arange(groups * size), SamplingConfig(32, 32, int(block), cache=cache)
        is_causal = bool(random.integers(2))
        blocks = Blocks(int(block), is_causal or bool(shift), is_causal, is_causal and not shift)
        own = [blocks] if kind is BlockSchedule else []
        config = replace(config, tokens_per_step=int(block) // 2) if own else config
        schedule = kind(len(slots) + random.integers(3), width, config, shift, len(slots) * width, *own)
        start = (block * random.integers(1, 32 // block + 1, groups)).repeat(size)
        first = start + (random.integers(32, size=groups) * random.integers(2)).repeat(size)
        ids = random.integers(2, size=(groups, width)).repeat(size, 0)
        for slot in slots:
            assert schedule.reserve(
                slot, slot // size, ids[slot, : start[slot] + 32], start[slot], first[slot]
            )
        masked = (np.arange(width) >= first[:, None]) & (np.arange(width) < start[:, None] + 32)
        schedule.admit(slots, start, 2, slots, masked, slots - slots % size)
        while schedule.left_S.any():
            plan, _ = schedule.plan(padded=True)
            for indices, limit in (
                (plan.cells_T, len(plan.k_S) * width),
                (plan.store_T, len(plan.k_S) * width),
                (plan.rank_R, len(plan.k_S) * block),
                (np.maximum(plan.base_R, plan.floor_R), len(plan.cells_T)),
                (plan.pick_N, len(plan.rank_R)),
                (plan.slot_N, len(plan.k_S)),
            ):
                assert ((indices >= 0) & (indices < limit)).all()
            schedule.free(schedule.advance(schedule.left_S - plan.k_S))


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_attention_is_given_true_bounds_on_its_lengths(checkpoint, monkeypatch, mode):
    """Only the flash kernels read these. They size their grid by them, and skip whatever lies beyond."""
    attention = ops.attention

    def checked(q, k, v, cu_q, cu_k, max_q, max_k):
        queries, keys = cu_q.diff(), cu_k.diff()
        assert queries.max() <= max_q and keys.max() <= max_k and keys[queries > 0].all()
        return attention(q, k, v, cu_q, cu_k, max_q, max_k)

    monkeypatch.setattr(ops, "attention", checked)
    monkeypatch.setattr(runner, "_can_capture", lambda model: True)
    monkeypatch.setattr(runner.GraphRunner, "_capture", lambda self, step: step)
    model = checkpoint("dream").load()
    assert_graphs_equal_eager(model, **mode)
    model(PROMPTS, [torch.arange(len(ids) // 2) for ids in PROMPTS], torch.zeros(18, dtype=torch.int64))


@pytest.mark.parametrize(("family", "cache"), [("llada-moe", "dual"), ("sdar", None)])
def test_a_model_on_the_triton_kernels_samples_and_learns_as_on_a_cpu(checkpoint, family, cache):
    def run(device):
        model = checkpoint(family).load(device=device).requires_grad_()
        tokens = ca.sample(
            model, PROMPTS[3:], length=2, steps=2, block_length=2, temperature=0.8, group_size=2, cache=cache
        ).tokens
        logprobs = ca.one_step_logprobs(model, PROMPTS[3], tokens)
        return tokens, logprobs, torch.autograd.grad(logprobs.sum(), list(model.parameters()))

    with use_backend("triton"), poisoned_memory(), sanitized_launches():
        got = run(DEVICE)
    torch.testing.assert_close(got, run("cpu"), rtol=1e-3, atol=1e-3, check_device=False)


@pytest.mark.parametrize("most", [0, 8192], ids=["direct", "padded"])
def test_a_rollout_after_a_large_evaluation_pays_for_its_own_rows_alone(checkpoint, monkeypatch, most):
    pad_up_to(most, monkeypatch)
    monkeypatch.setattr(runner, "_can_capture", lambda model: True)
    monkeypatch.setattr(runner.GraphRunner, "_capture", lambda self, step: step)
    model, attention, grids = checkpoint("llada").load(), ops.attention, []

    def watched(q, k, v, cu_q, cu_k, max_q, max_k):
        grids.append((len(cu_q), max_q))
        return attention(q, k, v, cu_q, cu_k, max_q, max_k)

    def rollout():
        grids.clear()
        return ca.sample(
            model, PROMPTS, length=8, steps=2, block_length=8, temperature=0.8, group_size=2
        ).tokens.tolist(), list(grids)

    monkeypatch.setattr(ops, "attention", watched)
    fresh = rollout()
    ca.sample(model, random_ids(*[40] * 100), length=8, steps=1, block_length=8)
    assert rollout() == fresh


def test_a_long_filler_is_cut_into_sequences_no_longer_than_the_rows(monkeypatch):
    rows, width, config = 300, 120, SamplingConfig(length=32, steps=16)
    monkeypatch.setattr(scheduling, "MOST_PADDED_TOKENS", 65536)
    schedule, slots = Schedule(rows, width, config, shift=0, budget=rows * width), np.arange(rows)
    assert all(schedule.reserve(slot, slot, np.arange(width), width - 32, width - 32) for slot in slots)
    schedule.admit(
        slots, np.full(rows, width - 32), 16, slots, np.tile(np.arange(width) >= width - 32, (rows, 1)), slots
    )
    plan, longest = schedule.plan(padded=True)
    tokens, reads = np.diff(plan.token_bounds), np.diff(plan.read_bounds)
    assert tokens[:rows].tolist() == [width] * rows and tokens[rows:].sum() > 2 * longest.tokens
    assert (tokens.sum(), reads.sum()) == (len(plan.cells_T), len(plan.rank_R))
    assert tokens.max() <= longest.tokens == 128 and reads.max() <= longest.reads and tokens[reads > 0].all()


def test_graphs_follow_each_calls_truncation_and_remasking(checkpoint, captures):
    model = checkpoint("llada").load()
    for options in {}, {"top_p": 0.5}, {"top_k": 2}, {"remasking": "entropy"}:
        assert_graphs_equal_eager(model, **options)


def test_graphs_survive_an_update_and_are_dropped_when_weights_move(checkpoint, captures):
    model = checkpoint("llada").load()
    assert_graphs_equal_eager(model)
    assert_graphs_equal_eager(model)
    count = len(captures)
    model.lm_head.weight.neg_()
    assert_graphs_equal_eager(model)
    assert len(captures) == count
    model.lm_head.weight.data = model.lm_head.weight.flip(0)
    assert_graphs_equal_eager(model)
    assert len(captures) > count


def test_buffers_made_in_inference_mode_serve_a_later_rollout_outside_it(checkpoint, captures):
    model = checkpoint("llada").load()
    with torch.inference_mode():
        ca.sample(
            model,
            PROMPTS,
            length=16,
            steps=8,
            block_length=8,
            temperature=0.8,
            canvases=canvases(16, 5, 0, 9, 0),
            group_size=2,
            cache="dual",
        )
    assert_graphs_equal_eager(model, cache="dual")


@pytest.mark.parametrize(
    ("family", "mode"),
    [
        *product(FAMILIES, [{}, {"cache": "dual", "threshold": 0.5}]),
        *product(BLOCK_FAMILIES, [{}, {"threshold": 0.5}]),
        ("nemotron", {}),
        ("llada2", {"editing_threshold": 0.2}),
    ],
    ids=str,
)
def test_a_step_never_reads_a_tensors_values(checkpoint, monkeypatch, family, mode):
    """Fake tensors have no values, so any host sync raises."""
    model, steps = checkpoint(family).load(), []
    init_adapter(model, LoraConfig(2, 2.0, "all" if mode else "attention"), seed=0)
    monkeypatch.setattr(runner, "denoise", lambda *arguments: steps.append(arguments) or denoise(*arguments))
    ca.sample(model, PROMPTS, length=8, steps=2, block_length=8, temperature=0.8, group_size=2, **mode)
    _, state, plan, longest = steps[1]
    with FakeTensorMode(allow_non_fake_inputs=True) as fake:
        tensors = {
            name: fake.from_tensor(value) for name, value in vars(state).items() if torch.is_tensor(value)
        }
        arguments = dataclasses.replace(state, **tensors), tree_map(fake.from_tensor, plan), longest
        denoise(model, *arguments)
        model.norm.register_forward_hook(lambda _, inputs, output: output[0].sum().item() and None)
        with pytest.raises(DataDependentOutputException):
            denoise(model, *arguments)


@pytest.mark.parametrize("free_gib", [1, 40])
def test_a_capture_frees_no_graph_and_waits_only_if_memory_is_short(free_gib):
    cuda = mock.MagicMock(mem_get_info=lambda: (free_gib << 30, 80 << 30))

    class Garbage:
        def __del__(self):
            cuda.freed()

    def step():
        cycle = [Garbage()]
        cycle.append(cycle)
        del cycle
        cuda.step([[] for _ in range(10 * gc.get_threshold()[0])])  # enough to start the collector

    with mock.patch.object(torch, "cuda", cuda):
        runner.GraphRunner(mock.Mock())._capture(step)
    expected = ["CUDAGraph", "device", "device().__enter__", "current_blas_handle"]
    expected += ["empty_cache"] * (free_gib == 1) + ["Stream", "stream", "stream().__enter__"]
    expected += ["CUDAGraph().capture_begin", "step", "CUDAGraph().capture_end", "stream().__exit__"]
    assert [name for name, *_ in cuda.mock_calls][: len(expected)] == expected
    _, arguments, options = cuda.CUDAGraph().mock_calls[0]
    inspect.signature(torch.cuda.CUDAGraph.capture_begin).bind(None, *arguments, **options)
    assert gc.isenabled()


def test_the_runner_is_named(checkpoint, monkeypatch):
    model, config = checkpoint("llada").load(), SamplingConfig()
    assert runner.runner_name(model, config) == "eager"
    monkeypatch.setattr(runner, "_can_capture", lambda model: True)
    assert runner.runner_name(model, config) == "cuda graphs"
    assert runner.runner_name(model, SamplingConfig(cuda_graphs=False)) == "eager"
    assert runner.runner_name(checkpoint("modernbert").load(), config) == "eager"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    ("family", "mode"), [*product(FAMILIES, MODES), *product(BLOCK_FAMILIES, [{}])], ids=str
)
def test_real_graphs_equal_the_same_padded_steps(checkpoint, monkeypatch, family, mode):
    model = checkpoint(family).load(device="cuda", dtype=torch.bfloat16)
    assert runner.runner_name(model, SamplingConfig()) == "cuda graphs"

    def run():
        return ca.sample(
            model, PROMPTS, length=16, steps=8, block_length=8, temperature=0.8, group_size=2, **mode
        ).tokens

    run()
    model.lm_head.weight.neg_()
    replayed = run()
    runner.release_graphs(model)
    monkeypatch.setattr(runner.GraphRunner, "_capture", lambda self, step: step)
    assert torch.equal(replayed, run())

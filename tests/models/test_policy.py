import copy

import pytest
import torch
from torch.testing import assert_close

import canvasanneal as ca
from canvasanneal.errors import InputError
from canvasanneal.models.config import LoraConfig, SmallModelConfig
from canvasanneal.models.layout import places
from canvasanneal.models.lora import init_adapter, lora_parameters
from canvasanneal.models.small import build_small_model
from tests.models.checkpoints import (
    BLOCK_FAMILIES,
    FAMILIES,
    VOCAB,
    published_tensors,
    random_ids,
    reference_logits,
    write_checkpoint,
)

# BERT nests its head, RoBERTa offsets its positions, ESM adds a bias after its last linear layer, and
# ConvBERT's convolutions see padding.
MASKED_LMS = ("modernbert", "bert", "roberta", "esm", "convbert")
SEQUENCES = random_ids(19, 1, 69, 7)
POSITIONS = [torch.tensor([0, 1, 18, 5]), torch.tensor([0]), torch.arange(40, 69), torch.arange(0)]
TARGETS = torch.stack(random_ids(34, 34, 34, seed=1), 1).index_fill(0, torch.tensor([2]), -100)


@pytest.mark.parametrize("family", FAMILIES + BLOCK_FAMILIES + MASKED_LMS)
def test_logits_equal_transformers(checkpoint, family):
    model = checkpoint(family).load().train()  # the masked LMs have dropout in their configs
    for ids in SEQUENCES:
        assert_close(model.logits(ids), checkpoint(family).logits(ids), atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", FAMILIES + BLOCK_FAMILIES + MASKED_LMS)
def test_packed_logprobs_and_gradients_equal_transformers_on_each_sequence_alone(checkpoint, family):
    model, reference = checkpoint(family).load().requires_grad_(), checkpoint(family).reference
    rows = [checkpoint(family).logits(ids)[wanted] for ids, wanted in zip(SEQUENCES, POSITIONS, strict=True)]
    expected = torch.cat(rows).log_softmax(1).gather(1, TARGETS.clamp(min=0)) * (TARGETS >= 0)
    logprobs = model(SEQUENCES, POSITIONS, TARGETS)
    assert_close(logprobs, expected, atol=1e-4, rtol=0)
    assert_close(model(SEQUENCES, POSITIONS, TARGETS[:, 1]), expected[:, 1], atol=1e-4, rtol=0)

    upstream = torch.randn(TARGETS.shape, generator=torch.Generator().manual_seed(0))
    logprobs.backward(upstream)
    names, weights = zip(*reference.named_parameters(), strict=True)
    gradients = torch.autograd.grad(expected, weights, upstream, materialize_grads=True)
    wanted = published_tensors(family, zip(names, gradients, strict=True))
    unused = {name for name, weight in model.named_parameters() if weight.grad is None}
    assert all("contact_head" in name for name in unused)  # ESM's second head
    got = places(model, {name: w.grad for name, w in model.named_parameters() if name not in unused})
    assert {name for name in got if not name.endswith("expert_bias")} == wanted.keys()
    for name, gradient in wanted.items():
        if "contact_head" not in name:
            assert_close(
                got[name].weight, gradient, atol=1e-4 * max(1, gradient.abs().max()), rtol=0, msg=name
            )


@pytest.mark.parametrize("family", FAMILIES + BLOCK_FAMILIES)
def test_tied_head(tmp_path, family):
    reference, ids = write_checkpoint(tmp_path, family, tied=True), SEQUENCES[0]
    assert_close(
        ca.load_model(tmp_path).logits(ids), reference_logits(reference, family, ids), atol=1e-4, rtol=0
    )


def test_a_masked_lm_ignores_its_padding_and_runs_its_head_only_where_asked(checkpoint):
    model, rows = checkpoint("modernbert").load(), []
    model.model.head.register_forward_hook(lambda _, inputs, output: rows.append(output.shape[:-1].numel()))
    before = model(SEQUENCES, POSITIONS, TARGETS)
    model.pad_id = 17
    assert_close(model(SEQUENCES, POSITIONS, TARGETS), before, atol=1e-6, rtol=0)
    assert rows == [len(TARGETS)] * 2
    assert model.fused_head


@pytest.mark.parametrize("family", ["llada-moe", "dream", "modernbert"])
@pytest.mark.parametrize("targets", ["attention", "all", None])
def test_activation_checkpointing_saves_less_and_keeps_gradients(checkpoint, family, targets):
    model = checkpoint(family).load().requires_grad_()
    if targets:
        init_adapter(model, LoraConfig(4, 8.0, targets), seed=0)
        for factor in lora_parameters(model).values():
            factor.data.add_(0.05)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}

    def run(recompute):
        model.checkpoint_activations, saved = recompute, {}

        def keep(tensor):
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            loss = model(SEQUENCES, POSITIONS, TARGETS).sum()
        return torch.autograd.grad(loss, trained), sum(n for at, n in saved.items() if at not in weights)

    (plain, plain_bytes), (recomputed, recomputed_bytes) = run(False), run(True)
    assert_close(recomputed, plain, atol=0, rtol=0)
    assert recomputed_bytes < 0.6 * plain_bytes


@pytest.mark.parametrize("family", ["llada-moe", "modernbert"])
def test_a_copy_can_share_the_weights(checkpoint, family):
    model, ids = checkpoint(family).load(), SEQUENCES[0]
    shared = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    assert all(a is b for a, b in zip(model.parameters(), shared.parameters(), strict=True))
    assert torch.equal(shared.logits(ids), model.logits(ids))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_casting_equals_loading_in_that_precision(checkpoint, dtype):
    [ids] = random_ids(300)
    loaded, cast = checkpoint("llada").load(dtype=dtype), checkpoint("llada").load().to(dtype)
    assert torch.equal(loaded.logits(ids), cast.logits(ids))
    exact = checkpoint("llada").logits(ids)
    assert (loaded.logits(ids) - exact).norm() < 8 * torch.finfo(dtype).eps * exact.norm()


@pytest.mark.parametrize(
    ("family", "ids", "message"),
    [
        ("llada", torch.tensor([1, VOCAB]), f"id {VOCAB}, outside the vocabulary"),
        ("llada", torch.tensor([-1]), "id -1"),
        ("llada", torch.ones(3), "1-D tensor of integer"),
        ("llada", torch.ones(2, 3, dtype=torch.int64), "1-D tensor of integer"),
        ("llada", torch.ones(0, dtype=torch.int64), "0 tokens"),
        ("llada", torch.ones(513, dtype=torch.int64), "513 tokens: this model takes 1 to 512"),
        ("roberta", torch.ones(253, dtype=torch.int64), "1 to 252"),  # 512 less its padding index and one
    ],
)
def test_bad_ids_are_refused(checkpoint, family, ids, message):
    with pytest.raises(InputError, match=message):
        checkpoint(family).load().logits(ids)


def test_a_position_must_lie_in_its_own_sequence(checkpoint):
    with pytest.raises(InputError, match="outside its sequence"):
        checkpoint("llada").load()(
            random_ids(3, 9), [torch.tensor([3]), torch.tensor([0])], torch.tensor([1, 1])
        )


def test_the_small_model_follows_its_seed_alone():
    state = torch.get_rng_state()
    first, again, other = (
        build_small_model(SmallModelConfig(), seed).logits(SEQUENCES[0]) for seed in (0, 0, 1)
    )
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), state)

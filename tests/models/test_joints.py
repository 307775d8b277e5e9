"""Projections that share a parameter start, train and are stored as they would be apart."""

import torch

from canvasanneal.models.config import LoraConfig
from canvasanneal.models.joints import StoredTensors, stored_factors, stored_views
from canvasanneal.models.lora import attach, init_adapter, lora_parameters
from tests.models.checkpoints import random_ids


def test_stored_tensors_are_views_with_the_names_and_order_of_separate_modules(checkpoint):
    source = checkpoint("dream")  # it has biases, and fewer key heads than query heads
    model = source.load()
    views = {model.published_name(name): view for name, view in stored_views(model).items()}
    theirs = dict(source.reference.named_parameters())
    assert views.keys() == theirs.keys() and all(torch.equal(views[name], theirs[name]) for name in theirs)
    assert [name for name in views if "_proj" in name] == [name for name in theirs if "_proj" in name]
    held = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    assert {view.untyped_storage().data_ptr() for view in views.values()} == held


def test_a_seed_draws_each_projections_factor_in_turn(checkpoint):
    model = checkpoint("llada-moe").load()
    init_adapter(model, LoraConfig(3, 5.0, "all"), seed=7)
    factors, generator = stored_factors(model), torch.Generator().manual_seed(7)
    attention = [f"self_attn.{name}_proj.lora" for name in "qkvo"]
    for name in attention + [f"mlp.experts.lora.{name}_proj" for name in ("gate", "up", "down")]:
        a = factors[f"layers.0.{name}.a"]
        bound = a.shape[-1] ** -0.5
        assert a.shape[-2] == 3
        assert torch.equal(a, torch.empty(a.shape).uniform_(-bound, bound, generator=generator))


def test_a_part_without_an_adapter_never_gains_one(checkpoint):
    model, [ids] = checkpoint("llada-moe").load(), random_ids(9)
    attach(model, 2, 3.0, lambda name, _: name.endswith(("v_proj", "up_proj")))
    generator, factors = torch.Generator().manual_seed(0), stored_factors(model)
    assert all("v_proj" in name or "up_proj" in name for name in factors)
    for factor in factors.values():
        factor.copy_(torch.randn(factor.shape, generator=generator) / 10)
    before, parameters = {name: factor.clone() for name, factor in factors.items()}, lora_parameters(model)
    optimizer = torch.optim.AdamW(parameters.values(), lr=0.1, weight_decay=0)
    for _ in range(2):
        model.logits(ids).square().mean().backward()
        optimizer.step()
    assert not any(torch.equal(factor, before[name]) for name, factor in factors.items())
    restored = StoredTensors(model).joined(factors)
    assert restored.keys() == parameters.keys()
    assert all(torch.equal(restored[name], parameters[name]) for name in parameters)

import copy
import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

import canvasanneal as ca
from canvasanneal.errors import InputError
from canvasanneal.models import shards
from canvasanneal.models.config import LoraConfig, SmallModelConfig
from canvasanneal.models.loading import load_skeleton
from canvasanneal.models.lora import init_adapter, lora_parameters
from canvasanneal.models.peft_format import CONFIG, VERSION_KEY, WEIGHTS, write_adapter
from canvasanneal.models.saving import save_adapter, save_model, write_model
from canvasanneal.models.small import build_small_model
from tests.models.checkpoints import (
    BLOCK_FAMILIES,
    FAMILIES,
    edit_json,
    published_name,
    random_ids,
    reference_logits,
    write_checkpoint,
)

[IDS] = random_ids(23)
MODELS = (*FAMILIES, *BLOCK_FAMILIES, "modernbert")


def adapted(model, targets="all"):
    init_adapter(model, LoraConfig(3, 5.0, targets), seed=0)
    generator = torch.Generator().manual_seed(0)
    for factor in lora_parameters(model).values():
        factor.data.normal_(std=0.1, generator=generator)
    return model


class ExpertList(nn.ModuleList):
    """Experts as the published model has them: three linear layers each."""

    def __init__(self, stacked):
        super().__init__()
        for gate_up, down in zip(stacked.gate_up_proj.detach(), stacked.down_proj.detach(), strict=True):
            self.append(nn.ModuleDict())
            for name, weight in zip(
                ("gate_proj", "up_proj", "down_proj"), (*gate_up.chunk(2), down), strict=True
            ):
                self[-1][name] = nn.Linear(*reversed(weight.shape), bias=False)
                self[-1][name].weight = nn.Parameter(weight.clone())

    def forward(self, x, chosen, weights):
        every = torch.stack([e.down_proj(nn.functional.silu(e.gate_proj(x)) * e.up_proj(x)) for e in self], 1)
        return (every.take_along_dim(chosen[..., None], 1) * weights[..., None]).sum(1)


def fuse_projections(attention):
    """Q, K and V as LLaDA2 has them: parts of one linear layer's output."""
    names = "q_proj", "k_proj", "v_proj"
    weights = [getattr(attention, name).weight.detach() for name in names]
    sizes = [len(weight) for weight in weights]
    attention.query_key_value = nn.Linear(weights[0].shape[1], sum(sizes), bias=False)
    attention.query_key_value.weight = nn.Parameter(torch.cat(weights))
    for index, name in enumerate(names):
        delattr(attention, name)
        setattr(attention, name, lambda x, index=index: attention.query_key_value(x).split(sizes, -1)[index])


def route_by_a_linear_layer(mlp):
    """As LLaDA-MoE's own code does, which is why PEFT's all-linear adapts its routers."""
    weight, top_k = mlp.gate.weight, mlp.gate.top_k
    mlp.gate = nn.Linear(*reversed(weight.shape), bias=False)
    mlp.gate.weight = weight

    def forward(x):
        weights, chosen = mlp.gate(x[0]).softmax(-1).topk(top_k)
        return mlp.experts(x[0], chosen, weights)[None]

    mlp.forward = forward


class Published(nn.Module):
    """The transformers model's own layers, arranged under the published model's module names."""

    def __init__(self, family, reference):
        super().__init__()
        model = copy.deepcopy(reference)
        for layer in () if family == "modernbert" else model.model.layers:
            if hasattr(layer.mlp, "experts"):
                layer.mlp.experts = ExpertList(layer.mlp.experts)
            if family == "llada-moe":
                route_by_a_linear_layer(layer.mlp)
            if family == "llada2":
                fuse_projections(layer.self_attn)
        self.__dict__.update(family=family, runner=model, names={})
        for name, module in model.named_modules():
            if isinstance(module, nn.Linear):
                self.names[name], parent = published_name(family, name), self
                *path, leaf = self.names[name].split(".")
                for part in path:
                    if not hasattr(parent, part):
                        parent.add_module(part, nn.Module())
                    parent = getattr(parent, part)
                parent.add_module(leaf, module)

    def forward(self, ids):
        for name, published in self.names.items():  # PEFT has replaced some of them
            self.runner.set_submodule(name, self.get_submodule(published))
        return reference_logits(self.runner, self.family, ids)


@pytest.mark.parametrize("family", MODELS)
def test_a_new_adapter_changes_nothing_and_is_all_that_trains(checkpoint, family):
    model, skeleton = checkpoint(family).load(), load_skeleton(checkpoint(family).folder)
    before = model.logits(IDS)
    for policy in (model, skeleton):
        init_adapter(policy, LoraConfig(3, 5.0, "all"), seed=0)
    assert_close(model.logits(IDS), before, atol=1e-4, rtol=0)
    assert {n for n, p in model.named_parameters() if p.requires_grad} == lora_parameters(skeleton).keys()
    model([IDS[:1]], [torch.tensor([0])], IDS[:1]).sum().backward()  # most experts get no token
    assert all(factor.grad is not None for factor in lora_parameters(model).values())
    with pytest.raises(InputError, match="already has an adapter"):
        init_adapter(model, LoraConfig(), seed=0)


@pytest.mark.parametrize("family", MODELS)
@pytest.mark.parametrize("targets", ["attention", "all"])
def test_live_reloaded_merged_and_peft_agree(checkpoint, tmp_path, family, targets):
    source = checkpoint(family)
    model = adapted(source.load(), targets)
    live = model.logits(IDS)
    assert (live - source.logits(IDS)).abs().max() > 0.1
    save_adapter(model, tmp_path / "adapter")
    save_model(model, tmp_path / "merged")
    assert torch.equal(source.load(adapter=tmp_path / "adapter").logits(IDS), live)
    assert_close(ca.load_model(tmp_path / "merged").logits(IDS), live, atol=1e-4, rtol=0)
    assert shards.read_headers(tmp_path / "merged").keys() == shards.read_headers(source.folder).keys()

    theirs = peft.PeftModel.from_pretrained(
        Published(family, source.reference), tmp_path / "adapter", is_trainable=True
    )
    stored = load_file(tmp_path / "adapter" / WEIGHTS)
    assert peft.get_peft_model_state_dict(theirs, save_embedding_layers=False).keys() == stored.keys()
    expected = theirs(IDS)
    assert_close(live, expected, atol=1e-4, rtol=0)

    live.square().mean().backward()
    expected.square().mean().backward()
    write_adapter(model, tmp_path / "gradients", {n: p.grad for n, p in lora_parameters(model).items()})
    for name, gradient in load_file(tmp_path / "gradients" / WEIGHTS).items():
        wanted = theirs.get_parameter(name.replace(".weight", ".default.weight")).grad
        assert_close(gradient, wanted, atol=1e-4, rtol=1e-4, msg=name)


@pytest.mark.parametrize(
    ("family", "targets"),
    [("llada-moe", "attention"), ("dream", "all"), ("sdar", "all"), ("modernbert", "all")],
)
def test_peft_opens_an_adapter_on_the_transformers_class(checkpoint, tmp_path, family, targets):
    model = adapted(checkpoint(family).load(), targets)
    save_adapter(model, tmp_path)
    theirs = peft.PeftModel.from_pretrained(copy.deepcopy(checkpoint(family).reference), tmp_path)
    assert_close(reference_logits(theirs, family, IDS), model.logits(IDS), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llada", {"target_modules": ["q_proj", "k_proj", "v_proj", "up_proj", "gate_proj"]}),
        ("llada-moe", {"target_modules": ["v_proj", "up_proj"], "use_rslora": True}),
        ("llada2", {"target_modules": ["query_key_value", "down_proj"]}),
        ("dream", {"target_modules": r".*\.(q|down)_proj"}),
        ("dream", {"target_modules": ["o_proj"], "layers_to_transform": [1]}),
    ],
)
def test_an_adapter_made_by_peft_loads(checkpoint, tmp_path, family, options):
    config = peft.LoraConfig(r=2, lora_alpha=3, init_lora_weights=False, **options)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        theirs = peft.get_peft_model(Published(family, checkpoint(family).reference), config)
    theirs.save_pretrained(tmp_path, save_embedding_layers=False)
    assert_close(checkpoint(family).load(adapter=tmp_path).logits(IDS), theirs(IDS), atol=1e-4, rtol=0)


def test_an_all_linear_adapter_with_routers_loads_saves_and_merges(checkpoint, tmp_path):
    source = checkpoint("llada-moe")
    base = Published("llada-moe", source.reference)
    targets = [name for name in base.names.values() if name != "lm_head"]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        theirs = peft.get_peft_model(
            base, peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
        )
    theirs.save_pretrained(tmp_path, save_embedding_layers=False)
    assert any(".mlp.gate.lora_A" in name for name in load_file(tmp_path / WEIGHTS))
    model = source.load(adapter=tmp_path)
    save_adapter(model, tmp_path / "again")
    save_model(model, tmp_path / "merged")
    edit_json(tmp_path / CONFIG, target_modules="all-linear")
    others = [source.load(adapter=folder) for folder in (tmp_path, tmp_path / "again")]
    for policy in (model, *others, ca.load_model(tmp_path / "merged")):
        assert_close(policy.logits(IDS), theirs(IDS), atol=1e-3, rtol=0)
    assert not any(".gate." in name for name in lora_parameters(adapted(source.load(), "all")))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda tensors, config, metadata: tensors.popitem(), "lora_..weight is missing"),
        (lambda tensors, config, metadata: tensors.update(extra=torch.ones(1)), "extra has no place"),
        (lambda tensors, config, metadata: config.update(r=4), "has shape"),
        (lambda tensors, config, metadata: config.update(use_dora=True), "use_dora"),
        (lambda tensors, config, metadata: config.update(init_lora_weights="pissa"), "pissa"),
        (lambda tensors, config, metadata: config.update(target_modules=["query"]), "match none"),
        (lambda tensors, config, metadata: metadata.update({VERSION_KEY: "2"}), "format 2: upgrade"),
    ],
)
def test_a_wrong_adapter_is_refused(checkpoint, tmp_path, spoil, message):
    source = checkpoint("llada-moe")
    save_adapter(adapted(source.load()), tmp_path)
    tensors, config, metadata = {n: t.clone() for n, t in load_file(tmp_path / WEIGHTS).items()}, {}, {}
    spoil(tensors, config, metadata)
    save_file(tensors, tmp_path / WEIGHTS, metadata)
    edit_json(tmp_path / CONFIG, **config)
    for load in (ca.load_model, load_skeleton):
        with pytest.raises(InputError, match=message):
            load(source.folder, adapter=tmp_path)


def test_an_adapter_on_an_unconverted_base_reloads_and_merges(checkpoint, tmp_path):
    model = adapted(checkpoint("qwen2").load())
    save_adapter(model, tmp_path / "adapter")
    save_model(model, tmp_path / "merged")
    assert torch.equal(checkpoint("qwen2").load(adapter=tmp_path / "adapter").logits(IDS), model.logits(IDS))
    assert_close(ca.load_model(tmp_path / "merged").logits(IDS), model.logits(IDS), atol=1e-4, rtol=0)


def test_masters_are_saved_in_place_of_rounded_weights(checkpoint, tmp_path):
    exact = adapted(checkpoint("llada-moe").load())
    rounded = copy.deepcopy(exact).bfloat16()
    write_adapter(rounded, tmp_path / "adapter", lora_parameters(exact))
    assert torch.equal(
        checkpoint("llada-moe").load(adapter=tmp_path / "adapter").logits(IDS), exact.logits(IDS)
    )
    write_model(rounded, tmp_path / "model", dict(exact.named_parameters()), torch.float32)
    assert_close(ca.load_model(tmp_path / "model").logits(IDS), exact.logits(IDS), atol=1e-4, rtol=0)
    with pytest.raises(InputError, match=r"module\.norm\.weight"):
        write_model(rounded, tmp_path / "model", {"module.norm.weight": torch.ones(64)})


@pytest.mark.parametrize("family", MODELS)
def test_a_saved_model_keeps_its_files_and_precision(tmp_path, monkeypatch, family):
    source, saved = tmp_path / "source", tmp_path / "saved"
    write_checkpoint(source, family, tokenizer=True)
    model = ca.load_model(source)
    save_model(model.bfloat16(), saved)
    for name, entry in shards.read_headers(saved).items():
        assert entry.dtype == ("F32" if name.endswith("expert_bias") else "BF16")
    monkeypatch.setattr(shards, "SHARD_BYTES", 100_000)
    save_model(ca.load_model(source), saved, overwrite=True)  # the single file must not be left behind
    assert not (saved / shards.SINGLE).exists()
    assert torch.equal(ca.load_model(saved).logits(IDS), ca.load_model(source).logits(IDS))
    assert json.loads((saved / "config.json").read_text()) == json.loads((source / "config.json").read_text())
    for file in source.iterdir():
        assert (
            file.name in ("config.json", shards.SINGLE)
            or file.read_bytes() == (saved / file.name).read_bytes()
        )
    if family == "modernbert":
        theirs = transformers.AutoModelForMaskedLM.from_pretrained(saved)
        assert_close(
            reference_logits(theirs, family, IDS), ca.load_model(source).logits(IDS), atol=1e-4, rtol=0
        )


def test_the_small_model_reloads(tmp_path):
    model, messages = build_small_model(SmallModelConfig(), 0, ["<a>"]), [{"role": "user", "content": "<a>é"}]
    save_model(model, tmp_path)
    again = ca.load_model(tmp_path)
    assert torch.equal(again.logits(IDS), model.logits(IDS))
    assert torch.equal(again.tokenizer.encode_prompt(messages), model.tokenizer.encode_prompt(messages))
    assert (again.mask_id, again.stop_ids) == (model.mask_id, model.stop_ids)
    with pytest.raises(InputError, match="no adapter"):
        save_adapter(model, tmp_path)

"""What SDAR and LLaDA2 add to a checkpoint: a block size, a router's bias, and options to refuse."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import canvasanneal as ca
from canvasanneal.errors import InputError
from canvasanneal.models import shards
from canvasanneal.models.loading import load_skeleton
from canvasanneal.models.saving import save_model
from canvasanneal.training.engines.base import twin
from tests.models.checkpoints import (
    BLOCK_FAMILIES,
    END_OF_TURN,
    EOS,
    MASK,
    edit_json,
    expert_biases,
    published_tensors,
    random_ids,
    reference_logits,
    write_checkpoint,
)

[IDS] = random_ids(37)


@pytest.mark.parametrize(("family", "default"), [("sdar", 4), ("sdar-moe", 4), ("llada2", 32)])
def test_the_block_is_the_arguments_else_the_configs_else_the_familys(tmp_path, family, default):
    reference = write_checkpoint(tmp_path, family)
    for stated, given, size in ((None, None, default), (8, None, 8), (8, 5, 5)):
        edit_json(tmp_path / "config.json", block_size=stated)
        model = ca.load_model(tmp_path, block_size=given, convert=True)
        assert (model.block_size, model.shift, model.origin.converted) == (size, 0, False)
        assert_close(model.logits(IDS), reference_logits(reference, family, IDS, size), atol=1e-4, rtol=0)
    assert model.max_length == 510
    save_model(model, tmp_path / "saved")
    assert ca.load_model(tmp_path / "saved").block_size == 5


@pytest.mark.parametrize("family", BLOCK_FAMILIES)
def test_tokens_that_the_config_lacks_come_from_the_tokenizer(tmp_path, family):
    write_checkpoint(tmp_path, family, tokenizer=True)
    edit_json(tmp_path / "config.json", mask_token_id=None, eos_token_id=None)
    model = load_skeleton(tmp_path)
    assert (model.mask_id, model.stop_ids) == (MASK, (EOS, END_OF_TURN))


def test_the_routers_bias_is_never_rounded_or_trained(checkpoint, tmp_path):
    source = checkpoint("llada2")
    exact = published_tensors("llada2", expert_biases(source.reference).items())
    assert len(exact) == 2
    model = twin(source.load(dtype=torch.bfloat16).requires_grad_(), {}).half()
    model([IDS], [torch.arange(len(IDS))], IDS).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=1.0).step()
    save_model(model, tmp_path)
    saved = load_file(tmp_path / shards.SINGLE)
    assert {name for name, tensor in saved.items() if tensor.dtype != torch.float16} == exact.keys()
    assert all(torch.equal(saved[name], bias) for name, bias in exact.items())


def test_the_routers_logits_are_not_rounded(checkpoint):
    router = checkpoint("llada2").load(dtype=torch.bfloat16).layers[1].mlp.gate
    x = torch.randn(50, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    weights, experts = router(x)
    scores = (x.double() @ router.weight.double().T).sigmoid().gather(1, experts)
    assert_close(weights, (2.5 * scores / scores.sum(1, keepdim=True)).float())


@pytest.mark.parametrize("family", ["llada-moe", "llada", "dream", *BLOCK_FAMILIES])
def test_rope_is_also_read_as_transformers_5_writes_it(checkpoint, tmp_path, family):
    folder = shutil.copytree(checkpoint(family).folder, tmp_path / family)
    config = json.loads((folder / "config.json").read_text())
    moved = {key: config.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in config}
    (folder / "config.json").write_text(
        json.dumps(config | {"rope_parameters": moved | {"rope_type": "default"}})
    )
    assert torch.equal(ca.load_model(folder).logits(IDS), checkpoint(family).load().logits(IDS))


@pytest.mark.parametrize(
    ("family", "size", "message"),
    [
        ("dream", 4, "is bidirectional"),
        ("modernbert", 4, "is bidirectional"),
        ("sdar", 0, "block_size is 0"),
        ("sdar", 4.0, "block_size is 4.0"),
        ("sdar", True, "block_size is True"),
        ("llada2", 513, "block_size is 513: this model takes at most 512"),
        ("llama", 513, "block_size is 513"),
    ],
)
def test_a_block_that_the_model_cannot_use_is_refused_by_its_config_alone(
    checkpoint, tmp_path, family, size, message
):
    shutil.copy(checkpoint(family).folder / "config.json", tmp_path)
    with pytest.raises(InputError, match=message):
        ca.load_model(tmp_path, block_size=size, convert=True)


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("sdar", {"block_size": 0}, "block_size is 0"),
        ("sdar", {"attention_bias": True}, "attention_bias"),
        ("sdar", {"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ("sdar", {"rope_scaling": {"rope_type": "llama3"}}, "only default or yarn RoPE"),
        ("sdar", {"rope_scaling": {"factor": 2}}, "only default or yarn RoPE"),
        ("sdar", {"rope_scaling": "yarn"}, "only default or yarn RoPE"),
        ("sdar", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("sdar-moe", {"use_sliding_window": True}, "use_sliding_window"),
        ("sdar-moe", {"mlp_only_layers": 1}, "mlp_only_layers"),
        ("llada2", {"score_function": "softmax"}, "score_function"),
        ("llada2", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("llada2", {"norm_head": True}, "norm_head"),
        ("llada2", {"use_qkv_bias": True}, "use_qkv_bias"),
        ("llada2", {"rotary_dim": 24}, "rotary_dim is 24"),
        ("llada2", {"partial_rotary_factor": 0.3}, "not 7 of 24"),
        ("llada2", {"first_k_dense_replace": -1}, "first_k_dense_replace is -1"),
        ("llada2", {"n_group": 5}, "12 experts do not make 5 equal groups"),
        ("llada2", {"topk_group": 4}, "cannot keep 4 of 3"),
        ("llada2", {"num_experts_per_tok": 9}, "cannot pick 9 of the 8"),
        ("nemotron", {"dlm_paradigm": "autoregressive"}, "dlm_paradigm"),
        ("nemotron", {"sliding_window": 4096}, "sliding_window"),
        ("nemotron", {"rope_parameters": "yarn"}, "only default or yarn RoPE"),
        ("nemotron", {"ar_loss_weight": -1}, "ar_loss_weight is -1"),
        ("nemotron", {"architectures": ["NemotronLabsDiffusionVLMModel"]}, "unknown model family"),
        ("llama", {"mlp_bias": True}, "mlp_bias"),
        ("llama", {"attention_bias": True}, "attention_bias"),
        ("llama", {"rope_parameters": {"rope_type": "linear"}}, "only default or llama3 or yarn RoPE"),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4}}, "factor is None"),
        ("llama", {"rope_parameters": {"rope_type": "llama3"}}, "low_freq_factor"),
        ("llama", {"canvasanneal_block_version": 2}, "canvasanneal_block_version is 2: upgrade"),
        ("qwen2", {"use_sliding_window": True}, "use_sliding_window"),
        ("qwen3", {"layer_types": ["full_attention", "sliding_attention"]}, "sliding windows"),
    ],
)
def test_an_option_that_is_not_implemented_is_refused_by_the_config_alone(
    checkpoint, tmp_path, family, change, message
):
    shutil.copy(checkpoint(family).folder / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", **change)
    with pytest.raises(InputError, match=message) as caught:
        ca.load_model(tmp_path, convert=True)
    assert "\n" not in str(caught.value)

import json
import shutil

import huggingface_hub
import pytest
import torch
from huggingface_hub.utils import SafetensorsFileMetadata, TensorInfo
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import canvasanneal as ca
from canvasanneal.errors import InputError
from canvasanneal.models import shards
from canvasanneal.models.config import LoraConfig, ModelConfig, SmallModelConfig
from canvasanneal.models.family import find_family
from canvasanneal.models.files import Settings
from canvasanneal.models.loading import (
    build_transformer,
    load_skeleton,
    resolve_device,
    resolve_dtype,
)
from canvasanneal.models.policy import Origin
from canvasanneal.models.tokenizer import SpecialTokens
from tests.models.checkpoints import FAMILIES, edit_json, published_config, random_ids, write_checkpoint

SECOND = "model-00002-of-00003.safetensors"


@pytest.fixture
def copied(checkpoint, tmp_path):
    return lambda family: shutil.copytree(checkpoint(family).folder, tmp_path / family)


def refused(folder, message, loaders=(ca.load_model, load_skeleton)):
    for load in loaders:
        with pytest.raises(InputError, match=message) as caught:
            load(folder)
        assert "\n" not in str(caught.value)


def rewrite(file, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    change(tensors)
    save_file(tensors, file, metadata={"format": "pt"})


@pytest.mark.parametrize("family", [*FAMILIES, "modernbert"])
def test_a_skeleton_has_the_models_parameters_and_no_storage(checkpoint, family):
    skeleton, model = load_skeleton(checkpoint(family).folder, torch.bfloat16), checkpoint(family).load()
    assert {n: p.shape for n, p in skeleton.named_parameters()} == {
        n: p.shape for n, p in model.named_parameters()
    }
    assert all(weight.is_meta and weight.dtype == torch.bfloat16 for weight in skeleton.parameters())
    assert not any(weight.requires_grad for weight in model.parameters())


# From public copies of the hub's configs, cut to what bears on the maths, and the hub's count of weights.
PUBLISHED = {
    "inclusionAI/LLaDA-MoE-7B-A1B-Instruct": (
        """{"architectures": ["LLaDAMoEModel"], "model_type": "llada", "hidden_size": 2048,
        "num_hidden_layers": 16, "num_attention_heads": 16, "num_key_value_heads": 16, "num_experts": 64,
        "num_experts_per_tok": 8, "expert_intermediate_size": 1024, "dense_intermediate_size": 8192,
        "moe_layer_freq": [1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1], "norm_topk_prob": null,
        "shared_expert_intermediate_size": null, "qk_layernorm": true, "hidden_act": "silu",
        "rope_theta": 50000, "max_position_embeddings": 8192, "rms_norm_eps": 1e-5, "vocab_size": 157184,
        "tie_word_embeddings": false}""",
        7_356_880_896,
    ),
    "GSAI-ML/LLaDA-8B-Instruct": (
        """{"architectures": ["LLaDAModelLM"], "model_type": "llada", "activation_type": "silu",
        "attention_layer_norm": false, "attention_layer_norm_with_affine": true, "bias_for_layer_norm": false,
        "block_group_size": 1, "block_type": "llama", "d_model": 4096, "embedding_size": 126464,
        "include_bias": false, "include_qkv_bias": false, "input_emb_norm": false, "layer_norm_type": "rms",
        "layer_norm_with_affine": true, "max_sequence_length": 4096, "mlp_hidden_size": 12288, "mlp_ratio": 4,
        "multi_query_attention": null, "n_heads": 32, "n_kv_heads": 32, "n_layers": 32, "rms_norm_eps": 1e-5,
        "rope": true, "rope_full_precision": true, "rope_theta": 500000.0, "scale_logits": false,
        "alibi": false, "vocab_size": 126464, "weight_tying": false}""",
        8_015_581_184,
    ),
    "Dream-org/Dream-v0-Instruct-7B": (
        """{"architectures": ["DreamModel"], "model_type": "Dream", "hidden_size": 3584,
        "num_attention_heads": 28, "num_key_value_heads": 4, "intermediate_size": 18944, "vocab_size": 152064,
        "max_position_embeddings": 131072, "rope_theta": 1000000.0, "rms_norm_eps": 1e-6,
        "num_hidden_layers": 28, "use_sliding_window": false, "tie_word_embeddings": false}""",
        7_615_616_512,
    ),
    "JetLM/SDAR-4B-Chat": (
        """{"architectures": ["SDARForCausalLM"], "head_dim": 128, "hidden_size": 2560, "rope_scaling": null,
        "intermediate_size": 9728, "max_position_embeddings": 32768, "num_attention_heads": 32,
        "num_hidden_layers": 36, "num_key_value_heads": 8, "rms_norm_eps": 1e-6, "rope_theta": 1000000,
        "sliding_window": null, "tie_word_embeddings": false, "vocab_size": 151936}""",
        4_411_424_256,
    ),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_gives_the_published_number_of_weights(name):
    text, weights = PUBLISHED[name]
    config = Settings(name, json.loads(text))
    origin = Origin(name, config.values, SpecialTokens(1, 0, 0, (0,)))
    model = build_transformer(config, find_family(config), origin, "meta", torch.bfloat16)
    assert sum(weight.numel() for weight in model.parameters()) == weights


def test_a_shard_is_read_in_pieces(checkpoint, monkeypatch):
    monkeypatch.setattr(shards, "_MAPPED_BYTES", 10_000)
    [ids] = random_ids(9)
    assert_close(
        checkpoint("llada-moe").load().logits(ids), checkpoint("llada-moe").logits(ids), atol=1e-4, rtol=0
    )


def test_a_hub_id_is_judged_by_its_config_before_its_weights_are_fetched(copied, monkeypatch):
    folder, requests = copied("llada"), []

    def download(repo, allow_patterns, revision):
        requests.append(allow_patterns)
        return folder

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert ca.load_model("owner/model").origin.path == "owner/model"
    for change in ({"alibi": True}, {"architectures": ["Other"]}):
        edit_json(folder / "config.json", **change)
        requests.clear()
        with pytest.raises(InputError):
            ca.load_model("owner/model")
        assert requests == [["config.json"]]


@pytest.mark.parametrize("single", [False, True])
def test_a_skeleton_downloads_no_weights_and_still_checks_them(checkpoint, tmp_path, monkeypatch, single):
    remote, snapshot = checkpoint("llada").folder, tmp_path / "0123abc"
    if single:
        write_checkpoint(remote := tmp_path / "remote", "llada")
    snapshot.mkdir()

    def download(repo, allow_patterns, revision):
        for file in (file for pattern in allow_patterns for file in remote.glob(pattern)):
            if not (snapshot / file.name).exists():
                shutil.copy(file, snapshot)
        return snapshot

    def header(repo, filename, revision):
        assert (repo, revision) == ("owner/model", "0123abc")
        entries = {
            name: TensorInfo("F32", list(tensor.shape), (0, tensor.nbytes))
            for name, tensor in load_file(remote / filename).items()
        }
        return SafetensorsFileMetadata({}, entries)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "parse_safetensors_file_metadata", header)
    assert load_skeleton("owner/model").origin.path == "owner/model"
    edit_json(snapshot / "config.json", mlp_hidden_size=40)
    refused("owner/model", "has shape", [load_skeleton])
    assert not list(snapshot.glob("*.safetensors"))
    refused(snapshot, "is missing|has no weights", [load_skeleton])
    assert load_skeleton(snapshot, weights=False).shape.mlp_width == 40


def test_a_path_that_is_no_model(tmp_path):
    refused(tmp_path / "absent", "absent is neither a folder nor a hub id")
    refused(tmp_path, "config.json is missing")
    (tmp_path / "adapter_config.json").write_text("{}")
    refused(tmp_path, "holds an adapter")
    refused(tmp_path / "adapter_config.json", "is a file")
    (tmp_path / "config.json").write_text("{")
    refused(tmp_path, "config.json is not valid JSON")
    (tmp_path / "config.json").write_text(json.dumps(published_config("dream")), encoding="utf-8-sig")
    refused(tmp_path, "has no weights")


@pytest.mark.parametrize("keep", [0, 5, 100, -1])
def test_a_truncated_shard_is_named(copied, keep):
    file = copied("llada-moe") / SECOND
    file.write_bytes(file.read_bytes()[:keep])
    refused(file.parent, f"{SECOND} is truncated")


def test_a_missing_shard_is_named(copied):
    folder = copied("dream")
    (folder / SECOND).unlink()
    refused(folder, f"{SECOND} is missing")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors, name: tensors.pop(name), "tensor NAME is missing"),
        (lambda tensors, name: tensors.update(extra=torch.ones(1)), "tensor extra has no place"),
        (lambda tensors, name: tensors.update({name: tensors[name][:1]}), r"NAME has shape \[1"),
        (lambda tensors, name: tensors.update({name: tensors[name].to(torch.int8)}), "NAME is I8"),
    ],
)
def test_a_wrong_tensor_is_named(copied, change, message):
    file = copied("llada-moe") / SECOND
    name = next(name for name in load_file(file) if ".experts." in name)
    rewrite(file, lambda tensors: change(tensors, name))
    refused(file.parent, message.replace("NAME", name))


def test_a_masked_lm_without_its_head_is_refused(copied):
    folder = copied("modernbert")
    rewrite(folder / "model.safetensors", lambda tensors: tensors.pop("head.dense.weight"))
    refused(folder, "head.dense.weight", [ca.load_model])


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        (
            "llada",
            {"architectures": ["GemmaForCausalLM"], "model_type": "gemma"},
            "unknown model family.*Gemma",
        ),
        ("llada", {"architectures": None}, "unknown model family"),
        ("bert", {"is_decoder": True}, "unknown model family"),
        ("llada", {"alibi": True}, "alibi is true"),
        ("llada", {"clip_qkv": 8.0}, "clip_qkv"),
        ("llada", {"block_type": "sequential"}, "block_type"),
        ("llada", {"scale_logits": True}, "scale_logits"),
        ("llada", {"d_model": None}, "d_model is None"),
        ("llada-moe", {"shared_expert_intermediate_size": 32}, "shared_expert_intermediate_size"),
        ("llada-moe", {"moe_layer_freq": [0, 1]}, "moe_layer_freq"),
        ("llada-moe", {"moe_router_score_function": "sigmoid"}, "sigmoid"),
        ("llada-moe", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("llada-moe", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llada-moe", {"num_experts_per_tok": 6}, "cannot pick 6 of 5"),
        ("dream", {"rope_scaling": {"type": "yarn", "factor": 4}}, "rope_scaling"),
        ("dream", {"use_sliding_window": True}, "use_sliding_window"),
        ("dream", {"hidden_act": "gelu"}, "hidden_act"),
        ("dream", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("dream", {"num_key_value_heads": 3}, "do not divide"),
        ("dream", {"mask_token_id": None}, "no mask token"),
        ("dream", {"mask_token_id": 999}, "999 is outside the vocabulary"),
        ("dream", {"mask_token_id": 258}, "also an end token"),
        ("dream", {"eos_token_id": "x"}, "eos_token_id"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(copied, family, change, message):
    folder = copied(family)
    edit_json(folder / "config.json", **change)
    refused(folder, message)


@pytest.mark.parametrize(
    "make",
    [
        lambda: ModelConfig(dtype="int8"),
        lambda: ModelConfig(device="gpu"),
        lambda: ModelConfig(block_size=0),
        lambda: LoraConfig(rank=0),
        lambda: LoraConfig(alpha=float("nan")),
        lambda: LoraConfig(targets="mlp"),
        lambda: SmallModelConfig(hidden=20),
        lambda: SmallModelConfig(top_k=5),
        lambda: resolve_device(ModelConfig(device="cuda:99")),
    ],
)
def test_bad_settings(make):
    with pytest.raises(InputError):
        make()


def test_the_default_precision_follows_the_device():
    assert resolve_dtype(ModelConfig(), torch.device("cpu")) == torch.float32
    assert resolve_dtype(ModelConfig(), torch.device("cuda")) == torch.bfloat16
    assert resolve_dtype(ModelConfig(dtype="float16"), torch.device("cuda")) == torch.float16

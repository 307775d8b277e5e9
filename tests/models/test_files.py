"""A model's files come from its index, and a saved model keeps what came with them."""

import hashlib
import json
import shutil

import pytest
import torch
import transformers

import canvasanneal as ca
from canvasanneal.errors import InputError
from canvasanneal.models.config import LoraConfig
from canvasanneal.models.loading import load_skeleton
from canvasanneal.models.lora import init_adapter
from canvasanneal.models.saving import save_adapter, save_model
from canvasanneal.runs.inputs import weights_sha256
from tests.models.checkpoints import edit_json, write_checkpoint
from tests.models.hub import Hub

INDEX = "model.safetensors.index.json"


def write_with_names(folder, names, seed=0):
    write_checkpoint(folder, "sdar-moe", seed, shards=len(names))
    renamed = dict(zip(sorted(file.name for file in folder.glob("*.safetensors")), names, strict=True))
    for old, new in renamed.items():
        (folder / old).rename(folder / new)
    files = json.loads((folder / INDEX).read_text())["weight_map"]
    edit_json(folder / INDEX, weight_map={name: renamed[file] for name, file in files.items()})
    return folder


@pytest.mark.parametrize("is_published", [False, True])
def test_shards_of_any_name_are_downloaded_and_hashed(tmp_path, monkeypatch, request, is_published):
    names, hub = ["layer-0-ep-0-of-1.safetensors", "others.safetensors"], Hub(tmp_path, monkeypatch)
    if is_published:
        listed = request.getfixturevalue("shared") / "configs/SDAR-30B-A3B-Chat/shards.txt"
        names = [word for word in listed.read_text().split() if word.endswith(".safetensors")]
    first, ids = write_with_names(hub.commit(), names), torch.arange(8)
    assert torch.equal(ca.load_model("owner/name").logits(ids), ca.load_model(first).logits(ids))
    write_with_names(hub.commit(), names, seed=1)
    assert weights_sha256("owner/name") != weights_sha256(first) == weights_sha256(f"owner/name@{first.name}")


def test_the_hash_of_a_usual_model_is_the_one_that_runs_have_stored(tmp_path):
    write_checkpoint(tmp_path, "llada", shards=2)
    files = [tmp_path / "config.json", *sorted(tmp_path.glob("model*.safetensors"))]
    digests = b"".join(hashlib.sha256(file.read_bytes()).digest() for file in files)
    assert weights_sha256(tmp_path) == hashlib.sha256(digests).hexdigest()


def test_an_index_cannot_name_a_file_elsewhere(tmp_path):
    write_checkpoint(tmp_path, "llada", shards=2)
    edit_json(tmp_path / INDEX, weight_map={"a": "../mine.safetensors"})
    with pytest.raises(InputError, match="files beside it"):
        ca.load_model(tmp_path)


@pytest.mark.parametrize(
    ("name", "stated", "size"),
    [
        ("SDAR-4B-Chat-b32", None, 32),
        ("SDAR-b8-sft", None, 8),
        ("SDAR-30B-A3B", None, 4),
        ("SDAR-b32", 16, 16),
    ],
)
def test_sdar_has_the_block_of_its_name_where_its_config_is_silent(tmp_path, monkeypatch, name, stated, size):
    write_checkpoint(folder := Hub(tmp_path, monkeypatch).commit(), "sdar")
    edit_json(folder / "config.json", block_size=stated)
    (tmp_path / "link").symlink_to(shutil.copytree(folder, tmp_path / name))
    for path in (f"JetLM/{name}", tmp_path / name, tmp_path / "link"):
        assert load_skeleton(path).block_size == size
    assert load_skeleton(tmp_path / name, block_size=2).block_size == 2


def test_published_configs_have_their_blocks_and_routing(shared, tmp_path):
    def skeleton(source, name, **changes):
        folder = shutil.copytree(shared / "configs" / source, tmp_path / name, copy_function=shutil.copyfile)
        edit_json(folder / "config.json", **{"mask_token_id": 9, "eos_token_id": 8} | changes)
        return load_skeleton(folder, weights=False)

    assert skeleton("SDAR-30B-A3B-Chat", "SDAR-30B-A3B-Chat").block_size == 4
    assert skeleton("SDAR-30B-A3B-Chat", "SDAR-30B-A3B-Chat-b32").block_size == 32
    assert skeleton("SDAR-8B-Chat", "SDAR-8B-Chat-b64").block_size == 64
    assert skeleton("LLaDA2.1-mini", "LLaDA2.1-mini").block_size == 32
    with pytest.raises(InputError, match="expert_capacity is 48"):
        skeleton("LLaDA2.1-mini", "LLaDA2.2-mini", expert_capacity=48, block_size=32)


def test_a_saved_model_keeps_its_code_its_licence_and_its_tokenizers_form(tmp_path):
    base, saved = tmp_path / "base", tmp_path / "saved"
    write_checkpoint(base, "qwen2", tokenizer=True)
    added = json.loads((base / "tokenizer.json").read_text())["added_tokens"]
    declared = {each.pop("id"): each for each in (*added, added[0] | {"id": 261, "content": "<late>"})}
    edit_json(base / "tokenizer_config.json", added_tokens_decoder=declared, own_key=[1])
    for name in ("fused_loss.py", "LICENSE", "NOTICE.txt"):
        (base / name).write_text(name)
    model = ca.load_model(base, convert=True)
    save_model(model, saved)
    assert all((saved / name).read_text() == name for name in ("fused_loss.py", "LICENSE", "NOTICE.txt"))

    for name, changed in (
        ("tokenizer_config.json", "added_tokens_decoder"),
        ("tokenizer.json", "added_tokens"),
    ):
        before, after = (json.loads((folder / name).read_text()) for folder in (base, saved))
        assert {key for key in before | after if before.get(key) != after.get(key)} <= {changed, "mask_token"}
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(saved)
    assert theirs.convert_tokens_to_ids(["<late>", "<|mask|>"]) == [261, model.mask_id] == [261, 262]


@pytest.mark.parametrize("family", ["sdar", "qwen3"])
def test_an_adapter_brings_its_block_size_and_its_bases_changes(tmp_path, family):
    write_checkpoint(tmp_path / "base", family, tokenizer=True)
    model = ca.load_model(tmp_path / "base", block_size=8, convert=True, bare_prompts=True)
    init_adapter(model, LoraConfig(2), seed=0)
    for copy in range(8):
        save_adapter(model, tmp_path / str(copy))
    assert len({weights_sha256(None, tmp_path / str(copy)) for copy in range(8)}) == 1

    again, chat = ca.load_model(tmp_path / "base", adapter=tmp_path / "0"), [{"role": "user", "content": "?"}]
    assert torch.equal(again.logits(torch.arange(20)), model.logits(torch.arange(20)))
    assert torch.equal(again.tokenizer.encode_prompt(chat), model.tokenizer.encode_prompt(chat))
    assert load_skeleton(tmp_path / "base", adapter=tmp_path / "0", block_size=2).block_size == 2

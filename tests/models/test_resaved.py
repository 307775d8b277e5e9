"""Checkpoints whose config and tokenizer have been loaded and saved again by transformers."""

import json
import shutil

import pytest
import torch
import transformers

import canvasanneal as ca
from tests.models.checkpoints import AUTOREGRESSIVE, BLOCK_FAMILIES, FAMILIES, random_ids, write_checkpoint

# What LLaDA-MoE's published class fills in where a config is silent.
UNSET = {"router_num_group": -2, "router_topk_group": -2, "shared_expert_intermediate_size": -1}


class RemoteConfig(transformers.PreTrainedConfig):
    """As the published classes are written: for transformers 4, with RoPE's settings as attributes."""

    def __init__(self, rope_theta=10000.0, rope_scaling=None, **settings):
        self.rope_theta, self.rope_scaling = rope_theta, rope_scaling
        super().__init__(**settings)


@pytest.mark.filterwarnings("ignore:`rope_scaling` is deprecated")
@pytest.mark.parametrize("family", FAMILIES + BLOCK_FAMILIES + AUTOREGRESSIVE)
def test_it_is_the_same_model(tmp_path, family):
    published, resaved, convert = tmp_path / "published", tmp_path / "resaved", family in AUTOREGRESSIVE
    write_checkpoint(published, family, tokenizer=True)
    values = json.loads((published / "config.json").read_text())
    if convert:  # transformers 5 wrote these, so the published form is the one to make
        rope = values.pop("rope_parameters")
        values |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope if "factor" in rope else None}
        (published / "config.json").write_text(json.dumps(values))
        config = transformers.AutoConfig.from_pretrained(published)
    else:
        config = RemoteConfig(**(UNSET if family == "llada-moe" else {}) | values)
    config.save_pretrained(resaved)
    assert json.loads((resaved / "config.json").read_text())["rope_parameters"]["rope_theta"] == 5000
    shutil.copy(published / "model.safetensors", resaved)
    before = ca.load_model(published, convert=convert)
    reader = transformers.Qwen2Tokenizer if family == "dream" else transformers.PreTrainedTokenizerFast
    reader.from_pretrained(published).save_pretrained(resaved)

    after, [ids] = ca.load_model(resaved, convert=convert), random_ids(12)
    assert torch.equal(after.logits(ids), before.logits(ids))
    assert (after.mask_id, after.stop_ids) == (before.mask_id, before.stop_ids)
    question = [{"role": "user", "content": "the end"}]
    assert torch.equal(after.tokenizer.encode_prompt(question), before.tokenizer.encode_prompt(question))

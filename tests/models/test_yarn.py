"""YaRN, against the rotary embedding of transformers."""

import pytest
import torch
import transformers
from torch.testing import assert_close
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

import canvasanneal as ca
from canvasanneal.models.files import Settings
from canvasanneal.models.rotary import read_rotary
from tests.models.checkpoints import edit_json, random_ids, reference_logits, write_checkpoint

YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16384}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mscale": 1.0, "mscale_all_dim": 1.0},
        {"mscale": 1.0, "mscale_all_dim": 0.5, "beta_fast": 16.0, "beta_slow": 2.0, "truncate": False},
        {"mscale": 2.0, "attention_factor": 1.5, "original_max_position_embeddings": 8},
    ],
)
def test_the_tables_are_those_of_transformers(options):
    stated = YARN | options
    longest = 16 * stated["original_max_position_embeddings"]
    config = transformers.LlamaConfig(rope_parameters=dict(stated), max_position_embeddings=longest)
    expected = LlamaRotaryEmbedding(config)(torch.zeros(1), torch.arange(500)[None])
    rotary = read_rotary(Settings("config.json", {"rope_parameters": stated}), config.head_dim)
    for ours, theirs in zip(rotary.tables(500, torch.device("cpu")), expected, strict=True):
        assert_close(ours, theirs[0, :, :64], atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["dream", "llada2"])
def test_a_family_reads_it_as_transformers_4_wrote_it(tmp_path, family):
    reference, [ids] = write_checkpoint(tmp_path, family), random_ids(40)
    plain = reference_logits(reference, family, ids)
    stated = {"factor": 32.0, "original_max_position_embeddings": 16}
    edit_json(tmp_path / "config.json", rope_scaling=stated | {"type": "yarn"})
    reference.config.rope_parameters |= stated | {"rope_type": "yarn"}
    reference.model.rotary_emb = type(reference.model.rotary_emb)(reference.config)
    expected = reference_logits(reference, family, ids)
    assert not torch.allclose(expected, plain, atol=0.1)
    assert_close(ca.load_model(tmp_path).logits(ids), expected, atol=2e-4, rtol=0)

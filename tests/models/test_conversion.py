"""Autoregressive checkpoints as block models."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import canvasanneal as ca
from canvasanneal.errors import InputError
from canvasanneal.models import shards
from canvasanneal.models.layout import places
from canvasanneal.models.loading import load_skeleton
from canvasanneal.models.saving import save_model
from canvasanneal.models.tokenizer import load_tokenizer
from tests.models.checkpoints import (
    AUTOREGRESSIVE,
    END_OF_TURN,
    EOS,
    VOCAB,
    edit_json,
    random_ids,
    reference_logits,
    write_checkpoint,
)

[IDS] = random_ids(23)
SPARE = 261  # the first id that the tokenizer does not use
CHAT = [{"role": "user", "content": "the é 12"}]


@pytest.mark.parametrize("family", AUTOREGRESSIVE)
@pytest.mark.parametrize("tied", [False, True])
def test_blocks_of_one_are_the_autoregressive_model(tmp_path, family, tied):
    reference = write_checkpoint(tmp_path, family, tied=tied)
    logits = ca.load_model(tmp_path, block_size=1).logits(IDS)
    assert_close(logits[1:, :VOCAB], reference(IDS[None]).logits[0, :-1], atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", AUTOREGRESSIVE)
def test_logits_and_gradients_equal_transformers_with_one_block_open_at_a_time(checkpoint, family):
    model, reference = checkpoint(family).load().requires_grad_(), checkpoint(family).reference
    assert (model.block_size, model.shift, model.origin.converted) == (4, 1, True)
    logits, expected = model.logits(IDS)[:, :VOCAB], checkpoint(family).logits(IDS)
    assert_close(logits, expected, atol=1e-4, rtol=0)
    logits.square().mean().backward()
    names, weights = zip(*reference.named_parameters(), strict=True)
    got = places(model, {name: weight.grad for name, weight in model.named_parameters()})
    for name, gradient in zip(names, torch.autograd.grad(expected.square().mean(), weights), strict=True):
        assert_close(got[name].weight[: len(gradient)], gradient, atol=1e-4, rtol=1e-4, msg=name)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(("tokenizer", "mask_id", "rows"), [(True, SPARE, VOCAB), (False, VOCAB, 320)])
def test_the_mask_takes_a_spare_row_or_new_ones_at_the_mean(tmp_path, tied, tokenizer, mask_id, rows):
    reference = write_checkpoint(tmp_path, "qwen3", tokenizer=tokenizer, tied=tied)
    model, skeleton = ca.load_model(tmp_path, convert=True), load_skeleton(tmp_path, convert=True)
    assert (model.mask_id, model.vocab_size) == (skeleton.mask_id, skeleton.vocab_size) == (mask_id, rows)
    assert (model.lm_head.weight is model.embed_tokens.weight) == tied
    for ours, theirs in (
        (model.embed_tokens, reference.model.embed_tokens),
        (model.lm_head, reference.lm_head),
    ):
        expected = torch.cat([theirs.weight, theirs.weight.new_empty(rows - VOCAB, 64)]).detach()
        expected[[mask_id, *range(VOCAB, rows)]] = theirs.weight.detach().mean(0)
        assert_close(ours.weight, expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("family", AUTOREGRESSIVE)
@pytest.mark.parametrize("tokenizer", [False, True])
def test_a_saved_conversion_is_a_model_like_any_other(tmp_path, family, tokenizer):
    source, saved = tmp_path / "source", tmp_path / "saved"
    write_checkpoint(source, family, tokenizer=tokenizer, tied=family == "llama")
    model = ca.load_model(source, block_size=3, convert=True)
    model.embed_tokens.weight[model.mask_id] += 1  # a second conversion would undo this
    save_model(model, saved)
    ids = IDS.index_fill(0, torch.tensor([4, 9, 10]), model.mask_id)
    for convert in (False, True):
        again = ca.load_model(saved, convert=convert)
        assert (again.block_size, again.mask_id, again.origin.converted) == (3, model.mask_id, False)
        assert torch.equal(again.logits(ids), model.logits(ids))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(saved)
    assert_close(reference_logits(theirs, family, ids, 3), model.logits(ids), atol=1e-4, rtol=0)
    if tokenizer:
        before, after = map(transformers.AutoTokenizer.from_pretrained, (source, saved))
        assert (after.mask_token, after.mask_token_id, again.stop_ids) == (
            "<|mask|>",
            SPARE,
            (EOS, END_OF_TURN),
        )
        expected = before.apply_chat_template(CHAT, add_generation_prompt=True).input_ids
        for ours in (again.tokenizer, load_tokenizer(source)):
            assert ours.encode_prompt(CHAT).tolist() == expected
            assert SPARE not in ours.encode("<|mask|>")


def test_a_config_written_by_transformers_4_gives_the_same_model(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("llama").folder, tmp_path / "llama")
    config = json.loads((folder / "config.json").read_text())
    rope = config.pop("rope_parameters")
    config |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}
    (folder / "config.json").write_text(json.dumps(config))
    assert torch.equal(
        ca.load_model(folder, convert=True).logits(IDS), checkpoint("llama").load().logits(IDS)
    )


def test_tensors_that_follow_from_the_rest_may_be_stored(tmp_path):
    write_checkpoint(tmp_path, "llama", tied=True)
    expected = ca.load_model(tmp_path, convert=True).logits(IDS)
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / shards.SINGLE).items()}
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(8)
    head = tensors["model.embed_tokens.weight"].clone()
    save_file(tensors | {"lm_head.weight": head}, tmp_path / shards.SINGLE)
    assert torch.equal(ca.load_model(tmp_path, convert=True).logits(IDS), expected)
    save_file(tensors | {"lm_head.weight": head + 1}, tmp_path / shards.SINGLE)
    with pytest.raises(InputError, match="the stored tensors differ"):
        ca.load_model(tmp_path, convert=True)


@pytest.mark.parametrize("family", AUTOREGRESSIVE)
@pytest.mark.parametrize("block_size", [None, 4])
def test_an_unconverted_checkpoint_is_sent_to_sft_by_its_config_alone(
    checkpoint, tmp_path, family, block_size
):
    shutil.copy(checkpoint(family).folder / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", block_size=1)  # only the argument asks for the model as it is
    with pytest.raises(InputError, match="run `canvasanneal sft` on it first"):
        ca.load_model(tmp_path, block_size=block_size)

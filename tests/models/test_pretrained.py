"""A real autoregressive checkpoint, which is downloaded once (270 MB)."""

import pytest
import torch
import transformers
from torch.testing import assert_close

import canvasanneal as ca
from canvasanneal.errors import InputError
from canvasanneal.models.files import COMPANIONS, find_folder
from canvasanneal.models.saving import save_model

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "Use 44, 19 and 35 to make 98.",
    "  two  spaces\n\n  12 + 7\t= 19",
    "naïve 数学 🙂 <answer>1/2</answer>",
]
CHATS = [
    *([{"role": "user", "content": text}] for text in TEXTS),
    [
        {"role": role, "content": text}
        for role, text in zip(("system", "user", "assistant"), TEXTS, strict=True)
    ],
]


@pytest.fixture(scope="module")
def published():
    try:
        return find_folder(SMOLLM, ("config.json", "model.safetensors", *COMPANIONS))
    except InputError as error:
        pytest.skip(f"the hub is unreachable: {error}")


@pytest.fixture(scope="module")
def model(published):
    return ca.load_model(SMOLLM, block_size=1)


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("smollm")
    save_model(model, folder, dtype=torch.bfloat16)
    return folder


def test_blocks_of_one_give_the_logits_of_transformers(model, published, saved):
    ids = model.tokenizer.encode_prompt(CHATS[-1])
    for ours, folder in ((model, published), (ca.load_model(saved), saved)):
        reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        with torch.no_grad():
            expected = reference(ids[None]).logits[0, :-1]
        assert_close(ours.logits(ids)[1:, : expected.shape[1]], expected, atol=1e-3, rtol=0)


def test_the_tokenizer_and_template_give_the_ids_of_transformers(model, published, saved):
    reference, resaved = map(transformers.AutoTokenizer.from_pretrained, (published, saved))
    assert (model.mask_id, model.vocab_size, resaved.mask_token_id) == (49152, 49216, 49152)
    for ours in (model.tokenizer, ca.load_model(saved, "meta").tokenizer):
        for theirs in (reference, resaved):
            assert [ours.encode(text).tolist() for text in TEXTS] == theirs(TEXTS).input_ids
            for chat in CHATS:
                expected = theirs.apply_chat_template(chat, add_generation_prompt=True).input_ids
                assert ours.encode_prompt(chat).tolist() == expected
        assert ours.spell(torch.tensor([model.mask_id])) == ["<|mask|>"]
        assert model.mask_id not in ours.encode("<|mask|>")


@torch.no_grad()
def test_causal_rollouts_give_the_greedy_tokens_and_logprobs_of_transformers(saved):
    model = ca.load_model(saved, block_size=4)
    reference = transformers.AutoModelForCausalLM.from_pretrained(saved, dtype=torch.float32)
    prompts = [model.tokenizer.encode(text) for text in TEXTS]
    out = ca.sample(model, prompts, length=8, causal=True)
    for prompt, tokens, logprobs in zip(prompts, out.tokens, out.logprobs, strict=True):
        expected = reference(torch.cat([prompt, tokens])[None]).logits[0, len(prompt) - 1 : -1].log_softmax(1)
        assert torch.equal(tokens, expected.argmax(1))
        assert_close(logprobs, expected.amax(1), atol=1e-3, rtol=0)

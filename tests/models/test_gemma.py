"""DiffusionGemma against transformers' own class, on random weights."""

import copy
import json
import shutil
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file

import canvasanneal as ca
from canvasanneal.conversation import Conversation, encode_reply
from canvasanneal.errors import InputError, RunError
from canvasanneal.models.layout import places
from canvasanneal.models.loading import load_skeleton
from canvasanneal.models.lora import lora_parameters
from canvasanneal.models.packing import Spanned
from canvasanneal.models.policy import Policy
from canvasanneal.models.widths import widths_of
from canvasanneal.ops.native import rope
from canvasanneal.ops.selfcheck import check_kernels
from tests.models.gemma_checkpoint import CANVAS, END_OF_TURN, EOS, VOCAB, WINDOW, gemma_logits, write_gemma
from tests.models.test_quantization import distance, rounded_linear


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma")
    return folder, write_gemma(folder)


def tokens(count, seed=0):
    """Without the pad token, whose embedding transformers gives no gradient."""
    return torch.randint(1, VOCAB, (count,), generator=torch.Generator().manual_seed(seed))


def assert_same_logits(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=2e-4)


def canvas_logits(model):
    text, canvas = tokens(2 * WINDOW), tokens(CANVAS, seed=1)
    if isinstance(model, Policy):
        return model.logits(torch.cat([text, canvas]), len(text))[len(text) :]
    return model(input_ids=text[None], decoder_input_ids=canvas[None]).logits[0]


def adapted(folder, targets, **options):
    model = ca.add_lora(ca.load_model(folder, **options), rank=3, alpha=5, targets=targets)
    generator = torch.Generator().manual_seed(0)
    for factor in lora_parameters(model).values():
        factor.data.normal_(std=0.1, generator=generator)
    return model


@pytest.mark.parametrize("length", [1, WINDOW - 1, WINDOW, 3 * WINDOW])
def test_logits_are_those_of_transformers(published, length):
    folder, reference = published
    text, canvas = tokens(length), tokens(CANVAS, seed=1)
    next_logits, own_logits = gemma_logits(reference, text, canvas)
    logits = ca.load_model(folder).logits(torch.cat([text, canvas]), length)
    assert_same_logits(logits[1:length], next_logits[:-1])
    assert_same_logits(logits[length:], own_logits)


@pytest.mark.parametrize("recomputes", [False, True])
def test_a_ragged_self_conditioned_batch_has_the_same_logprobs_and_gradients(published, recomputes):
    """The texts part within the window of one another's canvases, so the window cuts several ranges."""
    folder, reference = published
    model = ca.load_model(folder).requires_grad_()
    model.checkpoint_activations = recomputes
    stem = tokens(9)
    texts = [stem[:2], torch.cat([stem, tokens(3, 1)]), torch.cat([stem[:8], tokens(3, 2)])]
    texts.append(torch.cat([texts[2][:9], tokens(3, 3)]))
    canvases, targets = tokens(4 * CANVAS, 4).view(4, -1), tokens(4 * CANVAS, 5)
    earlier = 4 * torch.randn(4, CANVAS, VOCAB, generator=torch.Generator().manual_seed(6))
    signal = earlier.softmax(2) @ model.embed_tokens.weight
    signal = signal * torch.tensor([1, 1, 0, 1])[:, None, None]
    temperature = torch.linspace(0.4, 1.5, len(targets))

    starts = list(map(len, texts))
    positions = [torch.arange(CANVAS) + start for start in starts]
    batch = model.pack(list(map(torch.cat, zip(texts, canvases, strict=True))), positions, starts=starts)
    signal_TD = torch.randn(len(batch.ids_T), model.hidden_size).index_copy(
        0, batch.read_R, signal.flatten(0, 1)
    )
    batch = replace(batch, signal_TD=signal_TD)
    logprobs = model.score(batch, targets, temperature)
    logprobs.mean().backward()

    reference.requires_grad_().zero_grad()
    rows = zip(texts, canvases, [earlier[0], earlier[1], None, earlier[3]], strict=True)
    logits = torch.cat([gemma_logits(reference, *row)[1] for row in rows])
    expected = (logits / temperature[:, None]).log_softmax(1)[torch.arange(len(targets)), targets]
    expected.mean().backward()
    reference.requires_grad_(False)
    assert_same_logits(model.predict(batch), logits)
    torch.testing.assert_close(logprobs, expected, rtol=0, atol=5e-4)  # the logits' bound, at 0.4
    gradients = places(model, {name: weight.grad for name, weight in model.named_parameters()})
    for name, place in gradients.items():
        if not name.endswith("layer_scalar"):
            gradient = reference.get_parameter(name).grad
            assert (place.weight - gradient).norm() < 1e-4 * gradient.norm(), name


def test_a_canvas_reads_earlier_text_from_the_cache(published):
    """The text is stored in two runs of cells, and the second pass holds its end beside the canvas."""
    folder, reference = published
    model, text, canvas = ca.load_model(folder), tokens(11), tokens(CANVAS, seed=1)
    ids, position = torch.cat([text, canvas]), torch.arange(11 + CANVAS)
    cache, cells = torch.full(model.cache_shape(40), torch.nan), position + torch.where(position < 8, 30, -5)
    end = torch.where(position < 11, position + 1, len(ids))
    spans = torch.stack([0 * end + 30, 30 + end.clamp(max=8), 0 * end + 3, end - 5], 1).view(-1, 2, 2).int()
    canvas_from = torch.where(position < 11, -1, 11)
    with torch.no_grad():
        for part in slice(0, 9), slice(9, None):
            inputs = ids[part], position[part], spans[part], torch.arange(len(ids[part]))
            logits = model.predict(Spanned(*inputs, len(ids), cache, cells[part], canvas_from[part]))
    assert_same_logits(logits[-CANVAS:], gemma_logits(reference, text, canvas)[1])


def test_a_saved_model_is_its_checkpoint_with_the_vision_tower(published, tmp_path):
    source = shutil.copytree(published[0], tmp_path / "source")
    model = ca.load_model(source)
    shutil.rmtree(source)
    ca.save_model(model, tmp_path / "saved")
    before, after = (load_file(folder / "model.safetensors") for folder in (published[0], tmp_path / "saved"))
    assert any("vision_tower" in name for name in before)
    torch.testing.assert_close(after, before, rtol=0, atol=0)


@pytest.mark.parametrize("targets", ["dense", "all"])
def test_one_adapter_serves_both_roles_here_in_peft_and_merged(published, tmp_path, targets):
    peft = pytest.importorskip("peft")
    folder, reference = published
    model, read = adapted(folder, targets), transformers.DiffusionGemmaForBlockDiffusion.from_pretrained
    logits = canvas_logits(model)
    assert (logits - canvas_logits(reference)).abs().max() > 1
    owners = {name.split(".lora")[0].split(".")[-2] for name in lora_parameters(model)}
    assert targets == "all" or owners == {"self_attn", "mlp"}
    ca.save_adapter(model, tmp_path / "adapter")
    ca.save_model(model, tmp_path / "merged")
    assert canvas_logits(ca.load_model(folder, adapter=tmp_path / "adapter")).equal(logits)
    assert_same_logits(canvas_logits(read(tmp_path / "merged")), logits)
    assert_same_logits(
        canvas_logits(peft.PeftModel.from_pretrained(read(folder), tmp_path / "adapter")), logits
    )


@pytest.mark.parametrize("roles", ["decoder", "(decoder|encoder.language_model)"])
def test_an_adapter_for_each_role_is_refused(published, tmp_path, roles):
    peft = pytest.importorskip("peft")
    base = transformers.DiffusionGemmaForBlockDiffusion.from_pretrained(published[0])
    config = peft.LoraConfig(r=2, target_modules=rf"model\.{roles}\.layers.*q_proj")
    peft.get_peft_model(base, config).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="must share one adapter"):
        ca.load_model(published[0], adapter=tmp_path)


def rounded_experts(experts, x, chosen, weights):
    def product(weight, x):
        return rounded_linear(SimpleNamespace(weight=weight, bias=None), x)

    outputs = []
    for gate_up, down in zip(experts.gate_up_proj, experts.down_proj, strict=True):
        gate, up = product(gate_up, x).chunk(2, 1)
        outputs.append(product(down, experts.act_fn(gate) * up))
    return (torch.stack(outputs, 1).take_along_dim(chosen[..., None], 1) * weights[..., None]).sum(1)


@torch.no_grad()
def test_int8_is_the_simulated_arithmetic(published):
    folder, reference = published
    model, simulated = ca.load_model(folder, quantize="int8"), copy.deepcopy(reference)
    for name, module in simulated.named_modules():
        if name.endswith(("_proj", "experts")) and ".layers." in name:
            module.forward = partial(rounded_linear if name.endswith("_proj") else rounded_experts, module)
    rows = tokens(28).view(7, 4)  # short, since a value that tips to the next level reaches its whole text
    got = torch.cat([model.logits(ids, 2)[2:] for ids in rows])
    rounded, exact = (
        torch.cat([gemma_logits(m, *ids.chunk(2))[1] for ids in rows]) for m in (simulated, reference)
    )
    assert distance(got, rounded) < 1e-4 and distance(got, exact) > 1e-3


def test_an_int8_model_is_saved_unrounded(published, tmp_path):
    for name, quantize in ("exact", None), ("rounded", "int8"):
        ca.save_model(adapted(published[0], "all", quantize=quantize), tmp_path / name)
    saved = (load_file(tmp_path / name / "model.safetensors") for name in ("exact", "rounded"))
    torch.testing.assert_close(*saved, rtol=0, atol=0)


def test_the_self_check_passes_at_its_widths_and_catches_a_fault_in_its_heads(published, monkeypatch):
    widths = replace(widths_of(load_skeleton(published[0])), tokens=3, queries=3)
    check = partial(check_kernels, torch.device("cpu"), torch.bfloat16, widths, "int8")
    check()
    sound = rope.rope_into_cache
    monkeypatch.setattr(rope, "rope_into_cache", lambda *arguments: sound(*arguments[:-1], False))
    with pytest.raises(RunError, match="rope_into_cache, normed values"):
        check()


def test_it_trains_under_autocast(published, tmp_path):
    """Every token takes every expert, so that no rounding sends it to other ones."""
    folder, gradients = with_text_config(published[0], tmp_path, top_k_experts=5), []
    for enabled in False, True:
        model = adapted(folder, "all")
        with torch.autocast("cpu", torch.bfloat16, enabled):
            logits = model.logits(tokens(3), 1)
        logits.logsumexp(1).sum().backward()
        gradients.append(torch.cat([factor.grad.flatten() for factor in lora_parameters(model).values()]))
    assert 0.99 < torch.cosine_similarity(*gradients, dim=0) < 1


def with_text_config(folder, target, **changes):
    config = json.loads((shutil.copytree(folder, target / "changed") / "config.json").read_text())
    config["text_config"] |= changes
    (target / "changed" / "config.json").write_text(json.dumps(config))
    return target / "changed"


def test_the_published_config_names_the_full_layers_heads_globally(published, tmp_path):
    sizes = {"per_layer_config": None, "global_head_dim": 16, "num_global_key_value_heads": 1}
    folder = with_text_config(published[0], tmp_path, **sizes)
    assert load_skeleton(folder).shape == load_skeleton(published[0]).shape


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_bidirectional_attention": "all"}, 'text_config: use_bidirectional_attention is "all"'),
        ({"hidden_activation": "silu"}, 'hidden_activation is "silu"; only "gelu_pytorch_tanh"'),
        ({"attention_bias": True}, "attention_bias is true"),
        ({"layer_types": ["full_attention"]}, "for each of the 3 layers"),
        ({"per_layer_config": {"1": {"sliding_window": 2}}}, "layer 1 has .* only the sizes of its heads"),
        ({"rope_parameters": {"sliding_attention": {"rope_type": "yarn"}}}, 'rope_type is "yarn"'),
        ({"head_dim": 1024}, "at most 512"),
    ],
)
def test_what_is_not_implemented_is_refused(published, tmp_path, changes, message):
    folder = with_text_config(published[0], tmp_path, **changes)
    (folder / "model.safetensors").unlink()
    with pytest.raises(InputError, match=message):
        ca.load_model(folder)


def test_it_has_no_mask_and_its_thoughts_are_spelt_as_other_models_spell_them(published):
    model = load_skeleton(published[0])
    assert not model.has_mask and (model.stop_ids, model.end_of_turn_id) == ((EOS, END_OF_TURN), END_OF_TURN)
    own = transformers.PreTrainedTokenizerFast.from_pretrained(published[0])
    written = own.encode("<|channel>thought\nHm.\n<channel|>Yes.", add_special_tokens=False)
    usual, tokenizer = "<think>\nHm.\n</think>Yes.", model.tokenizer
    assert tokenizer.decode([*written, END_OF_TURN]) == usual and tokenizer.encode(usual).tolist() == written
    asked, reply = [{"role": "user", "content": "<|image|>?"}], {"role": "assistant", "content": usual}
    assert encode_reply(tokenizer, Conversation(asked), reply, usual).tolist() == written
    assert own.convert_tokens_to_ids("<|image|>") not in tokenizer.encode_prompt(asked)
    with pytest.raises(InputError, match="holds an image"):
        tokenizer.encode_prompt([{"role": "user", "content": [{"type": "image"}]}])


def test_the_end_token_may_be_stated_in_the_text_config_alone(tmp_path):
    write_gemma(tmp_path, eos_token_id=7)
    for name in "tokenizer.json", "generation_config.json":
        (tmp_path / name).unlink(missing_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["eos_token_id"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert ca.load_model(tmp_path).stop_ids == (7,)

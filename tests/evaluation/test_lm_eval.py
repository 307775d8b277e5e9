"""The real harness, on local task files."""

import json
import sys

import pytest
import torch

pytest.importorskip("lm_eval", reason="the lm-eval extra is not installed")

import datasets
import lm_eval.tasks
import tokenizers
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from safetensors.torch import load_file, save_file

import canvasanneal as ca
from canvasanneal.errors import InputError
from canvasanneal.evaluation.likelihood import log_likelihoods
from canvasanneal.lm_eval import CanvasAnnealLM, main
from canvasanneal.models.config import SmallModelConfig
from canvasanneal.models.small import build_small_model
from canvasanneal.sampling.batcher import digest
from tests.evaluation.support import write_rows
from tests.models.checkpoints import EOS, edit_json, write_checkpoint
from tests.training.support import run, terminated_at

CANVAS = {"length": 8, "steps": 4, "block_length": 4}
ROWS = [{"q": f"{a} + 1 =", "options": ["1", "2", "12 1"], "label": a} for a in range(2)]
TASKS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": "options", "doc_to_target": "label"},
    "write": {"doc_to_target": "{{label}}", "generation_kwargs": {"until": ["2"], "max_gen_toks": 6}},
    "read": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "q"},
}


def requests(*arguments):
    return [Instance("loglikelihood", {}, args, 0, ("task", 7, 1)) for args in arguments]


@pytest.fixture(scope="module")
def sdar(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdar")
    write_checkpoint(folder, "sdar", tokenizer=True)
    return folder


def test_the_command_line_scores_three_kinds_of_task(model, model_folder, tmp_path, monkeypatch):
    data = {
        "data_files": {"test": str(write_rows(tmp_path / "rows.jsonl", ROWS))},
        "cache_dir": str(tmp_path),
    }
    shared = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test", "doc_to_text": "q"}
    for name, own in TASKS.items():
        write_rows(tmp_path / "tasks" / f"{name}.yaml", [{"task": name} | shared | own])
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    # Indexing the harness's own thousands of tasks would take longer than all else here.
    start = lm_eval.tasks.TaskManager.__init__
    monkeypatch.setattr(
        lm_eval.tasks.TaskManager, "__init__", lambda *a, **k: start(*a, **k, include_defaults=False)
    )
    flags = f"--model canvasanneal --model_args pretrained={model_folder},length=8,steps=4,block_length=4 "
    flags += f"--tasks {','.join(TASKS)} --include_path {tmp_path}/tasks --device cpu --log_samples "
    monkeypatch.setattr(sys, "argv", ["lm_eval", *flags.split(), "--output_path", str(tmp_path / "out")])
    main()

    def logged(name):
        [file] = tmp_path.glob(f"out/*/samples_{name}_*.jsonl")
        return [json.loads(line)["filtered_resps"] for line in file.read_text().splitlines()]

    encode, right = model.tokenizer.encode, []
    for row, chosen, [written], [read] in zip(ROWS, *map(logged, TASKS), strict=True):
        prompt = encode(row["q"])
        bounds = log_likelihoods(model, [(prompt, encode(f" {option}")) for option in row["options"]])
        assert [float(bound) for bound, _ in chosen] == pytest.approx(bounds, rel=1e-4)
        right.append(max(bounds) == bounds[row["label"]])
        tokens = ca.sample(model, [prompt], **CANVAS).tokens[0]
        assert written == model.tokenizer.decode(tokens[:6]).partition("2")[0]
        assert [float(read)] == pytest.approx(
            log_likelihoods(model, [(torch.tensor([model.eos_id]), prompt)])
        )
    [results] = (json.loads(file.read_text()) for file in tmp_path.glob("out/*/results_*.json"))
    assert results["results"]["choose"]["acc,none"] == sum(right) / len(right)
    assert results["config"]["canvasanneal"]["samples"] == 128


def test_only_what_the_sampler_writes_is_greedy(model, model_folder):
    tokens = ca.sample(model, [model.tokenizer.encode("1 + 1 =")], length=3, steps=3, block_length=3).tokens[
        0
    ]
    own = model.tokenizer.decode_all(tokens)
    verdicts = CanvasAnnealLM(path=model_folder).loglikelihood(requests(("1 + 1 =", own), ("1 + 1 =", "abc")))
    assert [is_greedy for _, is_greedy in verdicts] == [True, False]


def test_a_chat_prompt_keeps_its_special_tokens_and_a_space_goes_with_its_word(sdar):
    harness, chat = CanvasAnnealLM(pretrained=sdar), [{"role": "user", "content": "Hi"}]
    encode = harness.tokenizer.encode
    opened = harness.apply_chat_template([*chat, {"role": "assistant", "content": "So "}], False)
    pairs = [(torch.cat([harness.tokenizer.encode_prompt(chat), encode("So")]), encode(" the"))]
    pairs += [(encode("h"), encode("e")), (torch.tensor([EOS]), encode("a"))]  # "he" is one token
    found = harness.loglikelihood(requests((opened, "the"), ("h", "e"), ("", "a")))
    assert [bound for bound, _ in found] == pytest.approx(log_likelihoods(harness.model, pairs))


def test_a_document_gets_the_start_token_as_in_the_harnesses_own_model(tmp_path):
    write_checkpoint(tmp_path, "llama", tokenizer=True)
    pipeline = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    pipeline.add_special_tokens(["<s>"])
    start = [("<s>", pipeline.token_to_id("<s>"))]
    pipeline.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=start)
    pipeline.save(str(tmp_path / "tokenizer.json"))
    edit_json(tmp_path / "tokenizer_config.json", bos_token="<s>")
    weights, mask = load_file(tmp_path / "model.safetensors"), start[0][1] + 1
    head = weights["lm_head.weight"]
    head[mask] = (head.sum(0) - head[mask]) / (len(head) - 1)  # the mean, which converting leaves as it is
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    asked = requests(("1 + 1 =", " 2"), ("<s>1 + 1 =", " 2"), ("", "a b"))
    found = []
    for own in ({}, {"add_bos_token": False}):
        ours = CanvasAnnealLM(path=tmp_path, block_size=1, trust_remote_code=True, **own).loglikelihood(asked)
        theirs = HFLM(str(tmp_path), device="cpu", **own).loglikelihood(asked, disable_tqdm=True)
        assert [bound for bound, _ in ours] == pytest.approx([bound for bound, _ in theirs], abs=1e-3)
        found.append(ours[0][0])
    assert found[0] != pytest.approx(found[1], abs=1e-2)


def test_a_special_token_in_a_document_is_text(sdar):
    harness, text = CanvasAnnealLM(path=sdar), "a <|MASK|> <|im_end|>"
    encode = harness.tokenizer.encode
    [(bound, _)] = harness.loglikelihood(requests((text, " <|MASK|>")))
    assert [bound] == pytest.approx(log_likelihoods(harness.model, [(encode(text), encode(" <|MASK|>"))]))


@pytest.mark.parametrize(
    ("written", "settings", "answer"),
    [
        ("<think>Hmm\n\nso</think>four\n\nmore", {}, "four"),
        ("Hmm\n\n[/T] four", {"think_end_token": "[/T]"}, "four"),
        ("<think>four", {}, ""),
        ("    pass", {}, "    pass"),
    ],
)
def test_the_answer_follows_the_thought_and_keeps_its_spaces(
    tmp_path, monkeypatch, written, settings, answer
):
    write_checkpoint(tmp_path, "llada", tokenizer=True)
    pipeline = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    steps = [tokenizers.decoders.ByteLevel(), tokenizers.decoders.Strip(" ", left=1)]  # as Llama 2's does
    pipeline.decoder = tokenizers.decoders.Sequence(steps)
    pipeline.save(str(tmp_path / "tokenizer.json"))
    harness = CanvasAnnealLM(path=tmp_path, length=64, **settings)
    monkeypatch.setattr(harness, "_sample", lambda *_: [harness.tokenizer.encode(written)])
    assert harness.generate_until(requests(("def f():\n", {"until": ["\n\n"]}))) == [answer]


def test_generation_is_cut_as_asked_and_repeats_differ(sdar, caplog):
    harness = CanvasAnnealLM(path=sdar, **CANVAS)
    [whole] = harness.generate_until(requests(("a", {})))
    first = harness.tokenizer.decode(
        ca.sample(harness.model, [harness.tokenizer.encode("a")], **CANVAS).tokens[0, :1]
    )
    asked = [
        {"until": ["never", whole[-1]]},
        {"max_gen_toks": 1, "num_beams": 2},
        *[{"temperature": 5.0}] * 2,
    ]
    stopped, short, *drawn = harness.generate_until(requests(*(("a", options) for options in asked)))
    assert (stopped, short) == (whole[: whole.index(whole[-1])], first)
    assert drawn[0] != drawn[1] and "num_beams" in caplog.text


def test_a_long_text_is_scored_in_windows_and_a_long_prompt_refused(tmp_path):
    write_checkpoint(tmp_path, "llada", tokenizer=True)
    edit_json(tmp_path / "config.json", max_sequence_length=8)
    harness = CanvasAnnealLM(path=tmp_path, samples=2)
    with pytest.raises(InputError, match="document 7 of task needs 9 tokens, and the model takes 8"):
        harness.loglikelihood(requests(("abcdefgx", "y")))
    assert "model" not in vars(harness)
    encode = harness.tokenizer.encode
    windows = [
        (torch.tensor([EOS]), encode("0123456")),
        (encode("3456"), encode("789a")),
        (encode("789a"), encode("b")),
    ]
    expected = sum(log_likelihoods(harness.model, windows, samples=2))
    assert harness.loglikelihood_rolling(requests(("0123456789ab",))) == pytest.approx([expected])


def test_a_checkpoint_is_the_adapter_of_its_step(model_folder, tmp_path):
    quick = {"finetune": "lora", "evaluate": False, "batch_size": 2, "updates_per_round": 1}
    quick |= {"warmup": {"steps": 2, "learning_rate": 0.1}, "checkpoint_every": 1}
    run(model_folder, tmp_path / "short", quick, steps=1)
    with terminated_at(1):
        run(model_folder, tmp_path / "long", quick, steps=3)
    harnesses = [
        CanvasAnnealLM(run=tmp_path / "long", checkpoint=1),
        CanvasAnnealLM(run=tmp_path / "short"),
        CanvasAnnealLM(pretrained=model_folder, peft=tmp_path / "short" / "adapter"),
        CanvasAnnealLM(pretrained=model_folder),
    ]
    *trained, base = (harness.loglikelihood(requests(("1", "23")))[0][0] for harness in harnesses)
    assert trained == pytest.approx([trained[0]] * 3) and base != pytest.approx(trained[0])
    assert harnesses[0].config.sampling.length == 16


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mc_num": 1}, "no setting 'mc_num'.*samples"),
        ({"samples": 0}, "samples is 0"),
        ({"temperature": 1}, "--gen_kwargs"),
        ({"batch_size": "8"}, "max_batch_tokens"),
        ({"run": "elsewhere"}, "either run, or pretrained"),
        ({"checkpoint": 1}, "needs the run"),
        ({"length": 7}, "multiple of block_length"),
    ],
)
def test_bad_settings_are_refused(model_folder, settings, message):
    with pytest.raises(InputError, match=message):
        CanvasAnnealLM(pretrained=model_folder, **settings)


def test_a_models_recipe_gives_its_decoding(sdar):
    config = CanvasAnnealLM(recipe="llada2", pretrained=sdar).config
    assert (config.model.path, config.sampling.threshold) == (str(sdar), 0.95)


def test_a_model_with_uniform_noise_writes_and_has_no_likelihoods(tmp_path):
    small = SmallModelConfig(hidden=16, heads=1, family="diffusion-gemma", canvas=4)
    ca.save_model(model := build_small_model(small, seed=0), tmp_path)
    lm = CanvasAnnealLM(pretrained=str(tmp_path), length=8, steps=4)
    for refused, arguments in (lm.loglikelihood, ("a", "b")), (lm.loglikelihood_rolling, ("a",)):
        with pytest.raises(InputError, match="scored by likelihood needs a mask token"):
            refused(requests(arguments))
    assert "model" not in vars(lm), "the weights must not have loaded"
    key = digest((prompt := model.tokenizer.encode("ab")).numpy().tobytes()) + 1
    [tokens] = ca.sample(model, [prompt], length=8, steps=4, keys=[key]).tokens
    assert lm.generate_until(requests(("ab", {"until": []}))) == [
        model.tokenizer.decode(tokens, prompt.tolist())
    ]

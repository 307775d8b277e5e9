"""What a run logs and prints of its rollouts and accuracies."""

import json
import re
from itertools import groupby

import numpy as np
import pytest
import torch
import yaml

from canvasanneal import get_task, load_model, report, train
from canvasanneal.tasks import Example
from tests.evaluation.support import write_rows
from tests.training.support import TINY, rows

FUNCTIONS = """
def short(completions, log_extra, **_):
    log_extra("letters", list(map(len, completions)))
    return [1 / (1 + len(text)) for text in completions]

def in_training_only(prompts, completions):
    if any("unseen" in prompt for prompt in prompts) and "I do not know." not in completions:
        raise ConnectionError("the judge is down")
    return [float(len(text) % 2) for text in completions]
"""


def trained(tmp_path, model, *flags, **changes):
    (tmp_path / "functions.py").write_text(FUNCTIONS)
    (tmp_path / "tiny.yaml").write_text(yaml.safe_dump(TINY | {"steps": 2, "updates_per_round": 1} | changes))
    flags = ["--config", tmp_path / "tiny.yaml", "--model.path", model, "--output", tmp_path / "run", *flags]
    train.main(list(map(str, flags)))
    return tmp_path / "run"


def test_every_group_is_logged_with_what_explains_its_advantages(warm, tmp_path):
    flags = ["--log_all_groups", "true", "--task.rewards", f"{tmp_path}/functions.py:short"]
    run = trained(tmp_path, warm, *flags, "--objective.scale_advantages", "false", steps=1, evaluate=False)
    samples, [metrics] = rows(run, "samples.jsonl"), rows(run)
    groups = [list(group) for _, group in groupby(samples, lambda sample: sample["group"])]
    assert list(map(len, groups)) == [4] * 5
    rewards = np.array([[sample["reward"] for sample in group] for group in groups])
    advantages = [sample["advantage"] for sample in samples]
    assert advantages == pytest.approx((rewards - rewards.mean(1, keepdims=True)).ravel(), abs=1e-6)
    for sample in samples:
        assert sum(sample["reward_parts"].values()) == pytest.approx(sample["reward"])
        assert sample["logged"] == {"letters": len(sample["completion"])}
        assert sample["gold"].startswith("".join(sorted(sample["prompt"])))
        assert not sample["correct"] or sample["extracted"] == sample["gold"]
        assert sample["cut_off"] == ("".join(sample["tokens"]) == sample["completion"])
    assert any(sample["extracted"] for sample in samples)
    assert metrics["reward_std"] == pytest.approx(rewards.std(1, ddof=1).mean()) != 0
    assert metrics["cut_off_fraction"] == np.mean([sample["cut_off"] for sample in samples])


def test_entropy_is_of_the_predictions_that_the_models_own_tokens_were_drawn_from(warm, tmp_path):
    one_pass = {"length": 16, "steps": 1, "block_length": 16, "temperature": 0.5}
    run = trained(tmp_path, warm, sampling=one_pass, steps=1, evaluate=False, log_all_groups=True)
    model, entropies = load_model(warm, "cpu"), []
    for sample in rows(run, "samples.jsonl"):
        prompt = model.tokenizer.encode_prompt(get_task("sorting").messages(Example(sample["prompt"], None)))
        prefix = model.tokenizer.encode(sample["teacher_prefix"])
        masks = torch.full((16 - len(prefix),), model.mask_id)
        logits = model.logits(torch.cat([prompt, prefix, masks]))[-16:].detach()
        live = len(model.tokenizer.encode(sample["completion"])) + 1
        entropies += torch.special.entr(logits.softmax(1)).sum(1)[len(prefix) : live].tolist()
    assert rows(run)[0]["entropy"] == pytest.approx(np.mean(entropies), rel=1e-4)


def test_accuracies_are_printed_and_logged_for_each_set_as_they_are_measured(warm, tmp_path, capsys):
    task = {"name": "sorting+digit_countdown", "train_limit": 20, "eval_limit": 3}
    task["held_out"] = {"more": {"name": "sorting", "eval_limit": 5}}
    run = trained(tmp_path, warm, task=task, evaluate_every=1, validation={"every": 1, "size": 4})
    printed = capsys.readouterr().out
    for row in rows(run):
        assert f"Validation accuracy at step {row['step']}: {row['validation_accuracy']:.1%}" in printed
    first = rows(run)[0]
    names = ("sorting", "digit_countdown", "more")
    assert [first["eval_graded"], *(first[f"eval_graded/{name}"] for name in names)] == [6, 3, 3, 5]
    lines = [f"Held-out accuracy at step 1: {first['eval_accuracy']:.1%}"]
    lines += [f"  {name}: {first[f'eval_accuracy/{name}']:.1%}" for name in names]
    assert re.search("Evaluating: 0/11\n" + ".*\n".join(lines), printed)
    assert "digit_countdown: 0.0% (95% interval 0.0% to 56.1%; 3 examples)" in printed


def test_examples_that_cannot_be_graded_are_not_wrong(warm, tmp_path, capsys):
    task = {"name": "custom", "rewards": f"{tmp_path}/functions.py:in_training_only"}
    for name, word in (("train_data", "seen"), ("eval_data", "unseen")):
        task[name] = str(
            write_rows(tmp_path / f"{word}.jsonl", ({"prompt": f"{word} {n}"} for n in range(3)))
        )
    run = trained(tmp_path, warm, task=task, evaluate_every=1, curriculum={"p_pure": 1})
    printed = capsys.readouterr().out
    assert "accuracy after RL: unknown (0 of 3 examples graded)" in printed and "the judge is down" in printed
    assert "0.0%" not in printed and "wrong" not in printed
    assert [row["eval_accuracy"] for row in rows(run)] == [None, None]
    after = json.loads((run / "summary.json").read_text())["eval_after"]
    assert (after["accuracy"], after["ungraded"], after["samples"][0]["correct"]) == (None, 3, None)

    report.main([str(run), "--output", str(tmp_path / "page.html")])
    page = " ".join((tmp_path / "page.html").read_text().split())
    assert '<td class="main">not graded' in page and "3 held-out examples could not be graded" in page

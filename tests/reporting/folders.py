"""Run folders with made-up numbers, in the form that training writes."""

import json

import numpy as np
import yaml


def write_log(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def summary_text(**fields):
    return json.dumps({"result": "adapter", "steps": 100, "data_sha256": {}} | fields)


def write_run(path, metrics=None, samples=None, warmup=None, accuracy=None, **settings):
    path.mkdir(parents=True)
    config = {"version": 1, "output": str(path), "seed": 0, "task": {"name": "sorting"}, "steps": 100}
    sections = {"optimizer": {}, "validation": {"size": 100}}
    (path / "config.yaml").write_text(yaml.safe_dump(config | sections | settings))
    for name, rows in (("metrics", metrics), ("samples", samples), ("warmup", warmup)):
        if rows is not None:
            write_log(path / f"{name}.jsonl", rows)
    if accuracy is not None:
        after = {"accuracy": accuracy, "interval": [accuracy - 0.02, accuracy + 0.02]}
        (path / "summary.json").write_text(
            summary_text(steps=settings.get("steps", 100), eval_before=None, eval_after=after)
        )
    return path


def rounds(rewards, updates=1, **more):
    """Each of `more` has a value a round."""
    columns = {"reward": rewards, **more}
    return [
        {"step": number * updates + place + 1, "round": number + 1}
        | {name: values[number] for name, values in columns.items()}
        for number in range(len(rewards))
        for place in range(updates)
    ]


def noisy_rounds(count, seed=0, updates=1):
    rng = np.random.default_rng(seed)
    return rounds((np.linspace(0, 1, count) + rng.normal(0, 0.2, count)).tolist(), updates)


def sample(tokens=("a", "b", "c", "<eos>"), commit_step=(-1, 4, 0, 4), step=1, **changes):
    return {
        "step": step,
        "prompt": "cab",
        "mask_ratio": 0.5 if -1 in commit_step else 1.0,
        "teacher_prefix": "",
        "completion": "".join(token for token in tokens if token != "<eos>"),
        "reward": 1.0,
        "correct": True,
        "tokens": list(tokens),
        "commit_step": list(commit_step),
    } | changes

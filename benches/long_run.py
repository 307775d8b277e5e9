"""A small run that prints its memory after each round: `python -m benches.long_run FOLDER ENGINE ROUNDS`."""

import json
import sys
from pathlib import Path

import psutil
import torch

import canvasanneal as ca


def memory_by_round(folder, engine, rounds):
    """Bytes of the process and of GPU tensors as each round ends. It checkpoints and validates as it goes.

    What the GPU's allocator reserves would not show a leak any better, and moves with each captured graph.
    """
    readings = []

    def watch(step, metrics, model):
        if step % 2 == 0:
            readings.append((psutil.Process().memory_info().rss, torch.cuda.memory_allocated()))

    settings = {
        "output": str(folder),
        "task": {"name": "sorting", "train_limit": 2000},
        "finetune": "full",
        "evaluate": False,
        "warmup": {"steps": 30, "learning_rate": 3e-3},
        "sampling": {"length": 16, "steps": 2, "block_length": 16},
        "steps": 2 * rounds,
        "updates_per_round": 2,
        "batch_size": 4,
        "checkpoint_every": 50,
        "validation": {"every": 50, "size": 16},
        "optimizer": {"learning_rate": 1e-4},
        "engine": {"name": engine},
    }
    ca.run("train", callbacks=watch, **settings)
    return readings


if __name__ == "__main__":
    print(json.dumps(memory_by_round(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))))

"""Check that a full-size LLaDA-MoE loads, rolls out and takes LoRA updates, and in how much memory.

Run `python -m benches.full_size`. It writes 14 GiB of random weights to a temporary folder, and removes them.
A GPU plays two rounds with the paper's sampling, after an evaluation; a CPU plays one short round.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from safetensors.numpy import load_file

LIMITS_GIB = {"bf16": 24, "int8": 10}  # of a CPU's memory
CONTROLS = ["<|endoftext|>", "<|role_end|>", "<|mask|>"]


def write_model(folder, divisor):
    import torch
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    from benches.rollout_model import llada_moe_config, random_policy
    from canvasanneal.models.saving import save_model

    config, device = llada_moe_config(divisor), "cuda" if torch.cuda.is_available() else "cpu"
    size = config["vocab_size"] - len(CONTROLS)
    save_model(random_policy(config | {"eos_token_id": size}, device), folder)
    # Nearly every token spells digits, so that random completions earn different rewards for sorting.
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(f"{n:06d}"[::-1] for n in range(size - 256))]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROLS)
    tokenizer.save(str(folder / "tokenizer.json"))


def train_model(model, run, weights):
    """Without the command line, whose parser a bare GPU host may lack."""
    import torch

    from canvasanneal import distributed
    from canvasanneal.models.config import ModelConfig
    from canvasanneal.rl.curriculum import Curriculum
    from canvasanneal.sampling.config import SamplingConfig
    from canvasanneal.tasks.config import TaskConfig
    from canvasanneal.training.config import TrainConfig
    from canvasanneal.training.runs import train

    on_gpu = torch.cuda.is_available()
    short = {"steps": 2, "batch_size": 1, "sampling": SamplingConfig(32, 8, 32, temperature=0.9)}
    config = TrainConfig(
        output=str(run),
        model=ModelConfig(str(model), dtype="bfloat16", quantize="int8" if weights == "int8" else None),
        task=TaskConfig("sorting", train_limit=64, eval_limit=8),
        curriculum=Curriculum(p_pure=1),
        evaluate=on_gpu,
        updates_per_round=2,
        **({"steps": 4, "batch_size": 4} if on_gpu else short),
    )
    train(config)
    if distributed.rank() == 0:
        (run / "gpu_bytes").write_text(str(torch.cuda.max_memory_reserved() if on_gpu else 0))
    distributed.leave()


def in_child(*arguments, ranks=1):
    """Run this module in a process of its own, and return its seconds and its peak resident GiB."""
    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", ranks] * (ranks > 1)
    command = [sys.executable, *map(str, [*launcher, "-m", "benches.full_size", *arguments])]
    start = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(command, cwd=Path(__file__).parents[1]).pid, 0)
    assert status == 0, f"{' '.join(command)} failed"
    return time.perf_counter() - start, usage.ru_maxrss / 2**20


def measure_training(model, run, weights, ranks=1):
    """A row of figures, for a run that did train its adapter."""
    seconds, peak_gib = in_child("--model", model, "--train", run, "--weights", weights, ranks=ranks)
    updates = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    adapter = load_file(run / "adapter" / "adapter_model.safetensors")
    moved = [factor.any() for name, factor in adapter.items() if "lora_B" in name]  # they start at zero
    assert moved and all(moved), f"only {sum(moved)} of {len(moved)} LoRA B factors moved"
    assert all(update["grad_norm"] > 0 for update in updates), "an update had no gradient"
    gpu_gib = int((run / "gpu_bytes").read_text()) / 2**30
    row = {"weights": weights, "ranks": ranks, "seconds": f"{seconds:.0f}", "host GiB": f"{peak_gib:.1f}"}
    row |= {"GPU GiB": f"{gpu_gib:.1f}"} if gpu_gib else {}
    row["last round's tokens/s"] = f"{updates[-1]['tokens_per_second']:,.1f}"
    # The reference is the same model, so any KL here is rounding that depends on the batch.
    row["KL at step 1"] = f"{updates[0]['kl']:.1e}"
    assert gpu_gib or peak_gib <= LIMITS_GIB[weights], f"over {LIMITS_GIB[weights]} GiB: {row}"
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--weights", nargs="+", choices=LIMITS_GIB, default=list(LIMITS_GIB), help="by default, each in turn")
    add("--divisor", type=int, default=1, help="divide every width, for a quick trial")
    add("--write", type=Path, help="only write the model, to this folder")
    add("--model", type=Path, help="use the model that --write left in this folder")
    add("--train", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.write:
        return write_model(arguments.write, arguments.divisor)
    if arguments.train:
        return train_model(arguments.model, arguments.train, *arguments.weights)
    with tempfile.TemporaryDirectory() as scratch:
        model = (arguments.model or Path(scratch, "model")).resolve()
        if not arguments.model:
            in_child("--divisor", arguments.divisor, "--write", model)
        for weights in arguments.weights:
            row = measure_training(model, Path(scratch, weights), weights)
            print("; ".join(f"{name}: {value}" for name, value in row.items()), flush=True)


if __name__ == "__main__":
    main()

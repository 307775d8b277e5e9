"""Rounds of TRL's `GRPOTrainer`, for test_trl.py: `python -m benches.trl_round JOB.json RESULT.json`.

It runs in a process of its own, which imports nothing of this package.
"""

import json
import sys
import time
import zlib
from pathlib import Path

ROWS_AT_ONCE = 32  # of a micro-batch


def checksum_reward(completion_ids, **_):
    """Unequal replies never tie, so that neither trainer can skip a group, whatever the model has learned."""
    return [zlib.crc32(repr(list(ids)).encode()) / 2**32 for ids in completion_ids]


def train(job, output):
    """The ids of the prompts, and for each round the clock at its end and its mean reply length."""
    import torch
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    clocks, optimizer, rows = [], job["optimizer"], len(job["prompts"]) * job["group_size"]

    class Clock(TrainerCallback):
        def on_step_end(self, *_, **__):
            getattr(torch, job["device"]).synchronize()
            clocks.append(time.perf_counter())

    config = GRPOConfig(
        output_dir=output,
        use_cpu=job["device"] == "cpu",
        bf16=False,  # the weights themselves have the faster dtype, which spares it autocast's copies
        gradient_checkpointing=False,
        max_steps=job["rounds"],
        num_generations=job["group_size"],
        per_device_train_batch_size=min(rows, ROWS_AT_ONCE),
        gradient_accumulation_steps=max(1, rows // ROWS_AT_ONCE),
        max_completion_length=job["length"],
        temperature=1.0,
        beta=0.0,
        loss_type="dapo",  # every token has the same weight
        scale_rewards="none",
        learning_rate=optimizer["learning_rate"],
        lr_scheduler_type="constant",
        adam_beta1=optimizer["betas"][0],
        adam_beta2=optimizer["betas"][1],
        weight_decay=optimizer["weight_decay"],
        max_grad_norm=optimizer["max_grad_norm"],
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    tokenizer = AutoTokenizer.from_pretrained(job["model"], padding_side="left")
    trainer = GRPOTrainer(
        AutoModelForCausalLM.from_pretrained(job["model"], dtype=job["dtype"]),
        reward_funcs=checksum_reward,
        args=config,
        train_dataset=Dataset.from_dict({"prompt": job["prompts"]}),
        processing_class=tokenizer,
        callbacks=[Clock()],
    )
    trainer.train()
    logs = [log for log in trainer.state.log_history if "grad_norm" in log]
    rounds = [
        {"clock": clock, "completion_length": log["completions/mean_length"], "grad_norm": log["grad_norm"]}
        for clock, log in zip(clocks, logs, strict=True)
    ]
    prompt_ids = tokenizer.apply_chat_template(job["prompts"], add_generation_prompt=True, return_dict=False)
    return {"prompt_ids": prompt_ids, "rounds": rounds}


if __name__ == "__main__":
    job, result = map(Path, sys.argv[1:])
    outcome = train(json.loads(job.read_text(encoding="utf-8")), str(result.parent / "trl"))
    result.write_text(json.dumps(outcome), encoding="utf-8")

"""An RL loop of your own: sample, score, update and save, with no trainer.

    python examples/own_loop.py MODEL OUTPUT

MODEL is a folder or hub id, such as the `model/` of a run. It learns to reply with digits alone, by REINFORCE
with a leave-one-out baseline (RLOO). G completions of N tokens for each prompt.
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor

import canvasanneal as ca

QUESTIONS = ("Name a year.", "Pick a number.")
GROUP = 8
SAMPLING = {"length": 16, "block_length": 16, "tokens_per_step": 8, "temperature": 1.0}


def reward(reply: str) -> float:
    """The share of its characters that are digits."""
    return sum(character in "0123456789" for character in reply) / max(len(reply), 1)


def leave_one_out(rewards_G: Tensor) -> Tensor:
    """Each completion's advantage over the mean of the others."""
    return rewards_G - (rewards_G.sum() - rewards_G) / (len(rewards_G) - 1)


def train(path: str, output: Path, steps: int) -> None:
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    model = ca.add_lora(ca.load_model(path, device, dtype), rank=8, targets="all")
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=3e-3)
    prompts = [model.tokenizer.encode_prompt([{"role": "user", "content": text}]) for text in QUESTIONS]

    for step in range(steps):
        mean_reward = 0.0
        for prompt in prompts:
            # The noise follows from the seed, so each step needs a new one.
            group = ca.sample(model, [prompt], group_size=GROUP, seed=step, **SAMPLING)
            rewards_G = torch.tensor([reward(model.tokenizer.decode(tokens)) for tokens in group.tokens])
            logprobs_GN = ca.trajectory_logprobs(
                model,
                prompt,
                group.tokens,
                group.commit_step,
                temperature=SAMPLING["temperature"],
                writes=group.writes,
            )
            loss = -(leave_one_out(rewards_G).to(device)[:, None] * logprobs_GN).mean()
            (loss / len(prompts)).backward()
            mean_reward += rewards_G.mean().item() / len(prompts)
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step + 1}: reward {mean_reward:.3f}")

    ca.save_adapter(model, output / "adapter")  # for ca.load_model(path, adapter=...) or PEFT
    ca.save_model(model, output / "model")  # merged, for ca.load_model or any command's --model.path


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("output", type=Path)
    parser.add_argument("--steps", type=int, default=30)
    arguments = parser.parse_args()
    if arguments.output.exists():
        parser.error(f"{arguments.output} already exists: name a new folder")
    train(arguments.model, arguments.output, arguments.steps)

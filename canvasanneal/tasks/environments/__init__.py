"""Tools and environments, under the contract of TRL's GRPO trainer."""

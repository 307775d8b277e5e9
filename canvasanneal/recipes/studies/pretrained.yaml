# SmolLM2-135M-Instruct is converted to a block model by one SFT run, from which every method starts.
# It reads d1's countdown_cd3_test.jsonl from the current folder.
seeds: 3

shared:
  all: {recipe: smollm}
  train: {recipe: diffu-grpo}

tasks:
  countdown:
    all:
      recipe: countdown
      task: {train_data: generated, eval_data: countdown_cd3_test.jsonl}
    warm-up: {seed: 0, evaluate: true}

methods:
  causal: {label: RL}
  blocks:
    label: RL on block rollouts
    settings: {sampling: {causal: false}, objective: {name: trajectory}, steps: 60}
    seeds: [0]
  sft: {label: Further SFT, command: sft, settings: {steps: 200}, seeds: [1]}

evaluations:
  one-token: {sampling: {tokens_per_step: 1}}
  four-tokens: {sampling: {tokens_per_step: 4}}

run: null
checkpoint: null
version: 1
output: run
resume: false
dry_run: false
card_gb: null
seed: 0
finetune: lora
merge: false
evaluate: false
evaluate_every: 0
checkpoint_every: 100
keep_checkpoints: 2
tensorboard: false
wandb: null
callbacks: []
model:
  path: base
  adapter: null
  dtype: float32
  device: cpu
  block_size: null
  quantize: null
small_model:
  hidden: 64
  layers: 2
  heads: 4
  experts: 4
  top_k: 2
  expert_width: 64
lora:
  rank: 2
  alpha: 4.0
  targets: attention
task:
  name: custom
  train_data: sums.jsonl
  eval_data: sums.jsonl
  traces: null
  train_limit: null
  eval_limit: null
  brief: false
  prompt_column: null
  answer_column: null
  trace_column: null
  checker: null
  instructions: null
  trace_tag: reasoning
  answer_tag: answer
  rewards:
  - reward.py:letters
  reward_weights: null
  reward_timeout: 300.0
  conversational: false
  pass_mark: 1.0
  system_prompt: null
  sources: {}
  held_out: {}
prompts:
  max_tokens: 4096
  too_long: refuse
sampling:
  length: 12
  steps: 4
  block_length: 12
  temperature: 0.9
  cache: null
  threshold: null
  stop_early: false
  max_batch_tokens: null
  cuda_graphs: true
  tokens_per_step: null
  top_p: 1.0
  top_k: null
  remasking: low_confidence
optimizer:
  learning_rate: 0.02
  schedule: constant
  ramp: 0.0001
  betas:
  - 0.9
  - 0.99
  weight_decay: 0.1
  max_grad_norm: 0.2
engine:
  name: auto
  zero_stage: 2
  offload: false
  deepspeed_config: null
  micro_batch_tokens: 8192
  checkpoint_activations: false
  check_memory: true
validation:
  every: 0
  size: 256
steps: 6
anneal_steps: null
batch_size: 2
group_size: 3
updates_per_round: 4
minibatches: 1
log_all_groups: false
curriculum:
  p_pure: 0.5
  alpha:
  - 1.0
  - 5.0
  beta:
  - 5.0
  - 1.0
  uniform: null
  masking: suffix
  reserve: 6
guidance:
  name: canvasanneal
  fade:
  - 0.7
  - 0.9
  hint_share:
  - 0.2
  - 0.6
  hint_length:
  - 5
  - 10
objective:
  name: trajectory
  clip: 0.2
  clip_high: null
  scale_advantages: false
  average: null
  kl_weight: 0.04
  prompt_mask_rate: 0.15
  prefix: hidden
  distillation: 0.0
  states: 8
  thinning: merge
  correction: 2.0
  draws: 2
  bound_power: 1.5
  bound_share: 0.5
warmup:
  steps: 0
  batch_size: 32
  learning_rate: 1.0e-05

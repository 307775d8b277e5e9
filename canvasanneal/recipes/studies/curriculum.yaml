# Every method starts from the same short warm-up, and makes the same number of updates of 16 examples.
seeds: 5
evaluate_every: 20
baseline: diffu-grpo
rival: canvasanneal

shared:
  all:
    model: {dtype: float32, device: cpu}
    small_model: {experts: 1, top_k: 1, expert_width: 128}
    finetune: full
    batch_size: 16
    optimizer: {schedule: linear, ramp: 0.02}
    validation: {every: 1000000, size: 200}  # once, at the end
    checkpoint_every: 400
    keep_checkpoints: 1
  sft: {}
  train:
    updates_per_round: 2
    # The reference is a model that rarely succeeds, and a prompt with a digit hidden has no answer.
    objective: {kl_weight: 0.0, prompt_mask_rate: 0.0}

tasks:
  countdown:
    all:
      task: {name: digit_countdown}
      sampling: {length: 8, steps: 4, block_length: 4}
      steps: 200
    warm-up: &warm-up {steps: 70, batch_size: 32, optimizer: {learning_rate: 8.0e-3, ramp: 0.05}}
  sorting:
    all:
      task: {name: sorting, train_limit: 4000, eval_limit: 300}
      sampling: {length: 12, steps: 6, block_length: 6}
      steps: 200
    warm-up: *warm-up

methods:
  diffu-grpo: {label: diffu-GRPO, recipe: diffu-grpo, learning_rates: &rates [3.0e-4, 1.0e-3, 2.0e-3]}
  canvasanneal: {label: CanvasAnneal, recipe: canvasanneal, learning_rates: *rates}
  trajectory:
    label: Trajectory
    recipe: diffu-grpo
    settings: {objective: {name: trajectory}}
    learning_rates: *rates
  annealed:
    label: Trajectory, curriculum
    settings: {objective: {name: trajectory}}
    learning_rates: *rates
  cached: {label: With the dual cache, variant_of: annealed, settings: {sampling: {cache: dual}}, plotted: false}
  adaptive: {label: Adaptive, recipe: adaptive, learning_rates: *rates, plotted: false}
  fast: {label: Fast, recipe: fast, settings: {minibatches: 1}, learning_rates: *rates}
  sft: {label: SFT, command: sft, learning_rates: [1.0e-3, 3.0e-3, 8.0e-3]}

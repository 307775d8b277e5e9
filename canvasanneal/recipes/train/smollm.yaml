# Causal rollouts have an exact likelihood, and the masked loss keeps decoding by blocks in step with them.
finetune: full
steps: 150
batch_size: 32
group_size: 8
updates_per_round: 1
task: {train_limit: null}
sampling: {causal: true, temperature: 1.0}
optimizer: {learning_rate: 3.0e-5, schedule: linear, ramp: 0.05}
objective:
  advantages: maxrl
  average: tokens
  masked_loss: 0.1
  certainty: 0.99
  kl_weight: 0.0
  prompt_mask_rate: 0.0  # with one digit hidden, the problem has no answer
engine: {micro_batch_tokens: 4096}

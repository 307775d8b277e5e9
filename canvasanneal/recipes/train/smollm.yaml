finetune: full
steps: 30
batch_size: 8
updates_per_round: 1
optimizer: {learning_rate: 1.0e-5, schedule: linear, ramp: 0.05}
objective: {prompt_mask_rate: 0.0}  # with one digit hidden, the problem has no answer

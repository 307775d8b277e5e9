finetune: full
warmup: {steps: 100, batch_size: 32, learning_rate: 3.0e-3}
steps: 300
batch_size: 32
updates_per_round: 1
optimizer: {learning_rate: 1.0e-3, schedule: linear, ramp: 0.02}
objective: {name: trajectory}

model: {bare_prompts: true}
finetune: full
steps: 400
batch_size: 16
optimizer: {learning_rate: 3.0e-4, ramp: 0.05, betas: [0.9, 0.95]}

# The quick start, with a model of DiffusionGemma's form.
include: quickstart
small_model: {family: diffusion-gemma}
warmup: {steps: 115}
steps: 120
batch_size: 16
sampling: {temperature: 1.0}
objective: {kl_weight: 0}
optimizer: {learning_rate: 3.0e-4}

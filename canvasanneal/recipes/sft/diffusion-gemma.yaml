# The adapter, batch and peak rate of TRL's and Automodel's examples.
lora: {rank: 16, alpha: 32, targets: dense}
batch_size: 8
optimizer: {learning_rate: 1.5e-4}
engine: {checkpoint_activations: true}  # or a micro-batch's activations take 40 GiB

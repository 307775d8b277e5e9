include: trajectory
lora: {rank: 16, alpha: 32, targets: dense}
sampling: {temperature: 1.0}
engine: {checkpoint_activations: true}  # or a micro-batch's activations take 40 GiB

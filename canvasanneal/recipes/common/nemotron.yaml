# Its authors' threshold. Training measures accuracy without it, at one token a step.
model: {path: nvidia/Nemotron-Labs-Diffusion-8B}
sampling: {threshold: 0.9, tokens_per_step: 1}

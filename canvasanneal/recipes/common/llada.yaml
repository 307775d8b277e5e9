# Its authors commit one token a step, in blocks of 32.
model: {path: GSAI-ML/LLaDA-8B-Instruct}
sampling: {tokens_per_step: 1}

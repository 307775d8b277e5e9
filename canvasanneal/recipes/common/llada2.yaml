# Its authors' threshold. Training measures accuracy without it, at one token a step.
model: {path: inclusionAI/LLaDA2.0-mini}
sampling: {threshold: 0.95, tokens_per_step: 1}

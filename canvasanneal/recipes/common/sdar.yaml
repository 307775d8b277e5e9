# Its authors' static decoding: one token a step.
model: {path: JetLM/SDAR-4B-Chat}
sampling: {tokens_per_step: 1}

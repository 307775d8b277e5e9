# Its authors' quality mode. Their speed mode has threshold 0.5 and editing_threshold 0.
include: llada2
model: {path: inclusionAI/LLaDA2.1-mini}
sampling: {threshold: 0.7, editing_threshold: 0.5}

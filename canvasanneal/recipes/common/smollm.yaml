# After a task's recipe: a pretrained model that a CPU can train. `sft` converts it to block diffusion; give
# `train` the result as model.path. The canvas suits Countdown: lengthen it for other tasks.
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
task: {brief: true}
sampling: {length: 32, tokens_per_step: 1}

# Its authors decode without blocks, and commit the one position of least entropy.
model: {path: Dream-org/Dream-v0-Instruct-7B}
sampling: {block_length: null, tokens_per_step: 1, remasking: entropy}

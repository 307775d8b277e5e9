# A LLaDA-MoE of 150,000 weights, built on the spot, learns to sort digits. Needs no download and no GPU.
task: {name: sorting}
sampling: {length: 12, steps: 4, block_length: 12}

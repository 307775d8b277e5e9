# The quick start, with a model of DiffusionGemma's form.
include: quickstart
small_model: {family: diffusion-gemma}

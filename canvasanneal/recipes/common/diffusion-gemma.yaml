# Its authors' sampler: the entropy bound, the stopping rule and the temperatures are the defaults.
model: {path: google/diffusiongemma-26B-A4B-it}
sampling: {steps_per_canvas: 48}

"""DiffusionGemma's sampler: a canvas of random tokens is drawn anew at every step, until it settles."""

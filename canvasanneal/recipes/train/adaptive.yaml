# Each prompt's own mask ratio, a visible prefix, and distillation on it.
guidance: {name: adaptive}
curriculum: {p_pure: 0.25}
objective: {prefix: visible, distillation: 0.1}

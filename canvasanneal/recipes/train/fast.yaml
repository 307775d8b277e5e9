include: adaptive
objective: {name: trajectory}
sampling: {cache: auto}

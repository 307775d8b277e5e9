include: adaptive
objective: {name: trajectory}
minibatches: null  # its states cost a forward each, so a completion is learned from only once
sampling: {cache: auto}

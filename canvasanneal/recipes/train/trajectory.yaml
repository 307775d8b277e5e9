# Each completion is learned from once, so that updates stay a small part of a round's cost.
objective: {name: trajectory}
updates_per_round: 8
minibatches: 8

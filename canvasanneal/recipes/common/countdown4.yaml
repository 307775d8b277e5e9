include: llada-moe
task: {name: countdown4, train_limit: 7500}

include: trajectory
lora: {rank: 16, alpha: 32, targets: dense}
sampling: {temperature: 1.0}

def checksum(completions, **_):
    """Varied rewards for a model with random weights."""
    return [sum(text.encode()) % 7 / 3 for text in completions]


def weigh(step, metrics, model):
    """Under ZeRO-3 this needs the whole weight."""
    metrics["head_norm"] = model.lm_head.weight.norm().item()

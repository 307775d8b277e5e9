def reward(completions, **_):
    """Varied rewards for a model with random weights."""
    return [sum(text.encode()) % 7 / 3 for text in completions]

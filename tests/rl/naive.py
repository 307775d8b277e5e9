import torch

from canvasanneal.rl.likelihood import IGNORED


def block_by_block(logits_of, view, size, mask_id):
    """A view's scores [G, N] under a block model, from one forward for each block of each row."""
    prompt, scores = view.contexts[0].tolist(), torch.zeros(view.targets_GN.shape)
    for row, targets in enumerate(view.targets_GN.tolist()):
        clean, state = [*prompt, *view.clean_GN[row]], [*prompt, *view.canvas_GN[row], *[mask_id] * size]
        wanted = [len(prompt) + j for j, target in enumerate(targets) if target != IGNORED]
        for first in sorted({position - position % size for position in wanted}):
            table = logits_of(torch.tensor([*clean[:first], *state[first : first + size]])).log_softmax(-1)
            for position in set(wanted) & set(range(first, first + size)):
                scores[row, position - len(prompt)] = table[position, targets[position - len(prompt)]]
    return scores


def replay(logits_of, model, prompt, tokens, order, temperature=1.0):
    """One row's scores [N], from a forward for each order. A block model's later blocks stay masked."""
    scores, size = torch.zeros(len(tokens)), model.block_size or 1
    rest = torch.full((-(len(prompt) + len(tokens)) % size,), model.mask_id)
    for step in set(order.tolist()) - {-1}:
        state = torch.cat([prompt, tokens.where(order < step, model.mask_id), rest])
        table = (logits_of(state)[len(prompt) :] / temperature).log_softmax(-1)
        scores = torch.where(order == step, table[range(len(tokens)), tokens], scores)
    return scores

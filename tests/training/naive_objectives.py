"""Each objective's published formula, a token at a time.

A row holds its advantage `A`, its `live` positions, each view's `rate`, and for the current, old and
reference policies one {position: log-probability} for each view.
"""

import math

import torch


def clipped(ratio, advantage, config):
    return min(
        ratio * advantage, ratio.clamp(1 - config.clip, 1 + (config.clip_high or config.clip)) * advantage
    )


def k3(gap):
    return gap.exp() - gap - 1


def mean(values):
    values = list(values)
    return sum(values) / len(values) if values else 0.0


def diffu_grpo(groups, config):
    def token(row, j):
        now, old, reference = row.now[0][j], row.old[0][j], row.reference[0][j]
        return config.kl_weight * k3(reference - now) - clipped((now - old).exp(), row.A, config)

    return mean(mean(token(row, j) for j in row.live) for group in groups for row in group)


def added_penalty(groups, config):
    return config.kl_weight * mean(
        mean(k3(reference[j] - now[j]) for j in now if j in row.live)
        for group in groups
        for row in group
        for now, reference in zip(row.now, row.reference, strict=True)
    )


def wd1(groups, config):
    def group_loss(group):
        up, down = (sum(math.exp(sign * row.A) for row in group) for sign in (1, -1))
        return sum(
            (math.exp(-row.A) / down - math.exp(row.A) / up) * sum(row.now[0][j] for j in row.live)
            for row in group
        )

    return mean(map(group_loss, groups)) + added_penalty(groups, config)


def coupled_grpo(groups, config):
    def token(row, j, size):
        t = row.rate[1]
        now, old, reference = (
            (whole[j] + (first[j] / t if j in first else second[j] / (1 - t))) / 2
            for whole, first, second in (row.now, row.old, row.reference)
        )
        return config.kl_weight * k3(reference - now) - clipped(
            (now - old).exp(), row.A * size / (size - 1), config
        )

    return mean(token(row, j, len(group)) for group in groups for row in group for j in row.live)


def espo(groups, config):
    def completion(row, size):
        n = len(row.now[0]) + len(row.now[1])
        now, old, reference = (
            mean(
                sum((n + 1) / len(half) * sum(half.values()) for half in views[draw : draw + 2] if half) / 2
                for draw in range(0, len(views), 2)
            )
            for views in (row.now, row.old, row.reference)
        )
        surrogate = clipped(((now - old) / n).exp(), row.A * size / (size - 1), config)
        return config.kl_weight * (now - reference) ** 2 / (2 * n) - surrogate

    return mean(completion(row, len(group)) for group in groups for row in group)


def spg(groups, config):
    def score(row):
        b, views = config.bound_power, [{j: view[j] for j in view if j in row.live} for view in row.now]
        lower = mean(mean(view.values()) for view in views)
        upper = mean(
            torch.log(
                mean((b * view[j]).exp() / (len(view) / len(row.live)) if j in view else 0 for view in views)
            )
            for j in set().union(*views)
        )
        return lower if row.A > 0 else config.bound_share * upper / b + (1 - config.bound_share) * lower

    rows = [row for group in groups for row in group]
    total = -sum(len(row.live) * row.A * score(row) for row in rows) / sum(len(row.live) for row in rows)
    return total + added_penalty(groups, config)

"""The forward process of Eq. 2: which tokens of a reply are noised, and at what rate. N is its length."""

import numpy as np

_MIN_MASK_RATE = 0.001


def draw_masks(
    length: int, block_size: int | None, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Which of a reply's positions are masked [N], and at what rate [N]. A block model's reply ends a block.

    A bidirectional model has one rate, uniform from 0.001 to 1. A block has from one mask to all, evenly, as
    it has over its denoising steps.
    """
    if not block_size:
        rate = rng.uniform(_MIN_MASK_RATE, 1.0)
        return rng.random(length) < rate, np.full(length, rate)
    shared = -length % block_size  # the first block's positions that the prompt fills
    open_BL = (np.arange(shared + length) >= shared).reshape(-1, block_size)
    count_B = rng.integers(1, open_BL.sum(axis=1), endpoint=True)
    rate_B = count_B / open_BL.sum(axis=1)
    return choose(open_BL, count_B, rng).flatten()[shared:], rate_B.repeat(block_size)[shared:]


def corrupt(
    tokens_N: np.ndarray, block_size: int, vocab_size: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Whole blocks of tokens under uniform noise [N], and the rate [N], which each block draws evenly."""
    length = len(tokens_N)
    rate_N = rng.uniform(_MIN_MASK_RATE, 1.0, length // block_size).repeat(block_size)
    return np.where(rng.random(length) < rate_N, rng.integers(vocab_size, size=length), tokens_N), rate_N


def choose(among_GN: np.ndarray, counts_G: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A random subset of each row's marked positions, of the given size. All are equally likely."""
    ranks_GN = np.where(among_GN, rng.random(among_GN.shape), 2).argsort(axis=1).argsort(axis=1)
    return among_GN & (ranks_GN < counts_G[:, None])

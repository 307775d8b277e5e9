"""Numbers on which every back end must agree. The others read them here too, so this imports no Triton."""

from typing import Literal, get_args

Remasking = Literal["low_confidence", "entropy", "margin", "random"]
REMASKINGS = get_args(Remasking)  # in the order of the enum in csrc/sampling.cpp

# A weight of exp(FAINTEST) or less counts as 0. A million of them are lost in fp32 beside a weight of 1, and
# far fainter ones have subnormal products, which some processors are slow to make.
FAINTEST = -32.0
ROTATION = 64  # neighbours in a row that are mixed before the row is rounded to int8
ROTATION_GAIN = 8.0  # √ROTATION: of sums and differences alone, over an orthonormal rotation
MOST_READERS = 3  # norms of the residual stream that `sandwich_norm` gives, as in csrc/sandwich.cpp
SPAN = 4096  # tokens of the vocabulary that are reduced together
TINY = 1e-20  # added to a sum of sigmoids, which can all round to 0


def padded(width: int) -> int:
    """The values in a quantised row."""
    return (width + ROTATION - 1) // ROTATION * ROTATION

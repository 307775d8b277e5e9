"""A policy whose experts, MLPs and projections are held and multiplied in int8."""

from typing import TypeVar

from canvasanneal.errors import InputError
from canvasanneal.models.layers import Matrices
from canvasanneal.models.policy import Policy
from canvasanneal.models.transformer import Transformer

Kind = TypeVar("Kind", bound=Policy)


def quantize_policy(policy: Kind) -> Kind:
    """Quantise in place. The embedding, head, norms, routers, biases and adapter keep their precision."""
    if not isinstance(policy, Transformer) or policy.quantize:
        raise InputError("only a model of a known family can be quantised, and only once")
    for module in policy.modules():
        if isinstance(module, Matrices):
            module.quantize()
    policy.quantize = "int8"
    return policy

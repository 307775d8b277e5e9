"""How many tokens are denoised at once when the user has not said."""

import math

import psutil
import torch

from canvasanneal.models.policy import Policy

# Past these a larger batch is no faster.
_MOST_TOKENS = {"cuda": 65536, "cpu": 16384}
# A generous bound on a pass's live activations, in hidden sizes a token; routed experts are most of it.
_ACTIVATION_WIDTHS = 40


def bytes_per_token(model: Policy, cached: bool) -> int:
    cache = math.prod(model.cache_shape(1) or (0,)) if cached or model.block_size else 0
    logits = 0 if model.static else model.vocab_size  # a masked LM's head is not chunked
    return (_ACTIVATION_WIDTHS * model.hidden_size + cache + logits) * model.dtype.itemsize


def default_batch_tokens(model: Policy, cached: bool) -> int:
    """What fits in a third of the memory beside the weights; the rest is the learner's.

    Total memory is used rather than free memory, so that a rerun forms the same batches.
    """
    device = model.device
    on_gpu = device.type == "cuda"
    total = torch.cuda.get_device_properties(device).total_memory if on_gpu else psutil.virtual_memory().total
    return batch_tokens_on(model, cached, device, total)


def batch_tokens_on(model: Policy, cached: bool, device: torch.device, total: int) -> int:
    """The default on a device of `total` bytes, where the model need not be yet."""
    spare = total - sum(weight.nbytes for weight in model.parameters())
    return max(1, min(_MOST_TOKENS[device.type], spare // 3 // bytes_per_token(model, cached)))

"""What denoising costs: how many tokens fit at once, and how many a row runs."""

import math

import numpy as np
import psutil
import torch
from torch import Tensor

from canvasanneal.models.policy import Policy
from canvasanneal.sampling.config import SamplingConfig

# Past these a larger batch is no faster.
_MOST_TOKENS = {"cuda": 65536, "cpu": 16384}
# A generous bound on a pass's live activations, in hidden sizes a token; routed experts are most of it.
_ACTIVATION_WIDTHS = 40
_MOST_SPARE = (
    15  # batches of idle text: a small model's would otherwise be limited only by the host's records
)


def bytes_per_token(model: Policy, cached: bool) -> int:
    cache = math.prod(model.cache_shape(1) or (0,)) if cached or model.block_size else 0
    logits = 0 if model.static else model.vocab_size  # a masked LM's head is not chunked
    return (_ACTIVATION_WIDTHS * model.hidden_size + cache + logits) * model.dtype.itemsize


def default_batch_tokens(model: Policy, cached: bool) -> int:
    """What fits in a third of the memory beside the weights; the rest is the learner's.

    Total memory is used rather than free memory, so that a rerun forms the same batches.
    """
    return batch_tokens_on(model, cached, model.device, _total_bytes(model.device))


def spare_cells(model: Policy) -> int:
    """The cells of KV cache that a block model can keep for later turns, beyond its default batch.

    They take half of what the batch leaves of its third, since a cache that grows is held twice for a moment.
    """
    batch = default_batch_tokens(model, cached=True)
    third = (_total_bytes(model.device) - sum(weight.nbytes for weight in model.parameters())) // 3
    cell = math.prod(model.cache_shape(1) or ()) * model.dtype.itemsize
    return min(max(third - batch * bytes_per_token(model, cached=True), 0) // 2 // cell, _MOST_SPARE * batch)


def _total_bytes(device: torch.device) -> int:
    on_gpu = device.type == "cuda"
    return torch.cuda.get_device_properties(device).total_memory if on_gpu else psutil.virtual_memory().total


def batch_tokens_on(model: Policy, cached: bool, device: torch.device, total: int) -> int:
    """The default on a device of `total` bytes, where the model need not be yet."""
    spare = total - sum(weight.nbytes for weight in model.parameters())
    return max(1, min(_MOST_TOKENS[device.type], spare // 3 // bytes_per_token(model, cached)))


def tokens_run(model: Policy, config: SamplingConfig, prompt: int, canvas_N: Tensor) -> int:
    """The tokens that a row's steps run under fitted settings: the most, with a threshold or early stop.

    A block model's prompt, which the rows of a group share, is left out.
    """
    size, width = config.block_tokens, prompt + len(canvas_N)
    before = 0 if config.causal else prompt - model.blocks.first(prompt)
    masked = np.pad(canvas_N.numpy(force=True) == model.mask_id, (before, 0))
    masked_BL = np.pad(masked, (0, -len(masked) % size), constant_values=True).reshape(-1, size)
    masks_B, opens_B = masked_BL[:, model.blocks.causal_first :].sum(1), masked_BL.any(1)
    if config.tokens_per_step and config.threshold is None:
        steps_B = -(-masks_B // config.tokens_per_step)
    else:
        steps_B = np.minimum(masks_B, config.steps_per_block)
    if config.causal:
        return len(canvas_N) - int(opens_B.argmax())
    if model.block_size:
        return int((steps_B + opens_B).sum()) * size  # a finished block runs once more, to be stored
    windows = {None: width, "prefix": len(canvas_N) - size * np.arange(len(masks_B)), "dual": size}
    return int((opens_B * width + (steps_B - opens_B) * windows[config.cache]).sum())

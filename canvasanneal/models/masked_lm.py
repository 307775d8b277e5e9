"""Any masked LM of transformers, as a policy.

Shapes: B sequences, L padded length, R positions that are predicted, D hidden size, V vocabulary.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from canvasanneal import ops
from canvasanneal.errors import InputError, first_line, require
from canvasanneal.models.files import Settings
from canvasanneal.models.layers import Linear
from canvasanneal.models.packing import Batch, Packed
from canvasanneal.models.policy import Origin, Policy, tempered
from canvasanneal.ops.sampling import draw


class MaskedLM(Policy):
    ignores_padding: bool
    """Whether padding changes no logit. If it does, as under convolutions, each sequence runs alone."""
    fused_head: bool
    """Whether the logits are one linear layer's output, so that `linear_logprobs` can stand for it."""

    def __init__(self, model: Any, origin: Origin) -> None:
        super().__init__(origin)
        self.model: Any = model.eval()
        config = model.config
        self.vocab_size, self.hidden_size = config.vocab_size, config.hidden_size
        self.num_layers = config.num_hidden_layers
        # RoBERTa's positions start after its padding index.
        table = getattr(getattr(self.model.base_model, "embeddings", None), "position_embeddings", None)
        skipped = getattr(table, "padding_idx", None)
        self.max_length = config.max_position_embeddings - (0 if skipped is None else skipped + 1)
        self.pad_id: int = (
            self.eos_id if getattr(config, "pad_token_id", None) is None else config.pad_token_id
        )
        self.ignores_padding, self.fused_head = (True, True) if self.device.type == "meta" else self._probe()

    def train(self, mode: bool = True) -> "MaskedLM":
        self.training = mode  # the wrapped model stays in evaluation mode, without dropout
        return self

    def predict(self, batch: Batch) -> Tensor:
        assert isinstance(batch, Packed)  # a masked LM has no blocks
        length_B = batch.tokens.bounds.diff()
        if self.ignores_padding:
            return self._padded_pass(batch.ids_T, length_B[length_B > 0], batch.read_R, self.pad_id)
        bounds, reads = batch.tokens.bounds.tolist(), batch.read_R.split(batch.reads.bounds.diff().tolist())
        alone = [
            self._padded_pass(batch.ids_T[start:end], length_B[index, None], read_R - start, self.pad_id)
            for index, ((start, end), read_R) in enumerate(zip(pairwise(bounds), reads, strict=True))
            if end > start
        ]
        return torch.cat(alone)

    def _padded_pass(self, ids_T: Tensor, length_B: Tensor, read_R: Tensor, pad_id: int) -> Tensor:
        """Logits of the tokens `read_R`. The head sees no others."""
        real_BL = torch.arange(int(length_B.max()), device=ids_T.device) < length_B[:, None]
        ids_BL = torch.full_like(real_BL, pad_id, dtype=torch.int64).masked_scatter(real_BL, ids_T)
        read_R = real_BL.flatten().nonzero()[read_R, 0]

        def keep_reads(module: nn.Module, inputs: Any, output: Any) -> None:
            output.last_hidden_state = output.last_hidden_state.flatten(0, 1)[read_R][None]

        with ExitStack() as stack:
            stack.enter_context(self.model.base_model.register_forward_hook(keep_reads))
            if self.checkpoint_activations and torch.is_grad_enabled():
                for layer in self._layers().values():
                    stack.enter_context(
                        _running(layer, partial(checkpoint, layer.forward, use_reentrant=False))
                    )
            return self.model(input_ids=ids_BL, attention_mask=real_BL.long(), return_dict=True).logits[0]

    def score(self, batch: Batch, targets: Tensor, temperature_R: Tensor | None) -> Tensor:
        if not self.fused_head:
            logits_RV = tempered(self.predict(batch), temperature_R)
            if targets.ndim == 1:
                return ops.token_logprobs(logits_RV, targets)
            return torch.stack([ops.token_logprobs(logits_RV, column) for column in targets.unbind(1)], 1)
        head = self.model.get_output_embeddings()

        def logprobs(hidden_1RD: Tensor) -> Tensor:
            temperature = 1.0 if temperature_R is None else temperature_R
            return ops.linear_logprobs(hidden_1RD[0], head.weight, targets, head.bias, temperature)[None]

        with _running(head, logprobs):
            return self.predict(batch)

    def draw(
        self, batch: Batch, pick_N: Tensor, keys_N: Tensor, temperature_N: Tensor, **options: Any
    ) -> tuple[Tensor, ...]:
        logits_NV = self.predict(batch)[pick_N]
        return draw(logits_NV, keys_N, mask_id=self.mask_id, temperature=temperature_N, **options)

    def published_name(self, name: str) -> str:
        return name.removeprefix("model.")

    def projections(self) -> dict[str, bool]:
        return {
            f"{prefix}.{name}": "att" in f"{prefix}.{name}".lower()
            for prefix, layer in self._layers().items()
            for name, module in layer.named_modules()
            if isinstance(module, nn.Linear | Linear)
        }

    def _layers(self) -> dict[str, nn.Module]:
        """The members of the outermost module lists."""
        layers: dict[str, nn.Module] = {}
        for name, module in self.named_modules():
            if isinstance(module, nn.ModuleList) and not name.startswith(tuple(f"{key}." for key in layers)):
                layers |= {f"{name}.{index}": layer for index, layer in enumerate(module)}
        return layers

    @torch.no_grad()
    def _probe(self) -> tuple[bool, bool]:
        """Try a small batch with two kinds of padding, to learn `ignores_padding` and `fused_head`."""
        ids_T = torch.full((12,), self.mask_id, device=self.device)
        batch = ids_T, ids_T.new_tensor([4, 8]), torch.arange(4, device=self.device)
        head, projected = self.model.get_output_embeddings(), []
        with ExitStack() as stack:
            if isinstance(head, nn.Linear):
                stack.enter_context(head.register_forward_hook(lambda _, x, y: projected.append(y.clone())))
            logits_RV = self._padded_pass(*batch, self.pad_id)
        ignores_padding = torch.equal(logits_RV, self._padded_pass(*batch, self.mask_id))
        return ignores_padding, ignores_padding and len(projected) == 1 and torch.equal(
            projected[0][0], logits_RV
        )


@contextmanager
def _running(module: nn.Module, forward: Any) -> Iterator[None]:
    """Give a module another `forward` for one pass. Its hooks, and so ZeRO-3's gathers, still run."""
    module.forward = forward
    try:
        yield
    finally:
        del module.forward


def is_masked_lm(config: Settings) -> bool:
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    return (
        config.get("model_type") in MODEL_FOR_MASKED_LM_MAPPING_NAMES
        and not config.get("is_decoder")
        and not config.get("is_encoder_decoder")
    )


def load_masked_lm(folder: Path, origin: Origin, device: torch.device, dtype: torch.dtype) -> MaskedLM:
    from transformers import AutoConfig, AutoModelForMaskedLM

    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        if device.type == "meta":
            with device:
                return MaskedLM(AutoModelForMaskedLM.from_config(config, dtype=dtype), origin)
        model, report = AutoModelForMaskedLM.from_pretrained(
            folder, config=config, dtype=dtype, output_loading_info=True, ignore_mismatched_sizes=True
        )
    except (OSError, ValueError) as error:
        raise InputError(f"{folder}: {first_line(error)}") from error
    # Extra tensors are allowed: BERT's checkpoints carry a pooler and a second head.
    unusable = sorted([*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])])
    require(
        not unusable, f"{folder}: tensors are missing or do not fit config.json: {', '.join(unusable[:3])}"
    )
    return MaskedLM(model.to(device), origin)

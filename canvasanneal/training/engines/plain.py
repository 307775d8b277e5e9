"""The engine of a lone process."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from canvasanneal.models.policy import Policy
from canvasanneal.training.config import OptimizerConfig
from canvasanneal.training.engines.base import WEIGHTS, Engine, Loss, adamw


class TorchEngine(Engine):
    description = "torch"

    def __init__(self, policy: Policy, config: OptimizerConfig) -> None:
        super().__init__(policy)
        self._policy = policy
        self._max_grad_norm = config.max_grad_norm
        # An fp32 weight shares its storage with its master.
        self._masters = {name: weight.detach().float() for name, weight in self.trained.items()}
        self.optimizer = adamw(self._masters.values(), config)
        self._descend([])  # creates the optimizer's state; the learning rate is still 0
        self.forget_moments()

    @contextmanager
    def whole_policy(self) -> Iterator[Policy]:
        with torch.no_grad():
            yield self._policy

    def _descend(self, losses: Sequence[Loss]) -> float:
        masters = list(self._masters.values())
        for loss in losses:
            loss(self._policy).backward()
            for master, weight in zip(masters, self.trained.values(), strict=True):
                if (grad := weight.grad) is not None:  # summed in fp32, whatever the model's dtype
                    master.grad = grad.float() if master.grad is None else master.grad.add_(grad)
                    weight.grad = None
        for master in masters:
            if master.grad is None:
                master.grad = torch.zeros_like(master)

        norm = torch.nn.utils.clip_grad_norm_(masters, self._max_grad_norm)
        if norm.isfinite():
            self.optimizer.step()
            for name in self.trained:
                self._publish(name)
        self.optimizer.zero_grad()
        return float(norm)

    def read(self, kind: str, name: str) -> Tensor:
        master = self._masters[name]
        return master if kind == WEIGHTS else self.optimizer.state[master][kind]

    def _write(self, kind: str, name: str, value: Tensor) -> None:
        self.read(kind, name).copy_(value)
        if kind == WEIGHTS:
            self._publish(name)

    def _publish(self, name: str) -> None:
        if self.trained[name].dtype != torch.float32:
            self.trained[name].detach().copy_(self._masters[name])

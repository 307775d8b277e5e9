"""What the training loops ask of an engine."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from canvasanneal.models.joints import StoredTensors
from canvasanneal.models.policy import Policy
from canvasanneal.training.config import OptimizerConfig

Loss = Callable[[Policy], Tensor]
"""Calls the policy exactly once: under ZeRO-3 each forward is a collective, which all ranks must match."""

WEIGHTS = "weights"
MOMENTS = ("exp_avg", "exp_avg_sq")


class Engine(ABC):
    """Owns the fp32 master weights and AdamW's state. All ranks call each method together."""

    description: str
    optimizer: torch.optim.AdamW

    def __init__(self, policy: Policy) -> None:
        self.trained = {name: weight for name, weight in policy.named_parameters() if weight.requires_grad}
        self.stored = StoredTensors(policy)
        self.origin = policy.origin
        self.applied_updates = 0

    @abstractmethod
    def whole_policy(self) -> AbstractContextManager[Policy]:
        """The policy with all its weights at hand, for work that each rank does alone, without gradients."""

    @abstractmethod
    def _descend(self, losses: Sequence[Loss]) -> float: ...

    @abstractmethod
    def read(self, kind: str, name: str) -> Tensor:
        """A whole fp32 tensor of one trained parameter: its WEIGHTS, or one of its MOMENTS."""

    @abstractmethod
    def _write(self, kind: str, name: str, value: Tensor) -> None: ...

    def update(self, losses: Sequence[Loss], learning_rate: float) -> float:
        """One step down the sum of every rank's losses, of which a rank may have none.

        Returns the gradient's norm before clipping. If that is not finite, nothing has changed on any rank.
        """
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        norm = self._descend(losses)
        self.applied_updates += norm < float("inf")
        return norm

    def state(self) -> Iterator[tuple[str, Tensor]]:
        """The state, a tensor at a time, in a form that any engine on any number of ranks restores."""
        yield "applied_updates", torch.tensor(self.applied_updates)
        for kind in (WEIGHTS, *MOMENTS):
            for name in self.trained:
                yield from self.stored.split(name, self.read(kind, name), f"{kind}/")

    def restore(self, stored: Callable[[str], Tensor]) -> None:
        for kind in (WEIGHTS, *MOMENTS):
            for name in self.trained:
                self._write(kind, name, self.stored.join(name, stored, f"{kind}/"))
        self._set_applied_updates(int(stored("applied_updates")))

    def close(self) -> None:  # noqa: B027
        """Let go of the model, so that a later run in this process has its memory."""

    def forget_moments(self) -> None:
        for state in self.optimizer.state.values():
            for moment in MOMENTS:
                state[moment].zero_()
        self._set_applied_updates(0)

    def _set_applied_updates(self, count: int) -> None:
        self.applied_updates = count
        for state in self.optimizer.state.values():
            state["step"].fill_(count)


def adamw(weights: Iterable[Tensor], config: OptimizerConfig) -> torch.optim.AdamW:
    return torch.optim.AdamW(
        weights, lr=0.0, betas=config.betas, weight_decay=config.weight_decay, fused=True
    )


def twin(policy: Policy, replaced: dict[str, Tensor]) -> Policy:
    """A second set of modules over the same weights, but for the `replaced` ones, which are frozen."""
    memo: dict[int, object] = {id(shared): shared for shared in (policy.tokenizer, *policy.buffers())}
    for name, weight in policy.named_parameters():
        memo[id(weight)] = nn.Parameter(replaced[name], requires_grad=False) if name in replaced else weight
    return copy.deepcopy(policy, memo)

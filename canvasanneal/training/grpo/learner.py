"""One update: a minibatch's loss in micro-batches, and what it logs. B groups, G completions each."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

from torch import Tensor

from canvasanneal import distributed
from canvasanneal.models.policy import Policy
from canvasanneal.rl.likelihood import view_logprobs
from canvasanneal.rl.losses import objective_terms
from canvasanneal.rl.rollouts import Rollouts
from canvasanneal.training.batching import my_micro_batches
from canvasanneal.training.config import TrainConfig
from canvasanneal.training.engines.base import Engine
from canvasanneal.training.grpo.minibatches import Piece, cut, minibatch
from canvasanneal.training.grpo.scorer import Scorer
from canvasanneal.training.grpo.supervised import supervised_loss, supervised_pieces, supervised_terms

_GAP, _REPLAYED = "sampler_gap/sum", "sampler_gap/count"


@dataclass
class Learner:
    config: TrainConfig
    skeleton: Policy

    def __post_init__(self) -> None:
        self.scorer = Scorer(self.config, self.skeleton)

    def update(self, engine: Engine, step: int, rollouts: Rollouts) -> dict[str, Any]:
        """Descend the loss once, and return the update's metrics."""
        config, pieces = self.config, list(self.pieces(rollouts, step))
        covered_BGN, shares = self.scorer.viewer.covered(rollouts), list[dict[str, Tensor]]()

        def loss(chosen: list[int], policy: Policy) -> Tensor:
            terms = self._terms(policy, rollouts, step, [pieces[index] for index in chosen], covered_BGN)
            shares.append({name: value.detach() for name, value in terms.items()})
            return terms["loss"]

        rate = config.optimizer.rate_at(step, config.steps)
        costs = [piece.tokens(self.skeleton.blocks) for piece in pieces]
        micro_batches = my_micro_batches(costs, config.engine.micro_batch_tokens)
        norm = engine.update([partial(loss, chosen) for chosen in micro_batches], rate)
        return {**self._metrics(shares), "grad_norm": norm, "learning_rate": rate}

    def pieces(self, rollouts: Rollouts, step: int) -> Iterator[Piece]:
        """What an update scores, for the objective and for the supervised terms."""
        runs_ties = self.scorer.reference is not None or not self.scorer.objective.skips_tied_groups
        for group, rows_G in enumerate(minibatch(self.config, step)):
            if not rows_G.any():
                continue
            wholes = list(supervised_pieces(self.config, self.skeleton, rollouts, step, group, rows_G))
            if runs_ties or rollouts.advantages_BGN[group].any():
                wholes.insert(0, Piece(group, rows_G, self.scorer.views_to_learn(rollouts, group, step)))
            for whole in wholes:
                yield from cut(whole, self.config.engine.micro_batch_tokens, self.skeleton.blocks)

    def _terms(
        self, policy: Policy, rollouts: Rollouts, step: int, pieces: list[Piece], covered_BGN: Tensor
    ) -> dict[str, Tensor]:
        """A micro-batch's shares of the loss and of each metric, from one forward."""
        config, rows = self.config.objective, int(minibatch(self.config, step).sum())
        own, supervised = [p for p in pieces if not p.term], [p for p in pieces if p.term]
        logprobs = view_logprobs(policy, [view for piece in own + supervised for view in piece.views])
        now, denoised = logprobs.tensor_split([len(logprobs) - len(supervised)])
        terms = {"loss": logprobs.new_zeros(())}
        if own:
            now_BVGN = now.unflatten(0, (len(own), -1))
            scores, gaps = self.scorer.scores(rollouts, step, own, now_BVGN, covered_BGN)
            terms = objective_terms(self.scorer.objective, scores, config)
            terms[_GAP], terms[_REPLAYED] = gaps
        for term, metric in supervised_terms(self.config).items() if supervised else ():
            terms[metric] = supervised_loss(term, supervised, denoised, rows)
            terms["loss"] = terms["loss"] + getattr(config, term) * terms[metric]
        return terms

    def _metrics(self, shares: list[dict[str, Tensor]]) -> dict[str, Any]:
        """The sums of every rank's shares."""
        objective, has_reference = self.scorer.objective, self.scorer.reference is not None
        sums: dict[str, Any] = {"loss": 0.0, "kl": 0.0 if has_reference else None}
        mine = [(name, value.item()) for share in shares for name, value in share.items()]
        for name, value in chain(*distributed.gather(mine)):
            sums[name] = (sums.get(name) or 0.0) + value
        if objective.has_ratio and _GAP not in sums:  # every group was tied and skipped
            sums["clip_fraction"] = 0.0
        gap, replayed = sums.pop(_GAP, 0), sums.pop(_REPLAYED, 0)
        for metric in supervised_terms(self.config).values():
            sums[metric] = sums.pop(metric, 0.0)
        return sums | ({"sampler_gap": gap / replayed if replayed else None} if objective.replays else {})

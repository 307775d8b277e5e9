"""A trajectory update against a forward for each state on transformers, and its share of a round's work."""

from dataclasses import replace

import torch
from torch.nn import functional

from benches.learner_baseline import BaselineLearner
from benches.paper_run import skeleton_for
from benches.rollout_model import llada_moe_config, random_policy, rollout_flops
from benches.test_learner import GROUP, OurLearner, random_rollouts, rows_of
from canvasanneal import cli
from canvasanneal.models.blocks import NO_BLOCKS
from canvasanneal.models.config import LoraConfig
from canvasanneal.models.joints import stored_factors
from canvasanneal.models.lora import init_adapter
from canvasanneal.settings import recipes
from canvasanneal.training.config import TrainConfig
from canvasanneal.training.grpo.learner import Learner

RECIPE = cli.resolve(TrainConfig, recipes.load("gsm8k+trajectory", "train"))


def with_commit_steps(rollouts, sampling):
    """Each block is filled in an order of its own, as the sampler would."""
    generator, size = torch.Generator().manual_seed(0), sampling.block_length
    noise = torch.rand(rollouts.tokens_BGN.shape, generator=generator) + torch.arange(sampling.length) // size
    return replace(rollouts, commit_step_BGN=noise.argsort().argsort() * sampling.steps // sampling.length)


def replay(learner, prompts_BP, completions_BN, advantages_B, step_BN, states):
    """The first update of a round: a reference and a current forward of every row, for each state."""
    loss_weight, penalty = 1 / (len(prompts_BP) * states), learner.config.objective.kl_weight
    state_BN = step_BN * states // (step_BN.max() + 1)
    for state in range(states):
        canvas_BN = completions_BN.masked_fill(state_BN >= state, learner.mask_id)
        inputs = torch.cat([prompts_BP, canvas_BN], dim=1)

        def logprobs(inputs=inputs, scored_BN=state_BN == state):
            logits = learner.model(inputs, logits_to_keep=step_BN.shape[1]).logits[scored_BN].float()
            tempered = logits / learner.config.sampling.temperature
            losses = functional.cross_entropy(tempered, completions_BN[scored_BN], reduction="none")
            return -losses.view(len(inputs), -1)

        with torch.no_grad(), learner.model.disable_adapter():
            reference = logprobs()
        now = logprobs()
        gain, gap = (now - now.detach()).exp() * advantages_B[:, None], reference - now
        (loss_weight * (penalty * (gap.exp() - gap - 1) - gain).mean(dim=1).sum()).backward()
    torch.nn.utils.clip_grad_norm_(learner.trained.values(), learner.config.optimizer.max_grad_norm)
    learner.optimizer.step()
    learner.optimizer.zero_grad()


def one_update(length, states, rank):
    """Of one group. The rollouts are made up, so there is no sampler to correct for."""
    return replace(
        RECIPE,
        batch_size=1,
        updates_per_round=1,
        minibatches=1,
        lora=LoraConfig(rank=rank, alpha=rank / 2),
        sampling=replace(
            RECIPE.sampling, length=length, steps=length // 2, block_length=min(32, length // 2)
        ),
        objective=replace(RECIPE.objective, states=states, correction=None),
    )


def test_baseline_makes_the_same_update():
    config = one_update(length=16, states=4, rank=4)
    policy = random_policy(llada_moe_config(32, 2), "cpu", torch.float32)
    rollouts = with_commit_steps(random_rollouts(policy, 1, 8, 16), config.sampling)
    theirs = BaselineLearner(policy, "eager", config)
    init_adapter(policy, config.lora, seed=0)
    generator = torch.Generator().manual_seed(0)
    for factor, same in zip(stored_factors(policy).values(), theirs.trained.values(), strict=True):
        same.data.copy_(factor.data.normal_(std=0.1, generator=generator))
    ours = OurLearner(policy, config)
    ours.learn(rollouts)
    replay(theirs, *rows_of(rollouts, "cpu"), rollouts.commit_step_BGN[0], states=4)
    found = torch.cat([value.flatten() for value in stored_factors(policy, ours.first_moments()).values()])
    moments = [theirs.optimizer.state[each]["exp_avg"].flatten() for each in theirs.trained.values()]
    assert (found - torch.cat(moments)).norm() < 1e-4 * torch.cat(moments).norm()


def test_update(device, effort, race, report, baseline_dtype):
    is_smoke, on_cpu = effort == "smoke", device.type == "cpu"
    divisor, layers, prompt, length = (32, 2, 8, 32) if is_smoke else (4 if on_cpu else 1, 16, 200, 256)
    config = one_update(length, RECIPE.objective.states, 128 // divisor)
    policy = random_policy(llada_moe_config(divisor, layers), device)
    twin = (
        policy
        if baseline_dtype == policy.dtype
        else random_policy(policy.origin.config, device, baseline_dtype)
    )
    rollouts = with_commit_steps(random_rollouts(policy, 1, prompt, length), config.sampling)
    rows = *rows_of(rollouts, device), rollouts.commit_step_BGN[0].to(device), config.objective.states
    runs = {
        f"transformers, {experts} experts, {baseline_dtype}": (
            lambda learner=BaselineLearner(twin, experts, config): replay(learner, *rows)  # noqa: B008
        )
        for experts in ("eager", "grouped_mm")
    }
    init_adapter(policy, config.lora, seed=0)
    ours = OurLearner(policy, config)
    seconds = race(
        runs | {"CanvasAnneal": lambda: ours.learn(rollouts)},
        rounds=1 if on_cpu else 5,
        warmup=0 if on_cpu else 1,
    )
    fastest = min(seconds[name] for name in runs)
    title = f"Trajectory update of {GROUP} rows in {rows[-1]} states, LLaDA-MoE at 1/{divisor} width"
    for name, taken in seconds.items():
        report(
            title,
            {"Learner": name, "seconds": f"{taken:.2f}", "× the faster baseline": f"{fastest / taken:.1f}"},
        )


def test_updates_cost_at_most_a_third_of_the_rollouts(report):
    """Counts the states that the learner draws for a round of the full-size model. Nothing is timed."""
    config, skeleton, prompt, length = RECIPE, skeleton_for(RECIPE), 200, RECIPE.sampling.length
    rollouts = with_commit_steps(
        random_rollouts(skeleton, config.batch_size, prompt, length), config.sampling
    )
    learner, shape, updates = Learner(config, skeleton), skeleton.shape, 0
    layer = 4 * shape.hidden + 2 * (prompt + length) + shape.experts + 3 * shape.top_k * shape.mlp_width
    for step in config.steps_of(0):
        # Reference, current and backward passes, and the old policy's once the weights have moved.
        passes = 3 + (step > 1)
        for group in range(config.batch_size):
            (view,) = learner.scorer.views(rollouts, group, step)
            body, head = (
                view.tokens(NO_BLOCKS) * shape.layers * layer,
                int(view.scored_GN.sum()) * shape.vocab_size,
            )
            updates += passes * 2 * shape.hidden * (body + head)
    sampled = rollout_flops(shape, config.batch_size * GROUP, GROUP, prompt, config.sampling)
    row = {"rollouts, PFLOP": f"{sampled / 1e15:.2f}", "updates, PFLOP": f"{updates / 1e15:.2f}"}
    report("A round of the trajectory recipe on LLaDA-MoE", row | {"share": f"{updates / sampled:.0%}"})
    assert updates <= sampled / 3

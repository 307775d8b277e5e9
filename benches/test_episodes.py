"""Episodes under one long system prompt: what prefix caching saves, what slow tools cost, and memory.

The model is random. It samples a stretch of each turn, and the canvas then gives it a call, or at last none.
"""

from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import pairwise, takewhile
from unittest.mock import patch

import pytest
import torch

from benches import episode_tools
from benches.block_models import sdar_config
from benches.rollout_model import random_policy
from benches.step_inputs import seconds_of
from canvasanneal.episodes import Job, Player
from canvasanneal.models.config import SmallModelConfig
from canvasanneal.models.small import build_small_model
from canvasanneal.prompts import encode_problems
from canvasanneal.sampling.config import SamplingConfig
from canvasanneal.sampling.prefix_cache import PrefixCache
from canvasanneal.tasks.answers.tool_calls import ToolCall, render_calls
from canvasanneal.tasks.base import Example
from canvasanneal.tasks.config import PromptConfig, TaskConfig
from canvasanneal.tasks.environments.hosts import Environments
from canvasanneal.tasks.loading import build_task

CALL = render_calls([ToolCall("look_up", {})])
# The head gives the end tokens and the call a logit of 0, which is never among the best 50.
SAMPLING = SamplingConfig(length=64, tokens_per_step=2, temperature=0.9, top_k=50, stop_early=True)


def agent(divisor, layers, device):
    """SDAR-4B, narrower and shallower, with a vocabulary cut so that the head keeps its share of the work."""
    origin = build_small_model(SmallModelConfig(), seed=0, words=[CALL]).origin
    config = sdar_config(divisor, layers)
    config["vocab_size"] = max(config["vocab_size"] * layers // 36, 512)
    config |= {"mask_token_id": origin.special.mask_id, "eos_token_id": origin.special.eos_id}
    policy = random_policy(config, device, origin=replace(origin, config=config))
    policy.lm_head.weight[[*policy.stop_ids, *policy.tokenizer.encode(CALL).tolist()]] = 0
    return policy


def common_length(*texts):
    return sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, zip(*texts, strict=False)))


class Round:
    """Groups of episodes in one of `episode_tools`' environments, whose prompts share `system` tokens."""

    def __init__(self, policy, environment, groups, size, turns, system, sampled):
        self.policy, self.turns = policy, turns
        examples = [
            Example(f"{n:02}: where is the order that I placed last week?", "") for n in range(groups)
        ]
        settings = TaskConfig("custom", environment_factory=f"{episode_tools.__file__}:{environment}")

        def posed(characters):
            task = build_task(replace(settings, system_prompt=("Keep to the policy. " * system)[:characters]))
            problems = encode_problems(examples, task, policy, SAMPLING.length, PromptConfig())
            return task, problems, common_length(*(each.prompt.tolist() for each in problems))

        # A character is a token, and the template and the tool's schema count towards the shared ones.
        task, problems, self.shared = posed(max(1, 1 + system - posed(1)[2]))
        canvases = [self._canvas(sampled, CALL if turn < turns - 1 else ".") for turn in range(turns)]
        self.jobs = [Job(problem, key, range(size), canvases) for key, problem in enumerate(problems)]
        self.environments = Environments(task)

    def _canvas(self, sampled, ending):
        canvas = torch.full((SAMPLING.length,), self.policy.mask_id)
        [canvas[sampled]] = self.policy.tokenizer.encode(ending)
        canvas[sampled + 1] = self.policy.end_of_turn_id
        return canvas

    def start_hosts(self):
        """A run starts its tools' processes once, and uses them in every round."""
        hosts = [self.environments.open(job.problem.example) for job in self.jobs for _ in job.members]
        for host in hosts:
            host.release()

    def play(self, groups=None):
        """Sets `texts`, the ids of each episode by its group and member, and `batcher`."""
        episodes = []
        with Player(self.policy, SAMPLING, self.environments, self.jobs[:groups], seed=0) as player:
            while player:
                episodes += player.step()
        assert all(len(each.turns) == self.turns and not each.transcript.failed_calls for each in episodes)
        self.batcher = player._batcher
        self.texts = {
            (each.job.key, each.member): each.job.problem.prompt.tolist() + each.ids(self.policy)
            for each in episodes
        }


@contextmanager
def ready(*arguments):
    played = Round(*arguments)
    with closing(played.environments):
        played.start_hosts()
        yield played


@pytest.fixture
def sizes(effort):
    """Groups, their size, turns, the system prompt's tokens, and the tokens sampled in a turn."""
    return {"full": (16, 4, 4, 2000, 32), "quick": (8, 2, 4, 2000, 32), "smoke": (3, 2, 2, 600, 4)}[effort]


def test_reuse_and_slow_tools(sizes, device, effort, report):
    on_cpu, groups = device.type == "cpu", sizes[0]
    divisor, layers = (32, 1) if effort == "smoke" else (4, 3) if on_cpu else (1, 36)
    policy, seconds, rounds = agent(divisor, layers, device), {}, {}
    # Afresh, a CPU's batch has room for under two groups' contexts, so more groups would only take turns.
    few = 2 if on_cpu else groups
    for name in "Instant", "Plain", "Async":
        with ready(policy, name, *sizes) as rounds[name]:
            if not seconds or not on_cpu:
                rounds[name].play(1 if on_cpu else None)  # warms up, and on a GPU captures the graphs
            seconds[name] = seconds_of(rounds[name].play, device)
    with ready(policy, "Instant", *sizes) as afresh, patch.object(PrefixCache, "is_on", False):
        if not on_cpu:
            afresh.play(few)
        before = seconds_of(lambda: afresh.play(few), device) * groups / few

    reused, gain = rounds["Instant"], before / seconds["Instant"]
    title = (
        f"Episodes: {groups} groups of {sizes[1]}, {sizes[2]} turns, {reused.shared:,} shared tokens; "
        f"SDAR-4B at 1/{divisor} width, {layers} layers"
    )

    def add(context, tools, taken, tokens, timed):
        row = {"Context": context, "Tools": tools, "Seconds": f"{taken:.1f}", "Tokens run": f"{tokens:,}"}
        row |= {"× afresh": f"{before / taken:.1f}", "Timed": timed}
        report(
            title,
            row | {"Over instant tools": f"{taken / seconds['Instant'] - 1:+.1%}" * (context == "reused")},
        )

    scaled = f"{few} groups × {groups / few:g}" if few < groups else "whole"
    add("afresh", "instant", before, afresh.batcher.tokens_run * groups // few, scaled)
    for name, taken in seconds.items():
        tools = "instant" if name == "Instant" else f"{episode_tools.SECONDS * 1000:g} ms, {name.lower()}"
        add("reused", tools, taken, rounds[name].batcher.tokens_run, "whole")

    if on_cpu:  # on a GPU, rounding depends on the batch and can flip a draw
        assert afresh.texts.items() <= reused.texts.items()
        assert rounds["Plain"].texts == rounds["Async"].texts == reused.texts
    if effort == "full" and on_cpu:
        assert gain >= 3 and max(seconds.values()) < 1.1 * seconds["Instant"]


def distinct_tokens(texts):
    """The size of the texts' trie."""
    return sum(len(text) - common_length(last, text) for last, text in pairwise([[], *sorted(texts)]))


@pytest.mark.parametrize("turns", [1, 2, 4, 8])
def test_cache_memory(sizes, turns, effort, report):
    """Cells do not depend on the model's size, so a tiny one is used."""
    groups, size, _, system, sampled = sizes
    policy = agent(32, 1, torch.device("cpu"))
    with ready(policy, "Instant", groups, size, turns, system, sampled) as played:
        played.play()
    texts, batcher = played.texts.values(), played.batcher
    distinct = distinct_tokens(texts)
    allocated = batcher.cache_bytes // torch.empty(policy.cache_shape(1), dtype=policy.dtype).nbytes
    counts = {"Distinct tokens": distinct, "Cells held at the end": batcher.cells_held}
    counts |= {"Cells allocated": allocated, "Each episode apart": sum(map(len, texts))}
    row = {"Turns": turns} | {name: f"{count:,}" for name, count in counts.items()}
    report(f"Episodes' KV cache, {groups} groups of {size}", row)
    # A reply's last blocks are stored only by the next turn, and texts that part within a block each hold it.
    assert abs(batcher.cells_held - distinct) <= 2 * policy.block_size * len(texts)
    assert allocated <= 2 * (distinct + len(texts) * SAMPLING.length)

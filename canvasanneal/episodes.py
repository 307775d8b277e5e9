"""The one loop of rollouts and evaluation. A sampler's row is a turn, and a plain reply is an episode of one.

Each episode is a coroutine, which yields what it waits for: a turn from the sampler, or an answer from its
environment. The sampler steps on meanwhile. L is the canvas's length.
"""

import time
from collections import deque
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from canvasanneal.conversation import Conversation, Opening, Prompt, read_reply
from canvasanneal.errors import RunError
from canvasanneal.grouping import grouped
from canvasanneal.models.policy import Policy
from canvasanneal.ops import autocast
from canvasanneal.prompts import Problem
from canvasanneal.rl.likelihood import live_positions
from canvasanneal.sampling.batcher import Batcher, Row, digest
from canvasanneal.sampling.config import SamplingConfig
from canvasanneal.tasks.answers.replies import Sampled
from canvasanneal.tasks.answers.tool_calls import parse_reply
from canvasanneal.tasks.environments.hosts import Environments, Host
from canvasanneal.tasks.environments.remote import Lost, Request
from canvasanneal.tasks.environments.session import MAX_RESULT_CHARS
from canvasanneal.tasks.environments.transcript import Ending, Transcript
from canvasanneal.turns import conversation_of, encode_observed, encode_results
from canvasanneal.writes import Writes

MOST_HOSTED = 256
"""Episodes with tools that are under way at once, unless one group has more. Each holds a process."""


@dataclass(frozen=True, eq=False)
class Job:
    """Some episodes of one problem, which begin alike."""

    problem: Problem
    key: int
    """Keys the sampler's noise, with a member's number and the turn's."""
    members: Sequence[int]
    canvases: Sequence[Tensor] = ()
    """What the teacher gives of the first turns. One with no mask is replayed."""


class Turn(NamedTuple):
    """The length of a turn's context, and the fields of `Samples` [L]."""

    context: int
    tokens: Tensor
    commit_step: Tensor
    logprobs: Tensor
    entropy: Tensor
    writes: Writes | None = None


@dataclass(eq=False)
class Episode:
    job: Job
    member: int
    history: Tensor
    """The context of the latest turn, which begins with that of every earlier one."""
    opening: Opening
    turns: list[Turn] = field(default_factory=list)
    transcript: Transcript | None = None
    """None for a task without tools."""
    host: Host | None = None
    """The home of its environment, kept for reward functions. Release it once they have run."""

    def reply(self, policy: Policy) -> Sampled:
        """The last turn's text, which is what a checker reads."""
        if not self.turns:
            return Sampled("")
        assert policy.tokenizer is not None
        steps = self.turns[-1].commit_step.tolist()
        given = next((place for place, step in enumerate(steps) if step >= 0), len(steps))
        return read_reply(policy.tokenizer, self.opening.text, self.turns[-1].tokens.tolist(), given)

    def ids(self, policy: Policy) -> list[int]:
        """All the ids after the prompt, results included, up to and including the last end token."""
        if not self.turns:
            return []
        assert policy.tokenizer is not None
        earlier = self.history[self.turns[0].context :].tolist()
        return earlier + policy.tokenizer.live_ids(self.turns[-1].tokens)


_SAMPLE = "a turn from the sampler"
_Coroutine = Generator[Request | str, Any, Any]


class Player:
    """Plays the jobs' episodes under one version of the weights, whose finished text the sampler reuses."""

    def __init__(
        self,
        policy: Policy,
        sampling: SamplingConfig,
        environments: Environments,
        jobs: Sequence[Job],
        seed: int,
        recorded_steps: int = 0,
    ) -> None:
        self._policy, self._environments, self._seed = policy, environments, seed
        self._length = sampling.length
        self._left = sum(len(job.members) for job in jobs)
        width = max(map(self._width, jobs), default=1)
        self._batcher = Batcher(policy, sampling, max(1, self._left), width, recorded_steps)
        if any(environments.task.of(job.problem.example).settings.has_tools for job in jobs):
            self._batcher.expect_turns()
        self._waiting = deque(jobs)
        self._playing: dict[Episode, _Coroutine] = {}
        self._asking: dict[Episode, Request] = {}
        self._drawing: dict[Row, Episode] = {}
        self._ready: list[Episode] = []
        self._ended: list[Episode] = []
        self._starting: dict[Job, set[Episode]] = {}  # those yet to reach their first sampled turn
        self._prompts: dict[tuple[Job, str], Prompt] = {}

    def __enter__(self) -> Self:
        self._batcher.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        for request in self._asking.values():
            request.connection.close()
        for episode in self._playing:
            if episode.host:
                episode.host.end()
        self._batcher.__exit__(*error)

    def __len__(self) -> int:
        """Episodes that have not ended."""
        return self._left

    def finished_share(self) -> float:
        """The sum of how much of each running reply is in finished blocks, for a progress bar."""
        rows = (row for row, episode in self._drawing.items() if episode.transcript is None)
        return sum(map(self._batcher.finished_length, rows)) / self._length

    def canvases(self) -> list[Tensor]:
        """The turns that are being written, as they stand."""
        return list(map(self._batcher.read, self._drawing))

    def step(self) -> list[Episode]:
        """Make one denoising step, and queue the turns that can begin. Returns the episodes that ended."""
        for row in self._batcher.step() if self._batcher else ():
            episode = self._drawing.pop(row)
            if row.error:
                raise RunError(f"{row.error}, for {episode.job.problem.example.source}")
            self._resume(episode, row)
        self._begin()
        self._collect()
        self._queue()
        ended, self._ended = self._ended, []
        self._left -= len(ended)
        return ended

    def _width(self, job: Job) -> int:
        """The most tokens that a turn and its context may have."""
        settings = self._environments.task.of(job.problem.example).settings
        room = max(self._length, settings.max_episode_tokens * settings.has_tools)
        return min(len(job.problem.prompt) + room, self._policy.max_length)

    def _begin(self) -> None:
        while self._waiting:
            job = self._waiting[0]
            has_tools = self._environments.task.of(job.problem.example).settings.has_tools
            if has_tools and self._playing and len(self._playing) + len(job.members) > MOST_HOSTED:
                return
            problem = self._waiting.popleft().problem
            episodes = [Episode(job, member, problem.prompt, problem.opening) for member in job.members]
            self._starting[job] = set(episodes)
            for episode in episodes:
                self._playing[episode] = self._with_tools(episode) if has_tools else self._turn(episode)
                self._resume(episode, None)

    def _collect(self) -> None:
        """Resume the episodes whose requests are answered or overdue. It waits only if no row can run."""
        if not self._asking:
            return
        soonest = min(request.deadline for request in self._asking.values())
        is_idle = not (self._batcher or self._ended or any(map(self._may_queue, self._ready)))
        connections = [request.connection for request in self._asking.values()]
        answered, now = set(wait(connections, (soonest - time.monotonic()) * is_idle)), time.monotonic()
        for episode, request in list(self._asking.items()):
            if request.connection in answered or request.deadline <= now:
                del self._asking[episode]
                self._resume(episode, None)

    def _may_queue(self, episode: Episode) -> bool:
        """A group's first sampled turns wait for each other, since equal ones then share their passes."""
        return not self._starting[episode.job]

    def _queue(self) -> None:
        if not self._ready:
            return
        ready = [episode for episode in self._ready if self._may_queue(episode)]
        self._ready = [episode for episode in self._ready if not self._may_queue(episode)]
        ready.sort(key=lambda episode: episode.member)  # whichever order their results came in
        alike = grouped(ready, lambda each: (each.job, len(each.turns), each.history.numpy().tobytes()))
        for (job, turn, _), episodes in alike.items():
            rows = self._batcher.add(
                episodes[0].history,
                canvas=job.canvases[turn] if turn < len(job.canvases) else None,
                members=[episode.member for episode in episodes],
                seed=self._seed,
                key=digest(f"{job.key} {turn}".encode()) if turn else job.key,
            )
            self._drawing.update(zip(rows, episodes, strict=True))

    def _resume(self, episode: Episode, value: Any) -> None:
        try:
            wanted = self._playing[episode].send(value)
        except StopIteration:
            del self._playing[episode]
            self._ended.append(episode)
        else:
            if isinstance(wanted, Request):
                self._asking[episode] = wanted
                return
            self._ready.append(episode)
        self._starting[episode.job].discard(episode)

    def _turn(self, episode: Episode) -> _Coroutine:
        canvases, context = episode.job.canvases[len(episode.turns) :], len(episode.history)
        if episode.transcript and canvases and self._policy.mask_id not in canvases[0]:
            given_L, nothing_L = live_positions(canvases[0], self._policy.stop_ids), torch.zeros(self._length)
            episode.turns.append(Turn(context, canvases[0], -given_L.long(), nothing_L, nothing_L))
            return
        row = yield _SAMPLE
        episode.turns.append(
            Turn(context, row.tokens, row.commit_step, row.logprobs, row.entropy, row.writes)
        )

    def _with_tools(self, episode: Episode) -> _Coroutine:
        example = episode.job.problem.example
        task, host = self._environments.task.of(example), self._environments.open(example)
        episode.host, episode.transcript = host, (transcript := Transcript())
        try:
            transcript.ending = yield from self._converse(episode, host, transcript)
            if task.offer(example).has_reward:
                transcript.rewards = yield from _answer(host.reward())
        except Lost as fault:
            transcript.ending, transcript.error, episode.host = "lost", str(fault), None
            host.end() if fault.host_is_gone else host.release()
            return
        if task.settings.rewards and task.settings.environment_factory:
            transcript.environment = host.environment()
        else:
            episode.host = None
            host.release()

    def _converse(self, episode: Episode, host: Host, transcript: Transcript) -> Generator[Any, Any, Ending]:
        job, tokenizer = episode.job, self._policy.tokenizer
        assert tokenizer is not None
        example, room = job.problem.example, self._width(job) - self._length
        task = self._environments.task.of(example)
        conversation = conversation_of(tokenizer, task, example)
        # A group's episodes share the seed, so that an environment which draws its problem draws one for all.
        seed = (
            example.seed if example.transcript else digest(f"{self._seed} {job.key} {example.key}".encode())
        )
        if observation := task.added(example, (yield from _answer(host.reset(example, seed)))):
            transcript.observation = observation
            prompt = self._observed_prompt(job, conversation, observation)
            if len(prompt.ids) > room:
                raise Lost(
                    f"with what the environment's reset returned, the prompt has {len(prompt.ids)} tokens, "
                    f"and task.max_episode_tokens and the model's context leave room for {room}"
                )
            episode.history, episode.opening = prompt

        while True:
            yield from self._turn(episode)
            text = episode.reply(self._policy)
            given = {"given": text.given} if text.given else {}
            transcript.messages.append({"role": "assistant", "content": str(text), **given})
            reply = parse_reply(text)
            transcript.calls += reply.malformed
            transcript.failed_calls += reply.malformed
            if not reply.calls:
                return "cut_off" if text.cut_off else "malformed" if reply.malformed else "answered"
            if len(episode.turns) - 1 == task.settings.max_tool_calling_iterations:
                return "max_iterations"

            transcript.calls += len(reply.calls)
            transcript.failed_calls += len(reply.calls)  # until they have answered
            results = yield from _answer(host.call(reply.calls))
            transcript.failed_calls -= sum(not result.failed for result in results)
            if sum(len(result.content) for result in results) >= MAX_RESULT_CHARS:
                return "max_tokens"
            following = encode_results(tokenizer, conversation, [result.message for result in results])
            # What was drawn after the end token helped to write the reply, but is no part of the history.
            said = tokenizer.live_ids(episode.turns[-1].tokens) + [self._policy.end_of_turn_id] * text.cut_off
            history = torch.cat([episode.history, torch.tensor(said), following.ids])
            if len(history) > room:
                return "max_tokens"
            transcript.add_results(results)
            episode.history, episode.opening = history, following.opening

    def _observed_prompt(self, job: Job, conversation: Conversation, observation: str) -> Prompt:
        assert self._policy.tokenizer is not None
        if (job, observation) not in self._prompts:
            self._prompts[job, observation] = encode_observed(
                self._policy.tokenizer, conversation, observation
            )
        return self._prompts[job, observation]


def _answer(request: Request) -> Generator[Request, None, Any]:
    yield request
    return request.result()


def play(
    policy: Policy,
    sampling: SamplingConfig,
    environments: Environments,
    jobs: Sequence[Job],
    seed: int,
    recorded_steps: int = 0,
) -> list[Episode]:
    """The jobs' episodes, in the order in which they ended."""
    episodes: list[Episode] = []
    if jobs:
        # Autocast would copy every weight at every step, and the KV cache holds the model's dtype.
        with (
            autocast.disabled(next(policy.parameters())),
            Player(policy, sampling, environments, jobs, seed, recorded_steps) as player,
        ):
            while player:
                episodes += player.step()
    return episodes


def release(episodes: Iterable[Episode]) -> None:
    """Give back the hosts that were kept for the episodes' reward functions."""
    for episode in episodes:
        if episode.host and episode.transcript:
            episode.host.release()
            episode.host = episode.transcript.environment = None

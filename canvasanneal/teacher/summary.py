"""What a set of traces is like, and what it cost."""

import statistics
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from canvasanneal.tasks.base import Example, Task
from canvasanneal.tasks.data.transcripts import exchanges, parted_observation, whole_text
from canvasanneal.teacher.replies import TraceOutcome
from canvasanneal.teacher.store import TraceStore

if TYPE_CHECKING:
    from canvasanneal.models.tokenizer import Tokenizer


def summarise(
    task: Task,
    examples: Sequence[Example],
    store: TraceStore,
    outcomes: Sequence[TraceOutcome],
    tokenizer: "Tokenizer | None",
    length: int,
) -> str:
    """The summary's lines. `outcomes` are this job's; the other figures cover every stored trace."""
    traced = [(trace, example) for example in examples if (trace := store.traces.get(example.key))]
    texts = [(trace, example) for trace, example in traced if isinstance(trace, str)]
    transcripts = [
        exchanges(parted_observation(trace)[0]) for trace, _ in traced if not isinstance(trace, str)
    ]
    # Each turn of a transcript has a canvas of its own.
    traces = [text for text, _ in texts] + [whole_text(reply) for each in transcripts for reply, _ in each]
    new = sum(outcome.trace is not None for outcome in outcomes)
    rows = {
        "Traces": f"{len(traced):,} of {len(examples):,} examples ({new:,} new), in {store.path}",
        "Words": spread([len(trace.split()) for trace in traces]),
        "Student tokens": "not counted: name the model with --student",
    }
    if tokenizer:
        counts = [len(ids) for ids in tokenizer.encode_batch(traces)]
        rows["Student tokens"] = spread(counts)
        filling = statistics.mean(count >= length for count in counts)
        rows["Fill the canvas"] = f"{filling:.1%} have {length} tokens or more"
    if transcripts:
        rows["Turns"] = f"{spread(list(map(len, transcripts)))}; words and tokens are those of a turn"
    if texts:
        rows["Leak the answer"] = f"{statistics.mean(task.leaks(*pair) for pair in texts):.1%}"
    prompt = sum(outcome.prompt_tokens for outcome in outcomes)
    completion = sum(outcome.completion_tokens for outcome in outcomes)
    rows["Tokens spent"] = f"{prompt:,} prompt and {completion:,} completion, in this run"
    if problems := Counter(outcome.problem for outcome in outcomes if outcome.problem):
        counted = ", ".join(f"{count:,} {problem}" for problem, count in problems.most_common())
        rows["Without a trace"] = f"{counted}; listed in {store.failures_path}, and tried again by a rerun"
    return "\n".join(f"{name:<17}{value}" for name, value in rows.items())


def spread(counts: list[int]) -> str:
    counts = sorted(counts)
    median, high = counts[len(counts) // 2], counts[len(counts) * 95 // 100]
    return f"shortest {counts[0]}, median {median}, 95th percentile {high}, longest {counts[-1]}"

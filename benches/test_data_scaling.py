"""What ten times the data costs: reading and tokenising problems, and grading one long reply."""

import csv
import json
import time
import tracemalloc
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from functools import partial
from multiprocessing import get_context

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from canvasanneal.models.config import SmallModelConfig
from canvasanneal.models.small import build_small_model
from canvasanneal.prompts import encode_problems
from canvasanneal.tasks import Example, get_task
from canvasanneal.tasks.config import PromptConfig, TaskConfig
from canvasanneal.tasks.data.trace_file import encode_record, read_traces
from canvasanneal.tasks.loading import build_task, load_examples
from canvasanneal.tasks.rewards.grading import Grader

ROWS = {"full": 7500, "quick": 1000, "smoke": 20}  # GSM8K has 7,473


@pytest.fixture
def tenfold(race, report, effort):
    """tenfold(case, unit, size, prepare) times `prepare(n)()` at that size and at ten times it."""

    def run(case, unit, size, prepare):
        calls = {count: prepare(count) for count in (size, 10 * size)}
        small, large = race(calls, rounds=3 if effort == "full" else 1, warmup=0).values()
        less, more = map(_peak_bytes, calls.values())
        row = {
            "Case": case,
            "Usual": f"{size:,} {unit}",
            "ms": f"{small * 1e3:.1f}",
            "MB": f"{less / 1e6:.2f}",
        }
        row |= {"× time": f"{large / small:.1f}", "× memory": f"{more / less:.1f}"}
        report("Ten times the data (memory is Python's own)", row)

    return run


@pytest.mark.parametrize("kind", ["jsonl", "json", "csv", "parquet"])
def test_reading(tenfold, effort, tmp_path, kind):
    def prepare(count):
        config = TaskConfig("custom", _write(tmp_path / f"{count}.{kind}", _rows(count)), checker="number")
        return partial(load_examples, config, "train")

    tenfold(f"read and divide .{kind}", "rows", ROWS[effort], prepare)


def test_reading_traces(tenfold, effort, tmp_path):
    def prepare(count):
        records = (encode_record("custom", row["answer"], row["trace"]) for row in _rows(count))
        (tmp_path / str(count)).write_bytes(b"".join(records))
        return partial(read_traces, tmp_path / str(count), "custom")

    tenfold("read traces", "rows", ROWS[effort], prepare)


def test_tokenising(tenfold, effort):
    task, policy = get_task("custom"), build_small_model(SmallModelConfig(), 0)

    def prepare(count):
        examples = [Example(row["prompt"], row["answer"]) for row in _rows(count)]
        return partial(encode_problems, examples, task, policy, 256, PromptConfig())

    tenfold("tokenise prompts", "rows", ROWS[effort] // 5, prepare)


def test_peak_memory_of_a_tasks_prompts(report, effort, tmp_path):
    """In a fresh process, and by the system's count, which includes the tokenizer's own memory."""
    sizes = ROWS[effort], 10 * ROWS[effort]
    files = [_write(tmp_path / f"{count}.jsonl", _rows(count)) for count in sizes]
    with ThreadPoolExecutor() if effort == "smoke" else ProcessPoolExecutor(1, get_context("spawn")) as pool:
        for count, (seconds, grown, kept) in zip(sizes, pool.submit(_prepare, files).result(), strict=True):
            row = {"Rows": f"{count:,}", "CPU s": f"{seconds:.1f}", "Peak growth, MB": f"{grown / 1e6:.0f}"}
            report("Reading and tokenising GSM8K-sized rows", row | {"Token ids, MB": f"{kept / 1e6:.0f}"})


def _prepare(files):
    def token_bytes(examples):
        problems = encode_problems(examples, task, policy, 256, PromptConfig())
        return sum(problem.prompt.nbytes for problem in problems)

    task, policy = get_task("gsm8k"), build_small_model(SmallModelConfig(), 0)
    token_bytes(task.read(files[0])[:1])  # imports
    process, results = psutil.Process(), []
    before = peak = process.memory_info().rss
    for file in files:
        with ThreadPoolExecutor(1) as pool:  # sampled, since ru_maxrss starts from the parent's peak
            start, work = time.process_time(), pool.submit(lambda file: token_bytes(task.read(file)), file)
            while wait([work], timeout=0.1).not_done:
                peak = max(peak, process.memory_info().rss)
        results.append((time.process_time() - start, peak - before, work.result()))
    return results


def test_scoring(tenfold, effort):
    task = get_task("sorting")
    example = task.generate("eval")[0]
    with Grader(task) as grader:
        grader.submit([""], [example]).result()

        def prepare(count):
            texts = [f"<reasoning>{number:07}</reasoning>4" for number in range(count)]
            return lambda: grader.submit(texts, [example] * count).result()

        tenfold("grade short replies in the Grader", "replies", ROWS[effort], prepare)


@pytest.mark.parametrize(
    ("name", "answer", "piece"),
    [("gsm8k", "12", "\\boxed{1,"), ("custom", "12", "\u0301\u0323"), ("xlam", [], "<tool_call>[")],
    ids=["gsm8k", "custom", "xlam"],
)
def test_grading_a_degenerate_reply(tenfold, effort, name, answer, piece):
    reward, example = build_task(TaskConfig(name)).reward, Example("?", answer)
    size = ROWS[effort] * 10
    tenfold(
        f"grade a repeating reply, {name}",
        "characters",
        size,
        lambda count: partial(reward, piece * (count // len(piece)), example),
    )


def _rows(count):
    words = "A farmer sells some eggs at the market every day. "
    return [{"prompt": f"{n:07} {words * 5}", "answer": f"{n:07}", "trace": words * 6} for n in range(count)]


def _write(path, rows):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    else:
        path.write_text(json.dumps(rows) if path.suffix == ".json" else "\n".join(map(json.dumps, rows)))
    return str(path)


def _peak_bytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

"""An evaluation from start to finish, on any number of ranks that share a file system."""

import hashlib
import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from importlib.metadata import version
from typing import Any

from canvasanneal import __version__, distributed
from canvasanneal.errors import require
from canvasanneal.evaluation.config import EvaluateConfig
from canvasanneal.evaluation.generation import complete, grade
from canvasanneal.evaluation.replies import Groups
from canvasanneal.evaluation.scores import Answers, compare, finished_lengths, summarise
from canvasanneal.evaluation.store import SETTINGS, EvaluationStore, Record
from canvasanneal.evaluation.subject import Subject, describe_environment, resolve_run
from canvasanneal.models.loading import resolve_device
from canvasanneal.prompts import Problem, encode_problems
from canvasanneal.runs.folder import stored_settings
from canvasanneal.runs.inputs import code_sha256
from canvasanneal.runs.lineage import keeps_its_split, trained_problems, untrained
from canvasanneal.sampling.batcher import fit_settings
from canvasanneal.sampling.config import SamplingConfig
from canvasanneal.settings.files import as_stored, dump
from canvasanneal.settings.nested import describe_changes
from canvasanneal.settings.traits import FREE, FREE_IN_EVALUATION, without
from canvasanneal.storage import sole_writer
from canvasanneal.tasks.base import Example
from canvasanneal.tasks.loading import build_task, load_examples
from canvasanneal.tasks.rewards.functions import Completion
from canvasanneal.tasks.rewards.grading import Grader
from canvasanneal.terminal import progress


def evaluate(config: EvaluateConfig) -> dict[str, Any]:
    """Write whatever the folder still lacks, or rescore it. Every rank gets what evaluation.json holds."""
    distributed.join(resolve_device(replace(config.model, device="cpu") if config.rescore else config.model))
    job = Evaluation(*resolve_run(config))
    record = job.rescore() if config.rescore else job.run()
    return distributed.from_leader(record.model_dump() if record else {})


class Evaluation:
    def __init__(self, config: EvaluateConfig, step: int | None) -> None:
        self.config, self.step = config, step
        self.store, self.leading = EvaluationStore(config.folder), distributed.rank() == 0
        self.task, self.examples = build_task(config.task), load_examples(config.task, "eval")
        self.grading = {
            "task": _conditions(config.task),
            "questions_sha256": _sha256(
                json.dumps(example.prompt, sort_keys=True) for example in self.examples
            ),
            "data_sha256": _sha256(f"{example.key}{example.columns}" for example in self.examples),
            "code_sha256": _sha256(code_sha256(config.task).values()),
        }
        self.baseline = self._read_baseline(config.baseline) if config.baseline else {}

    def run(self) -> Record | None:
        config = self.config
        subject = Subject.find(config.model, config.sampling)
        lengths = [canvas.length for canvas in self._canvases(subject)]
        self._check_overlap(lengths)
        problems = self._problems(subject, max(lengths))
        self._try_rewards(subject, [problem.example for problem in problems.values()])
        with sole_writer(self.store.path) if self.leading else nullcontext():
            record, stored = None, []
            if self.leading:
                record = self._open_record(subject, problems)
                saved = replace(config, baseline=None, output=str(self.store.path))
                self.store.write(SETTINGS, dump(saved))
                stored = list(self._collect(record))
            done = set(distributed.from_leader(stored))
            missing = [(n, index) for n in lengths for index in problems if (n, index) not in done]
            if record and stored and (missing or self.baseline) and _is_of_earlier_graders(record):
                self.store.save_groups(self._graded_again(self._collect(record)))
                record.graders = [_grader()]
            if missing:
                self._generate(subject, problems, missing, record)
            distributed.gather(None)  # every journal is complete
            return record and self._report(record, self._collect(record))

    def rescore(self) -> Record | None:
        require(
            not self._has_tools,
            "--rescore cannot grade episodes, whose environments are gone: evaluate into another --output",
        )
        if not self.leading:
            return None
        self.store.record()  # before the lock, which would create the folder
        with sole_writer(self.store.path), Grader(self.task) as grader:
            record = self.store.record()
            self._check_questions(record, self.store)
            groups = self.store.groups(record)
            finished = finished_lengths(groups, record.examples)
            require(finished, f"{self.store.path} has no finished length: run it without --rescore first")
            self._check_overlap(finished)
            firsts = {self.examples[index].subset: group for (_, index), group in reversed(groups.items())}
            for first in firsts.values():
                grader.try_out(
                    [Completion(row.text, self.examples[row.index], row.token_ids) for row in first]
                )
            grade(groups.values(), self.examples, grader, receive=lambda _: None)
            self.store.save_groups(groups)
            self.store.write(
                SETTINGS, dump(stored_settings(self.store.path) | {"task": asdict(self.config.task)})
            )
            record.conditions, record.graders = record.conditions | self.grading, [_grader()]
            return self._report(record, groups)

    @property
    def _has_tools(self) -> bool:
        return any(self.task.of(example).settings.has_tools for example in self.examples)

    def _canvases(self, subject: Subject) -> list[SamplingConfig]:
        return replace(self.config, sampling=self._sampling(subject)).canvases(subject.skeleton.block_size)

    def _sampling(self, subject: Subject) -> SamplingConfig:
        """The settings as the model runs them. A canvas that is one block stays so at every length."""
        fitted = fit_settings(subject.skeleton, self.config.sampling)
        is_one_block = self.config.sampling.block_length is None and not subject.skeleton.block_size
        return replace(fitted, block_length=None) if is_one_block else fitted

    def _problems(self, subject: Subject, longest: int) -> dict[int, Problem]:
        """The problems by index. Each has to fit the longest canvas, so that every length has the same."""
        indices = {id(example): index for index, example in enumerate(self.examples)}
        model, task = self.config.model, self.config.task
        trained = set() if keeps_its_split(model, task) else trained_problems(model, task)
        unseen = untrained(self.task, self.examples, trained)
        fitting = encode_problems(unseen, self.task, subject.skeleton, longest, self.config.prompts)
        return {indices[id(problem.example)]: problem for problem in fitting}

    def _try_rewards(self, subject: Subject, examples: Sequence[Example]) -> None:
        text = "I do not know."
        ids = [*subject.tokenizer.encode(text).tolist(), subject.skeleton.end_of_turn_id]
        with Grader(self.task) as grader:
            for first in {example.subset: example for example in reversed(examples)}.values():
                grader.try_out([Completion(text, first, ids)] * self.config.samples)

    def _open_record(self, subject: Subject, problems: Mapping[int, Problem]) -> Record:
        config, sampling = self.config, self._sampling(subject)
        has_even_blocks = sampling.block_length and sampling.threshold is None
        conditions = {
            **self.grading,
            "prompts_sha256": _sha256(
                f"{index}{problem.prompt.tolist()}" for index, problem in problems.items()
            ),
            "weights_sha256": subject.weights_sha256(),
            "dtype": str(subject.skeleton.dtype).removeprefix("torch."),
            "quantize": subject.skeleton.quantize,
            "seed": config.seed,
            "samples": config.samples,
            "steps_per_block": sampling.steps_per_block if has_even_blocks else None,
            **_conditions(sampling),
        }
        if self.store.is_new():
            record = Record(
                model={"path": subject.path, "adapter": subject.adapter},
                step=self.step,
                conditions=conditions,
                examples=len(problems),
                left_out=len(self.examples) - len(problems),
            )
            self.store.save_record(record)
            return record
        record = self.store.record()
        defaults = {"quantize": None, **_conditions(SamplingConfig())}
        changes = describe_changes(
            defaults | record.conditions, conditions
        )  # a newer setting had its default
        require(
            not changes, f"{self.store.path} holds another evaluation ({changes}): choose another --output"
        )
        return record

    def _generate(
        self,
        subject: Subject,
        problems: Mapping[int, Problem],
        missing: Sequence[tuple[int, int]],
        record: Record | None,
    ) -> None:
        config, policy = self.config, subject.load()
        if record:
            environment = describe_environment(policy, config.sampling)
            record.environments += [environment] * (environment not in record.environments)
            record.graders += [_grader()] * (_grader() not in record.graders)
            self.store.save_record(record)
            backends = ", ".join(f"{part}: {name}" for part, name in environment["backends"].items())
            ranks = f"{distributed.size()} x {environment['device']}"
            print(f"Writing {self.store.path}. {ranks}; {backends}", file=sys.stderr, flush=True)

        # Each of a row's steps reads its prompt and canvas, and their number grows with the canvas.
        costs = [length * (length + len(problems[index].prompt)) for length, index in missing]
        share = [missing[place] for place in distributed.my_share(costs)]
        label = "Problems" if distributed.size() == 1 else "Problems of rank 0"
        with Grader(self.task) as grader, progress(label, len(share), self.leading) as advance:
            arrivals = (
                group
                for canvas in self._canvases(subject)
                for group in complete(
                    policy,
                    {index: problems[index] for length, index in share if length == canvas.length},
                    grader.environments,
                    canvas,
                    config.samples,
                    config.seed,
                    advance,
                )
            )
            grade(arrivals, self.examples, grader, lambda group: self.store.append(distributed.rank(), group))

    def _collect(self, record: Record) -> Groups:
        groups = self.store.groups(record)
        self.store.save_groups(groups)
        return groups

    def _report(self, record: Record, groups: Groups) -> Record:
        steps, block = record.conditions["steps_per_block"], record.conditions["block_length"]
        if block is None and record.conditions["threshold"] is None:
            steps, block = 1, record.conditions["tokens_per_step"]
        record.results = []
        for length, answers in finished_lengths(groups, record.examples).items():
            result = {"length": length, "steps": steps and -(-steps * length // block)}
            result |= summarise(answers, self.task, self.examples)
            if versus := compare(answers, self.baseline.get(length, {}), self.task, self.examples):
                result["versus"] = {"baseline": self.config.baseline, **versus}
            record.results.append(result)
            examples, texts = (
                [self.examples[i] for i in answers],
                [group[0].text for group in answers.values()],
            )
            self.task.export(self.store.path / f"export-{length}", examples, texts)
        self.store.save_record(record)
        return record

    def _read_baseline(self, folder: str) -> dict[int, Answers]:
        store = EvaluationStore(replace(self.config, output=folder).folder)
        record = store.record()
        self._check_questions(record, store)
        changes = describe_changes(
            {name: was for name, was in record.conditions.items() if name in self.grading}, self.grading
        )
        require(not changes, f"baseline {folder} was graded otherwise ({changes}): rescore it alike")
        groups = store.groups(record)
        groups = self._graded_again(groups) if _is_of_earlier_graders(record) else groups
        return finished_lengths(groups, record.examples)

    def _graded_again(self, groups: Groups) -> Groups:
        replies = (group for group in groups.values() if group[0].transcript is None)
        with Grader(self.task) as grader:
            grade(replies, self.examples, grader, receive=lambda _: None)
        return groups

    def _check_questions(self, record: Record, store: EvaluationStore) -> None:
        require(
            record.conditions["questions_sha256"] == self.grading["questions_sha256"],
            f"{store.path} holds answers to other problems: give the task, task.eval_data and "
            f"task.eval_limit of its {SETTINGS}",
        )

    def _check_overlap(self, lengths: Iterable[int]) -> None:
        require(
            not self.config.baseline or set(lengths) & set(self.baseline),
            f"baseline {self.config.baseline} has finished none of the lengths {list(lengths)}",
        )


def _conditions(config: Any) -> dict[str, Any]:
    """The settings that all jobs of one evaluation must share."""
    return without(type(config), as_stored(config), FREE, FREE_IN_EVALUATION)


def _grader() -> dict[str, str]:
    return {"canvasanneal": __version__, "math-verify": version("math-verify")}


def _is_of_earlier_graders(record: Record) -> bool:
    return any(each.get("canvasanneal") != __version__ for each in record.graders)


def _sha256(parts: Iterable[str]) -> str:
    return hashlib.sha256("".join(parts).encode()).hexdigest()

"""Every domain in turn, beside the floor that doing nothing earns, in a folder that can be resumed."""

import json
import secrets
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from canvasanneal.errors import require
from canvasanneal.evaluation.subject import Subject
from canvasanneal.serving.app import create_app
from canvasanneal.serving.chat import plain_completion
from canvasanneal.serving.config import ServeConfig, Tau2Config
from canvasanneal.serving.prompting import Prompting
from canvasanneal.serving.server import in_background
from canvasanneal.serving.tau2.first_turn import check_first_turn
from canvasanneal.serving.tau2.harness import Grades, Play, find_program
from canvasanneal.serving.tau2.roles import SILENCE, Agent, Party, relay_verdict
from canvasanneal.settings.files import as_stored, dump
from canvasanneal.settings.nested import describe_changes, flatten
from canvasanneal.settings.traits import FREE, without
from canvasanneal.storage import sole_writer, write_text

FORMAT_VERSION = 1

Json = dict[str, Any]

_HANG_UP = "###STOP###"
_RESUME = "Make room, then add --resume"


def run_tau2(config: Tau2Config) -> Json:
    """Run every domain that is not yet graded in full, and return what tau2.json holds."""
    folder = Path(config.output).expanduser().resolve()
    is_begun = any(folder.glob("*/*"))
    require(
        config.resume or not is_begun,
        f"output {folder} already holds a run; add --resume to go on with it, or name a new folder",
    )
    find_program(config)
    customer = Party.customer(config)
    judge = Party.judge(config, customer)
    subject = Subject.find(config.model, config.sampling)
    with sole_writer(folder):
        result = _opening_result(config, subject, judge, folder, is_begun)
        domains = [d for d in config.domains if d not in result["domains"] or d in result["ungraded"]]
        for domain in domains:
            check_first_turn(config, domain, subject, folder)
        write_text(folder / "config.yaml", dump(replace(config, resume=False)), _RESUME)
        _write_json(folder / "tau2.json", result)
        if domains:
            print(f"The customer is {customer.model}, and the judge is {judge.model}", file=sys.stderr)
            _play_domains(replace(config, domains=tuple(domains)), subject, customer, judge, folder, result)
    return result


def table(result: Json) -> str:
    """The row of Table 2 in percent, above the floor."""
    columns = {domain.title(): scores for domain, scores in result["domains"].items()}
    columns["Avg"] = result["average"]
    rows = [["Tau2", *columns], ["---"] * (len(columns) + 1)]
    for label, name in ((result["model"], "pass_rate"), ("Doing nothing", "floor")):
        rows.append([label, *(f"{100 * scores[name]:.2f}" for scores in columns.values())])
    notes = [
        f"{domain}: {scores[name]} {what}"
        for domain, scores in result["domains"].items()
        for name, what in (
            ("empty_replies", f"empty replies were sent as {SILENCE!r}"),
            ("overflows", "conversations outgrew the model's context, and count as failed"),
        )
        if scores[name]
    ]
    notes += [
        f"{domain}: {len(lost)} of the {row}'s conversations got no grade and are left out until --resume "
        f"plays them again; task {lost[-1]['task']}: {lost[-1]['error']}"
        for domain, rows_lost in result["ungraded"].items()
        for row, lost in rows_lost.items()
    ]
    return "\n".join([*(f"| {' | '.join(row)} |" for row in rows), *notes])


def _opening_result(config: Tau2Config, subject: Subject, judge: Party, folder: Path, is_begun: bool) -> Json:
    """The result so far. Other settings are refused, as the harness would mix two runs into one score."""
    settings = {
        "weights_sha256": subject.weights_sha256(),
        "judge_model": judge.model,
        **{
            n: getattr(config, n)
            for n in ("user_model", "limit", "trials", "max_steps", "max_context", "seed")
        },
        **{f"model.{n}": getattr(config.model, n) for n in ("dtype", "block_size", "quantize")},
        **without(Tau2Config, flatten(as_stored(config.sampling), "sampling."), FREE),
    }
    if not is_begun:
        name = subject.adapter or subject.path
        return {"version": FORMAT_VERSION, "model": name, "settings": settings, "domains": {}, "ungraded": {}}
    result = _read_json(folder / "tau2.json")
    require(
        result.get("version", FORMAT_VERSION) == FORMAT_VERSION,
        f"{folder} has format version {result.get('version')}: upgrade CanvasAnneal to read it",
    )
    require("settings" in result, f"output {folder} holds no Tau2 run that can be resumed; name a new folder")
    changes = describe_changes(result["settings"], settings)
    require(not changes, f"the run in {folder} began otherwise ({changes}); name a new folder")
    return result


def _play_domains(
    config: Tau2Config, subject: Subject, customer: Party, judge: Party, folder: Path, result: Json
) -> None:
    prompting = Prompting.of(subject, prefers_list=True)  # the paper's format, unless the model has another
    with Agent.load(subject, config.sampling, config.concurrency, config.max_context, prompting) as agent:
        app = create_app(agent, ServeConfig.max_request_bytes)
        app.post("/floor/chat/completions")(lambda: plain_completion("floor", _HANG_UP))
        judge_path = f"/{secrets.token_hex(16)}"  # or anyone on this machine could spend the judge's key

        @app.post(f"{judge_path}/chat/completions")
        def verdict(request: Json) -> Json:
            return relay_verdict(judge, request)

        def play(domain: str, row: str, party: Party) -> Grades:
            stem = folder / domain / row
            run = Play(config, domain, stem, stem.with_suffix(".log"), f"{url}/v1", party, url + judge_path)
            print(f"Running {domain} ({row}); progress is in {run.log}", file=sys.stderr)
            return run.grades(run.run())

        with in_background(app) as url:
            for domain in config.domains:
                # Some tasks pass when nothing is changed. A customer who hangs up at once finds how many.
                floor = play(domain, "floor", Party(customer.setting, f"{url}/floor", customer.model))
                with _kept_counts(folder / domain / "silences.json") as agent.silences:
                    model = play(domain, "model", customer)
                _record(result, domain, model, floor, agent.silences)
                _write_json(folder / "tau2.json", result)


def _record(result: Json, domain: str, model: Grades, floor: Grades, silences: Counter[str]) -> None:
    scores = {"pass_rate": model.pass_rate, "floor": floor.pass_rate, "conversations": model.conversations}
    result["domains"][domain] = scores | silences
    result["average"] = {
        name: fmean(done[name] for done in result["domains"].values()) for name in ("pass_rate", "floor")
    }
    result["ungraded"].pop(domain, None)
    for row, grades in (("floor", floor), ("model", model)):
        if grades.ungraded:
            result["ungraded"].setdefault(domain, {})[row] = grades.ungraded


@contextmanager
def _kept_counts(path: Path) -> Iterator[Counter[str]]:
    """The counts of the agent's empty replies and overflows, which a resumed run adds to."""
    counts = Counter({"empty_replies": 0, "overflows": 0} | _read_json(path))
    try:
        yield counts
    finally:
        _write_json(path, counts)


def _read_json(path: Path) -> Json:
    return json.loads(path.read_bytes()) if path.is_file() else {}


def _write_json(path: Path, values: Json) -> None:
    write_text(path, json.dumps(values, indent=2), _RESUME)

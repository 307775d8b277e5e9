"""One run of Sierra's program on one domain, and what its results say."""

import json
import os
import shutil
import subprocess
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from canvasanneal.endpoints import NO_KEY, hide_key
from canvasanneal.errors import InputError, RunError, one_line
from canvasanneal.serving.config import Tau2Config
from canvasanneal.serving.tau2.roles import Party


def find_program(config: Tau2Config) -> str:
    if not (program := shutil.which(Path(config.harness).expanduser())):
        raise InputError(f"harness {config.harness} is no program; give the path of tau2-bench's `tau2`")
    return program


@dataclass(frozen=True)
class Grades:
    pass_rate: float
    conversations: int
    ungraded: list[dict[str, Any]]
    """The task and the error of each conversation that the harness gave up on."""


@dataclass(frozen=True)
class Play:
    """One run of the harness, which saves its results at `stem` and goes on from any that it finds there."""

    config: Tau2Config
    domain: str
    stem: Path
    log: Path
    agent_url: str
    customer: Party
    judge_url: str

    def run(self) -> int:
        """Returns the exit status."""
        config = self.config
        options = {
            "domain": self.domain,
            "agent-llm": "openai/canvasanneal",
            "agent-llm-args": json.dumps({"api_base": self.agent_url, "api_key": NO_KEY, "timeout": 3600}),
            "user-llm": f"openai/{self.customer.model}",
            "user-llm-args": json.dumps({"api_base": self.customer.url, "temperature": 0.0}),
            "num-tasks": config.limit,
            "num-trials": config.trials,
            "max-steps": config.max_steps,
            "max-concurrency": config.concurrency,
            "seed": config.seed,
            "save-to": self.stem,
        }
        environment = {
            "OPENAI_API_KEY": self.customer.key,  # not among the options, which are saved with the results
            # The harness has no option for its judge, which it looks for at OpenAI's address.
            "OPENAI_API_BASE": self.judge_url,
            "OPENAI_BASE_URL": self.judge_url,
            "LITELLM_LOCAL_MODEL_COST_MAP": "True",  # or importing LiteLLM downloads a price list
        }
        flags = [f"--{name}={value}" for name, value in options.items() if value is not None]
        if self._results.is_file():
            flags.append("--auto-resume")
        self.stem.parent.mkdir(exist_ok=True)
        with self.log.open("ab") as output:
            command, env = [find_program(config), "run", *flags], os.environ | environment
            return subprocess.call(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=env)

    def grades(self, status: int) -> Grades:
        """pass^1 as in Sierra's metrics: the mean over tasks of the share of graded trials that passed."""
        if status or not self._results.is_file():
            raise RunError(
                f"the Tau2 harness did not finish {self.domain} (exit status {status}); see {self.log}"
            )
        trials, ungraded = defaultdict(list), []
        for conversation in json.loads(self._results.read_bytes())["simulations"]:
            task = conversation.get("task_id")
            if grade := conversation["reward_info"]:
                trials[task].append(abs(grade["reward"] - 1) <= 1e-6)
            else:
                error = one_line((conversation.get("info") or {}).get("error", "no reason was saved"))
                ungraded.append({"task": task, "error": hide_key(error, self.customer.key)[:500]})
        if not trials:
            reason = f" ({ungraded[-1]['error']})" if ungraded else ""
            raise RunError(
                f"the Tau2 harness graded no conversation of {self.domain}{reason}; see {self.log}"
            )
        return Grades(fmean(map(fmean, trials.values())), sum(map(len, trials.values())), ungraded)

    @property
    def _results(self) -> Path:
        """The file of results, which some releases of the harness put in a folder."""
        return self.stem / "results.json" if self.stem.is_dir() else self.stem.with_suffix(".json")

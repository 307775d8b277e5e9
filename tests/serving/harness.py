"""A stand-in for Sierra's `tau2` program, with its flags, its judge and its way of saving and resuming.

It has four tasks. The first always passes, the next two pass in Retail if the agent was spoken to, and the
last never does. Task 2 asks the judge. $FAILING lists the DOMAIN/TASK/TRIAL whose customer fails.
"""

import json
import os
import sys
import urllib.error
import urllib.request
from pathlib import Path

options = dict(flag[2:].partition("=")[::2] for flag in sys.argv[2:])
domain = options["domain"]


def ask(url, model, text):
    body = json.dumps({"model": model, "messages": [{"role": "user", "content": text}]}).encode()
    request = urllib.request.Request(f"{url}/chat/completions", body, {"content-type": "application/json"})
    with urllib.request.urlopen(request) as reply:
        return json.load(reply)["choices"][0]["message"]


def turn(who, text):
    return ask(
        json.loads(options[f"{who}-llm-args"])["api_base"], options[f"{who}-llm"].partition("/")[2], text
    )


def reward(task, trial):
    spoke = turn("user", "Hello")["content"] != "###STOP###"
    if spoke and f"{domain}/{task}/{trial}" in os.environ.get("FAILING", ""):
        raise ValueError(f"rate limit for {os.environ['OPENAI_API_KEY']}")
    if spoke and task == 0:
        turn("agent", "policy" * (30 if domain == "telecom" else 1))
    if spoke and task == 3:
        assert len(turn("agent", "long" * 200)["tool_calls"]) == 10
    passed = task == 0 or (task < 3 and spoke and domain == "retail")
    if task == 2 and domain == "retail":
        verdict = ask(os.environ["OPENAI_API_BASE"], "gpt-4.1-2025-04-14", "expectedOutcomes")["content"]
        passed &= all(each["metExpectation"] for each in json.loads(verdict).get("results", []))
    return float(passed)


saved = Path(options["save-to"], "results.json")
done = []
if saved.exists():
    assert "auto-resume" in options
    done = [each for each in json.loads(saved.read_text())["simulations"] if each["reward_info"]]
for task in range(int(options.get("num-tasks", 4))):
    for trial in range(int(options["num-trials"])):
        if not any((each["task_id"], each["trial"]) == (str(task), trial) for each in done):
            try:
                outcome = {"reward_info": {"reward": reward(task, trial)}}
            except ValueError as error:
                outcome = {"reward_info": None, "info": {"error": str(error)}}
            except urllib.error.HTTPError as error:
                outcome = {"reward_info": None, "info": {"error": json.load(error)["error"]["message"]}}
            done.append({"task_id": str(task), "trial": trial, **outcome})
saved.parent.mkdir(exist_ok=True)
saved.write_text(json.dumps({"simulations": done}))
sys.exit(3 if os.environ.get("CRASHING") == f"{domain}/{saved.parent.name}" else 0)

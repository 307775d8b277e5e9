"""The example against Sierra's own package, with a scripted customer and judge."""

import json
import os

import pytest
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse

from canvasanneal.serving.chat import plain_completion
from canvasanneal.serving.server import in_background
from canvasanneal.tasks.config import TaskConfig
from canvasanneal.tasks.loading import TaskData

os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")
registry = pytest.importorskip("tau2.registry", reason="Sierra's tau2-bench is not installed").registry

from examples import tau2_env  # noqa: E402


@pytest.fixture
def verdicts(monkeypatch):
    """Serves a customer who hangs up at "Bye", and a judge who gives the verdicts in this list."""
    app, verdicts = FastAPI(), []

    @app.post("/chat/completions")
    async def answer(request: Request):
        heard = (await request.json())["messages"][-1]["content"]
        if "expectedOutcomes" in heard:
            verdict = {"expectedOutcome": "", "reasoning": "", "metExpectation": verdicts.pop()}
            return plain_completion("scripted", json.dumps({"results": [verdict]}))
        if heard == "Break":
            return JSONResponse({"error": {"message": "broken"}}, 400)
        return plain_completion("scripted", "###STOP###" if heard == "Bye" else "I need help.")

    with in_background(app) as url:
        for name, value in {"OPENAI_BASE_URL": url, "OPENAI_API_KEY": "none", "TAU2_USER_MODEL": "m"}.items():
            monkeypatch.setenv(name, value)
        monkeypatch.delenv("OPENAI_API_BASE", raising=False)
        yield verdicts


def reward(task, does_the_work=True, last_words="Bye"):
    environment = tau2_env.retail()
    assert environment.reset(task.id) == "I need help."
    with pytest.raises(ValueError, match="not found"):
        environment.get_order_details(order_id="none")
    for action in task.evaluation_criteria.actions * does_the_work:
        getattr(environment, action.name)(**action.arguments)
    environment.send_message(last_words)
    return environment.get_reward()


def test_the_reward_needs_the_gold_actions_and_the_customers_goodbye(verdicts):
    task = registry.get_tasks_loader("retail")("train")[0]
    assert [reward(task), reward(task, does_the_work=False), reward(task, last_words="Hm")] == [1, 0, 0]
    with pytest.raises(RuntimeError, match="simulated customer failed"):
        reward(task, last_words="Break")


def test_the_judge_is_the_same_endpoint(verdicts):
    task = next(
        each for each in registry.get_tasks_loader("retail")("test") if each.evaluation_criteria.nl_assertions
    )
    verdicts += [False, True]
    assert [reward(task), reward(task)] == [1, 0]


def test_the_splits_and_schemas_are_the_domains(tmp_path):
    tau2_env.write_rows("retail", tmp_path)
    files = {"train_data": str(tmp_path / "train.jsonl"), "eval_data": str(tmp_path / "test.jsonl")}
    data = TaskData(TaskConfig(name="custom", environment_factory=f"{tau2_env.__file__}:retail", **files))
    splits = registry.get_task_splits_loader("retail")()
    for split, examples in ("train", data.training()), ("test", data.scored()):
        assert sorted(each.columns["task_id"] for each in examples) == sorted(splits[split])

    def outline(schema):
        parameters = schema["function"]["parameters"]
        described = {
            name: (each["type"], each["description"].split())
            for name, each in parameters["properties"].items()
        }
        return schema["function"]["description"].split(), described, parameters.get("required", [])

    ours = {each["function"]["name"]: outline(each) for each in data.task.offered_tools(examples[0])}
    theirs = {
        tool.name: outline(tool.openai_schema)
        for tool in registry.get_env_constructor("retail")().get_tools()
    }
    assert ours.pop("send_message") and ours == theirs

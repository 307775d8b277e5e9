"""Sierra's Tau2 domains as environments in TRL's contract: retail, airline and telecom.

The contract has no user turns, so the model talks to Tau2's simulated customer through a tool. The reward is
Tau2's own, which is 0 unless the customer has ended the conversation. For scores to publish, use
`canvasanneal tau2`. Install github.com/sierra-research/tau2-bench beside CanvasAnneal, with `pip install -e`
under Python 3.12 or 3.13, and name the model that plays the customer and the judge:

    export OPENAI_BASE_URL=http://127.0.0.1:8001/v1 OPENAI_API_KEY=none TAU2_USER_MODEL=NAME
    python examples/tau2_env.py retail rows
    canvasanneal train --recipe custom --task.environment_factory examples/tau2_env.py:retail \\
        --task.train_data rows/train.jsonl --task.eval_data rows/test.jsonl --prompts.max_tokens 8192 \\
        --task.max_episode_tokens 16384 --task.max_tool_calling_iterations 60 --model.path MODEL
"""

import inspect
import json
import os
import re
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path

os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")  # or importing LiteLLM downloads a price list

from loguru import logger

logger.disable("tau2")  # which logs every message

from tau2.data_model.message import AssistantMessage, MultiToolMessage, ToolCall  # noqa: E402
from tau2.data_model.simulation import SimulationRun, TerminationReason  # noqa: E402
from tau2.data_model.tasks import InitialState, Task  # noqa: E402
from tau2.environment.tool import Tool  # noqa: E402
from tau2.evaluator import evaluator_nl_assertions  # noqa: E402
from tau2.evaluator.evaluator import EvaluationType, evaluate_simulation  # noqa: E402
from tau2.orchestrator.orchestrator import DEFAULT_FIRST_AGENT_MESSAGE  # noqa: E402
from tau2.registry import registry  # noqa: E402
from tau2.runner.build import build_user  # noqa: E402

INSTRUCTIONS = (
    "You are a customer service agent, and follow the policy below. The customer reads only what you pass "
    "to send_message. Go on until the customer has ended the conversation."
)
OVER = "The conversation is over."
MOST_CUSTOMER_STEPS = 20  # in telecom the customer has tools too


class Conversation:
    """What all domains share. `_environment_of` adds a domain's name and tools."""

    _domain: str

    def reset(self, task_id: str | int, **row: object) -> str:
        """The customer's first words."""
        self._task = _tasks(self._domain)[str(task_id)]
        start = self._task.initial_state or InitialState()
        self._world = registry.get_env_constructor(self._domain)()
        self._world.set_state(start.initialization_data, start.initialization_actions, [])
        model = f"openai/{os.environ['TAU2_USER_MODEL']}"
        evaluator_nl_assertions.DEFAULT_LLM_NL_ASSERTIONS = model  # Tau2 has no option for its judge
        arguments = {"api_base": os.environ["OPENAI_BASE_URL"], "temperature": 0.0}
        self._customer = build_user("user_simulator", self._world, self._task, llm=model, llm_args=arguments)
        self._memory = self._customer.get_init_state()
        self._messages, self._is_over, self._fault = [], False, None
        return self._say(DEFAULT_FIRST_AGENT_MESSAGE.content)

    def send_message(self, message: str) -> str:
        """Say something to the customer, and get the reply.

        Args:
            message: What to say.
        """
        if not isinstance(message, str) or not message.strip():
            raise ValueError("the message must be text")
        if self._is_over:
            return OVER
        try:
            return self._say(message)
        except Exception as error:
            self._is_over, self._fault = True, error
            return OVER

    def get_reward(self) -> float:
        if self._fault:  # an endpoint that is down says nothing about the model, so it earns no 0
            raise RuntimeError(f"the simulated customer failed: {self._fault}")
        simulation = SimulationRun(
            id="episode",
            task_id=self._task.id,
            start_time="",
            end_time="",
            duration=0,
            messages=self._messages,
            termination_reason=TerminationReason.USER_STOP if self._is_over else TerminationReason.MAX_STEPS,
        )
        return evaluate_simulation(simulation, self._task, EvaluationType.ALL, False, self._domain).reward

    def _say(self, text: str) -> str:
        heard = AssistantMessage(role="assistant", content=text)
        self._messages.append(heard)
        for _ in range(MOST_CUSTOMER_STEPS):
            reply, self._memory = self._customer.generate_next_message(heard, self._memory)
            reply.validate()
            self._messages.append(reply)
            if not reply.is_tool_call():
                self._is_over = self._customer.is_stop(reply)
                return f"{reply.content}\n{OVER}" if self._is_over else reply.content
            results = [self._world.get_response(call) for call in reply.tool_calls]
            self._messages += results
            heard = MultiToolMessage(role="tool", tool_messages=results)
        raise RuntimeError(f"the customer said nothing in {MOST_CUSTOMER_STEPS} steps")

    def _use(self, name: str, arguments: dict) -> str:
        if self._is_over:
            return OVER
        call = ToolCall(
            id=f"call_{len(self._messages)}", name=name, arguments=arguments, requestor="assistant"
        )
        result = self._world.get_response(call)
        self._messages += [AssistantMessage(role="assistant", tool_calls=[call]), result]
        if result.error:
            raise ValueError(result.content)
        return result.content


def _as_method(tool: Tool) -> Callable[..., str]:
    """A method whose signature and docstring, from which a trainer makes the schema, are the tool's."""

    def method(self: Conversation, /, **arguments: object) -> str:
        return self._use(tool.name, arguments)

    schema, parameters = tool.openai_schema["function"], dict(tool.__signature__.parameters)
    lines, records = [], schema["parameters"].get("$defs", {})
    for name, parameter in schema["parameters"]["properties"].items():
        words = parameter.get("description", name).split()
        for title in re.findall(r"#/\$defs/(\w+)", json.dumps(parameter.get("items"))):
            # A trainer cannot read a record's class as a type hint, so the description gives its fields.
            parameters[name] = parameters[name].replace(annotation=list[dict])
            words.append(json.dumps(records[title]))
        lines.append(f"    {name}: {' '.join(words)}")
    receiver = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    method.__name__, method.__signature__ = tool.name, inspect.Signature([receiver, *parameters.values()])
    method.__annotations__ = {name: parameter.annotation for name, parameter in parameters.items()}
    method.__doc__ = "\n".join([schema["description"], *(["", "Args:", *lines] if lines else [])])
    return method


@cache
def _environment_of(domain: str) -> type[Conversation]:
    methods = {tool.name: _as_method(tool) for tool in registry.get_env_constructor(domain)().get_tools()}
    return type(domain.title(), (Conversation,), {"_domain": domain, **methods})


@cache
def _tasks(domain: str) -> dict[str, Task]:
    return {task.id: task for task in registry.get_tasks_loader(domain)("base")}


def retail() -> Conversation:
    return _environment_of("retail")()


def airline() -> Conversation:
    return _environment_of("airline")()


def telecom() -> Conversation:
    return _environment_of("telecom")()


def write_rows(domain: str, folder: str | Path) -> None:
    """Tau2's own splits. `reset` fills the empty message with the customer's first words."""
    policy = registry.get_env_constructor(domain)().get_policy()
    prompt = [{"role": "system", "content": f"{INSTRUCTIONS}\n\n{policy}"}, {"role": "user", "content": ""}]
    Path(folder).mkdir(parents=True, exist_ok=True)
    for split in ("train", "test"):
        rows = [{"prompt": prompt, "task_id": task.id} for task in registry.get_tasks_loader(domain)(split)]
        Path(folder, f"{split}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))


if __name__ == "__main__":
    write_rows(*sys.argv[1:])

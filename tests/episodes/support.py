"""Random models that often call tools, since each call is one of their tokens."""

from pathlib import Path

from tokenizers import AddedToken, Tokenizer

import canvasanneal as ca
from canvasanneal import cli
from canvasanneal.api import _as_setting
from canvasanneal.tasks.answers.tool_calls import INSTRUCTIONS, ToolCall, render_calls
from canvasanneal.tasks.data.chats import template_call
from canvasanneal.training.config import TrainConfig
from tests.episodes.counting import Counter
from tests.models.checkpoints import AUTOREGRESSIVE, edit_json, write_checkpoint
from tests.training.support import learner

FILE = Path(__file__).with_name("counting.py")
CALLS = [("add", 1), ("add", 2), ("add", 3), ("add", 9), ("note", 4), ("note", 5), ("_secret", 0)]
BROKEN = "<tool_call>{</tool_call>"
LENGTH = 8
_BOILERPLATE = (  # a token each, which keeps the contexts short
    f"{INSTRUCTIONS}\n\n<tools>\n",
    '{"name": "add", "description": "Add to the total.", ',
    '"parameters": {"type": "object", "properties": {"n": {"type": "integer", "description": "How much."}}, ',
    '"required": ["n"]}, "return": {"type": "string"}}\n</tools>\n\n',
    "<tool_response>\n",
    "\n</tool_response>",
    "{'error': 'Tool ",
    " not found.'}",
    "assistant",
)


def spelled(name, n):
    return render_calls([ToolCall(name, {"n": n})])


def write_agent(folder, family):
    write_checkpoint(source := folder.with_name(f"{folder.name}-source"), family, tokenizer=True)
    edit_json(source / "config.json", max_position_embeddings=2048)
    pipeline = Tokenizer.from_file(str(source / "tokenizer.json"))
    words = [*(spelled(*call) for call in CALLS), BROKEN]
    pipeline.add_tokens([AddedToken(word, normalized=False) for word in (*words, *_BOILERPLATE)])
    pipeline.save(str(source / "tokenizer.json"))
    model = ca.load_model(source, convert=family in AUTOREGRESSIVE)
    # One large coordinate of every embedding acts as the head's bias.
    embedding, head = model.embed_tokens.weight.data, model.lm_head.weight.data
    head *= 0.2
    embedding[:, 0], head[:, 0], model.norm.weight.data[0] = 40, 0, 1
    head[list(map(pipeline.token_to_id, words)), 0] = 0.45
    head[model.end_of_turn_id, 0] = 0.55
    ca.save_model(model, folder)
    return folder


def transcript(*numbers, answer="Done."):
    """A teacher's turns, with results that no environment gives."""
    turns = []
    for n in numbers:
        turns.append(
            {"role": "assistant", "content": "", "tool_calls": [template_call(None, "add", {"n": n})]}
        )
        turns.append({"role": "tool", "name": "add", "content": "stale"})
    return [*turns, {"role": "assistant", "content": answer}]


def rows_of(count=6, **columns):
    return [
        {"prompt": "Count.", "goal": 3 + n, "trace": transcript(1, 2, 3), **columns} for n in range(count)
    ]


def agent_settings(environment=f"{FILE}:Counter", rows=None, **task):
    rows = rows or rows_of()
    data = {"train_data": rows, "eval_data": [rows[0] | {"goal": 0}]}
    own = {
        "name": "custom",
        "environment_factory": environment,
        "max_tool_calling_iterations": 3,
        "tool_timeout": 20,
    }
    return {
        "task": own | data | task,
        "sampling": {"length": LENGTH, "steps": 4, "block_length": 4},
        "finetune": "full",
        "batch_size": 2,
        "group_size": 4,
        "steps": 2,
        "updates_per_round": 2,
        "evaluate": False,
        "curriculum": {"p_pure": 0.5},
        "optimizer": {"learning_rate": 1e-3, "schedule": "constant", "ramp": 0},
    }


def config_of(model, output, *changes, **task):
    """The settings of a tiny run, whose environment is by default a `Counter` on a thread."""
    settings = agent_settings(**{"environment": Counter} | task)
    own = {"model": {"path": str(model), "device": "cpu"}, "output": str(output)}
    return cli.resolve(TrainConfig, [_as_setting(TrainConfig, layer) for layer in (settings, own, *changes)])


def first_round(config):
    """The rollouts and the logs of a run's first update."""
    with learner(config) as (stage, _):
        logs = stage.step()
    return stage.rollouts, logs

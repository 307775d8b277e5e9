import signal
import subprocess
import sys
from types import SimpleNamespace

import openai
import pytest
import torch

from canvasanneal import serve
from canvasanneal.models.config import LoraConfig
from canvasanneal.models.loading import load_model
from canvasanneal.models.lora import init_adapter, lora_parameters
from canvasanneal.models.saving import save_adapter
from canvasanneal.sampling.sampler import sample
from canvasanneal.serving import server
from canvasanneal.serving.server import in_background, listen
from canvasanneal.tasks import get_task
from canvasanneal.tasks.answers.tool_calls import INSTRUCTIONS, tool_prompt
from tests.serving.servers import say, script
from tests.training import support


@pytest.mark.usefixtures("interruptible")
def test_the_command_serves_an_adapter_on_loopback_until_interrupted(model_folder, tmp_path):
    model = load_model(model_folder)
    prompt = model.tokenizer.encode_prompt(say("Hello"))

    def text():  # two tokens a step is the server's default
        return model.tokenizer.decode(sample(model, [prompt], length=32, steps=16).tokens[0]).strip()

    base = text()
    init_adapter(model, LoraConfig(rank=4), seed=0)
    for weight in lora_parameters(model).values():
        weight.detach().normal_(std=0.2, generator=torch.Generator().manual_seed(0))
    save_adapter(model, tmp_path / "adapter")
    flags = ["--model.path", model_folder, "--model.adapter", tmp_path / "adapter", "--port", "0"]
    command = [sys.executable, "-m", "canvasanneal.serve", "--model.device", "cpu", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().split()[-1]
            assert url.startswith("http://127.0.0.1:")
            with openai.OpenAI(base_url=url, api_key="none") as client:
                reply = client.chat.completions.create(model="any", messages=say("Hello"), max_tokens=32)
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 130
    assert reply.choices[0].message.content == text() != base


def served(monkeypatch, flags, *requests):
    """The command's replies, in this process."""
    replies = []

    def ask(app):
        with in_background(app) as url, openai.OpenAI(base_url=f"{url}/v1", api_key="none") as client:
            replies.extend(client.chat.completions.create(model="any", **fields) for fields in requests)

    def web_server(app, log_level):
        if log_level == "info":  # the command's own, which would block
            return SimpleNamespace(run=lambda sockets: ask(app))
        return real(app, log_level)

    real = server.web_server
    with monkeypatch.context() as patch:
        patch.setattr(server, "web_server", web_server)
        serve.main([*map(str, flags), "--port", "0"])
    return [reply.choices[0].message.content for reply in replies]


def test_a_checkpoint_is_served_with_its_runs_canvas_and_task(model_folder, tmp_path, monkeypatch):
    task = {"instructions": "Sort.", "system_prompt": "Be exact."}
    changes = {"task": task, "checkpoint_every": 1, "optimizer": {"learning_rate": 0.1}}
    texts = []
    for steps in (1, 2):  # the shorter run's result is the longer one's checkpoint
        support.run(model_folder, tmp_path / f"run{steps}", changes, steps=steps)
        model = load_model(tmp_path / f"run{steps}/model")
        turns = [{"role": "system", "content": "Be exact."}, *say("Sort.\n\n3141592")]
        [tokens] = sample(
            model, [model.tokenizer.encode_prompt(turns)], length=16, steps=4, block_length=8
        ).tokens
        texts.append(model.tokenizer.decode(tokens).strip())
    assert texts[0] != texts[1]
    for choice, text in zip((1, "last"), texts, strict=True):
        flags = ["--run", tmp_path / "run2", "--checkpoint", choice]
        assert served(monkeypatch, flags, {"messages": say("3141592")}) == [text]


def test_a_server_that_is_asked_for_no_tools_says_nothing_of_them(model, model_folder, monkeypatch, caplog):
    script(monkeypatch, model, "Ok")
    flags = ["--model.path", model_folder, "--sampling.length", 32, "--sampling.steps", 1]
    assert served(monkeypatch, flags, {"messages": say("One.")}) == ["Ok"]
    assert "tools" not in caplog.text


@pytest.mark.parametrize("task", ["gsm8k", "xlam"])
def test_a_tasks_instructions_give_way_to_those_of_tools(model, model_folder, monkeypatch, task):
    prompts = script(monkeypatch, model, "Ok", "Ok")
    chat = [*say("One."), {"role": "assistant", "content": "Yes."}, *say("Two.")]
    tools = [{"type": "function", "function": {"name": "add"}}]
    flags = [
        "--model.path",
        model_folder,
        "--task.name",
        task,
        "--sampling.length",
        32,
        "--sampling.steps",
        1,
    ]
    served(monkeypatch, flags, {"messages": chat}, {"messages": say("One."), "tools": tools})
    asked = f"{get_task(task).instructions}\n\nTwo." if task == "gsm8k" else "Two."
    expected = [[*chat[:2], *say(asked)], say(f"{INSTRUCTIONS}\n\n{tool_prompt([{'name': 'add'}], 'One.')}")]
    assert all(map(torch.equal, prompts, map(model.tokenizer.encode_prompt, expected)))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model.path", "null"], "set model.path"),
        (["--checkpoint", "3"], "needs the run's folder"),
        (["--port", "70000"], "port is 70000"),
        (["--port", "BUSY"], "cannot listen"),
        (["--key_variable", "NO_SUCH_VARIABLE"], "key_variable must name"),
        (["--max_context", "512"], "sampling.length 512 leaves no room"),
    ],
)
def test_bad_settings_give_one_line(model_folder, capsys, flags, message):
    with listen("127.0.0.1", 0) as busy, pytest.raises(SystemExit, match="2"):
        flags = [flag.replace("BUSY", str(busy.getsockname()[1])) for flag in flags]
        serve.main(["--model.path", str(model_folder), "--port", "0", *flags])
    [line] = capsys.readouterr().err.splitlines()
    assert message in line

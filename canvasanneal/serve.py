"""Serve a model or adapter through OpenAI's chat completions API."""

from canvasanneal import cli
from canvasanneal.endpoints import read_key
from canvasanneal.serving.config import ServeConfig


def serve(config: ServeConfig) -> None:
    from canvasanneal.serving.server import address, listen, web_server

    api_key = read_key("key_variable", config.key_variable)
    with listen(config.host, config.port) as listener:
        from canvasanneal.evaluation.subject import Subject
        from canvasanneal.runs.export import trained_model
        from canvasanneal.serving.app import create_app
        from canvasanneal.serving.chat import Chat
        from canvasanneal.serving.prompting import Prompting
        from canvasanneal.tasks.loading import build_task

        task = build_task(config.task) if config.task else None
        subject = Subject.find(trained_model(config.run, config.model, config.checkpoint), config.sampling)
        prompting = Prompting.of(subject, task)
        with Chat.load(subject, config.sampling, config.max_queue, config.max_context, prompting) as chat:
            print(f"Serving {chat.name} at {address(listener)}/v1", flush=True)
            web_server(create_app(chat, config.max_request_bytes, api_key), "info").run([listener])


main = cli.command("serve", __doc__, ServeConfig, serve)

if __name__ == "__main__":
    main()

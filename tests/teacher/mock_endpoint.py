"""A chat endpoint on the loopback interface that misbehaves to order."""

import json
import threading
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def completion(content, finish_reason="stop", **message):
    choice = {"index": 0, "finish_reason": finish_reason, "message": {"content": content, **message}}
    return {"choices": [choice], "usage": {"prompt_tokens": 10, "completion_tokens": 5}}


class MockEndpoint(ThreadingHTTPServer):
    """`script` lists a problem's first replies: a status, "stall", "drop" or a body. Then it behaves."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.script, self.asked, self.requests, self.keys = {}, Counter(), [], set()
        self.headers = set()
        self.refuse = lambda: None  # a status and error body to answer any request with
        self.stalled, self.released = threading.Semaphore(0), threading.Event()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        problem = request["messages"][0]["content"].rpartition("\n")[2]
        server.requests.append(request)
        server.keys.add(self.headers["Authorization"])
        server.headers.update(name.lower() for name in self.headers)
        server.asked[problem] += 1
        if refusal := server.refuse():
            return self.reply(refusal[0], json.dumps(refusal[1]).encode())
        script = server.script.get(problem)
        step = script.pop(0) if script else completion(f"<reasoning>Think: {problem}</reasoning>")
        if step == "stall":
            server.stalled.release()
            server.released.wait()
        elif step == "drop":
            self.reply(200, b'{"choi', missing=100)
        elif isinstance(step, int):
            self.reply(step, json.dumps({"error": f"Not for {self.headers['Authorization']}"}).encode())
        else:
            self.reply(200, step if isinstance(step, bytes) else json.dumps(step).encode())

    def reply(self, status, body, missing=0):
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body) + missing))
            self.send_header("Retry-After-Ms", "1")
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_):
        pass

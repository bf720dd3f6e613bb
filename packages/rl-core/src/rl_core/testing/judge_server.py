"""An OpenAI-compatible server on loopback that stands in for a judge, with rate limits and outages."""

import json
import re
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

MODEL = "tiny-judge"


@dataclass(frozen=True)
class Received:
    body: dict[str, Any]
    headers: Mapping[str, str]
    """With their names in lower case."""
    time: float

    @property
    def text(self) -> str:
        return str(self.body["messages"][-1]["content"])

    @property
    def code(self) -> str | None:
        """The id that the verdict must carry. None for the test request with which a scorer starts."""
        found = re.search(r'\{"id": "(\w+)", [^\n]*\Z', self.text)
        return found[1] if found else None

    @property
    def responses(self) -> list[str]:
        """In the order shown."""
        return re.findall(
            rf"(?s)<response[-\d]*-{self.code}>\n(.*?)\n</response[-\d]*-{self.code}>", self.text
        )

    def verdict(self, grade: Callable[[str], Any]) -> str:
        scores = {str(number): grade(text) for number, text in enumerate(self.responses, 1)}
        return json.dumps(
            {"id": self.code, **({"scores": scores} if "2" in scores else {"score": scores["1"]})}
        )


@dataclass(frozen=True)
class Reply:
    text: str | None = ""
    """The message, or with another status than 200, the error's."""
    status: int = 200
    headers: Mapping[str, str] = field(default_factory=dict)
    finish_reason: str = "stop"
    error_code: str | None = None


def lowercase_share(response: str) -> float:
    return sum(map(str.islower, response)) / max(len(response), 1)


def grade_lowercase(request: Received) -> Reply:
    return Reply(f"I counted the small letters.\n{request.verdict(lowercase_share)}")


class JudgeServer(ThreadingHTTPServer):
    """Serves `MODEL` within a `with` block. `answer` replies to each grading request; None hangs up."""

    request_queue_size = 1024

    def __init__(
        self, answer: Callable[[Received], Reply | None] = grade_lowercase, key: str | None = None
    ) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer, self.key = answer, key
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.received: list[Received] = []

    @property
    def calls(self) -> list[Received]:
        """The grading requests, with those that were refused."""
        return [request for request in self.received if request.code]

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()
        self.server_close()

    def reply(self, path: str, request: Received) -> Reply | None:
        self.received.append(request)
        given = request.headers.get("authorization", "").removeprefix("Bearer ")
        if self.key and given != self.key:
            return Reply(f"Incorrect API key provided: {given}.", 401)
        if path != "/v1/chat/completions":
            return Reply("Not Found", 404)
        if request.body["model"] != MODEL:
            return Reply(f"The model `{request.body['model']}` does not exist.", 404)
        return self.answer(request) if request.code else Reply("OK")


class _Handler(BaseHTTPRequestHandler):
    server: JudgeServer
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        headers = {name.lower(): value for name, value in self.headers.items()}
        if (reply := self.server.reply(self.path, Received(body, headers, time.monotonic()))) is None:
            self.close_connection = True
            return
        message = {"role": "assistant", "content": reply.text}
        completion = {"choices": [{"index": 0, "message": message, "finish_reason": reply.finish_reason}]}
        error = {"error": {"message": reply.text, "code": reply.error_code}}
        content = json.dumps(completion if reply.status == 200 else error).encode()
        self.send_response(reply.status)
        sizes = {"Content-Type": "application/json", "Content-Length": str(len(content))}
        for name, value in {**sizes, **reply.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_: Any) -> None:
        pass

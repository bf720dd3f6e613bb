"""The OpenAI-compatible server through which users' agents reach the model. A key belongs to one episode."""

import asyncio
import hashlib
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from rl_core.agents.completions import MODEL_NAME, CompletionRequest, completion, event_stream, read_request
from rl_core.agents.records import Chat, EpisodeEnded, OutOfBudget
from rl_core.errors import InputError
from rl_core.records import Sampling

HOST = "127.0.0.1"
MAX_BODY_BYTES = 32 * 2**20
_KEEP_ALIVE_SECONDS = 5.0


@dataclass(frozen=True)
class _Refusal:
    status: int
    code: str
    message: str

    def response(self) -> web.Response:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        error = {"message": self.message, "type": kind, "param": None, "code": self.code}
        # No error here goes away on a second try.
        return web.json_response({"error": error}, status=self.status, headers={"x-should-retry": "false"})


_BAD_KEY = _Refusal(401, "invalid_api_key", "the API key is wrong, or its episode has ended")


@dataclass
class _Turn:
    answer: asyncio.Task[dict[str, Any] | _Refusal]
    abandoned: bool = False
    """Whether the client hung up before it got the answer."""


class Session:
    """One episode's use of the endpoint."""

    def __init__(self, chat: Chat) -> None:
        self.key = f"sk-{secrets.token_hex(24)}"
        self.out_of_budget = False
        self.crashed: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        """An unexpected error on the model's side, for which the program is not to blame."""
        self._chat = chat
        self._turns: dict[bytes, list[_Turn]] = {}  # by the hash of the request
        self._started = self._waiting = 0
        self._idle, self._idle_since = 0.0, time.monotonic()

    @property
    def idle_seconds(self) -> float:
        """The time since the model's last answer, without the time spent waiting for the model."""
        return self._idle + (0.0 if self._waiting else time.monotonic() - self._idle_since)

    def turn_for(self, request: CompletionRequest, body: bytes, *, is_retry: bool) -> _Turn:
        """Start a turn, or find the one that an earlier attempt at this request started.

        A program may also send one request several times on purpose, and then gets a new turn each time.
        """
        same = self._turns.setdefault(hashlib.sha256(body).digest(), [])
        for turn in same:
            if turn.abandoned:
                turn.abandoned = False
                return turn
        if not (is_retry and same):  # otherwise the answer was sent just as the client gave up
            self._started += 1
            same.append(_Turn(asyncio.create_task(self._answer(request, self._started))))
        return same[-1]

    async def _answer(self, request: CompletionRequest, number: int) -> dict[str, Any] | _Refusal:
        self._idle = self.idle_seconds
        self._waiting += 1
        try:
            reply = await self._chat.reply(
                request.messages, request.tools, max_tokens=request.max_tokens, stop=request.stop
            )
            self._idle = 0.0  # not after a refusal, or a program that retries forever would never time out
            return completion(request, reply, number)
        except OutOfBudget as error:
            self.out_of_budget = True
            return _Refusal(400, "context_length_exceeded", f"the episode is out of turns or tokens: {error}")
        except EpisodeEnded:
            return _Refusal(410, "episode_ended", "the episode was dropped or is being restarted")
        except InputError as error:
            return _Refusal(400, "invalid_request", str(error))
        except Exception as error:
            if not self.crashed.done():
                self.crashed.set_result(error)
            return _Refusal(500, "server_error", f"the model failed: {type(error).__name__}: {error}")
        finally:
            self._waiting -= 1
            self._idle_since = time.monotonic()

    def close(self) -> None:
        for same in self._turns.values():
            for turn in same:
                turn.answer.cancel()


class Endpoint:
    """It runs on the event loop that starts it."""

    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling
        self._sessions: dict[str, Session] = {}
        self._runner: web.AppRunner | None = None
        self.base_url = ""

    async def start(self) -> None:
        app = web.Application(client_max_size=MAX_BODY_BYTES)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1.0)
        await self._runner.setup()
        await web.TCPSite(self._runner, HOST, 0, backlog=4096).start()  # a step's episodes connect at once
        self.base_url = f"http://{HOST}:{self._runner.addresses[0][1]}/v1"

    async def close(self) -> None:
        for session in self._sessions.values():
            session.close()
        if runner := self._runner:
            self._runner = None
            await runner.cleanup()

    @contextmanager
    def session(self, chat: Chat) -> Iterator[Session]:
        """Serve `chat` under a new key. On exit the key is revoked, and waiting requests fail."""
        session = Session(chat)
        self._sessions[session.key] = session
        try:
            yield session
        finally:
            del self._sessions[session.key]
            session.close()

    async def _handle(self, http: web.Request) -> web.Response:
        response = await self._respond(http)
        # An HTTP client that episodes share, as the Agents SDK's does, must not keep a connection that
        # belongs to another episode's event loop.
        response.force_close()
        return response

    async def _respond(self, http: web.Request) -> web.Response:
        session = self._sessions.get(http.headers.get("Authorization", "").partition(" ")[2].strip())
        if session is None:
            return _BAD_KEY.response()
        path = "/" + "/".join(filter(None, http.path.split("/")))
        if (http.method, path) == ("POST", "/v1/chat/completions"):
            return await self._complete(http, session)
        if (http.method, path) == ("GET", "/v1/models"):
            return web.json_response({"object": "list", "data": [_model(MODEL_NAME)]})
        if http.method == "GET" and path.startswith("/v1/models/"):
            return web.json_response(_model(path.removeprefix("/v1/models/")))
        message = f"{http.method} {path} is not served; use chat completions (POST /v1/chat/completions)"
        if path.startswith("/v1/responses"):
            message += " in place of the Responses API. In the Agents SDK that is OpenAIChatCompletionsModel"
        return _Refusal(404, "unknown_url", message).response()

    async def _complete(self, http: web.Request, session: Session) -> web.Response:
        try:
            body = await http.read()
            request = read_request(body, self._sampling)
        except web.HTTPRequestEntityTooLarge:
            message = f"the request is larger than {MAX_BODY_BYTES >> 20} MiB"
            return _Refusal(413, "request_too_large", message).response()
        except InputError as error:
            return _Refusal(400, "invalid_request", str(error)).response()
        if session.key not in self._sessions:  # the episode ended while the body was being read
            return _BAD_KEY.response()
        turn = session.turn_for(
            request, body, is_retry=http.headers.get("x-stainless-retry-count", "0") != "0"
        )
        try:
            await _keep_client_waiting(http, turn.answer)
        except asyncio.CancelledError:
            turn.abandoned = True
            raise
        answer = _BAD_KEY if turn.answer.cancelled() else turn.answer.result()
        if isinstance(answer, _Refusal):
            return answer.response()
        if not request.stream:
            return web.json_response(answer)
        events = event_stream(answer, usage=request.stream_usage)
        return web.Response(text=events, content_type="text/event-stream")


async def _keep_client_waiting(http: web.Request, answer: asyncio.Task[Any]) -> None:
    """Wait for `answer`, which may take hours if the episode is paused for training steps.

    Each interim response restarts the client's read timeout, and leaves the final status open. Of the interim
    statuses, only 100 is skipped by `http.client` as well as by httpx.
    """
    interval = _KEEP_ALIVE_SECONDS
    with suppress(ValueError):
        interval = max(0.02, min(interval, float(http.headers.get("x-stainless-read-timeout", "")) / 4))
    while not (await asyncio.wait([answer], timeout=interval))[0]:
        if http.transport is not None:
            http.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")


def _model(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": 0, "owned_by": "dockrl"}


def bypass_proxies() -> None:
    """Add the endpoint's host to `no_proxy`. HTTP clients send even loopback traffic to a proxy."""
    hosts = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if hosts != "*" and HOST not in hosts.split(","):
        hosts = f"{hosts},{HOST}".lstrip(",")
    os.environ.update(no_proxy=hosts, NO_PROXY=hosts)

"""Calling a judge. Only a scorer process imports this, since it needs the `openai` package."""

import asyncio
import logging
import math
import os
import time
from collections.abc import Sequence
from typing import Any
from unittest import mock

from rl_core.errors import InputError, how_to_install
from rl_core.rewards.config import CONCURRENT_CALLS, RewardConfig
from rl_core.rewards.judge.request import Request, build_request
from rl_core.rewards.judge.settings import CALL_SECONDS, RETRIES, SCALE, is_openai, key_variable
from rl_core.rewards.judge.verdict import Unreadable, read_verdict
from rl_core.rewards.records import Attempt, Failure, RewardOutcome, Score

try:
    import openai
except ImportError:
    raise InputError(
        f"the judge reward needs the openai package. {how_to_install('rl-core[judge]')}"
    ) from None

_NO_KEY = "none"  # the client insists on one
_TEST_MESSAGE = 'Reply with the JSON object {"ok": true}.'  # a JSON `response_format` needs that word
_CONNECT_SECONDS, _TEST_SECONDS = 10.0, 30.0
_RATE_LIMIT_SECONDS = 1.0  # without a Retry-After
_OUTAGE_SECONDS = 5.0  # for which calls fail unsent, after a test request has found the judge down
_QUOTED_CHARACTERS, _REASON_CHARACTERS = 300, 4000
_log = logging.getLogger(__name__)


class JudgeReward:
    """The `AsyncReward` for `name: judge`."""

    def __init__(self, config: RewardConfig) -> None:
        """Makes one short request, and raises `InputError` if the URL, the key or the model is wrong."""
        self._config, self._variable = config, key_variable(config)
        self._key = _read_key(self._variable) if self._variable else None
        self._seconds = config.timeout_seconds or CALL_SECONDS
        self._url = str(config.url).strip().rstrip("/").removesuffix("/chat/completions")
        self._test_endpoint()
        calls = config.max_concurrent_calls or CONCURRENT_CALLS
        self._client = self._new_client(calls, RETRIES if config.max_retries is None else config.max_retries)
        self._may_be_down = False
        self._outage_test: asyncio.Task[str | None] | None = None
        self._next_test_at = 0.0

    @property
    def per_group(self) -> bool:
        return self._config.mode == "group"

    async def score(self, attempts: Sequence[Attempt]) -> list[RewardOutcome]:
        if self._may_be_down and (cause := await self._outage()):
            return [Failure("error", cause)] * len(attempts)
        try:
            request = build_request(self._config, attempts)
            return self._read(await self._ask(request.text), request)
        except asyncio.CancelledError:  # at the time limit
            self._may_be_down = True
            raise
        except InputError as error:
            cause = f"cannot be asked: its {error}"
        except Unreadable as error:
            cause = str(error)
        except (openai.OpenAIError, ValueError) as error:  # the latter if the body is no JSON
            self._may_be_down |= _is_outage(error)
            cause = self._describe(error)
        return [Failure("error", cause)] * len(attempts)

    async def _outage(self) -> str | None:
        """Why the judge is down, if it is. All calls share one test request, so they fail together."""
        if self._outage_test is None or time.monotonic() >= self._next_test_at:
            self._outage_test, self._next_test_at = asyncio.create_task(self._test_for_outage()), math.inf
        return await asyncio.shield(self._outage_test)

    async def _test_for_outage(self) -> str | None:
        try:
            await self._send(self._client, _TEST_MESSAGE, min(_TEST_SECONDS, self._seconds))
        except (openai.OpenAIError, ValueError) as error:
            if _is_outage(error):
                self._next_test_at = time.monotonic() + _OUTAGE_SECONDS
                return self._describe(error)
        self._may_be_down, self._outage_test = False, None
        return None

    def _new_client(self, connections: int, retries: int) -> openai.AsyncOpenAI:
        limits = type(openai.DEFAULT_CONNECTION_LIMITS)(  # httpx's or httpx2's, by the version of openai
            max_connections=connections, max_keepalive_connections=connections
        )
        # The client would send the user's OpenAI organisation, project and headers to any server.
        kept = {k: v for k, v in os.environ.items() if is_openai(self._config) or not k.startswith("OPENAI_")}
        with mock.patch.dict(os.environ, kept, clear=True):
            return openai.AsyncOpenAI(
                base_url=self._url,
                api_key=self._key or _NO_KEY,
                max_retries=retries,
                http_client=openai.DefaultAsyncHttpxClient(limits=limits),
            )

    async def _send(self, client: openai.AsyncOpenAI, text: str, seconds: float) -> Any:
        return await client.chat.completions.create(
            model=str(self._config.model),
            messages=[{"role": "user", "content": text}],  # some models take no system message
            extra_body=self._config.request,
            timeout=openai.Timeout(seconds, connect=_CONNECT_SECONDS),
        )

    def _test_endpoint(self) -> None:
        async def ask() -> Any:
            async with self._new_client(1, retries=0) as client:
                return await self._send(client, _TEST_MESSAGE, _TEST_SECONDS)

        try:
            _first_choice(asyncio.run(ask()))
        except (openai.OpenAIError, ValueError, Unreadable) as error:
            cause = str(error) if isinstance(error, Unreadable) else self._describe(error)
            if not _may_pass(error):
                raise InputError(f"the judge {cause}") from None
            _log.warning("The judge %s. The run goes on, since that may pass", cause)

    async def _ask(self, text: str) -> Any:
        """The client does the retrying. A rate limit that outlasts its retries starts them afresh."""
        while True:
            try:
                return await self._send(self._client, text, self._seconds)
            except openai.RateLimitError as error:
                if not _may_pass(error) or (wait := _retry_after(error)) >= self._seconds:
                    raise
            await asyncio.sleep(wait)

    def _read(self, completion: Any, request: Request) -> list[RewardOutcome]:
        choice = _first_choice(completion)
        content = getattr(choice.message, "content", None) or getattr(choice.message, "refusal", None) or ""
        if isinstance(content, list):  # some providers give the reasoning and the text as parts
            content = "".join(part.get("text", "") for part in content if part.get("type") == "text")
        try:
            if choice.finish_reason == "length":
                raise Unreadable("was cut off at its token limit, which `request` can raise")
            rewards, reason = read_verdict(str(content), request, self._config.scale or SCALE)
        except Unreadable as error:
            end = self._without_key(str(content))[-_QUOTED_CHARACTERS:]
            raise Unreadable(f"{error}. Its reply ends {end!r}") from None
        reason = self._without_key(reason)[:_REASON_CHARACTERS]
        return [
            Score(
                rewards[place - 1],
                notes={"reason": f"(This was response {place}.) {reason}" if request.shown > 1 else reason},
            )
            for place in request.places
        ]

    def _describe(self, error: Exception) -> str:
        """Reads on from "the judge"."""
        if not isinstance(error, openai.APIStatusError):
            verb = "could not be reached" if isinstance(error, openai.APIConnectionError) else "failed"
            return self._without_key(f"{verb} at {self._url}: {str(error.__cause__ or '') or error}")
        said = error.body.get("message", error.body) if isinstance(error.body, dict) else error.body
        said = " ".join(self._without_key(str(said or "")).split())[:_QUOTED_CHARACTERS].rstrip(".")
        key = (
            f"Check the key in {self._variable}" if self._variable else "Name a key's variable in api_key_env"
        )
        model = f"Check that it serves the model {self._config.model!r}, and whether url should end in /v1"
        advice = {401: key, 403: key, 404: model}.get(error.status_code)
        return f"got status {error.status_code} from {self._url}: {said}" + (f". {advice}" if advice else "")

    def _without_key(self, text: str) -> str:
        """Some servers repeat the key in their errors."""
        return text.replace(self._key, f"${self._variable}") if self._key else text


def _read_key(variable: str) -> str:
    if not (key := os.environ.get(variable, "").strip()):
        raise InputError(f"the judge's key is read from {variable}, which is not set")
    if not (key.isascii() and key.isprintable()):  # the HTTP client's error would quote it
        raise InputError(f"the judge's key in {variable} holds a line break or a character outside ASCII")
    return key


def _first_choice(completion: Any) -> Any:
    """The client does not validate what a server sends."""
    if not (choices := getattr(completion, "choices", None)):
        raise Unreadable("sent something other than a chat completion; check url")
    return choices[0]


def _may_pass(error: Exception) -> bool:
    """Whether the server is only busy, rather than the request wrong or the account empty."""
    if isinstance(error, openai.APIStatusError):
        status = error.status_code
        return (status in (408, 409, 429) or status >= 500) and error.code != "insufficient_quota"
    return isinstance(error, openai.APITimeoutError)


def _is_outage(error: Exception) -> bool:
    if isinstance(error, openai.APIStatusError):
        return error.status_code >= 500
    return isinstance(error, openai.APIConnectionError)


def _retry_after(error: openai.APIStatusError) -> float:
    try:
        seconds = float(error.response.headers.get("retry-after", ""))
    except ValueError:
        return _RATE_LIMIT_SECONDS
    return seconds if 0 < seconds < math.inf else _RATE_LIMIT_SECONDS

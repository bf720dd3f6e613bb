"""Tools on MCP servers. The client runs on a loop of its own, away from the episodes."""

import asyncio
import base64
import json
import os
import shutil
import sys
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import httpx2
from mcp import Client, StdioServerParameters, types
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from rl_core.agents.config import AgentConfig, ToolConfig
from rl_core.agents.observations import failed, raised, shortened, with_images
from rl_core.agents.records import Observation, ToolSchema
from rl_core.agents.tools.output import open_relay, without_secrets
from rl_core.agents.user_calls import UserError, UserLoop
from rl_core.errors import InputError

# The client starts a server in its own process group. This kills that group once the server or we have ended,
# since a server that hangs would not notice that its input has closed.
_GUARD = '(while kill -0 $PPID && kill -0 $$; do sleep 1; done; kill -s KILL 0) <&- >&- 2>&- & exec "$@"'
_ANSWER_SECONDS = 2.0
_MIN_SECRET_CHARACTERS = 8  # a shorter value, such as "1" or "debug", would hide ordinary text


class _Lost(Exception):
    """The server died or stopped answering during a call."""

    def __init__(self, shared: bool, timed_out: bool) -> None:
        self.shared, self.timed_out = shared, timed_out


class _Connection:
    """A session with a server. One task enters and leaves it, as the client's task groups require."""

    def __init__(self, source: ToolConfig, secrets: list[str]) -> None:
        self.client: asyncio.Future[Client] = asyncio.get_running_loop().create_future()
        self.calls: dict[object, bool] = {}
        """The calls in flight, and whether each has overlapped with another."""
        self._ending = asyncio.Event()
        self.task = asyncio.create_task(self._hold(source, secrets))

    @property
    def ended(self) -> bool:
        return self._ending.is_set() or self.task.done()

    def end(self) -> None:
        if not self.ended and not self.client.done():
            self.task.cancel()
        self._ending.set()

    async def answers(self) -> bool:
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                await self.client.result().list_tools(cache_mode="bypass")
        except Exception:
            return False
        return True

    async def _hold(self, source: ToolConfig, secrets: list[str]) -> None:
        try:
            async with _transport(source, secrets) as transport, Client(transport) as client:
                self.client.set_result(client)
                await self._ending.wait()
        except (Exception, asyncio.CancelledError) as error:
            if not self.client.done():
                self.client.set_exception(ConnectionError(_first_cause(error)))
                self.client.exception()  # no call may be waiting for it any more


class McpServer:
    """One server, which is started or connected to again whenever it is lost."""

    def __init__(self, source: ToolConfig, config: AgentConfig) -> None:
        self._source, self._config, self._secrets = source, config, _secrets_of(source)
        self._loop = UserLoop("mcp")
        self._connections: dict[str, _Connection] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._alone = asyncio.Lock()
        self._closed = False

    async def start(self) -> list[ToolSchema]:
        try:
            schemas: list[ToolSchema] = await self._loop.wait_for(self._list_tools())
        except UserError as failure:
            address = urlsplit(self._source.url or "").netloc.rpartition("@")[2]
            verb = f"at {address} cannot be reached" if address else "did not start"
            cause = without_secrets(_first_cause(failure.error), self._secrets)
            raise InputError(f"the MCP server {verb}: {cause}") from None
        return schemas

    async def call(self, name: str, arguments: Mapping[str, Any], seconds: float) -> Observation:
        """Raises `TimeoutError`."""
        try:
            observation: Observation = await self._loop.wait_for(self._call(name, dict(arguments), seconds))
        except UserError as failure:
            if isinstance(failure.error, TimeoutError):
                raise TimeoutError from None
            return self._shown(failed("error", _first_cause(failure.error)))
        return observation

    async def close(self) -> None:
        if not self._closed:
            self._closed = True
            await self._loop.wait_for(self._disconnect())
            self._loop.close()

    async def _list_tools(self) -> list[ToolSchema]:
        client = (await self._connect("main")).client.result()
        async with asyncio.timeout(self._config.startup_timeout_seconds):
            pages = [await client.list_tools()]
            while pages[-1].next_cursor:
                pages.append(await client.list_tools(cursor=pages[-1].next_cursor))
        if not (tools := [tool for page in pages for tool in page.tools]):
            raise InputError("it has no tools")
        return [
            {
                "type": "function",
                "function": {
                    "name": tool.name,
                    "description": tool.description or "",
                    "parameters": {"properties": {}, **tool.input_schema},
                },
            }
            for tool in tools
        ]

    async def _call(self, name: str, arguments: dict[str, Any], seconds: float) -> Observation:
        try:
            try:
                result = await self._attempt("main", name, arguments, seconds)
            except SessionNotFoundError:  # the server has been restarted, and did not run the call
                result = await self._attempt("main", name, arguments, seconds)
            except _Lost as lost:
                if not (lost.shared and self._source.command):
                    raise
                # Another call may be to blame. A second server runs each alone, so that only that one fails.
                async with self._alone:
                    result = await self._attempt("spare", name, arguments, seconds)
        except _Lost as lost:
            if lost.timed_out:
                raise TimeoutError from None
            return failed("error", "The tool's server stopped during the call.")
        try:
            return self._shown(_observe(result))
        except ValueError as error:
            return raised(error)

    async def _attempt(
        self, which: str, name: str, arguments: dict[str, Any], seconds: float
    ) -> types.CallToolResult:
        connection, call = await self._connect(which), object()
        connection.calls = dict.fromkeys([*connection.calls, call], bool(connection.calls))
        try:
            async with asyncio.timeout(seconds):
                return await connection.client.result().call_tool(name, arguments)
        except SessionNotFoundError:
            connection.end()
            raise
        except Exception as error:
            timed_out = isinstance(error, TimeoutError)
            lost = connection.ended or isinstance(error, ConnectionClosedError)
            if not lost and (
                isinstance(error, MCPError) or (timed_out and self._source.url) or await connection.answers()
            ):
                raise
            connection.end()
            raise _Lost(connection.calls[call], timed_out) from None
        finally:
            del connection.calls[call]

    async def _connect(self, which: str) -> _Connection:
        if self._closed:
            raise ConnectionError("the tools have been closed")
        if (connection := self._connections.get(which)) is None or connection.ended:
            connection = self._connections[which] = _Connection(self._source, self._secrets)
            self._tasks.add(connection.task)
            connection.task.add_done_callback(self._tasks.discard)
        seconds = self._config.startup_timeout_seconds
        try:
            async with asyncio.timeout(seconds):
                await asyncio.shield(connection.client)
        except TimeoutError:
            connection.end()
            raise ConnectionError(f"no answer in {seconds:g} s (agent.startup_timeout_seconds)") from None
        return connection

    async def _disconnect(self) -> None:
        for connection in self._connections.values():
            connection.end()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=self._config.timeout_seconds)

    def _shown(self, observation: Observation) -> Observation:
        """An error may quote a secret. Results are logged with the samples."""
        if observation.failure:
            observation = replace(observation, text=without_secrets(observation.text, self._secrets))
        return shortened(observation, self._config.max_result_characters)


@asynccontextmanager
async def _transport(source: ToolConfig, secrets: list[str]) -> AsyncIterator[Any]:
    async with AsyncExitStack() as stack:
        if source.command:
            variables = {name: str(value) for name, value in source.env.items()}
            program, *arguments = source.command
            found = (
                sys.executable if program == "python" else shutil.which(program, path=variables.get("PATH"))
            )
            if found is None:
                raise FileNotFoundError(f"there is no program {program}")
            command = ["-c", _GUARD, "guard", found, *arguments]
            output = stack.enter_context(os.fdopen(open_relay(secrets), "w"))
            yield stdio_client(StdioServerParameters(command="/bin/sh", args=command, env=variables), output)
        else:
            headers = {name: str(value).strip() for name, value in source.headers.items()}
            # Each call has its own time limit, and `max_concurrent_calls` bounds the connections.
            http = httpx2.AsyncClient(
                headers=headers,
                timeout=httpx2.Timeout(None, connect=30),
                limits=httpx2.Limits(max_connections=None),
            )
            await stack.enter_async_context(http)
            yield streamable_http_client(
                str(source.url), http_client=http, keep_open_on_network_error=True, max_sse_event_size=2**27
            )


def _secrets_of(source: ToolConfig) -> list[str]:
    """Values of variables and headers, their words as in `Bearer TOKEN`, and credentials in the URL."""
    url = urlsplit(source.url or "")
    values = [*map(str, [*source.env.values(), *source.headers.values()]), url.password or ""]
    values += [value for _, value in parse_qsl(url.query)]
    return [
        word for value in values for word in (value, *value.split()) if len(word) >= _MIN_SECRET_CHARACTERS
    ]


def _first_cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return str(error) or type(error).__name__


def _observe(result: types.CallToolResult) -> Observation:
    texts, images = [], []
    for block in result.content:
        if isinstance(block, types.TextContent):
            texts.append(block.text)
        elif isinstance(block, types.ImageContent):
            images.append(base64.b64decode(block.data))
        elif isinstance(block, types.ResourceLink):
            texts.append(str(block.uri))
        elif isinstance(block, types.EmbeddedResource) and isinstance(
            block.resource, types.TextResourceContents
        ):
            texts.append(block.resource.text)
        else:
            texts.append(f"[{block.type} content, which cannot be shown]")
    if not result.content and result.structured_content is not None:
        texts.append(json.dumps(result.structured_content, ensure_ascii=False))
    return failed("error", "\n".join(texts)) if result.is_error else with_images("\n".join(texts), images)

"""All tools of a run behind one `call`, which always gives a result that the model can read."""

import asyncio
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from rl_core.agents.config import AgentConfig
from rl_core.agents.observations import failed, raised, refusal, shortened, tool_name
from rl_core.agents.records import Observation, ToolCall, ToolSchema
from rl_core.agents.tools.pool import Request, ToolPool
from rl_core.agents.tools.python_tool import SandboxTool
from rl_core.agents.tools.verl import create_kwargs
from rl_core.errors import InputError, errors_at, how_to_install, warn_once

if TYPE_CHECKING:
    from rl_core.agents.tools.mcp_servers import McpServer


class Toolbox:
    """All of its methods run on one event loop, and none blocks it."""

    def __init__(self, config: AgentConfig) -> None:
        self.schemas: list[ToolSchema] = []
        self.places: dict[str, int] = {}
        """Each tool's source, by its place in `agent.tools`."""
        self._config = config
        self._slots = asyncio.Semaphore(config.max_concurrent_calls)
        self._pool: ToolPool | None = None
        self._servers: dict[int, McpServer | SandboxTool] = {}

    async def start(self) -> None:
        """Load the tools and start their servers. Raises `InputError`, and is then closed."""
        sources = self._config.tools
        others = [self._start_other(place) for place, source in enumerate(sources) if not source.path]
        starts = [asyncio.create_task(start) for start in (self._start_pool(), *others)]
        try:
            found = {place: tools for part in await asyncio.gather(*starts) for place, tools in part.items()}
            for place in range(len(sources)):
                self._add(place, found[place])
        except BaseException:
            for start in starts:
                start.cancel()
            await asyncio.gather(*starts, return_exceptions=True)
            await self.close()
            raise

    async def call(
        self, call: ToolCall, row: Mapping[str, Any], seed: int, others: Sequence[str] = ()
    ) -> Observation:
        """Run a call. `others` are further tools to list if its name is unknown. It raises no `Exception`."""
        observation = refusal(call, self.places, others)
        if observation is None:
            place = self.places[call.name]
            seconds = self._config.tools[place].timeout_seconds or self._config.timeout_seconds
            try:
                async with self._slots:
                    observation = await self._run(place, call, row, seed, seconds)
            except TimeoutError:
                observation = failed("timeout", f"The tool took more than {seconds:g} s, and was stopped.")
            except Exception as error:
                warn_once(f"the tool {call.name} could not be run: {error}")
                observation = raised(error)
        return shortened(observation, self._config.max_result_characters)

    async def close(self) -> None:
        await asyncio.gather(*(part.close() for part in (self._pool, *self._servers.values()) if part))

    async def _start_pool(self) -> dict[int, list[ToolSchema]]:
        if not any(source.path for source in self._config.tools):
            return {}
        own = self._config.model_copy(update={"environment": None})
        sources = (await asyncio.to_thread(own.pickled)).tools
        self._pool = ToolPool({place: s for place, s in enumerate(sources) if s.path}, self._config)
        return await self._pool.start()

    async def _start_other(self, place: int) -> dict[int, list[ToolSchema]]:
        source = self._config.tools[place]
        with errors_at(f"agent.tools.{place}"):
            if source.name:
                self._servers[place] = SandboxTool(source)
            else:
                self._servers[place] = (await asyncio.to_thread(_mcp_class))(source, self._config)
            return {place: await self._servers[place].start()}

    def _add(self, place: int, schemas: Sequence[ToolSchema]) -> None:
        only, names = self._config.tools[place].only, list(map(tool_name, schemas))
        if missing := [name for name in only or () if name not in names]:
            raise InputError(f"agent.tools.{place}.only: there is no {missing[0]!r} among {', '.join(names)}")
        for name, schema in zip(names, schemas, strict=True):
            if only and name not in only:
                continue
            if name in self.places:
                raise InputError(
                    f"agent.tools.{place}: agent.tools.{self.places[name]} also has a tool {name!r}"
                )
            self.places[name] = place
            self.schemas.append(schema)

    async def _run(
        self, place: int, call: ToolCall, row: Mapping[str, Any], seed: int, seconds: float
    ) -> Observation:
        if place in self._servers:
            return await self._servers[place].call(call.name, call.arguments, seconds)
        assert self._pool is not None
        request = Request(place, call.name, dict(call.arguments), create_kwargs(row, call.name), seed)
        return await self._pool.call(request, seconds)


def _mcp_class() -> "type[McpServer]":
    try:
        from rl_core.agents.tools.mcp_servers import McpServer
    except ImportError as error:
        raise InputError(
            f"an MCP server needs the mcp package ({error}). {how_to_install('rl-core[mcp]')}"
        ) from None
    return McpServer


def tool_schemas(config: AgentConfig) -> list[ToolSchema]:
    """The schemas of `agent.tools`. This blocks.

    It starts and stops everything, so it raises `InputError` for whatever cannot be loaded or reached.
    """

    async def load() -> list[ToolSchema]:
        toolbox = Toolbox(config)
        await toolbox.start()
        await toolbox.close()
        return toolbox.schemas

    with ThreadPoolExecutor(1) as thread:  # the caller's thread may be running a loop, as in a notebook
        return thread.submit(asyncio.run, load()).result()

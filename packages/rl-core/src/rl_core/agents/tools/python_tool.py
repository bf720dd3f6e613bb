"""The built-in `python` tool, which runs the model's code in the sandbox."""

import asyncio
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from rl_core.agents.config import ToolConfig
from rl_core.agents.observations import failed
from rl_core.agents.records import Observation, ToolSchema
from rl_core.sandbox import SandboxLimits, check_sandbox, run_python

_SCHEMA: ToolSchema = {
    "type": "function",
    "function": {
        "name": "python",
        "description": "Run a Python script and return what it prints. Nothing is kept between calls.",
        "parameters": {
            "type": "object",
            "properties": {
                "code": {"type": "string", "description": "The script. Use print() to see a value."}
            },
            "required": ["code"],
        },
    },
}


class SandboxTool:
    def __init__(self, source: ToolConfig) -> None:
        self._limits = source.sandbox or SandboxLimits()
        # The limit is on time by the clock, so with many more sandboxes than cores good code would time out.
        self._threads = ThreadPoolExecutor(max(8, 2 * (os.cpu_count() or 1)), thread_name_prefix="sandbox")

    async def start(self) -> list[ToolSchema]:
        await asyncio.wrap_future(self._threads.submit(check_sandbox))
        return [_SCHEMA]

    async def call(self, name: str, arguments: Mapping[str, Any], seconds: float) -> Observation:
        if arguments.keys() != {"code"} or not isinstance(code := arguments["code"], str):
            return failed("error", f"{name} takes one argument, code, which is a string.")
        limits = self._limits.model_copy(
            update={"timeout_seconds": min(seconds, self._limits.timeout_seconds)}
        )
        result = await asyncio.wrap_future(self._threads.submit(partial(run_python, code, limits=limits)))
        if result.timed_out:
            return Observation(result.as_text(), failure="timeout")
        return Observation(result.as_text(), failure=None if result.succeeded else "error")

    async def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

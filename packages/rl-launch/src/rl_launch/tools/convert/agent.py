"""MindSpeed-RL's multi-turn keys, which become the `agent` section."""

from pathlib import Path
from typing import Any

from rl_core import InputError
from rl_core.agents.tools.verl import read_entries
from rl_launch.tools.convert.keys import Heading
from rl_launch.tools.convert.output import ConvertedConfig
from rl_launch.tools.convert.source import MindSpeedRun

_CODE_TOOLS = ("mindspeed_rl.tools.retool.ReTool", "mindspeed_rl.tools.sandbox_fusion_tool.SandboxFusionTool")
_MIN_RESULT_CHARACTERS = 64


def translate_agent(run: MindSpeedRun, target: ConvertedConfig) -> None:
    rl = run.rl
    if not rl["multi_turn_enable"]:
        return
    target.put("agent.tools", _tools(run, target), *rl.origin("multi_turn_enable", "tool_config_path"))
    # It counts rounds of calls, and a last turn follows them.
    target.put("agent.max_turns", rl["max_tool_calls"] + 1, *rl.origin("max_tool_calls"))
    characters = max(rl["max_tool_response_length"], _MIN_RESULT_CHARACTERS)
    target.put("agent.max_result_characters", characters, *rl.origin("max_tool_response_length"))
    target.copy(rl, max_total_response_length="rollout.max_new_tokens")
    if rl.has("tool_parser_format"):
        target.copy(rl, tool_parser_format="agent.tool_format")
    target.skip(rl, "max_parallel_calls", Heading.CHANGES, "all calls of a turn are run and answered")
    if rl["tool_response_truncate_side"] in ("left", "right"):
        target.skip(rl, "tool_response_truncate_side", Heading.CHANGES, "a long result loses its middle")
    reason = "with tools, max_total_response_length bounds each turn and the episode"
    target.skip(run.generate, "sampling_config.max_tokens", Heading.NEEDLESS, reason)
    target.note_difference(
        "a tool's result is written by the model's chat template, and a failed call becomes a result and does"
        " not end the episode"
    )


def _tools(run: MindSpeedRun, target: ConvertedConfig) -> list[dict[str, Any]]:
    """MindSpeed-RL runs from its project's root, so the path starts at some folder above the config."""
    written = run.rl.required("tool_config_path")
    places = (folder / written for folder in (*run.source.path.absolute().parents, Path.cwd()))
    try:
        file = str(next(filter(Path.is_file, places)))
        entries = read_entries(file)
    except (StopIteration, OSError, InputError):
        target.note_path(
            "agent.tools.0.path", f"{written} could not be read; for ReTool, write {{name: python}}"
        )
        return [{"path": written}]
    classes = [str(entry["class_name"]) for entry in entries]
    if len(classes) == 1 and classes[0] in _CODE_TOOLS:
        settings = entries[0].get("config") or {}
        seconds, memory = settings.get("default_timeout", 30), settings.get("memory_limit_mb", 1024)
        target.note_difference(
            f"{classes[0].rpartition('.')[2]} becomes the built-in tool python, in a local sandbox."
            " Prompts that name the tool must use that name, and the code must print its result"
        )
        sandbox = {"timeout_seconds": seconds, "memory_mib": memory}
        return [{"name": "python", "timeout_seconds": seconds, "sandbox": sandbox}]
    for name in classes:
        if name.startswith("mindspeed_rl."):
            target.note_path(
                "agent.tools.0.path", f"{name} is part of MindSpeed-RL; write a tool in its place"
            )
    return [{"path": file}]

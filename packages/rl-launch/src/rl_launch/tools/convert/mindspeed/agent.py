"""MindSpeed-RL's multi-turn keys, which become the `agent` section."""

from rl_launch.tools.convert.equivalents import MIN_RESULT_CHARACTERS, tools_of
from rl_launch.tools.convert.keys import Heading
from rl_launch.tools.convert.mindspeed.source import MindSpeedRun
from rl_launch.tools.convert.output import ConvertedConfig


def translate_agent(run: MindSpeedRun, target: ConvertedConfig) -> None:
    rl = run.rl
    if not rl["multi_turn_enable"]:
        return
    tools = tools_of(target, rl.required("tool_config_path"), run.source.path)
    target.put("agent.tools", tools, *rl.origin("multi_turn_enable", "tool_config_path"))
    # It counts rounds of calls, and a last turn follows them.
    target.put("agent.max_turns", rl["max_tool_calls"] + 1, *rl.origin("max_tool_calls"))
    characters = max(rl["max_tool_response_length"], MIN_RESULT_CHARACTERS)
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

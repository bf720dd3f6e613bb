"""Converts the rollout engine's settings, and the multi-turn keys that become the `agent` section."""

import math
from typing import Any

from rl_launch.tools.convert.equivalents import MIN_RESULT_CHARACTERS, tools_of
from rl_launch.tools.convert.keys import Heading
from rl_launch.tools.convert.output import ConvertedConfig
from rl_launch.tools.convert.verl.run import VerlRun

_FORMATS = {"hermes": "hermes", "qwen3_coder": "qwen3_coder", "glm": "glm", "gpt-oss": "gpt_oss"}
_MAX_TURNS = 2**16


def translate_rollout(run: VerlRun, target: ConvertedConfig) -> None:
    rollout = run.rollout
    target.put(
        "rollout.backend", "transformers" if rollout["name"] == "hf" else "vllm", *rollout.origin("name")
    )
    if rollout["name"] in ("sglang", "trtllm"):
        target.note_difference(f"rollout.backend: vLLM takes the place of {rollout['name']}")
    target.copy(rollout, temperature="rollout.temperature", top_p="rollout.top_p")
    if rollout["top_k"] > 0:
        target.copy(rollout, top_k="rollout.top_k")
    if not rollout["do_sample"]:
        target.skip(rollout, "do_sample", Heading.CHANGES, "responses are sampled; lower rollout.temperature")
    if run.data.has("val_files") and (rollout["val_kwargs.temperature"] or rollout["val_kwargs.n"] > 1):
        name = "val_kwargs.temperature" if rollout["val_kwargs.temperature"] else "val_kwargs.n"
        reason = "a run evaluates one greedy response to each prompt; rl-launch eval also samples"
        target.skip(rollout, name, Heading.CHANGES, reason)
    if rollout["name"] != "hf":
        _engine(run, target)
        target.without_backends += ["actor_rollout_ref.rollout.name=hf"]
    _routes(run, target)
    _staleness(run, target)
    _agent(run, target)


def _engine(run: VerlRun, target: ConvertedConfig) -> None:
    rollout = run.rollout
    target.copy(
        rollout,
        tensor_model_parallel_size="rollout.tensor_parallel",
        gpu_memory_utilization="rollout.memory_fraction",
    )
    for name, key in {
        "pipeline_model_parallel_size": "pipeline_parallel",
        "enable_prefix_caching": "prefix_caching",
        "enable_chunked_prefill": "chunked_prefill",
        "max_num_seqs": "max_sequences",
    }.items():
        if rollout.has(name):
            target.copy(rollout, **{name: f"rollout.{key}"})
    experts = rollout["expert_parallel_size"]
    if experts > 1 and experts % rollout["tensor_model_parallel_size"] == 0:
        target.copy(rollout, expert_parallel_size="rollout.expert_parallel")
    elif experts > 1:
        reason = "vLLM spreads experts only over whole tensor-parallel groups"
        target.skip(rollout, "expert_parallel_size", Heading.LACKING, reason)
    tokens = max(rollout["max_num_batched_tokens"], rollout["max_num_seqs"])
    target.put("rollout.max_batch_tokens", tokens, *rollout.origin("max_num_batched_tokens"))
    if rollout.has("enforce_eager"):
        target.put(
            "rollout.mode", "eager" if rollout["enforce_eager"] else "auto", *rollout.origin("enforce_eager")
        )
    if rollout["quantization"] == "fp8":
        target.copy(rollout, quantization="rollout.quantization")
    elif rollout["quantization"]:
        target.skip(
            rollout, "quantization", Heading.LACKING, "the engine can quantise its weights only to fp8"
        )
    model, drafts = run.actor.model, "engine_kwargs.vllm.speculative_config.num_speculative_tokens"
    if rollout.has(drafts):
        target.copy(rollout, **{drafts: "rollout.draft_tokens"})
    elif model["mtp.enable"] and model["mtp.enable_rollout"]:
        origins = model.origin("mtp.enable_rollout", "mtp.num_speculative_tokens")
        target.put("rollout.draft_tokens", model["mtp.num_speculative_tokens"], *origins)


def _routes(run: VerlRun, target: ConvertedConfig) -> None:
    """Ours replays a mixture of experts' routes by default, and verl does not."""
    name = "router_replay.mode"
    scope = run.actor.engine if run.actor.engine[name] != "disabled" else run.actor.own
    target.put("rollout.routing_replay", "auto" if scope[name] != "disabled" else False, *scope.origin(name))
    if scope[name] == "R2":
        target.note_difference(
            "rollout.routing_replay replays the engine's routes, as R3 does, and not the trainer's"
        )


def _staleness(run: VerlRun, target: ConvertedConfig) -> None:
    if run.is_fully_asynchronous:
        name = "async_training.staleness_threshold"
        target.put("rollout.asynchronous", True, *run.asynchronous.origin(name))
        target.put(
            "rollout.max_staleness", max(1, math.ceil(run.asynchronous[name])), *run.asynchronous.origin(name)
        )
        target.note_difference(
            "rollout.max_staleness counts whole steps, and is staleness_threshold rounded up"
        )
    elif "one_step_off" in run.source.program:
        target.put("rollout.max_staleness", 1, "one_step_off_policy")
    elif run.trainer["v1.trainer_mode"] != "sync":
        target.put("rollout.asynchronous", True, *run.trainer.origin("v1.trainer_mode"))
        target.copy(run.trainer, **{"v1.sampler.max_off_policy_threshold": "rollout.max_staleness"})


def _agent(run: VerlRun, target: ConvertedConfig) -> None:
    rollout, loop = run.rollout, "agent.default_agent_loop"
    if rollout[loop] not in ("single_turn_agent", "tool_agent"):
        target.skip(rollout, loop, Heading.CHANGES, "write this loop as an agent.program")
    files = list(filter(rollout.has, ("multi_turn.tool_config_path", "multi_turn.function_tool_path")))
    if not (rollout["multi_turn.enable"] or rollout[loop] == "tool_agent"):
        for name in files:
            target.skip(rollout, name, Heading.CHANGES, "it is converted only with multi_turn.enable=True")
        return
    if not files:
        name = rollout.given("multi_turn.enable", loop)
        target.skip(rollout, name, Heading.CHANGES, "no tools are named, so each sample has one turn")
        return
    tools: list[dict[str, Any]] = []
    for name in files:
        path = run.path(
            f"agent.tools.{len(tools)}.path", rollout, name, is_searched=name.endswith("config_path")
        )
        tools += tools_of(target, path, run.source.path) if name.endswith("config_path") else [{"path": path}]
    target.put(
        "agent.tools", tools, *rollout.origin(*filter(rollout.has, ("multi_turn.enable", loop)), *files)
    )
    _turns(run, target)
    name = "multi_turn.max_tool_response_length"
    target.put(
        "agent.max_result_characters", max(rollout[name], MIN_RESULT_CHARACTERS), *rollout.origin(name)
    )
    if rollout[name := "multi_turn.format"] in _FORMATS:
        target.put("agent.tool_format", _FORMATS[rollout[name]], *rollout.origin(name))
    else:
        target.skip(rollout, name, Heading.NEEDLESS, "the format of calls is read from the chat template")
    target.skip(
        rollout, "multi_turn.max_parallel_calls", Heading.CHANGES, "all calls of a turn are run and answered"
    )
    if rollout[name := "multi_turn.tool_response_truncate_side"] != "middle":
        target.skip(rollout, name, Heading.CHANGES, "a long result loses its middle")


def _turns(run: VerlRun, target: ConvertedConfig) -> None:
    """A turn of the model follows each of the user's. No episode has more turns than tokens."""
    rollout = run.rollout
    limits = {
        rollout.given("multi_turn.max_turns", "multi_turn.max_assistant_turns"): 0,
        "multi_turn.max_user_turns": 1,
    }
    turns = {name: rollout[name] + more for name, more in limits.items() if rollout[name]}
    most = min([*turns.values(), run.converted("rollout.max_new_tokens"), _MAX_TURNS])
    target.put("agent.max_turns", most, *rollout.origin(*(turns or list(limits)[:1])))

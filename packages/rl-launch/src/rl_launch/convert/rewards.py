"""Verifiers, the overlong penalty, and the reward that groups are filtered by."""

from dataclasses import dataclass
from typing import Any

from rl_core import InputError
from rl_launch.convert.draft import Draft
from rl_launch.convert.source import Run


@dataclass(frozen=True)
class _Verifier:
    name: str
    span: float
    """From its lowest score to its highest. Ours give 0 or 1, so the weight takes this up."""
    difference: str


_BOXED = "it read only a \\boxed{} answer, and math reads any stated answer"
_GATED = (
    "it gave 0 to a right answer outside <think></think><answer>\\boxed{}</answer>, and math does not."
    " To reward that layout, add {name: format}"
)
_SIGNED = "it gave -1 or 1, and math gives 0 or 1 at twice the weight"
_VERIFIERS = {
    "math_17k_acc": _Verifier("math", 1, _BOXED),
    "acc_for_ppo": _Verifier("math", 1, _BOXED),
    "base_acc": _Verifier("math", 1, _GATED),
    "math_verify_reward": _Verifier("math", 1, _GATED),
    "acc_for_dapo": _Verifier("math", 2, _SIGNED),
    "retool_reward": _Verifier("math", 2, f"{_SIGNED}, with no bonus for calling tools"),
    "acc": _Verifier(
        "math", 1.5, "it gave 1, -0.5, or -1 without a box; math gives 1 or 0 at 1.5 the weight"
    ),
    "format": _Verifier("format", 1, "ours also refuses empty or repeated parts"),
    "strict_format": _Verifier("format", 1.5, "it gave -0.5 or 1 and wanted a box; format gives 0 or 1"),
}
_VISION: list[dict[str, Any]] = [
    {"name": "math", "weight": 0.9},
    {"name": "regex", "pattern": r"(?s)\A<think>.*</think>.*\\boxed\{.*\}", "weight": 0.1, "label": "layout"},
]


def translate(run: Run, draft: Draft) -> None:
    rl = run.rl
    if not rl["rule_reward"]:
        draft.put("rewards", [], *rl.origin("rule_reward"))
    elif rl["is_multimodal"]:
        draft.put("rewards", _VISION, *rl.origin("is_multimodal"))
        draft.change(
            "rewards: for a vision-language model MindSpeed-RL ignores verifier_function and the overlong"
            f" penalty, and scores 0.9 for the answer and 0.1 for the layout; {_BOXED}"
        )
    else:
        draft.put("rewards", _verifiers(run, draft), *rl.origin("verifier_function", "verifier_weight"))
    for name, key in (("verifier_parallel", "processes"), ("verifier_timeout", "timeout_seconds")):
        if rl.has(name):
            draft.carry(rl, **{name: f"scoring.{key}"})
    if run.filters:
        label = "math" if rl["is_multimodal"] else rl["filter_groups_metric"]
        draft.put("algorithm.filter.metric", label, *rl.origin("filter_groups_metric"))
    _overlong(run, draft)


def _verifiers(run: Run, draft: Draft) -> list[dict[str, Any]]:
    names, weights = run.rl["verifier_function"], run.rl["verifier_weight"]
    if len(names) != len(weights):
        raise InputError(
            f"rl_config.verifier_weight has {len(weights)} weight(s) for {len(names)} verifier_function(s)"
        )
    rewards = []
    for name, weight in zip(names, weights, strict=True):
        if verifier := _VERIFIERS.get(name):
            rewards.append({"name": verifier.name, "weight": weight * verifier.span, "label": name})
            draft.change(f"the verifier {name} becomes {verifier.name}: {verifier.difference}")
        else:
            draft.repoint(f"rewards.{len(rewards)}.path", f"no built-in verifier is {name}; write your own")
            rewards.append({"path": "rewards.py", "function": name, "weight": weight})
    return rewards


def _overlong(run: Run, draft: Draft) -> None:
    rl = run.rl
    applies = rl["overlong_buffer_enable"] and rl["rule_reward"] and not rl["is_multimodal"]
    if applies and rl["overlong_buffer_penalty_factor"]:
        origins = rl.origin("overlong_buffer_enable", "overlong_buffer")
        draft.put("algorithm.overlong.buffer_tokens", rl["overlong_buffer"], *origins)
        draft.carry(rl, overlong_buffer_penalty_factor="algorithm.overlong.penalty")
    elif run.stage == "ray_dapo":
        draft.put("algorithm.overlong", None, *rl.origin("overlong_buffer_enable"))

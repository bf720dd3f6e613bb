"""Converts a role's parallel sizes and pipeline stages."""

from rl_core import InputError
from rl_launch.tools.convert.keys import Heading, KeyScope
from rl_launch.tools.convert.mindspeed.source import has_experts
from rl_launch.tools.convert.output import ConvertedConfig

DEVICE_SHARE = 0.3  # what MindSpeed-RL reserves for a second process on the actor's device


def translate_layout(role: KeyScope, target: ConvertedConfig) -> None:
    target.copy(
        role,
        tensor_model_parallel_size="trainer.tensor_parallel",
        pipeline_model_parallel_size="trainer.pipeline_parallel",
    )
    _stages(role, target)
    if role["context_parallel_size"] > 1:
        target.copy(role, context_parallel_size="trainer.context_parallel")
        split = "ring" if role["context_parallel_algo"] == "megatron_cp_algo" else "ulysses"
        target.put("trainer.context_split", split, *role.origin("context_parallel_algo"))
    if has_experts(role):
        # With moe_tp_extend_ep, tensor-parallel ranks hold whole experts rather than parts of each.
        tensor, experts = role["tensor_model_parallel_size"], role["expert_model_parallel_size"]
        sizes = (experts * tensor, 1) if role["moe_tp_extend_ep"] else (experts, tensor)
        origins = role.origin("expert_model_parallel_size", "moe_tp_extend_ep")
        target.put("trainer.expert_parallel", sizes[0], *origins)
        target.put("trainer.expert_tensor_parallel", sizes[1], *origins[1:])
    if role["use_tp_pp_dp_mapping"]:
        target.put("trainer.rank_order", "tp-cp-ep-pp-dp", *role.origin("use_tp_pp_dp_mapping"))


def _stages(role: KeyScope, target: ConvertedConfig) -> None:
    """`num_layers` counts the no-op layers, which only pad stages to one length."""
    ranks, layers = role["pipeline_model_parallel_size"], role["num_layers"]
    counts, each = role["num_layer_list"], role["num_layers_per_virtual_pipeline_stage"]
    names = ("num_layer_list", "num_layers_per_virtual_pipeline_stage", "noop_layers")
    given = [name for name in names if role[name]]
    if ranks == 1 or not given:
        return
    if counts and (len(counts) != ranks or each or sum(counts) != (layers or sum(counts))):
        raise InputError(
            f"{role.label('num_layer_list')} needs a count for each of the {ranks} pipeline ranks, which add"
            " up to num_layers, and no virtual stages"
        )
    if not counts:
        if layers is None:
            for name in given:
                target.skip(role, name, Heading.LACKING, "without num_layers, the layers are split evenly")
            return
        if layers % (ranks * (each or 1)):
            raise InputError(f"{role.label('num_layers')}: {layers} layers do not fill equal pipeline stages")
        each = each or layers // ranks
        counts = [each] * (layers // each)
    if len(counts) > ranks:
        target.put("trainer.virtual_stages", len(counts) // ranks, *role.origin(names[1]))
    empty = set(role["noop_layers"])
    if max(empty, default=-1) >= sum(counts):
        raise InputError(f"{role.label('noop_layers')}: the layers are 0 to {sum(counts) - 1}")
    real, start = [], 0
    for count in counts:
        real.append(count - sum(start <= layer < start + count for layer in empty))
        start += count
    if 0 in real[1:-1]:
        for name in given:
            target.skip(role, name, Heading.LACKING, "a middle stage needs layers, so they are split evenly")
    elif len(set(real)) > 1:
        target.put("trainer.stage_layers", real, *role.origin(*given))

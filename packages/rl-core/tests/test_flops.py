import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM

from rl_core.batching import pack
from rl_core.device import Device
from rl_core.flops import Work, costs_of
from rl_core.records import Column
from rl_core.testing import tiny_model
from rl_core.testing.training import random_batch
from rl_core.tracing import peak_by_name, peak_tflops


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("llama", {"head_dim": 16}),
        ("mistral", {}),
        ("gemma2", {}),
        ("gemma3_text", {}),
        ("gpt_oss", {}),
        ("glm4_moe", {"n_shared_experts": 2}),
        ("qwen2", {}),
        ("qwen3", {}),
        ("qwen3_moe", {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}),
        ("deepseek_v3", {"num_hidden_layers": 3, "v_head_dim": 4, "n_shared_experts": 2, "kv_lora_rank": 12}),
        ("deepseek_v3", {"q_lora_rank": None}),
    ],
)
def test_the_formula_equals_torchs_count_of_plain_transformers(family, fields, tmp_path):
    spec, length = tiny_model(tmp_path, family, **fields), 11
    model = AutoModelForCausalLM.from_pretrained(
        spec.folder, attn_implementation="eager", experts_implementation="eager"
    )
    tokens = torch.arange(length)[None]
    with FlopCounterMode(display=False) as forward:
        logits = model(tokens).logits
    with FlopCounterMode(display=False) as backward:
        logits.sum().backward()
    with FlopCounterMode(display=False) as angles:
        for kind in [[kind] for kind in model.config.layer_types] if family == "gemma3_text" else [[]]:
            model.model.rotary_emb(logits, tokens, *kind)

    # Eager attention also multiplies the pairs that it masks.
    costs = costs_of(spec.text_config())
    expected = (costs.per_token + sum(costs.per_pair.values()) * length + costs.per_output) * length
    assert forward.get_total_flops() - angles.get_total_flops() == expected
    assert backward.get_total_flops() == 2 * expected


@pytest.mark.parametrize("head", ["lm", "score"])
def test_a_workload_is_what_the_samples_that_run_take_when_only_their_prompts_are_alike(head):
    batch, places = random_batch(), [0, 2, 3, 5, 6, 9]
    prompts, responses = batch[Column.PROMPT], batch[Column.RESPONSE]
    unlike = {
        Column.PROMPT: prompts.like(prompts.spread(torch.tensor(batch.groups))),
        Column.RESPONSE: responses.like(responses.spread(torch.tensor(batch.ids))),
    }
    packed = pack(batch.with_columns(unlike).take(places), head)
    keys = [int((s.key_index() <= token).sum()) for s in packed.segments.all for token in s.tokens]
    work = Work.of(batch, places, head)
    assert (work.tokens, work.outputs, work.pairs()) == (len(packed.tokens), len(packed.reads), sum(keys))
    assert work.pairs(5) == sum(min(5, count) for count in keys) < sum(keys)


@pytest.mark.parametrize(
    ("family", "fields", "pairs"),
    [("gemma3_text", {}, 34 + 55), ("mistral", {}, 2 * 34), ("llama", {"sliding_window": 4}, 2 * 55)],
)
def test_a_layer_with_a_window_attends_to_fewer_keys(family, fields, pairs, tmp_path):
    """Ten tokens have 55 pairs, or 34 in a window of four. Llama ignores that field."""
    costs, work = costs_of(tiny_model(tmp_path, family, **fields).text_config()), Work([(10, 0)])
    assert costs.forward(work) - 10 * costs.per_token == pairs * 2 * 2 * 4 * 8


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"])
def test_a_delta_net_counts_its_projections_and_three_products_with_its_state(family, tmp_path):
    spec, length = tiny_model(tmp_path, family), 11
    model = AutoModelForCausalLM.from_pretrained(spec.folder, experts_implementation="eager")
    with FlopCounterMode(display=False) as counter:
        model(torch.arange(length)[None])
    counts, costs = counter.get_flop_counts()["Global"], costs_of(spec.text_config())
    assert counts[torch.ops.aten.mm] == (costs.per_token + costs.per_output) * length
    # One layer of each kind: four heads with a state of 8 x 6, and four that attend with 8.
    mixing = costs.forward(Work([(1, 0)])) - costs.per_token
    assert mixing == 2 * (3 * 4 * 8 * 6 + 2 * 4 * 8)


@pytest.mark.parametrize("family", ["gpt2", "mamba"])
def test_there_is_no_figure_for_another_architecture(family):
    assert costs_of(AutoConfig.for_model(family)) is None


@pytest.mark.parametrize(
    ("name", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA H200", 989),
        ("NVIDIA H20", 148),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA A100-SXM4-80GB MIG 1g.10gb", None),
        ("Ascend910B2", 354),
        ("Ascend910B4", None),
    ],
)
def test_a_peak_is_not_taken_from_a_device_with_a_similar_name(name, peak):
    assert peak_by_name(name) == peak
    assert peak_tflops(Device(), torch.bfloat16) is None

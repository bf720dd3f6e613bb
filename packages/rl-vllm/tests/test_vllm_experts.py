"""Recording expert loads, making a map from them, and running by that map."""

import json

import numpy as np
import pytest
import torch

from rl_core import InputError
from rl_core.device import Device
from rl_core.records import Sampling
from rl_core.testing import Oracle, run_ranks, tiny_model
from rl_core.testing.rollout_contract import check_logprobs, generate, load_weights, some_requests
from rl_vllm import VllmRolloutConfig
from rl_vllm.experts.command import balance, main, peak_ratio
from rl_vllm.experts.maps import ExpertMap, ExpertShape, read_loads

REQUESTS = some_requests(Sampling(0.7))
EXPERT_LAYERS = (1, 2)


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), "deepseek_v3", num_hidden_layers=3, n_group=1)


@pytest.fixture
def oracle(spec):
    """Expert 0 is in every token's choice."""
    oracle = Oracle(spec)
    for layer in EXPERT_LAYERS:
        oracle.model.model.layers[layer].mlp.gate.e_score_correction_bias[0] = 5
    return oracle


def routed_by_transformers(oracle, completions):
    loads = np.zeros((2, 8), np.int64)
    for row, layer in zip(loads, EXPERT_LAYERS, strict=True):
        oracle.model.model.layers[layer].mlp.experts.register_forward_pre_hook(
            lambda _, inputs, row=row: np.add.at(row, inputs[1].numpy(), 1)
        )
    for request, completion in zip(REQUESTS, completions, strict=True):
        oracle.model(torch.tensor([request.prompt + completion.tokens[:-1]]))
    return loads


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param({"tensor_parallel": 2}, marks=pytest.mark.thorough),
        {"tensor_parallel": 2, "engine_args": {"async_scheduling": True}},
        {"expert_parallel": 2},
    ],
)
def test_recorded_loads_are_the_routers(spec, oracle, tmp_path, layout):
    weights = oracle.weights()
    config = VllmRolloutConfig(max_new_tokens=16, record_expert_loads=str(tmp_path), **layout)

    def rank():
        engine = config.build(spec, Device())
        load_weights(engine, weights)
        return generate(engine, REQUESTS)

    expected = routed_by_transformers(oracle, run_ranks(2, rank)[0])
    assert read_loads(tmp_path).tolist() == expected.tolist()


def test_a_resumed_run_adds_to_the_counts(spec, oracle, tmp_path, build):
    for _ in range(2):
        engine = build(spec, record_expert_loads=str(tmp_path))
        load_weights(engine, oracle.weights())
        completions = generate(engine, REQUESTS)
    assert read_loads(tmp_path).tolist() == (2 * routed_by_transformers(oracle, completions)).tolist()


@pytest.mark.parametrize("tensor_parallel", [1, pytest.param(2, marks=pytest.mark.thorough)])
def test_a_map_from_recorded_traffic_lowers_the_peak_and_fills_each_slot(
    spec, oracle, tmp_path, build, capsys, tensor_parallel
):
    weights, path = oracle.weights(), tmp_path / "map.json"
    recording = build(spec, record_expert_loads=str(tmp_path))
    load_weights(recording, weights)
    generate(recording, REQUESTS)
    recording.close()
    main([str(tmp_path), "--expert-parallel", "2", "--redundant", "2", "--to", str(path)])
    assert "without the map" in capsys.readouterr().out
    layout = {"expert_parallel": 2, "tensor_parallel": tensor_parallel, "prefix_caching": False}

    def rank():
        from rl_vllm.cpu import experts

        engine = VllmRolloutConfig(max_new_tokens=16, expert_map=str(path), **layout).build(spec, Device())
        load_weights(engine, weights)
        slots = [p.data.clone() for name, p in engine._engine.model.named_parameters() if "experts.w" in name]
        mix, work = experts.mix_experts, []
        experts.mix_experts = lambda x, slots, *rest: (
            work.append(int((slots >= 0).sum())) or mix(x, slots, *rest)
        )
        return engine.wanted(), slots, generate(engine, REQUESTS), sum(work)

    results = run_ranks(2, rank)
    layers = json.loads(path.read_text())["layer_list"]
    for device, (wanted, slots, completions, _) in enumerate(results):
        check_logprobs(oracle, REQUESTS, completions)
        for index, layer in enumerate(EXPERT_LAYERS):
            held, prefix = (
                layers[index]["device_list"][device]["device_expert"],
                f"model.layers.{layer}.mlp.experts",
            )
            assert len(held) == 5 and 0 in held
            assert {int(r.name.split(".")[5]) for r in wanted if r.name.startswith(prefix)} == set(held)
            gate, up, down = (
                torch.stack([weights[f"{prefix}.{expert}.{part}_proj.weight"] for expert in held])
                for part in ("gate", "up", "down")
            )
            assert torch.equal(slots[2 * index], torch.cat([gate, up], 1))
            assert torch.equal(slots[2 * index + 1], down)
    in_order = read_loads(tmp_path).reshape(2, 2, 4).sum((0, 2))
    work = [result[3] for result in results]
    assert max(work) / np.mean(work) < 1.1 < 1.3 < max(in_order) / np.mean(in_order)


def test_a_hot_expert_is_copied():
    loads = np.array([[90, 10, 10, 10]])
    expert_map = balance(loads, devices=2, redundant=2)
    assert all(0 in held for held in expert_map.layers[0])
    assert peak_ratio(loads, expert_map) == 1.0
    assert peak_ratio(loads, ExpertMap((((0, 1), (2, 3)),))) == pytest.approx(100 / 60)


@pytest.mark.parametrize(
    ("experts", "devices", "redundant"), [(256, 64, 64), (128, 8, 0), (6, 3, 12), (8, 8, 8)]
)
def test_maps_are_valid_and_no_worse_than_the_plain_order(experts, devices, redundant):
    loads = (1000 * np.random.default_rng(0).pareto(2, (3, experts))).astype(np.int64)
    expert_map = balance(loads, devices, redundant)
    expert_map.check(ExpertShape((0, 1, 2), experts), devices)
    plain = loads.reshape(3, devices, -1).sum(2).max(1).sum() * devices / loads.sum()
    assert 1 - 1e-9 <= peak_ratio(loads, expert_map) < plain


def test_the_file_is_vllm_ascends(tmp_path):
    expert_map = ExpertMap((((0, 1), (1, 2)),))
    expert_map.write(path := tmp_path / "map.json")
    devices = [{"device_id": 0, "device_expert": [0, 1]}, {"device_id": 1, "device_expert": [1, 2]}]
    layer = {"layer_id": 0, "device_count": 2, "device_list": devices}
    assert json.loads(path.read_text()) == {"moe_layer_count": 1, "layer_list": [layer]}
    assert ExpertMap.read(path) == expert_map


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([[[0, 1], [2, 3]]] * 2, "2 layers, but the model has 1"),
        ([[[0], [1], [2], [3]]], "4 devices, but expert_parallel is 2"),
        ([[[0, 1, 2], [3]]], "same number of slots"),
        ([[[0, 1, 1], [2, 3, 0]]], "same expert twice"),
        ([[[0, 1], [1, 2]]], r"experts \[3\]"),
    ],
)
def test_a_map_that_does_not_fit_is_refused(layers, message):
    with pytest.raises(InputError, match=message):
        ExpertMap(layers).check(ExpertShape((1,), 4), 2)


def test_cuda_takes_no_map(spec):
    with pytest.raises(InputError, match="works on npu and cpu"):
        VllmRolloutConfig(max_new_tokens=8, expert_parallel=2, expert_map="map.json").check(spec, 2, "cuda")


@pytest.mark.parametrize(
    ("content", "redundant", "message"),
    [
        (None, 0, "has no loads"),
        ("{", 0, "holds no expert loads"),
        ('{"tokens": [[0, 0]]}', 0, "no token yet"),
        ('{"tokens": [[1, 2]]}', 1, "do not fill 2 devices evenly"),
    ],
)
def test_the_command_explains_bad_input(tmp_path, capsys, content, redundant, message):
    if content:
        (tmp_path / "loads-0.json").write_text(content)
    with pytest.raises(SystemExit, match="2"):
        main([str(tmp_path), "--expert-parallel=2", f"--redundant={redundant}", f"--to={tmp_path}/map.json"])
    assert message in capsys.readouterr().err

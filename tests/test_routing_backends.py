"""vLLM samples with a router that differs from Megatron's, and replay makes them one policy again."""

import importlib

import torch

from rl_core.device import Device
from rl_core.records import Column, Sampling
from rl_core.testing import Oracle, run_ranks, tiny_model
from rl_core.testing.oracle import generate, load_weights, some_requests
from rl_core.testing.routing import as_batch, check_replay
from rl_core.testing.training import TEST_SETTINGS
from rl_megatron import MegatronTrainerConfig
from rl_megatron.devices import prepare
from rl_vllm import VllmRolloutConfig
from rl_vllm.process import prepare_process


def test_the_gap_returns_to_rounding_with_expert_and_pipeline_parallelism(tmp_path):
    prepare("cpu")
    prepare_process("cpu")
    for module in ("rl_megatron.trainer", "rl_vllm.rollout", "vllm.model_executor.models.deepseek_v2"):
        importlib.import_module(module)  # once, for all the forks
    spec, requests = tiny_model(tmp_path, "deepseek_v3", num_hidden_layers=4), some_requests(Sampling(0.7))
    weights = Oracle(spec).weights()

    def sample(engine, seed, requests):
        """This bias enters a router's choice, and not the weights of the experts that it chooses."""
        random = torch.Generator().manual_seed(seed)
        biases = {
            n: b + 0.03 * torch.randn(8, generator=random) for n, b in weights.items() if "e_score" in n
        }
        load_weights(engine, weights | biases, seed)
        return generate(engine, requests)

    def rank():
        config = VllmRolloutConfig(max_new_tokens=16, expert_parallel=2, routing_replay=True)
        engine = config.build(spec, Device(), max_prompt_tokens=176)
        # Each prompt gets two sets of routes.
        return sample(engine, 0, requests[::2]) + sample(engine, 1, requests[1::2])

    batch = as_batch(requests[::2] + requests[1::2], run_ranks(2, rank)[0])
    sampled = batch[Column.SAMPLING_LOGPROBS].values
    assert not torch.equal(*(batch[Column.ROUTES][place][:160] for place in (2, 7)))
    without = Oracle(spec).outputs(batch, 0.7)[Column.LOGPROBS].values.detach()
    config = MegatronTrainerConfig(**TEST_SETTINGS, expert_parallel=2, pipeline_parallel=2, recompute="full")
    replayed = check_replay(config, spec, 4, batch=batch)
    gaps = [float((logprobs - sampled).abs().mean()) for logprobs in (without, replayed)]
    print(f"The mean gap is {gaps[0]:.1e} without replay, and {gaps[1]:.1e} with it")
    assert gaps[0] > 1e-2 and gaps[1] < 2e-6

"""A run on vLLM starts only if the engine and the trainer are one model."""

import importlib

import pytest
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from rl_core.testing.ranks import RankError, run_apart
from rl_launch.testing import TinyProject
from rl_vllm.process import prepare_process

ALL_OFFLOADED = "cluster.offload={parameters: true, gradients: true, optimizer: true, rollout: true}"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    prepare_process("cpu")
    for module in ("rl_vllm.rollout", "vllm.model_executor.models.llama"):  # once, for all the forks
        importlib.import_module(module)
    return TinyProject(tmp_path_factory.mktemp("project"))


def train(project, folder, *overrides):
    """In a fork, since vLLM leaves a process group behind."""
    settings = ["run.steps=1", "rollout.backend=vllm", "data.max_prompt_tokens=200", *overrides]
    return run_apart([lambda: project.train(folder, *settings)], timeout=200)[0]


@pytest.mark.parametrize(
    ("fault", "tokens"),
    [(lambda positions: 2 * positions, 24), (lambda positions: positions.clamp(max=64), 208)],
    ids=["at every length", "only in long samples"],
)
def test_an_engine_that_disagrees_is_refused_before_any_step(project, tmp_path, monkeypatch, fault, tokens):
    usual = LlamaRotaryEmbedding.forward  # the trainer's, changed in a way that no config shows
    monkeypatch.setattr(
        LlamaRotaryEmbedding, "forward", lambda self, x, position_ids: usual(self, x, fault(position_ids))
    )
    with pytest.raises(RankError, match=f"InputError: .* another model .* On samples of {tokens} tokens"):
        train(project, tmp_path)
    assert not list(tmp_path.glob("samples/*"))


def test_a_healthy_run_in_bfloat16_starts_at_any_temperature(project, tmp_path):
    run = train(project, tmp_path, "model.dtype=bfloat16", "rollout.temperature=0.01", ALL_OFFLOADED)
    assert run.series("step") == [1]


def test_a_run_in_fp8_with_drafts_passes_the_probe_and_is_corrected(project, tmp_path):
    options = [
        "rollout.quantization=fp8",
        "rollout.draft_tokens=3",
        "rollout.max_new_tokens=16",
        "run.steps=2",
    ]
    run = train(project, tmp_path, *options, "rollout.top_k=2", ALL_OFFLOADED)
    assert [0.01 < gap < 0.25 for gap in run.series("rollout/logprob_gap")] == [True, True]
    assert len(run.series("actor/truncated_weight_share")) == 2 and run.series("perf/drafted_tokens")

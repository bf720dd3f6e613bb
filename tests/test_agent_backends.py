"""Episodes on every back end: the trainer gets the engine's ids, and the gradient of plain transformers."""

import importlib
import subprocess
import sys
from collections import Counter
from itertools import groupby
from statistics import fmean, stdev

import pytest
import torch
from chat_families import FAMILIES

from rl_core.agents.rows import EpisodeRows, EpisodeTrainer
from rl_core.algorithms import PolicyLoss
from rl_core.builtin.config import TransformersTrainerConfig
from rl_core.builtin.sampler import TransformersRollout
from rl_core.config import ModelConfig
from rl_core.device import Device
from rl_core.model import load_model_spec
from rl_core.records import Column
from rl_core.testing import Oracle, run_ranks
from rl_core.testing.oracle import assemble, assert_agree, copied
from rl_launch.testing import FinishedRun, TinyProject, assert_same_run
from rl_megatron import MegatronTrainerConfig

DOUBTER = """
class Doubter:
    def reset(self, **row):
        self.answers = 0

    def step(self, text):
        self.answers += 1
        return "Sure?", 0.0, self.answers == 2
"""
DROPS_REASONING = {"qwen3", "qwen3_5", "glm", "gpt_oss"}


@pytest.fixture(scope="module", autouse=True)
def _imported():
    """Once, before any rank is forked."""
    from rl_megatron.devices import prepare

    prepare("cpu")
    importlib.import_module("rl_megatron.trainer")


def project_of(name, folder):
    family = FAMILIES[name]
    before, after = family.call(("double", {"n": 7})).removesuffix(family.call_end).split("7")
    call = [before], "123", [after], [family.call_end]
    answer = [family.answer("It is ").removesuffix(family.eos)], "XYZ", [family.eos]
    (folder / "doubter.py").write_text(DOUBTER)
    project = TinyProject(folder, "qwen2").with_agent(family.tokenizer(), [call, answer])
    return project, f"agent.environment={{path: {folder / 'doubter.py'}, class: Doubter}}"


def spy(monkeypatch, owner, method, seen):
    original = getattr(owner, method)

    def watched(self, *arguments, **options):
        seen.append((arguments, result := original(self, *arguments, **options)))
        return result

    monkeypatch.setattr(owner, method, watched)


def trained_turns(batch):
    """For each episode, the context and the tokens of each run that the trainer scores."""
    rows = EpisodeRows(batch)
    for places in rows.of_episode:
        turns = []
        for place in places:
            context, response = (
                rows.batch[name][place].tolist() for name in (Column.PROMPT, Column.RESPONSE)
            )
            marked = zip(rows.batch[Column.OUTPUT_MASK][place].tolist(), response, strict=True)
            for trained, run in groupby(marked, key=lambda pair: pair[0]):
                tokens = [token for _, token in run]
                turns += [(tuple(context), tuple(tokens))] * trained
                context += tokens
        yield turns


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder", "llama3", "glm", "gpt_oss"])
def test_the_trainer_has_the_engines_ids_and_the_gradient_of_plain_transformers(name, tmp_path, monkeypatch):
    project, environment = project_of(name, tmp_path)
    added, stepped, trained = [], [], []
    spy(monkeypatch, TransformersRollout, "add", added)
    spy(monkeypatch, TransformersRollout, "step", stepped)
    spy(monkeypatch, EpisodeTrainer, "step", trained)
    run = project.train(tmp_path / "run", environment, "run={steps: 1, prompts_per_step: 2}")
    monkeypatch.undo()
    assert run.series("agent/calls_mean")[0] > 0 == run.series("agent/failed_call_share")[0]
    assert (run.series("agent/forks_mean")[0] > 0) == (name in DROPS_REASONING)
    assert run.series("rollout/logprob_gap")[0] < 1e-5

    (((batch, _), _),) = trained
    prompts = {request.id: request.prompt for (requests,), _ in added for request in requests}
    sampled = Counter((prompts[each.id], each.tokens) for _, completions in stepped for each in completions)
    episodes = list(trained_turns(batch))
    assert Counter(turn for turns in episodes for turn in turns) == sampled

    spec = load_model_spec(ModelConfig(path=str(tmp_path / "model"), dtype="float32"), Device())[0]
    oracle, samples, terms = Oracle(spec), run.samples(), []
    for row, turns in zip(batch.ids, episodes, strict=True):
        rewards = [sample["reward"] for sample in samples if sample["group"] == samples[row]["group"]]
        advantage = (samples[row]["reward"] - fmean(rewards)) / (stdev(rewards) + 1e-6)
        for context, tokens in turns:
            terms.append(-advantage * oracle.next_logprobs(context, tokens, 0.7)[range(len(tokens)), tokens])
    torch.cat(terms).mean().backward()

    def gradients(config):
        trainer = EpisodeTrainer(config.build(spec, Device()))
        own = batch.take(range(trainer.topology.data_rank, len(batch), trainer.topology.data_size))
        trainer.step(own, PolicyLoss(), lr=0.0, temperature=0.7)
        return copied(trainer.gradients())

    built_in = TransformersTrainerConfig(max_grad_norm=None)
    megatron = MegatronTrainerConfig(max_grad_norm=None, tensor_parallel=2)
    for ranks, config in ((1, built_in), (2, built_in), (2, megatron)):
        found = run_ranks(ranks, lambda config=config: gradients(config))
        assert_agree(assemble(found), oracle.gradients(), 1e-4)


def launch(project, folder, *overrides):
    command = [sys.executable, "-m", "rl_launch", "train", project.config_file, f"run.dir={folder}"]
    subprocess.run([*command, *overrides], check=True)
    return FinishedRun(folder, project.folder / "model")


def test_two_workers_keep_their_paused_episodes_and_equal_one(tmp_path):
    project, environment = project_of("qwen3", tmp_path)
    settings = [environment, "rollout={max_splits: 60, max_new_tokens: 300}", "run.prompts_per_step=1"]
    settings += ["algorithm.kl_coef=0.1", f"data.eval={tmp_path / 'test.jsonl'}"]
    found = launch(project, tmp_path / "two", *settings, "cluster.workers=2")
    assert_same_run(found, project.train(tmp_path / "one", *settings), tolerance=1e-3)
    assert max(found.series("rollout/staleness_max")) > 0 < max(found.series("agent/forks_mean"))


def test_vllm_and_megatron_at_tensor_parallel_2_with_lora_and_partial_rollout(tmp_path):
    project, environment = project_of("qwen3", tmp_path)
    run = launch(
        project,
        tmp_path / "run",
        environment,
        "model.lora.rank=4",
        "rollout={backend: vllm, tensor_parallel: 2, max_splits: 60, max_new_tokens: 300}",
        "rollout.stop=is X",  # both ranks must end such a turn at the same step
        "trainer={backend: megatron, tensor_parallel: 2, lr: 0.01}",
        "cluster.workers=2",
        "run.prompts_per_step=1",
        f"data.eval={tmp_path / 'test.jsonl'}",
    )
    assert max(run.series("rollout/logprob_gap")) < 1e-4 < max(run.series("rollout/stale_logprob_gap"))
    assert min(run.series("agent/turns_mean")) > 2 and max(run.series("agent/forks_mean")) > 0
    assert max(run.series("agent/failed_call_share")) == 0 < min(run.series("eval/agent/turns_mean"))

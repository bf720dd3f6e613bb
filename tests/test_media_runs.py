"""Whole runs on a tiny Qwen2.5-VL, with rows of text, images and video."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import yaml
from PIL import Image
from safetensors.torch import load_file, save_file

from rl_core import InputError
from rl_core.testing import tiny_model
from rl_launch import load_config, train
from rl_launch.testing import FinishedRun, TinyProject, assert_identical_runs, assert_same_run
from rl_multimodal.testing import MediaCase

MEDIA = 6  # distinct ones, in the five rows
KL = "algorithm.kl_coef=0.5"
REWARDS = """
def lowercase(response, answer):
    return sum(map(str.islower, response)) / 8 + sum(map(ord, response)) % 7 / 70

def varies_in_odd_rows(completions, answer, **_):
    return [float(place % 2 * int(gold) % 2) for place, gold in enumerate(answer)]
"""


class Run(FinishedRun):
    def weight_changes(self):
        """The tower is frozen."""
        changes = super().weight_changes()
        tower = [name for name in changes if name.startswith("visual.") and "merger" not in name]
        assert tower and not any(changes.pop(name).any() for name in tower)
        return changes


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    case = MediaCase(folder := tmp_path_factory.mktemp("project"))
    # Stronger attention, so that even the likeliest token depends on the image.
    weights = load_file(path := case.spec.folder / "model.safetensors")
    save_file(
        {n: t * (4 if "self_attn" in n and "bias" not in n else 1) for n, t in weights.items()},
        path,
        {"format": "pt"},
    )
    (folder / "rewards.py").write_text(REWARDS)
    settings = {
        "model": {"path": "./model", "dtype": "float32"},
        "data": {"train": "rows.jsonl", "eval": "rows.jsonl"},
        "rewards": [{"path": "rewards.py", "function": "lowercase"}],
        "algorithm": {"samples_per_prompt": 4},
        "rollout": {"max_new_tokens": 8, "temperature": 0.7},
        "trainer": {"lr": 1e-2, "eps": 1e-3},
        "cluster": {"device": "cpu", "timeout_seconds": 240},
        "run": {"steps": 3, "prompts_per_step": 3},
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(settings))
    return case


def run(case, folder, *overrides):
    config = load_config(case.spec.folder.parent / "config.yaml", [f"run.dir={folder}", *overrides])
    return Run(train(config), case.spec.folder)


@pytest.fixture(scope="module")
def inline(case, tmp_path_factory):
    return run(case, tmp_path_factory.mktemp("inline"), KL)


def greedy(case, folder=None):
    """Each row's response from plain transformers, by the row's answer."""
    spec, case.spec = case.spec, replace(case.spec, folder=folder or case.spec.folder)
    oracle, case.spec = case.oracle(), spec
    banned = [*spec.media.placeholder_ids, *range(spec.vocab_size, 111)]
    responses = {}
    for number, inputs in enumerate(oracle.inputs):
        oracle.model.model.rope_deltas = None
        ids = oracle.model.generate(**inputs, max_new_tokens=8, do_sample=False, suppress_tokens=banned)
        responses[str(number)] = case.tokenizer.decode(
            ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True
        )
    assert responses["1"] != responses["4"], "these two differ only in their image"
    return responses


def test_a_run_answers_as_plain_transformers_does_before_and_after(case, inline):
    before, after = greedy(case), greedy(case, inline.folder / "model")
    assert before != after
    for step, expected in ((0, before), (3, after)):
        samples = [sample for sample in inline.samples("evaluations") if sample["step"] == step]
        assert {sample["answer"]: sample["response"] for sample in samples} == expected
    assert max(inline.series("rollout/logprob_gap")) < 1e-5
    assert all(change.any() for change in inline.weight_changes().values())


def test_samples_name_a_picture_of_each_of_their_media(case, inline):
    pictures = {path.stem: Image.open(path) for path in (inline.folder / "media").iterdir()}
    assert len(pictures) == MEDIA
    for sample in inline.samples() + inline.samples("evaluations"):
        for name, medium in zip(sample.get("media", ()), case.media[int(sample["answer"])], strict=True):
            if medium.ndim == 3:  # an image; of noise, whose colours JPEG does not keep
                greys = [np.ravel(image.convert("L")) for image in (pictures[name], Image.fromarray(medium))]
                assert np.corrcoef(*greys)[0, 1] > 0.9


def test_the_tower_runs_once_over_all_epochs_and_passes(case, tmp_path):
    found = run(case, tmp_path, KL, "data.eval=null", "algorithm.epochs=2", "run.steps=4")
    assert sum(found.series("perf/tower_media")) == MEDIA < sum(found.series("encoder/media")) / 2


def test_an_evaluation_in_several_batches_gives_the_same(case, inline, tmp_path, monkeypatch):
    monkeypatch.setattr("rl_launch.sources.splits._EVALUATED_MEDIA_TOKENS", 12)
    found = run(case, tmp_path, KL, "run.steps=1")
    assert found.samples("evaluations")[:5] == inline.samples("evaluations")[:5]


def test_reuse_changes_nothing(case, inline, tmp_path):
    assert_same_run(run(case, tmp_path, KL, "model.reuse_embeddings=false"), inline)


def test_the_reference_keeps_its_own_projector(case, tmp_path):
    found = run(
        case, tmp_path, KL, "data.eval=null", "model.freeze=[tower,language]", "run.prompts_per_step=5"
    )
    first, *later = found.series("actor/kl")
    assert first < 1e-9 and min(later) > 1e-6
    assert {name.split(".")[1] for name, change in found.weight_changes().items() if change.any()} == {
        "merger"
    }


def test_a_trained_tower_is_synced_and_exported(case, tmp_path):
    found = run(case, tmp_path, "model.freeze=[]")
    assert all(change.any() for change in FinishedRun.weight_changes(found).values())
    assert max(found.series("rollout/logprob_gap")) < 1e-5
    last = {s["answer"]: s["response"] for s in found.samples("evaluations") if s["step"] == 3}
    assert last == greedy(case, found.folder / "model")


def test_filtered_and_paused_samples_keep_their_media(case, tmp_path):
    settings = ["algorithm.name=dapo", "algorithm.overlong=null", "rewards.0.function=varies_in_odd_rows"]
    settings += ["rollout.max_splits=3", "rollout.top_k=1", "trainer.lr=0", "run.prompts_per_step=2"]
    found, expected = run(case, tmp_path, "data.eval=null", *settings), greedy(case)
    assert found.series("prompts/dropped/filtered")[-1] and max(found.series("rollout/staleness_max"))
    assert all(sample["response"] == expected[sample["answer"]] for sample in found.samples())
    assert max(found.series("rollout/logprob_gap") + found.series("rollout/stale_logprob_gap")) < 1e-5


def test_a_run_with_paused_samples_resumes_bit_for_bit(case, tmp_path):
    settings = [KL, "rollout.max_splits=4", "run.steps=4", "run.save_every=2"]
    unbroken = run(case, tmp_path / "unbroken", *settings)
    assert unbroken.series("prompts/pending")[1]
    shutil.copytree(unbroken.folder, tmp_path / "resumed", ignore=shutil.ignore_patterns("step-4", "model"))
    shutil.rmtree(tmp_path / "resumed/media")
    resumed = run(case, tmp_path / "resumed", *settings, "data.media.thumbnails_per_step=0")
    assert_identical_runs(resumed, unbroken)
    assert not (resumed.folder / "media").exists()
    with pytest.raises(InputError, match=r"model\.freeze was the default"):
        run(case, tmp_path / "resumed", *settings, "model.freeze=[]")


def test_ppo_runs_with_a_critic_that_sees_media_and_a_judge_that_reads_text(case, tmp_path):
    judge = tiny_model(tmp_path / "judge", head="score").folder
    found = run(
        case, tmp_path / "run", "algorithm.name=ppo", f"reward_model.model.path={judge}", "data.eval=null"
    )
    assert min(found.series("critic/grad_norm")) > 0 and max(found.series("rollout/logprob_gap")) < 1e-5
    assert len({sample["rewards"]["reward_model"] for sample in found.samples()}) > 3


def test_an_encoder_on_workers_of_its_own_changes_nothing(case, inline, tmp_path):
    found = run(case, tmp_path, KL, "cluster.placement.encoder.workers=2", "encoder.batch_media=2")
    assert_same_run(found, inline)
    assert sum(found.series("perf/tower_media")) == 0, "the first evaluation filled each worker's cache"


def test_megatron_and_vllm_run_beside_an_encoder_that_shares_their_devices(case, tmp_path):
    settings = ["trainer.backend=megatron", "trainer.pipeline_parallel=2", "rollout.backend=vllm"]
    settings += [
        "cluster.workers=2",
        "cluster.placement.encoder.share=0.3",
        "cluster.offload.parameters=true",
    ]
    found = run(case, tmp_path, KL, *settings)
    assert max(found.series("rollout/logprob_gap")) < 1e-5
    assert all(change.any() for change in found.weight_changes().values())
    last = {s["answer"]: s["response"] for s in found.samples("evaluations") if s["step"] == 3}
    assert last == greedy(case, found.folder / "model")


@pytest.mark.parametrize("setting", ["encoder.batch_media=2", "cluster.placement.encoder.workers=1"])
def test_a_text_model_has_no_encoder(tmp_path, setting):
    with pytest.raises(InputError, match="encoder takes no effect: the model reads only text"):
        TinyProject(tmp_path).train(tmp_path / "run", setting)

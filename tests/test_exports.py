"""Exports and evaluations that need Megatron's format, vLLM or a vision-language model."""

import importlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from rl_core import InputError
from rl_core.builtin.config import TransformersTrainerConfig
from rl_core.config import ModelConfig
from rl_core.device import Device
from rl_core.model import load_model_spec
from rl_core.registry import trainer_config
from rl_core.testing import tiny_model, tiny_tokenizer
from rl_core.testing.oracle import assemble
from rl_core.testing.ranks import run_apart
from rl_core.weights.checkpoint_weights import CheckpointWeights
from rl_core.weights.export import export_checkpoint
from rl_launch import load_config, train
from rl_launch.run.export import export
from rl_launch.tools.eval.config import load_evaluated
from rl_launch.tools.eval.evaluation import evaluate
from rl_multimodal.testing import MediaCase
from rl_vllm import VllmRolloutConfig
from rl_vllm.arguments import engine_arguments
from rl_vllm.process import engine_call, prepare_process

FIXTURE = Path(__file__).parent / "format_1"
BACKENDS = ["transformers", "megatron"]


@pytest.fixture(scope="module")
def base():
    return load_model_spec(ModelConfig(path=str(FIXTURE / "model"), dtype="float32"), Device())[0]


def weights(folder):
    return {name: t for path in folder.glob("*.safetensors") for name, t in load_file(path).items()}


class PeakBytes(TorchDispatchMode):
    """The most that the storages which were made or loaded in here have held at once."""

    def __init__(self):
        super().__init__()
        self.peak, self._sizes = 0, {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not func.is_view and not result.is_meta:
            storage = result.untyped_storage()
            self._sizes[StorageWeakRef(storage)] = storage.nbytes()
            self.peak = max(self.peak, sum(size for ref, size in self._sizes.items() if not ref.expired()))
        return result


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_checkpoint_of_two_ranks_in_format_1_is_exported_as_a_trainer_loads_it(backend, base, tmp_path):
    """The two runs agree to rounding, so the built-in trainer speaks for both."""
    trainer = TransformersTrainerConfig().build(base, Device())
    trainer.load(FIXTURE / "transformers/checkpoints/step-2/actor")
    export(FIXTURE / backend, tmp_path)
    before, found = weights(base.folder), AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    for name, expected in assemble([trainer.weights()]).items():
        assert (found[name] - expected).norm() < 1e-4 * (expected - before[name]).norm()


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_export_holds_one_file_and_one_chunk_though_its_source_is_deleted(backend, base, tmp_path):
    actor = shutil.copytree(FIXTURE / backend / "checkpoints/step-2/actor", tmp_path / "actor")
    stored_weights = CheckpointWeights(base, trainer_config(backend).open_checkpoint(actor))
    shutil.rmtree(actor)
    sizes = [region.nbytes for region in stored_weights.regions()]
    (tmp_path / "out").mkdir()
    with PeakBytes() as held:
        export_checkpoint(tmp_path / "out", stored_weights, base, tiny_tokenizer(), file_bytes=max(sizes))
    assert max(sizes) <= held.peak <= 2 * max(sizes) < sum(sizes) / 2
    export(FIXTURE / backend, tmp_path / "whole")
    found = AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict()
    torch.testing.assert_close(found, weights(tmp_path / "whole"), rtol=0, atol=0)


def test_megatron_s_files_are_held_to_their_checksums(tmp_path):
    copy = shutil.copytree(FIXTURE, tmp_path / "copy") / "megatron"
    with (copy / "checkpoints/step-2/actor/__1_0.distcp").open("r+b") as file:
        file.seek(2000)
        file.write(b"damage")
    with pytest.raises(InputError, match=r"__1_0\.distcp does not match its checksum"):
        export(copy, tmp_path / "out")


def test_a_stored_copy_of_a_tied_embedding_does_not_outlive_its_training(tmp_path):
    spec = tiny_model(tmp_path / "base", tie_word_embeddings=True)
    stored = {name: tensor.clone() for name, tensor in weights(spec.folder).items()}
    copy = {"lm_head.weight": stored["model.embed_tokens.weight"].clone()}
    save_file(stored | copy, spec.folder / "model.safetensors", {"format": "pt"})
    TransformersTrainerConfig().build(spec, Device()).save(tmp_path / "saved")
    stored_weights = CheckpointWeights(spec, TransformersTrainerConfig.open_checkpoint(tmp_path / "saved"))
    assert {region.name for region in stored_weights.regions()} == stored.keys()


@pytest.mark.parametrize("freeze", [["tower", "language"], []], ids=str)
def test_a_vision_language_model_gets_its_frozen_parts_from_the_base(freeze, tmp_path):
    base = MediaCase(tmp_path).spec.folder
    (tmp_path / "own.py").write_text("def score(response, answer): return sum(map(ord, response)) / 1000")
    settings = {
        "model": {"path": "./model", "dtype": "float32", "freeze": freeze, "processor": {"max_pixels": 4096}},
        "data": {"train": "rows.jsonl", "eval": "rows.jsonl"},
        "rewards": [{"path": "own.py", "function": "score"}],
        "algorithm": {"samples_per_prompt": 2},
        "rollout": {"max_new_tokens": 4},
        "trainer": {"lr": 0.1},
        "cluster": {"device": "cpu"},
        "run": {"dir": "run", "steps": 1, "prompts_per_step": 5},
    }
    (tmp_path / "config.yaml").write_text(json.dumps(settings))
    run = train(load_config(tmp_path / "config.yaml"))

    export(run, out := tmp_path / "out")
    found, expected = ({p.name: p.read_bytes() for p in f.iterdir()} for f in (out, run / "model"))
    assert found == expected and b"4096" in found["preprocessor_config.json"]
    before = weights(base)
    changed = {name for name, tensor in weights(out).items() if not torch.equal(tensor, before[name])}
    assert changed == {name for name in before if not freeze or "merger" in name}
    assert not any(AutoModelForImageTextToText.from_pretrained(out, output_loading_info=True)[1].values())

    first, last = (
        json.loads(line)["eval/reward"] for line in (run / "metrics.jsonl").read_text().splitlines()
    )
    config = load_evaluated(run, [])
    assert evaluate(config, samples=2)["eval/reward"] == last != first


def test_vllm_answers_as_transformers_does_from_megatron_s_checkpoint_and_from_its_export(tmp_path):
    prepare_process("cpu")
    vllm = importlib.import_module("vllm")
    importlib.import_module("rl_vllm.rollout")
    export(FIXTURE / "megatron", folder := tmp_path / "export")
    settings = [f"data.eval={FIXTURE / 'train.jsonl'}", "data.max_eval_prompts=6", "cluster.workers=1"]
    config = load_evaluated(FIXTURE / "megatron", settings)
    engine = VllmRolloutConfig(max_new_tokens=9, stop_ids=config.rollout.stop_ids)  # the export has them too
    config = config.model_copy(update={"rollout": engine})

    def by_eval():
        evaluate(config, samples=0, responses=tmp_path / "responses.jsonl")

    run_apart([by_eval], 200)  # forked, since an engine changes its process for good
    samples = [json.loads(line) for line in (tmp_path / "responses.jsonl").read_text().splitlines()]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompts = [tokenizer.encode(sample["prompt"]) for sample in samples]

    def by_transformers(folder):
        model, options = AutoModelForCausalLM.from_pretrained(folder), {"suppress_tokens": [100]}
        ids = (model.generate(torch.tensor([p]), max_new_tokens=9, **options)[0, len(p) :] for p in prompts)
        return [tokenizer.decode(own, skip_special_tokens=True) for own in ids]

    def by_vllm_s_own_loader():
        spec = load_model_spec(ModelConfig(path=str(folder), dtype="float32"), Device())[0]
        arguments = engine_arguments(config.rollout, spec, "cpu", 32)
        for ours in ("load_format", "skip_tokenizer_init", "hf_overrides"):
            del arguments[ours]
        greedy = vllm.SamplingParams(temperature=0, max_tokens=9, allowed_token_ids=list(range(100)))
        with engine_call("cpu"):
            llm = vllm.LLM(**arguments | {"distributed_executor_backend": "uni"})
            outputs = llm.generate([{"prompt_token_ids": p} for p in prompts], greedy, use_tqdm=False)
        return [tokenizer.decode(out.outputs[0].token_ids, skip_special_tokens=True) for out in outputs]

    expected = by_transformers(folder)
    assert [sample["response"] for sample in samples] == expected != by_transformers(FIXTURE / "model")
    assert run_apart([by_vllm_s_own_loader], 200) == [expected]

"""Whole runs under LoRA: the config, the reference and the critic, resuming, and what a run leaves."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import rl_launch
from rl_core import InputError
from rl_core.builtin import TransformersTrainerConfig
from rl_core.testing.lora import written_by_peft
from rl_core.weights import ShardFiles
from rl_launch.callbacks import LoopCallback
from rl_launch.config import Role
from rl_launch.config.keys import with_dtypes
from rl_launch.config.loading import as_config
from rl_launch.run.export import export
from rl_launch.testing import TinyProject, assert_identical_runs, assert_same_run
from rl_launch.tools.eval.config import load_evaluated
from rl_launch.tools.eval.evaluation import evaluate

LORA = ("model.lora={rank: 4, alpha: 16}", "algorithm.kl_coef=0.1")
OFFLOAD = "cluster.offload={parameters: true, gradients: true, optimizer: true, rollout: true}"
IDS = torch.tensor([[1, 20, 30, 40, 50]])


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return TinyProject(tmp_path_factory.mktemp("project"), "qwen2", tie_word_embeddings=True, pad_token_id=0)


@pytest.fixture(scope="module")
def trained(project):
    return project.train(project.folder / "run", *LORA, f"data.eval={project.folder / 'test.jsonl'}")


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def logits(model):
    return model.eval()(IDS).logits.detach()


def plain(project, **sections):
    usual = {"model": {"path": str(project.folder / "model")}, "rewards": [{"name": "math"}]}
    return {**usual, "data": {"train": str(project.folder / "train.jsonl")}, **sections}


def test_the_defaults_and_what_other_roles_take_of_them(project):
    def settings(lora, **sections):
        raw = plain(project, algorithm={"name": "ppo", "kl_coef": 0.1}, **sections)
        config = as_config({**raw, "model": {**raw["model"], **lora}})
        assert with_dtypes(config, False).models.keys() == config.models.keys()  # as a worker gets it
        models = with_dtypes(config, False).models.items()
        return {
            role: (own.trainer.lr, own.model.lora and own.model.lora.rank, own.model.quantization)
            for role, own in models
        }

    lora = as_config(plain(project, model={"path": "m", "lora": {}})).model.lora
    assert (lora.rank, lora.alpha, lora.targets, lora.rslora) == (32, 32, "all-linear", False)
    adapted = {"lora": {}, "quantization": "nf4"}
    assert settings(adapted) == {
        "actor": (1e-5, 32, "nf4"),
        "reference": (1e-5, 32, "nf4"),
        "critic": (1e-6, None, None),
    }
    assert settings(adapted, trainer=TransformersTrainerConfig())["actor"][0] == 1e-5
    assert settings(adapted, trainer={"lr": 3e-4})["critic"][0] == 3e-5
    own = {"model": {"lora": {"rank": 8}}}
    assert settings(adapted, critic=own)["critic"] == (1e-5, 8, "nf4")
    assert settings({}, critic=own) == {
        "actor": (1e-6, None, None),
        "reference": (1e-6, None, None),
        "critic": (1e-5, 8, None),
    }


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            ["model.lora.targets=[q_proj, qkv]"],
            "targets: 'qkv' matches no linear layer. The model has down_proj, ",
        ),
        (["model.lora.targets=[lm_head]"], "'lm_head' matches no linear layer"),
        (["model.lora.targets='(q'"], "targets is no regular expression"),
        (["model.lora.exclude='.*'"], "leaves no layer to adapt"),
        (["model.lora.rank=0"], "model.lora.rank: should be greater"),
        (["model.lora.r=8"], "model.lora.r: unknown key"),
        (["model.lora.dropout=0.1"], "another policy than the engine sampled from"),
        (["model.lora.path=/nowhere"], "model.lora.path: there is no folder /nowhere"),
        (["model.quantization=nf4"], "4-bit weights cannot be trained. Set model.lora"),
        (["reward_model.model.lora={}"], "reward_model.model.lora takes effect only with path"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(project, tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        project.train(tmp_path / "run", *settings)
    assert not (tmp_path / "run").exists()


def test_peft_gives_the_merged_model_s_logits(project, trained):
    adapted = logits(
        peft.PeftModel.from_pretrained(load(project.folder / "model"), trained.folder / "adapter")
    )
    torch.testing.assert_close(logits(load(trained.folder / "model")), adapted, rtol=0, atol=1e-5)
    assert (adapted - logits(load(project.folder / "model"))).abs().max() > 0.1
    torch.testing.assert_close(
        logits(peft.AutoPeftModelForCausalLM.from_pretrained(trained.folder / "adapter")), adapted
    )
    assert max(trained.series("rollout/logprob_gap")) < 1e-5
    assert trained.series("actor/kl")[0] == 0 < trained.series("actor/kl")[-1]


def test_a_checkpoint_holds_only_the_adapter_and_export_gives_either_form(trained, tmp_path):
    names = ShardFiles(trained.folder / "checkpoints/step-3/actor").shapes
    assert len(names) == 1 + 3 * 2 * 7 * 2
    assert all(".lora_" in name for name in names.keys() - {"step"})
    for kind, file in (("model", "model.safetensors"), ("adapter", "adapter_model.safetensors")):
        export(trained.folder, tmp_path / kind, adapter=kind == "adapter")
        torch.testing.assert_close(
            load_file(tmp_path / kind / file), load_file(trained.folder / kind / file), rtol=0, atol=0
        )


def test_eval_takes_the_checkpoint_the_adapter_or_the_merged_model(project, trained, tmp_path):
    def responses(name, *overrides):
        config = load_evaluated(trained.folder, list(overrides))
        evaluate(config, samples=0, responses=tmp_path / name)
        return [json.loads(line)["response"] for line in (tmp_path / name).read_text().splitlines()]

    by_step = {
        step: [s["response"] for s in trained.samples("evaluations") if s["step"] == step] for step in (0, 3)
    }
    assert by_step[0] != by_step[3]
    adapter, merged = trained.folder / "adapter", f"model.path={trained.folder / 'model'}"
    assert responses("checkpoint") == by_step[3]
    assert responses("as lora", f"model.lora.path={adapter}") == by_step[3]
    assert responses("as path", f"model.path={adapter}") == by_step[3]
    assert responses("merged", merged) == by_step[3]
    project.config_file.with_name("further.yaml").write_text(
        json.dumps(
            plain(project, model={"path": "./model", "lora": {"path": str(adapter)}, "quantization": "nf4"})
        )
    )
    config = load_evaluated(
        project.folder / "further.yaml", [merged, f"data.eval={project.folder / 'test.jsonl'}"]
    )
    assert (config.model.lora, config.model.quantization) == (None, None)  # or it would be applied twice


def test_an_adapter_as_the_model_keeps_its_own_settings(project, trained, tmp_path):
    as_path = f"model.path={trained.folder / 'adapter'}"
    other = project.train(
        tmp_path / "other",
        "model.lora.rank=2",
        "algorithm.kl_coef=0.1",
        "run.steps=1",
        "reference.trainer.forward_batch_tokens=64",
    )
    for export_path in (as_path, f"model.path={trained.folder / 'model'}"):
        config = load_evaluated(other.folder, [export_path, f"data.eval={project.folder / 'test.jsonl'}"])
        assert config.model.lora is None or config.model.lora.rank is None
    for setting, message in (
        ("model.lora.rank=8", "rank is 8, but .* has 4"),
        (f"model.lora.path={other.folder / 'adapter'}", "are two adapters"),
        ("model.quantization=nf4", "was trained with null, and would be another policy with nf4"),
    ):
        with pytest.raises(InputError, match=message):
            project.train(tmp_path / "run", as_path, setting)


@pytest.mark.parametrize("template", ["{% for m in messages %}Q: {{ m.content }}{% endfor %} A:", None])
def test_an_adapter_carries_the_chat_template_and_stop_ids_of_its_run(project, tmp_path, template):
    own = [f"data.chat_template={json.dumps(template or 'none')}", "rollout.stop_ids=[17]", "run.steps=1"]
    first = project.train(tmp_path / "first", *LORA, *own).folder
    export(first, tmp_path / "exported", adapter=True)
    second = project.train(tmp_path / "second", f"model.path={tmp_path / 'exported'}", "run.steps=1").folder
    assert AutoTokenizer.from_pretrained(project.folder / "model").chat_template not in (template, None)
    for folder in (first / "adapter", second / "adapter", second / "model"):
        assert AutoTokenizer.from_pretrained(folder).chat_template == template
        assert 17 in GenerationConfig.from_pretrained(folder).eos_token_id


def test_a_resumed_run_is_the_unbroken_one_and_replaces_its_adapter(project, trained, tmp_path):
    settings = [*LORA, f"data.eval={project.folder / 'test.jsonl'}", "run.eval_every=1"]
    whole = project.train(tmp_path / "whole", *settings)
    project.train(tmp_path / "parts", *settings, "run.steps=2")
    (tmp_path / "parts/adapter/notes.txt").write_text("mine")
    assert_identical_runs(project.train(tmp_path / "parts", *settings), whole)
    adapters = [
        load_file(tmp_path / name / "adapter/adapter_model.safetensors") for name in ("whole", "parts")
    ]
    torch.testing.assert_close(*adapters, rtol=0, atol=0)
    assert (tmp_path / "parts/adapter/notes.txt").read_text() == "mine"
    assert not list((tmp_path / "parts").glob("outdated*"))
    with pytest.raises(InputError, match=r"model\.lora\.rank was 4, and is now 8"):
        project.train(tmp_path / "parts", *settings, "run.steps=4", "model.lora.rank=8")


def test_a_base_that_has_changed_in_one_element_is_refused(project, trained, tmp_path):
    changed = shutil.copytree(project.folder / "model", tmp_path / "changed")
    weights = {name: tensor.clone() for name, tensor in load_file(changed / "model.safetensors").items()}
    weights["model.layers.1.mlp.up_proj.weight"][3, 5] += 1e-6
    save_file(weights, changed / "model.safetensors", {"format": "pt"})
    moved = f"model.path={changed}"
    with pytest.raises(InputError, match="is not the model that"):
        export(trained.folder, tmp_path / "out", overrides=[moved], adapter=True)
    with pytest.raises(InputError, match="the files of model was"):
        project.train(
            trained.folder, *LORA, moved, "run.steps=4", f"data.eval={project.folder / 'test.jsonl'}"
        )
    with pytest.raises(InputError, match="has other weights than"):
        project.train(tmp_path / "run", moved, f"model.lora.path={trained.folder / 'adapter'}")


class Watcher(LoopCallback):
    def on_start(self, run):
        self.trainers = run.workers.groups[Role.ACTOR]._worker._offload._trainers.keys()


@pytest.mark.parametrize("loaded", [False, True])
def test_the_actor_as_its_own_reference_gives_the_run_of_a_second_model(project, tmp_path, loaded):
    adapter = written_by_peft(tmp_path / "adapter", load(project.folder / "model"), lora_dropout=0.1)
    settings = [*([f"model.lora.path={adapter}"] if loaded else LORA), "algorithm.kl_coef=0.5"]
    if loaded:
        with pytest.raises(InputError, match=r"lora_dropout=0\.1.*set model\.lora\.dropout=0"):
            project.train(tmp_path / "own", *settings)
        settings.append("model.lora.dropout=0")
    one, two = Watcher(), Watcher()
    own = project.train(tmp_path / "own", *settings, OFFLOAD, callbacks=[one])
    second = project.train(
        tmp_path / "second", *settings, "reference.trainer.forward_batch_tokens=64", callbacks=[two]
    )
    assert (one.trainers, two.trainers) == ({"actor"}, {"actor", "reference"})
    assert own.series("actor/kl")[0] < 1e-9 < own.series("actor/kl")[-1]
    assert_same_run(own, second)


def test_ppo_with_an_adapted_critic_takes_turns_on_the_device(project, tmp_path):
    settings = [*LORA, "algorithm.name=ppo", "critic.model.lora.rank=2", "model.quantization=nf4"]
    run = project.train(tmp_path / "run", *settings, OFFLOAD)
    assert_identical_runs(run, project.train(tmp_path / "still", *settings, "cluster.offload.rollout=false"))
    assert max(run.series("rollout/logprob_gap")) < 1e-5
    assert project.config(tmp_path, f"model.path={run.folder / 'adapter'}").model.quantization == "nf4"
    names = ShardFiles(run.folder / "checkpoints/step-3/critic").shapes
    assert {name for name in names if name.startswith("master/") and ".lora_" not in name} == {
        "master/score.weight"
    }


def test_two_workers_give_the_run_of_one(project, trained, tmp_path):
    run = project.train(tmp_path / "run", *LORA, "cluster.workers=2")
    assert_same_run(run, trained)
    assert (run.folder / "adapter/adapter_config.json").read_text() == (
        trained.folder / "adapter/adapter_config.json"
    ).read_text()


def test_train_takes_a_config_of_peft(project, tmp_path):
    config = project.config(tmp_path / "run", "run.steps=1")
    folder = rl_launch.train(
        config, peft_config=peft.LoraConfig(r=2, lora_alpha=6, use_rslora=True, task_type="CAUSAL_LM")
    )
    saved = peft.LoraConfig.from_pretrained(folder / "adapter")
    assert (saved.r, saved.lora_alpha, saved.use_rslora) == (2, 6, True)
    assert {name.rpartition(".")[2] for name in saved.target_modules} == {
        "q_proj",
        "v_proj",
    }  # peft's default

    def section(**options):
        return as_config(
            plain(
                project, model={"path": "m", "lora": peft.LoraConfig(target_modules="all-linear", **options)}
            )
        )

    assert section(exclude_modules=["o_proj"]).model.lora.exclude == ["o_proj"]
    assert section().trainer.lr == 1e-5
    later = peft.LoraConfig(target_modules="all-linear")
    assert as_config(as_config(plain(project)), peft_config=later).trainer.lr == 1e-5
    assert as_config(as_config(plain(project, trainer={"lr": 1e-6})), peft_config=later).trainer.lr == 1e-6
    for key, value in {
        "use_dora": True,
        "lora_dropout": 0.1,
        "bias": "all",
        "rank_pattern": {"q": 2},
        "init_lora_weights": "pissa",
    }.items():
        with pytest.raises(InputError, match=f"has {key}="):
            section(**{key: value})

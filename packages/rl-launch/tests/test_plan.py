"""`rl-launch plan` on the built-in backends."""

import json
import shutil
import sys
from collections import Counter

import huggingface_hub
import pytest
import torch
from transformers import AutoConfig
from typer.testing import CliRunner

from rl_core.builtin.config import TransformersTrainerConfig
from rl_core.config import TrainerConfig
from rl_core.device import Device
from rl_core.model import load_model_spec
from rl_core.testing import run_ranks
from rl_core.testing.footprints import live_storages
from rl_launch.cli import app
from rl_launch.config import Role
from rl_launch.run.identity import identity
from rl_launch.stages.stage import Phase
from rl_launch.workers.offload import OffloadManager

GIB = 2**30
PPO = ("algorithm.name=ppo", "algorithm.kl_coef=0.1")
STATE = ("parameters", "gradients", "optimizer")
GPUS = (
    "cluster.device=cuda",
    "cluster.device_memory_gib=80",
    "cluster.devices_per_node=8",
    "model.dtype=auto",
)
LLAMA_7B = 6_738_415_616


@pytest.fixture
def command(project):
    start = ["plan", str(project.config_file)]
    return lambda *overrides: CliRunner().invoke(app, [*start, *overrides], catch_exceptions=False)


@pytest.fixture
def plan(command):
    def plan(*overrides):
        result = command(*overrides, "--json")
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout)

    return plan


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Overrides for Llama 2 7B, of which there is only a config.json, on GPUs, and without data."""
    folder = tmp_path_factory.mktemp("large")
    AutoConfig.for_model("llama").save_pretrained(folder)
    return (f"model.path={folder}", "data.train=nowhere.jsonl", *GPUS)


def by_phase(plan):
    return {(phase["phase"], phase["role"]): phase for phase in plan["phases"]}


def test_the_sizes_are_those_of_a_run(plan, train, monkeypatch):
    from rl_core.builtin.trainer import TransformersTrainer

    updates, step = [], TransformersTrainer.step
    monkeypatch.setattr(
        TransformersTrainer, "step", lambda self, b, *a, **k: updates.append(len(b)) or step(self, b, *a, **k)
    )
    settings = ("run.steps=1", "run.prompts_per_step=5", "algorithm={prompts_per_update: 2, epochs: 2}")
    run, batch = train(*settings, "rollout.stop_ids=[]"), plan(*settings)["batch"]
    assert (batch["updates_per_step"], batch["samples_per_update"]) == (len(updates), max(updates)) == (6, 8)
    assert batch["samples_per_step"] == len(run.samples()) == 20
    assert (batch["response_tokens_per_step"], batch["tokens_per_step"]) == (20 * 8, 20 * 8 + 5 * 32)


@pytest.mark.parametrize(
    "offload",
    ["{}", "{parameters: true, gradients: true, optimizer: true, rollout: true}", "{optimizer: true}"],
)
def test_each_phase_holds_what_a_real_worker_does(plan, project, tmp_path, offload):
    settings = (*PPO, f"cluster.offload={offload}", "model.dtype=bfloat16", "run.save_in_background=false")
    config, planned = project.config(tmp_path, *settings), by_phase(plan(*settings))

    def measure():
        def held():
            # Copies on the host are raw bytes. Step counts and rotary frequencies are too small to plan.
            copies = live_storages(lambda tensor: tensor.dtype == torch.uint8)
            rest = (size for storage, size in live_storages().items() if storage not in copies and size > 16)
            return sum(rest), sum(copies.values())

        spec, found = load_model_spec(config.model, Device())[0], {}
        manager = OffloadManager(config.cluster, Device(), 4, None, config.rollout.sleeps_on_cpu)
        for role, head in ((Role.ACTOR, "lm"), (Role.CRITIC, "value"), (Role.REFERENCE, "lm")):
            manager.add_trainer(
                role, config.trainer.build(spec, Device(), head=head, frozen=role == "reference")
            )
        manager.add_rollout(engine := config.rollout.build(spec, Device()))
        load = engine.load
        engine.load = lambda *arguments: (load(*arguments), found.update({("sync", "actor"): held()}))
        manager.sync(0)
        for phase, role in (key for key in planned if key[0] not in ("start", "sync")):  # in a step's order
            if phase == "generate":
                manager.sync(1)
            manager.enter(Phase(phase), Role(role))
            found[phase, role] = held()
        return found

    (found,) = run_ranks(1, measure)
    assert len(found) == 7
    for key, (on_device, copies) in found.items():
        phase = planned[key]
        assert sum(phase["parts"][part] for part in STATE) == on_device, key
        assert phase["host_bytes"] - phase["device_bytes"] == copies, key  # a CPU's device is its host


def test_roles_apart_and_with_a_share(plan, large):
    placement = "cluster={workers: 8, placement: {rollout: {workers: 2}, critic: {share: 0.1}}}"
    found = plan(*large, *PPO, placement, "run.save_in_background=false")
    roles, phases = found["roles"], by_phase(found)
    places = {name: (r["process"], r["first_device"], r["workers"], r["share"]) for name, r in roles.items()}
    assert places == {
        "actor": ("actor", 0, 8, 0.9),
        "reference": ("actor", 0, 8, 0.9),
        "rollout": ("rollout", 8, 2, 1),
        "critic": ("critic", 0, 8, 0.1),
    }
    assert (found["cluster"]["devices"], found["cluster"]["nodes"]) == (10, 2)
    assert (roles["actor"]["parameter_count"], roles["actor"]["dtype"]) == (LLAMA_7B, "bfloat16")

    critic, actor = phases["train", "critic"], phases["train", "actor"]
    assert [actor["parts"][part] for part in STATE] == [n * LLAMA_7B // 8 for n in (4, 4, 8)]
    assert actor["parts"]["others"] == critic["device_bytes"] - critic["parts"]["others"]
    # Alone in its process, the critic never leaves; without an engine beside it, the actor stays for a sync.
    assert phases["forward", "critic"]["parts"]["optimizer"] == critic["parts"]["optimizer"]
    assert phases["sync", "actor"]["parts"]["optimizer"] == actor["parts"]["optimizer"]
    assert phases["forward", "reference"]["parts"]["parameters"] == 2 * LLAMA_7B // 8
    assert phases["generate", "rollout"]["parts"]["parameters"] == 2 * LLAMA_7B
    assert (actor["host_bytes"], phases["generate", "rollout"]["host_bytes"]) == ((12 + 2) * LLAMA_7B, 0)
    notes = " ".join(found["notes"])
    assert "more than its share of 0.1" in notes and "needs cluster.address" in notes


@pytest.mark.parametrize(
    ("settings", "changed"),
    [
        (["cluster.workers=1"], "trainer.optimizer_on_host"),
        (["cluster.workers=1", "cluster.device_memory_gib=40"], "model.lora"),
        (["cluster.workers=1", "cluster.device_memory_gib=40", "model.lora=null", *PPO], "model.lora"),
        (["cluster.workers=8", "trainer.micro_batch_tokens=32768", "run.prompts_per_step=8192"], "trainer"),
        (
            [
                *PPO,
                "cluster={workers: 2, offload: {optimizer: false, gradients: false}}",
                "cluster.device_memory_gib=48",
            ],
            "cluster.offload",
        ),
    ],
)
def test_what_is_suggested_fits(plan, large, settings, changed):
    found = plan(*large, *settings)
    assert found["fits"] is False and found["suggestions"][0]["overrides"][0].startswith(changed)
    again = plan(*large, *settings, *found["suggestions"][0]["overrides"])
    assert again["fits"] is True
    assert (
        max(p["device_bytes"] for p in again["phases"]) == found["suggestions"][0]["device_bytes"] < 76 * GIB
    )


def test_under_lora_one_base_is_counted_and_a_smaller_card_gets_qlora(plan, large):
    one = [*large, "cluster.workers=1", "algorithm.kl_coef=0.1"]
    found = plan(*one, "model.lora={}")
    factors = 32 * 32 * (4 * 2 * 4096 + 3 * (4096 + 11008))
    assert found["roles"]["actor"]["adapter_parameter_count"] == factors
    assert found["roles"]["actor"]["bytes"]["optimizer"] == 8 * factors
    held = {(p["phase"], p["role"]): p["parts"]["parameters"] for p in found["phases"]}
    assert held["train", "actor"] == held["forward", "reference"] == 2 * LLAMA_7B + 4 * factors
    assert held["generate", "rollout"] == 2 * LLAMA_7B + 6 * factors
    assert found["phases"][-1]["host_bytes"] == (8 + 12) * factors  # the base never leaves the device

    first, *others = plan(*one, "cluster.device_memory_gib=12", "trainer.lr=2e-6")["suggestions"]
    assert first["overrides"][:3] == ["model.lora.rank=32", "trainer.lr=2e-05", "model.quantization=nf4"]
    assert all(other["overrides"][0].startswith("cluster.workers") for other in others)


def test_a_replayed_run_has_no_engine(plan, large):
    found = plan(*large, "cluster.workers=1", "run.replay=earlier")
    assert found["roles"]["rollout"]["layout"] == "replayed"
    assert by_phase(found)["generate", "rollout"]["device_bytes"] == 0
    assert found["suggestions"][0]["overrides"] == ["trainer.optimizer_on_host=true"]


def test_a_host_can_be_too_small(plan, large):
    found = plan(*large, "cluster={workers: 8, host_memory_gib: 1, devices_per_node: 8}")
    assert (found["fits"], found["suggestions"]) == (False, [])
    assert all(phase["device_bytes"] < 76 * GIB for phase in found["phases"])


def test_the_copy_of_a_checkpoint_is_counted_on_the_host(plan, large):
    def host_bytes(*settings):
        return [phase["host_bytes"] for phase in plan(*large, "cluster.workers=4", *settings)["phases"]]

    behind, plain = host_bytes(), host_bytes("run.save_in_background=false")
    assert [a - b for a, b in zip(behind, plain, strict=True)] == [0] + [12 * LLAMA_7B] * (len(plain) - 1)
    tight = plan(*large, "cluster.workers=4", f"cluster.host_memory_gib={max(behind) / GIB}")
    assert max(plain) < 0.95 * max(behind) and tight["fits"] is False
    assert any("run.save_in_background=false" in own["overrides"] for own in tight["suggestions"])


def test_the_text_has_every_phase_and_marks_estimates(command, large):
    lines = [line.split() for line in command(*large, "cluster.workers=1").stdout.splitlines()]
    assert [line[0] for line in lines if line[-1:] in (["yes"], ["NO"])] == [
        "start",
        "generate",
        "forward",
        "train",
        "sync",
    ]
    train = next(line for line in lines if line[:1] == ["train"])
    assert train[3:6] == [f"{n * LLAMA_7B / GIB:.1f}" for n in (2, 4, 12)] and train[-1] == "NO"
    words = Counter(word for line in lines for word in line)
    assert words["~activations"] == 1 and words["trainer.optimizer_on_host=true"] >= 1


def test_what_is_not_known_is_said_to_be(plan, command, monkeypatch):
    if not torch.cuda.is_available():
        found = plan("cluster.device=cuda")
        assert (found["fits"], found["cluster"]["device_bytes"]) == (None, None)
        assert "cluster.device_memory_gib" in " ".join(found["notes"])
        assert plan("cluster={device: auto, device_memory_gib: 1}")["cluster"]["device"] == "cuda"
    assert plan()["fits"] is True
    monkeypatch.setattr(TransformersTrainerConfig, "footprint", TrainerConfig.footprint)
    found = plan()
    assert (found["fits"], found["roles"]["actor"]["bytes"]) == (None, None)
    assert found["roles"]["rollout"]["bytes"]["parameters"] > 0
    assert "Whether it fits is unknown" in command().stdout


def test_a_hub_models_weights_are_not_fetched(plan, project, tmp_path, monkeypatch):
    def download(name, **patterns):
        names = [path.name for path in (project.folder / "model").iterdir()]
        for name in huggingface_hub.utils.filter_repo_objects(names, **patterns):
            shutil.copy(project.folder / "model" / name, tmp_path)
        return str(tmp_path)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert plan("model.path=someone/planned")["roles"] == plan()["roles"]
    assert (tmp_path / "config.json").exists() and not list(tmp_path.glob("*.safetensors"))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.path=./nowhere", "model.path"),
        ("model.overrides.num_hidden_layer=3", "num_hidden_layer"),
        ("cluster.device_memory_gib=80", "host_memory_gib"),  # on a CPU
        ("cluster.host_memory_gib=0", "cluster.host_memory_gib"),
        ("cluster.workers=1000000000", "cluster.workers"),
        ("cluster.claim_prompts.update=1", "cluster.claim_prompts.update"),
    ],
)
def test_bad_input_is_status_2(command, override, message):
    result = command(override)
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr


def test_a_resume_may_name_other_devices(project, tmp_path):
    named = project.config(tmp_path, *GPUS[:3], "cluster.host_memory_gib=512")
    assert identity(named, {}) == identity(project.config(tmp_path), {})


def test_it_needs_no_ray(plan, large, monkeypatch):
    for name in [
        name for name in sys.modules if name.startswith(("rl_launch.cluster.", "rl_launch.tools.plan."))
    ]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "ray", None)
    assert plan(*large, "cluster.workers=8")["fits"] is True

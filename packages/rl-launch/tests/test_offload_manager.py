"""The hybrid worker's transitions, watched on the built-in trainer and sampler."""

import pytest

from rl_core import RunError
from rl_core.builtin.config import TransformersRolloutConfig, TransformersTrainerConfig
from rl_core.builtin.sampler import TransformersRollout
from rl_core.builtin.trainer import TransformersTrainer
from rl_core.device import Device
from rl_core.records import Request, Sampling
from rl_core.testing import tiny_model
from rl_core.testing.lora import with_lora
from rl_launch.config import Role
from rl_launch.config.cluster import ClusterConfig
from rl_launch.stages.stage import Phase
from rl_launch.testing import assert_same_run
from rl_launch.workers.offload import OffloadManager

ALL = {"parameters": True, "gradients": True, "optimizer": True, "rollout": True}
TRAINING = {"actor parameters", "actor gradients", "actor optimizer"}


class Rig:
    """`history` is what was on the device after each call that moves memory."""

    def __init__(self, folder, offload, shared=False):
        spec, device, trainers = tiny_model(folder), Device(), {}
        spec = with_lora(spec, rank=2) if shared else spec
        self.history = [set()]
        self.manager = OffloadManager(ClusterConfig(offload=offload), device, roles=3, bridge=None)
        for role in (Role.ACTOR, Role.REFERENCE):
            trainer = TransformersTrainerConfig().build(spec, device, frozen=role != Role.ACTOR)

            def names(parts, role=role):
                return {f"{role} {part}" for part in parts if role == Role.ACTOR or part == "parameters"}

            self.history.append(self.history[-1] | names(ALL.keys() - {"rollout"}))
            self.watch(trainer, "onload", set.union, names)
            self.watch(trainer, "offload", set.difference, names)
            self.manager.add_trainer(role, trainer, shared_with_engine=shared and role == Role.ACTOR)
            trainers[role] = trainer
        engine = TransformersRolloutConfig()
        self.rollout = (
            engine.build_on(trainers[Role.ACTOR], spec, device) if shared else engine.build(spec, device)
        )
        self.watch(self.rollout, "load", set.union, lambda *_: {"engine"})
        self.watch(self.rollout, "sleep", set.difference, lambda: {"engine"})
        self.manager.add_rollout(self.rollout)

    def watch(self, backend, name, change, names):
        method = getattr(backend, name)

        def watched(*arguments):
            method(*arguments)
            self.history.append(change(self.history[-1], names(*arguments)))

        setattr(backend, name, watched)

    def enter(self, phase, role):
        self.manager.enter(phase, role)
        return self.history[-1]


def test_only_a_sync_has_two_roles_on_the_device(tmp_path):
    rig = Rig(tmp_path, ALL)
    for version in range(2):
        rig.manager.sync(version)
        assert rig.enter(Phase.GENERATE, Role.ROLLOUT) == {"engine"}
        assert rig.enter(Phase.FORWARD, Role.REFERENCE) == {"reference parameters"}
        assert rig.enter(Phase.FORWARD, Role.ACTOR) == {"actor parameters"}
        assert rig.enter(Phase.TRAIN, Role.ACTOR) == TRAINING
    mixed = [held for held in rig.history if len({name.split()[0] for name in held}) > 1]
    assert mixed
    assert all(held == {"actor parameters", "engine"} for held in mixed)


@pytest.mark.parametrize("kept", ["gradients", "optimizer", "parameters"])
def test_each_offload_has_its_own_switch(kept, tmp_path):
    rig = Rig(tmp_path, {**ALL, kept: False})
    rig.enter(Phase.TRAIN, Role.ACTOR)
    rig.manager.sync(1)
    assert rig.history[-1] - {"reference parameters"} == {"engine", f"actor {kept}"}


def test_an_engine_sleeps_while_the_weights_that_it_shares_are_offloaded(tmp_path):
    rig = Rig(tmp_path, {**ALL, "rollout": False}, shared=True)
    rig.manager.sync(0)
    assert rig.enter(Phase.FORWARD, Role.ACTOR) == {"actor parameters", "engine"}
    assert rig.enter(Phase.FORWARD, Role.REFERENCE) == {"reference parameters"}
    assert rig.enter(Phase.GENERATE, Role.ROLLOUT) == {"actor parameters", "engine"}


def test_illegal_transitions_raise(tmp_path):
    rig = Rig(tmp_path, ALL)
    rig.manager.sync(0)
    rig.rollout.add([Request(0, (1, 5), 4, 0, Sampling())])
    with pytest.raises(RunError, match="while 1 requests are being generated"):
        rig.enter(Phase.TRAIN, Role.ACTOR)
    with pytest.raises(RunError, match="cannot sync weights while"):
        rig.manager.sync(1)
    rig.rollout.abort()
    rig.enter(Phase.TRAIN, Role.ACTOR)
    for phase, role, message in (
        (Phase.GENERATE, Role.ROLLOUT, "have not been synced"),
        (Phase.TRAIN, Role.REFERENCE, "it is frozen"),
        (Phase.FORWARD, Role.CRITIC, "no such model"),
    ):
        with pytest.raises(RunError, match=message):
            rig.enter(phase, role)


def test_offloading_changes_no_bit_and_generation_rounds_share_one_sync(train, reward, monkeypatch):
    versions = []

    def load(self, buckets, version, load=TransformersRollout.load):
        versions.append(version)
        load(self, buckets, version)

    sparse = reward("def score(response, answer): return float('e' in response)")
    settings = (sparse, "algorithm={name: ppo, kl_coef: 0.1, filter: {max_rounds: 99}}")
    plain = train(*settings)
    monkeypatch.setattr(TransformersRollout, "load", load)
    run = train(*settings, f"cluster.offload={ALL}")
    assert_same_run(run, plain, tolerance=0)
    assert run.series("prompts/drawn")[-1] > 24
    assert versions == [0, 1, 2, 3]
    for phase in ("generate", "forward", "train"):
        assert min(run.series(f"time/enter_{phase}")) > 0
        assert min(run.series(f"memory/{phase}_bytes")) > 10**7


@pytest.mark.parametrize("rollout", ["rollout.max_splits=1", "rollout={max_splits: 3, max_new_tokens: 24}"])
def test_stale_weights_in_the_engine_are_warned_of(rollout, train, monkeypatch, caplog):
    train(rollout)
    assert "logprob_gap" not in caplog.text
    first = []

    def stale(self, weights=TransformersTrainer.weights):
        first.append([type(s)(s.region, s.tensor.clone()) for s in weights(self)])
        return first[0]

    monkeypatch.setattr(TransformersTrainer, "weights", stale)
    train(rollout)
    assert "step 1" not in caplog.text
    assert "step 2: rollout/logprob_gap is" in caplog.text

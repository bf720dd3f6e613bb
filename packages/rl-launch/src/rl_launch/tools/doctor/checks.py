"""The checks of `rl-launch doctor --run`, each on a tiny model. `run_check` is the entry point.

Only the doctor's subprocess imports this module, since it imports torch.
"""

import faulthandler
import gc
import hashlib
import logging
import math
import os
import tempfile
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import FileStore
from torch.multiprocessing.reductions import StorageWeakRef

from rl_core import InputError
from rl_core.config import ModelConfig, RolloutConfig, TrainerConfig
from rl_core.device import Device
from rl_core.interfaces import Memory, Rollout, Trainer
from rl_core.model import ModelSpec, load_model_spec
from rl_core.records import Batch, Column, Completion, Ragged, Sampling
from rl_core.registry import rollout_config, trainer_config
from rl_core.testing import Oracle, tiny_model
from rl_core.testing.oracle import PROMPTS, copied, generate, load_weights, relative_errors, some_requests
from rl_core.testing.ranks import run_apart
from rl_core.testing.training import (
    TEST_SETTINGS,
    ProbeLoss,
    random_batch,
    replica_share,
    side_by_side,
    train_twice,
)
from rl_core.weights.collectives import Peers
from rl_launch.cluster.rendezvous import Rendezvous
from rl_launch.config import Role
from rl_launch.config.cluster import ClusterConfig, Offload
from rl_launch.stages.stage import Phase
from rl_launch.tools.doctor.records import BackendLayout, Check, CheckResult, Invariant
from rl_launch.workers.environment import device_environment, kernels_for
from rl_launch.workers.offload import OffloadManager

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class CheckSetup:
    """A check's model and backends. It starts one worker process per device, set up as in a training run."""

    check: Check
    spec: ModelSpec
    trainer: TrainerConfig | None
    rollout: RolloutConfig | None
    folder: Path
    """A temporary folder for this check."""
    seconds: float

    @property
    def cluster(self) -> ClusterConfig:
        return ClusterConfig(deterministic=self.check.invariant == Invariant.DETERMINISTIC)

    def warnings(self) -> list[str]:
        """The warnings that DockRL logged on the workers, such as a fallback to a slower path."""
        log = self.folder / "warnings"
        return list(dict.fromkeys(log.read_text().splitlines())) if log.exists() else []

    def build_trainer(self, device: Device) -> Trainer:
        assert self.trainer is not None
        return self.trainer.build(self.spec, device)

    def build_rollout(self, device: Device) -> Rollout:
        assert self.rollout is not None
        return self.rollout.build(self.spec, device, max_prompt_tokens=max(map(len, PROMPTS)))

    def on_workers(self, work: Callable[["CheckSetup", Device], _Result]) -> list[_Result]:
        """Run `work` on every rank, in new processes, and return each rank's result."""
        store = Path(tempfile.mkdtemp(dir=self.folder), "store")
        ranks = [partial(self._work, work, store, rank) for rank in range(self.check.workers)]
        return run_apart(ranks, self.seconds, self.environments())

    def environments(self) -> list[dict[str, str]] | None:
        """Each worker's environment variables. None on a CPU, where workers are forked instead of spawned."""
        kind: Any = self.check.device
        if kind == "cpu":
            return None
        common = device_environment(self.cluster, kind)
        if kind == "npu":
            return [common] * self.check.workers
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = visible.split(",") if visible else map(str, range(self.check.workers))
        common |= {"TRITON_F32_DEFAULT": "ieee"}  # or Triton rounds float32 to TF32
        return [common | {"CUDA_VISIBLE_DEVICES": gpu.strip()} for gpu in gpus][: self.check.workers]

    def _work(self, work: Callable[["CheckSetup", Device], _Result], store: Path, rank: int) -> _Result:
        faulthandler.enable()
        faulthandler.dump_traceback_later(0.8 * self.seconds)  # to show where a worker hangs
        (handler := logging.FileHandler(self.folder / "warnings")).setLevel(logging.WARNING)
        logging.getLogger("rl_core").addHandler(handler)
        kind: Any = self.check.device
        for backend in (self.trainer, self.rollout):
            if backend:
                backend.set_environment(kind)
        # A CUDA worker sees only its own GPU, but torch_npu needs to see all of a node's NPUs.
        device, size = Device.find(kind, rank if kind == "npu" else 0), self.check.workers
        device.activate()
        if self.rollout:
            self.rollout.check_device(device)
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_RANK=str(device.index))
        dist.init_process_group(
            device.collective_backend,
            store=FileStore(str(store), size),
            rank=rank,
            world_size=size,
            timeout=timedelta(seconds=2 * self.seconds),  # our deadline comes first, and names the late ranks
        )
        with kernels_for(self.cluster):
            return work(self, device)


_LOSS = ProbeLoss(needs_entropy=True)
# Errors relative to each tensor's norm; docs/doctor.md has the measurements behind them. In bfloat16,
# rounding loses much of a weight update, so weight changes are left to the policy check.
_GRADIENT_LIMITS = {
    "float32": {
        "initial weights": 0,
        "outputs": 1e-4,
        "loss": 1e-4,
        "gradients": 1e-4,
        "weight changes": 1e-4,
    },
    "bfloat16": {"initial weights": 0, "outputs": 0.015, "loss": 0.02, "gradients": 0.12},
}


def same_gradient(setup: CheckSetup) -> CheckResult:
    """Compare a trainer on the user's devices with plain transformers in float32 on the CPU."""
    assert setup.trainer is not None
    results, limits = setup.on_workers(_train), _GRADIENT_LIMITS[setup.check.dtype]
    worst: dict[str, float] = {}
    pairs = side_by_side(results, setup.trainer, Oracle(setup.spec), random_batch(), _LOSS)
    for what, actual, expected in (pair for pair in pairs if pair[0] in limits):
        errors = relative_errors(actual, expected)
        name = max(errors, key=lambda name: math.inf if math.isnan(errors[name]) else errors[name])
        if not errors[name] <= limits[what]:
            cause = f"{what}: {name} is off by {errors[name]:.1e} of its norm (limit {limits[what]:g})"
            return CheckResult("failed", cause)
        worst[what] = max(worst.get(what, 0.0), errors[name])
    summary = f"gradients within {worst['gradients']:.1e} (limit {limits['gradients']:g})"
    return CheckResult("passed", summary, worst)


def _train(setup: CheckSetup, device: Device) -> dict[str, Any]:
    return train_twice(setup.build_trainer(device), random_batch(), _LOSS)


_TEMPERATURE, _LR, _UPDATES = 0.7, 0.1, 2
_REQUESTS = some_requests(Sampling(_TEMPERATURE))
_LOGPROB_LIMITS = {"float32": 1e-4, "bfloat16": 0.5}  # on one token's log-prob; see docs/doctor.md
_CLUSTER = ClusterConfig(offload=Offload(parameters=True, gradients=True, optimizer=True, rollout=True))


def same_policy(setup: CheckSetup) -> CheckResult:
    """After each update and weight sync, the engine's log-probs must match the trainer's."""
    results, limit = setup.on_workers(_follow_updates), _LOGPROB_LIMITS[setup.check.dtype]
    gaps = torch.tensor([gaps for gaps, _ in results]).amax(0)
    stale = float(torch.tensor([stale for _, stale in results]).min())
    for updates, gap in enumerate(gaps.tolist()):
        if not gap <= limit:
            cause = f"after {updates} update(s), a log-prob is {gap:.1e} from the trainer's (limit {limit:g})"
            return CheckResult("failed", cause)
    if not stale > 2 * limit:
        return CheckResult("failed", f"an update moved the trainer's log-probs by only {stale:.1e}")
    summary = f"log-probs within {gaps.max():.1e} (limit {limit:g}); stale weights give {stale:.1f}"
    return CheckResult("passed", summary, {"gap": float(gaps.max()), "stale gap": stale})


def _follow_updates(setup: CheckSetup, device: Device) -> tuple[list[float], list[float]]:
    """Return the log-prob gaps after each sync, and after each update that has not been synced yet."""
    gaps, stale = [], []
    for version, trainer, completions in sampling_rounds(setup, device):
        gaps.append(_gap(trainer, completions))
        if version < _UPDATES:
            update(trainer, version)
            stale.append(_gap(trainer, completions))
    return gaps, stale


def sampling_rounds(setup: CheckSetup, device: Device) -> Iterator[tuple[int, Trainer, list[Completion]]]:
    """For each weight version: sync, sample, and yield with the trainer loaded. All offloading is on."""
    manager = OffloadManager(_CLUSTER, device, 2, None)
    manager.add_trainer(Role.ACTOR, trainer := setup.build_trainer(device))
    manager.add_rollout(engine := setup.build_rollout(device))
    for version in range(_UPDATES + 1):
        manager.sync(version)
        completions = _generate(engine, version)
        manager.enter(Phase.TRAIN, Role.ACTOR)
        yield version, trainer, completions


def update(trainer: Trainer, version: int) -> None:
    trainer.step(replica_share(random_batch(seed=version), trainer.topology), ProbeLoss(), lr=_LR)


def _generate(engine: Rollout, version: int) -> list[Completion]:
    """Run every request on every replica, and return the distinct completions on every rank."""
    own = generate(engine, _REQUESTS)
    for request, done in zip(_REQUESTS, own, strict=True):
        assert len(done.tokens) == request.max_new_tokens, f"request {request.id} got too few or many tokens"
        assert done.version == version, f"weight version {version} was synced, but {done.version} sampled"
    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, own)
    return list(dict.fromkeys(done for completions in everyone for done in completions))


def _gap(trainer: Trainer, completions: Sequence[Completion]) -> float:
    columns: dict[str, Ragged] = {
        Column.PROMPT: Ragged.from_rows(torch.tensor(_REQUESTS[done.id].prompt) for done in completions),
        Column.RESPONSE: Ragged.from_rows(torch.tensor(done.tokens) for done in completions),
    }
    ids = range(len(completions))
    found: Tensor = trainer.forward(Batch(ids, ids, columns), temperature=_TEMPERATURE)[
        Column.LOGPROBS
    ].values
    return float((found - torch.tensor([p for done in completions for p in done.logprobs])).abs().max())


_MIN_FREED_SHARE = 0.95  # of the expected bytes; a driver counts whole pages
_ALL, _WEIGHTS, _AFTER_USE = "all parts", "the weights", "the used engine"


def offload_frees_memory(setup: CheckSetup) -> CheckResult:
    """Compare the memory that offloading frees with what the model's parameter count requires."""
    count, width = Oracle(setup.spec).model.num_parameters(), setup.spec.dtype.itemsize
    if setup.trainer:
        # Bytes per parameter. In all there are a float32 master, a gradient and Adam's two moments.
        least = {Memory.PARAMETERS: width, Memory.GRADIENTS: width, Memory.OPTIMIZER: 8, _ALL: 16}
        results = setup.on_workers(_offload_trainer)
    else:
        least, results = {_WEIGHTS: width, _AFTER_USE: width}, setup.on_workers(_put_engine_to_sleep)
    freed = {str(part): float(sum(result[part] for result in results)) for part in least}
    for part, each in least.items():
        line = f"offloading {part} freed {freed[part] / 1e6:.1f} MB of at least {each * count / 1e6:.1f}"
        if freed[part] < _MIN_FREED_SHARE * each * count:
            return CheckResult("failed", line, freed)
    return CheckResult("passed", line, freed)


def _offload_trainer(setup: CheckSetup, device: Device) -> dict[str, int]:
    trainer = setup.build_trainer(device)
    batch = replica_share(random_batch((2, 1)), trainer.topology)
    trainer.step(batch, ProbeLoss(), lr=0.01)  # an optimiser may create its state at the first step
    before = trainer.forward(batch)[Column.LOGPROBS].values
    freed: dict[str, int] = {part: _freed(device, partial(trainer.offload, {part})) for part in Memory}
    trainer.onload(set(Memory))
    after = trainer.forward(batch)[Column.LOGPROBS].values
    assert torch.allclose(after, before, atol=1e-5), "the log-probs changed after offloading and onloading"
    return {**freed, _ALL: sum(freed.values())}


def _put_engine_to_sleep(setup: CheckSetup, device: Device) -> dict[str, int]:
    """Measure twice. The first time there is no KV cache, which could hide weights that were not freed."""
    engine, weights = setup.build_rollout(device), Oracle(setup.spec).weights()
    freed = {}
    for version, part in enumerate((_WEIGHTS, _AFTER_USE)):
        load_weights(engine, {name: tensor.to(device.torch) for name, tensor in weights.items()}, version)
        if part == _AFTER_USE:
            generate(engine, some_requests(Sampling())[:1])
        freed[part] = _freed(device, engine.sleep, by_driver=True)
    return freed


def _freed(device: Device, action: Callable[[], None], *, by_driver: bool = False) -> int:
    """The bytes that `action` frees. `by_driver` also counts memory that bypasses torch's allocator."""
    if device.kind == "cpu":
        # The offloaded copy is in the same memory, so count the old storages that have been freed.
        before = _host_storage()
        action()
        after = _host_storage()
        return sum(size - after.get(storage, 0) for storage, size in before.items())

    def in_use() -> tuple[int, int]:
        gc.collect()
        device.synchronize()
        device.release_cache()
        return torch.get_device_module(device.kind).memory_allocated(device.index), device.used_bytes()

    allocated, mapped = in_use()
    action()
    still_allocated, still_mapped = in_use()
    return max(allocated - still_allocated, mapped - still_mapped if by_driver else 0)


def _host_storage() -> dict[StorageWeakRef, int]:
    """The storage sizes of all live CPU tensors. Wrappers such as DTensor have no storage of their own."""
    gc.collect()
    storages = [
        thing.untyped_storage()
        for thing in gc.get_objects()
        if issubclass(kind := type(thing), Tensor)
        and kind.__torch_dispatch__ is Tensor.__torch_dispatch__
        and thing.is_cpu
        and thing.layout == torch.strided
    ]
    return {StorageWeakRef(storage): storage.nbytes() for storage in storages}


def same_bits(setup: CheckSetup) -> CheckResult:
    """With `cluster.deterministic`, two runs in new processes must sample and train bit for bit alike."""
    first, second = (setup.on_workers(_sample_and_train) for _ in range(2))
    for what in first[0]:
        if [rank[what] for rank in first] != [rank[what] for rank in second]:
            return CheckResult("failed", f"two runs differ in {what}")
    return CheckResult("passed", "two runs gave the same samples, log-probs and weights, bit for bit")


def _sample_and_train(setup: CheckSetup, device: Device) -> dict[str, object]:
    """Return the results to compare, in the order produced, so that the first difference shows the cause."""
    torch.manual_seed(0)  # as a run seeds its workers
    results: dict[str, object] = {}
    for version, trainer, completions in sampling_rounds(setup, device):
        results[f"the samples after {version} update(s)"] = completions
        update(trainer, version)
        digest = hashlib.sha256()
        for shard in copied(trainer.weights()):
            digest.update(shard.tensor.float().numpy().tobytes())
        results[f"the weights after {version + 1} update(s)"] = digest.digest()
    return results


_GROUP_NAMES = ("actor", "reference", "bridge")


def groups_carry_tensors(setup: CheckSetup) -> CheckResult:
    """Test process groups like those that a run creates for model-parallel roles and for weight sync.

    They connect at their first use, which in a run may come only after hours.
    """
    faults = [fault for found in setup.on_workers(_use_groups) for fault in found]
    if faults:
        return CheckResult("failed", faults[0])
    collectives = "broadcasts and all-to-alls" if setup.check.workers > 1 else "broadcasts"
    return CheckResult("passed", f"{len(_GROUP_NAMES)} groups beside the world carried {collectives}")


def _use_groups(setup: CheckSetup, device: Device) -> list[str]:
    """Open all groups at once, each with a different rank order, and return the faults found."""
    me, size, faults = dist.get_rank(), dist.get_world_size(), []
    rendezvous = Rendezvous(setup.folder / "groups", device, timedelta(seconds=2 * setup.seconds))
    orders = {name: [(shift + n) % size for n in range(size)] for shift, name in enumerate(_GROUP_NAMES)}
    groups = {name: rendezvous.group(name, members, me) for name, members in orders.items()}
    for name, group in groups.items():
        members = orders[name]
        group.broadcast(shared := _message(me, 0).to(device.torch), 0).wait()
        if not torch.equal(shared.cpu(), _message(members[0], 0)):
            faults.append(f"a broadcast in the {name} group gave rank {me} wrong bytes")
        if size > 1:
            outgoing, expected = [_message(me, to) for to in members], [_message(by, me) for by in members]
            incoming = Peers(device.torch, group).all_to_all(
                torch.cat(outgoing).to(device.torch), list(map(len, outgoing)), list(map(len, expected))
            )
            if not torch.equal(incoming.cpu(), torch.cat(expected)):
                faults.append(f"an all-to-all in the {name} group gave rank {me} wrong bytes")
    return faults


def _message(sender: int, receiver: int) -> Tensor:
    """Seeded random bytes. Their number depends on the receiver, as in weight sync."""
    generator = torch.Generator().manual_seed(sender << 16 | receiver)
    return torch.randint(256, (4096 * (1 + receiver),), dtype=torch.uint8, generator=generator)


_CHECKS = {
    Invariant.GRADIENT: same_gradient,
    Invariant.POLICY: same_policy,
    Invariant.OFFLOAD: offload_frees_memory,
    Invariant.DETERMINISTIC: same_bits,
    Invariant.GROUPS: groups_carry_tensors,
}
_SIZES = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64}  # a head size for fused kernels
_LARGE = {"hidden_size": 512, "intermediate_size": 2048}  # spans many of a driver's 2 MiB pages
# DeepSeek-V3's head sizes, without experts.
_LATENT = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "first_k_dense_replace": 2}

_Config = TypeVar("_Config", TrainerConfig, RolloutConfig)


def run_check(check: Check, folder: str, seconds: float) -> CheckResult:
    """Build a tiny model and run one check on it. The calling process itself stays on the CPU."""
    spec, trainer, rollout = _model(check, Path(folder)), None, None
    if check.trainer:
        trainer = _config(trainer_config(check.trainer.backend), check.trainer, check.device, TEST_SETTINGS)
    if check.rollout:
        rollout = _config(
            rollout_config(check.rollout.backend), check.rollout, check.device, {"max_new_tokens": 16}
        )
    for layout, config in ((check.trainer, trainer), (check.rollout, rollout)):
        if layout and config:
            if check.device == "cpu":
                config.preload("cpu")  # once for all checks, since their workers are forked from here
            try:
                config.check(spec, check.workers, check.device)
            except InputError as error:
                return _handle_refusal(check, layout, str(error).partition("\n")[0], folder, seconds)
    setup = CheckSetup(check, spec, trainer, rollout, Path(tempfile.mkdtemp(dir=folder)), seconds)
    try:
        outcome = _CHECKS[check.invariant](setup)
    except (AssertionError, TimeoutError) as error:
        outcome = CheckResult("failed", str(error).partition("\n")[0], details=traceback.format_exc())
    return replace(outcome, summary="; warning: ".join([outcome.summary, *setup.warnings()]))


def _config(kind: type[_Config], layout: BackendLayout, device: str, settings: Mapping[str, Any]) -> _Config:
    variant = kind.variants(device)[layout.variant] if layout.variant else {}
    return kind.model_validate(
        {"backend": layout.backend, **settings, **dict.fromkeys(layout.axes, 2), **variant}
    )


def _handle_refusal(
    check: Check, layout: BackendLayout, reason: str, folder: str, seconds: float
) -> CheckResult:
    """A backend may refuse a parallel layout or latent attention, but not the plain case."""
    if not (layout.axes or check.latent):
        return CheckResult("failed", reason)
    side, other = ("trainer", check.rollout) if layout is check.trainer else ("rollout", check.trainer)
    if other is None or not other.axes:
        return CheckResult("skipped", reason)
    # Still test the other backend's layout, since no other check may cover it.
    outcome = run_check(replace(check, **{side: BackendLayout(layout.backend)}), folder, seconds)  # type: ignore[arg-type]
    return replace(outcome, summary=f"{outcome.summary}; with the {side} not split, since {reason}")


def _model(check: Check, parent: Path) -> ModelSpec:
    family, fields = "qwen3", _SIZES | (_LARGE if check.invariant == Invariant.OFFLOAD else {})
    if any(layout and "expert_parallel" in layout.axes for layout in (check.trainer, check.rollout)):
        # In bfloat16 each token uses all four experts, or rounding would sometimes change the routing.
        chosen = 2 if check.dtype == "float32" else 4
        family, fields = "qwen3_moe", {**fields, "moe_intermediate_size": 128, "num_experts_per_tok": chosen}
    if check.latent:
        family, fields = "deepseek_v3", {**fields, **_LATENT}
    folder, dtype = (
        parent / "-".join([family, check.dtype, *map(str, fields.values())]),
        getattr(torch, check.dtype),
    )
    if not (done := folder / "done").exists():
        spec = tiny_model(folder, family, head="lm", seed=0, **fields)
        if dtype != torch.float32:  # so that the oracle has the same weights
            Oracle(spec).model.to(dtype).save_pretrained(folder)
        done.touch()
    return replace(load_model_spec(ModelConfig(path=str(folder), dtype="float32"), Device())[0], dtype=dtype)

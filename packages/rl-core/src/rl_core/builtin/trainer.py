"""The `Trainer` on plain transformers."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from copy import deepcopy
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedModel

from rl_core.adamw import MOMENTS, check_all_read, read_masters, read_steps
from rl_core.batching import in_batch_order, pack, padded_micro_batches, tight_micro_batches
from rl_core.builtin.config import TransformersTrainerConfig
from rl_core.builtin.lean_step import fuse_projections
from rl_core.builtin.network import Network
from rl_core.builtin.optimizer import TransformersOptimizer, keep_unsharded, shard
from rl_core.builtin.routers import replaying
from rl_core.config import CANNOT_TRAIN_FOUR_BITS, Head
from rl_core.device import Device
from rl_core.errors import InputError, RunError
from rl_core.interfaces import Loss, Memory, StoredTensors, Topology, Update
from rl_core.lora import adapter_of
from rl_core.lora.layers import Factors, adapt_embedder, adapt_language
from rl_core.model import ModelSpec
from rl_core.offload import TrainerMemory
from rl_core.pending_save import PendingSave
from rl_core.pretrained import empty_model, layers_of, load_embedder, load_pretrained, move_to
from rl_core.quantization import packed_tensors
from rl_core.records import Batch, Ragged, Region, Shard
from rl_core.routing import Replay, rerouted_stats
from rl_core.stats import merge
from rl_core.taps import tapped
from rl_core.weights import ShardFiles, begin_shards, write_shards
from rl_core.weights.coordinates import Coordinates
from rl_core.weights.migration import migrated


class TransformersTrainer:
    def __init__(
        self, config: TransformersTrainerConfig, spec: ModelSpec, device: Device, head: Head, frozen: bool
    ) -> None:
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self.topology = Topology(rank, ranks, (rank,))
        self._config, self._device, self._dtype, self._sharded = config, device, spec.dtype, ranks > 1
        self._media = spec.media

        model, embedder = load_pretrained(spec, head, device.torch), load_embedder(spec)
        if spec.quantization and not (spec.lora or frozen):
            raise InputError(CANNOT_TRAIN_FOUR_BITS)
        plain = empty_model(spec, head) if spec.quantization else model
        self._coordinates = Coordinates(plain, spec.media.naming, embedder.stored())
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(
                (spec.media.trains_language and not spec.lora) or name.startswith("score.")
            )
        if not self._sharded:
            move_to(model, device.torch)
        self._adapter, self._factors = adapter_of(spec, head), {}
        if self._adapter:
            if not self._sharded:
                fuse_projections(model)  # now, so that a sampler that shares the weights need not move them
                self._base = _sharing_tensors(model)
            self._factors = adapt_language(model, self._adapter, torch.float32)
            self._factors |= adapt_embedder(embedder.requires_grad_(False), self._adapter, torch.float32)
        if not self._sharded:
            nn.ModuleList([model, embedder]).to(device.torch)
        self._network = Network(model, embedder, head, spec.vocab_size)
        self._layers = layers_of(model)  # FSDP renames their classes
        if frozen:
            self._network.requires_grad_(False)
        if config.recompute == "full" and not frozen:
            self._network.recompute_layers()
        if self._sharded:
            self._slots = shard(self._network, device, spec.dtype)
        else:
            self._slots = keep_unsharded(self._network)
        self._buffers = {name: b for name, b in model.named_buffers() if name in self._coordinates.names}
        self._adam = None if frozen else TransformersOptimizer(self._slots, config, device, self._sharded)

        parts = {Memory.PARAMETERS: [s.weights for s in self._slots.values() if s.gradient is not None]}
        if self._adam:
            read_masters(spec, self._shards({name: own["master"] for name, own in self._adam.states.items()}))
            parts[Memory.GRADIENTS] = list(self._adam.gradients.values())
            parts[Memory.OPTIMIZER] = self._adam.device_state()
        untrained = [slot.weights for slot in self._slots.values() if slot.gradient is None]
        self._memory = TrainerMemory(parts, [*untrained, *packed_tensors(model)], device)

    @torch.no_grad()
    def forward(self, batch: Batch, *, temperature: float = 1.0, entropy: bool = False) -> dict[str, Ragged]:
        self._memory.require(Memory.PARAMETERS)
        singles = [[index] for index in range(len(batch))]
        micro_batches = self._split(batch, singles, self._config.forward_budget) or [[]]
        outputs = []
        for indices in micro_batches:
            with self._run(batch.take(indices), temperature, entropy) as (columns, _):
                outputs.append({name: column.to("cpu") for name, column in columns.items()})
        return in_batch_order(micro_batches, outputs)

    def step(self, batch: Batch, loss: Loss, *, lr: float, temperature: float = 1.0) -> Update:
        self._memory.begin_step()
        self._optimizer.zero_grad()
        weight = self._over_ranks(loss.weight(batch), dist.ReduceOp.SUM) or 1.0
        total, stats = 0.0, []
        for indices in self._split(batch, loss.bundles(batch), self._config.micro_batch_tokens):
            samples = batch.take(indices)
            with self._run(samples, temperature, loss.needs_entropy) as (outputs, replay):
                if indices:
                    value, part = loss(samples.with_columns(outputs))
                    stats.append(part)
                else:  # zero, but its backward pass joins the other ranks' collectives
                    value = torch.cat([column.values for column in outputs.values()]).sum()
                (value / weight).backward()
            total += value.item() / weight
            stats += [rerouted_stats(replay.rerouted())] if replay else []
        grad_norm, applied = self._optimizer.step(lr)
        return Update(self._over_ranks(total, dist.ReduceOp.SUM), grad_norm, applied, merge(stats))

    def weights(self) -> list[Shard]:
        self._memory.require(Memory.PARAMETERS)
        if self._adapter:
            trained = (n for n, s in self._slots.items() if n in self._factors or s.gradient is not None)
            return self._shards({name: self._slots[name].weights for name in trained})
        # Under FSDP only the masters exist between passes.
        current = {
            name: s.weights.to(self._dtype) if self._sharded else s.weights for name, s in self._slots.items()
        }
        return self._shards({**current, **self._buffers})

    def gradients(self) -> list[Shard]:
        self._memory.require_gradients()
        return self._shards(self._optimizer.gradients)

    def at_start(self) -> AbstractContextManager[None]:
        assert self._adapter is not None, "only an adapter can be taken back"
        layers = (module for module in self._network.modules() if isinstance(module, Factors))
        self._memory.require(Memory.PARAMETERS)
        return self._adapter.at_start(
            self._shards({n: self._slots[n].weights for n in self._factors}), layers
        )

    def base_model(self) -> PreTrainedModel:
        """Under LoRA on one worker: the model without its adapter, on this trainer's own tensors."""
        return _sharing_tensors(self._base)

    def layers(self) -> dict[int, nn.Module]:
        if not self._layers:
            raise InputError(f"probe: {type(self._network.model).__name__} does not name its layers")
        return dict(enumerate(self._layers))

    def offload(self, parts: Collection[Memory]) -> None:
        self._memory.offload(parts)

    def onload(self, parts: Collection[Memory]) -> None:
        self._memory.onload(parts)

    def save(self, folder: Path) -> None:
        write_shards(folder, self._saved())

    def begin_save(self, folder: Path) -> PendingSave:
        return begin_shards(folder, self._saved())

    def load(self, folder: Path) -> None:
        self.load_tensors(ShardFiles(folder))

    def load_tensors(self, stored: StoredTensors) -> None:
        stored, state = migrated(stored, self._media), self._state()
        for piece in state:
            stored.read_into(piece)
        check_all_read(stored, state)
        self._optimizer.steps = read_steps(stored)
        self._optimizer.publish()

    @property
    def _optimizer(self) -> TransformersOptimizer:
        if self._adam is None:
            raise RunError("this model is frozen: it has no gradients and no optimiser")
        return self._adam

    def _saved(self) -> list[Shard]:
        steps = torch.tensor(self._optimizer.steps, dtype=torch.float32)
        return [Shard(Region.whole("step", (), steps.dtype), steps), *self._state()]

    def _state(self) -> list[Shard]:
        """The master weights and moments."""
        self._memory.require(Memory.PARAMETERS, Memory.OPTIMIZER)
        state = []
        for kind in ("master", *MOMENTS):
            state += self._shards(
                {name: own[kind] for name, own in self._optimizer.states.items()}, f"{kind}/"
            )
        return state

    def _shards(self, tensors: Mapping[str, Tensor], prefix: str = "") -> list[Shard]:
        shards = []
        for name, tensor in tensors.items():
            first_row = self._slots[name].first_row if name in self._slots else 0
            if name in self._factors:
                shards += self._factors[name].shards(tensor, first_row)
            else:
                shards += self._coordinates.shards(name, tensor, first_row)
        return [piece.renamed(prefix + piece.region.name) for piece in shards] if prefix else shards

    def _split(self, batch: Batch, bundles: Sequence[Sequence[int]], budget: int) -> list[list[int]]:
        """Split into micro-batches, padded with empty ones to the count of the busiest rank."""
        tight = partial(tight_micro_batches, head=self._network.head)
        split = tight if self._network.shares_prefix else padded_micro_batches
        micro_batches = split(batch, bundles, budget) if bundles else []
        count = int(self._over_ranks(len(micro_batches), dist.ReduceOp.MAX))
        return micro_batches + [[] for _ in range(count - len(micro_batches))]

    @contextmanager
    def _run(
        self, samples: Batch, temperature: float, entropy: bool
    ) -> Iterator[tuple[dict[str, Ragged], Replay | None]]:
        """A forward pass. Its backward pass belongs inside, where a recomputed layer has the same routes."""
        network = self._network
        packed = pack(
            samples,
            network.head,
            share_prefix=network.shares_prefix,
            two_way_media=network.embedder.entry.two_way,
        )
        moved = packed.to(self._device.torch)
        replay = None if packed.routes is None else Replay(packed, network.places(packed), self._device.torch)
        with replaying(network.model, replay):
            with tapped(samples, packed, partial(network.places, packed)):
                outputs = network(moved, temperature, entropy)
            yield {name: moved.by_sample(values) for name, values in outputs.items()}, replay

    def _over_ranks(self, value: float, operation: dist.ReduceOp.RedOpType) -> float:
        reduced = torch.tensor(value, dtype=torch.float64)
        if self._sharded:
            dist.all_reduce(reduced, operation)
        return reduced.item()


def _sharing_tensors(model: PreTrainedModel) -> PreTrainedModel:
    """A copy of the modules, whose parameters and buffers are the original's."""
    return deepcopy(model, {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())})

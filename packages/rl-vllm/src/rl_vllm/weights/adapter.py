"""Running a LoRA adapter in a vLLM model, whose base weights are read once from the model's files.

Every request uses the one adapter, so a layer needs only two more plain products. vLLM's own LoRA layers
would choose an adapter for each token, limit rank and dtype, and load only from a folder.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from vllm.model_executor.layers.linear import LinearBase

from rl_core.device import Device
from rl_core.errors import InputError, RunError
from rl_core.lora import Adapter
from rl_core.model import ModelSpec
from rl_core.offload import EngineWeights
from rl_core.records import Region, Shard
from rl_core.weights.checkpoint_weights import CheckpointWeights
from rl_core.weights.geometry import batches
from rl_core.weights.transfer import BUCKET_BYTES
from rl_vllm.same_model import merged_targets
from rl_vllm.weights.receiver import Receiver
from rl_vllm.weights.tracing import Write


class AdapterReceiver:
    """Takes only factors. Those that a layer cannot use are merged with the base as it is in the files."""

    def __init__(self, weights: Receiver, spec: ModelSpec, adapter: Adapter, device: Device) -> None:
        self._weights, self._adapter, self._device = weights, adapter, device
        self._base, self._merged = CheckpointWeights(spec), set(merged_targets(spec))
        self._scaled: list[tuple[Tensor, float]] = []
        self._rewritten: list[Region] = []
        factors: list[Shard] = []
        unmerged = adapter.targets.keys() - self._merged
        for module, writes in weights.by_module().items():
            names = {write.region.name for write in writes}
            if names & self._merged:  # a module is repacked whole, so all of it is written again
                self._rewritten += [write.region for write in writes]
            if own := [w for w in writes if w.region.name in unmerged]:
                factors += self._attach(module, own, spec.dtype)
        self._factors = EngineWeights(factors, (), device)
        merging = (adapter.targets[r.name] for r in self._rewritten if r.name in self._merged)
        shapes = {name: shape for target in merging for name, shape in target.shapes.items()}
        self._to_merge = [Region.whole(name, shape, spec.dtype) for name, shape in shapes.items()]
        self.has_base = False

    @property
    def regions(self) -> list[Region]:
        return [*self._factors.regions, *self._to_merge]

    @torch.no_grad()
    def load(self, buckets: Iterable[Sequence[Shard]]) -> None:
        missing, whole = set(self._to_merge), {}
        for bucket in self._factors.taking_own(buckets):
            for shard in bucket:
                if shard.region not in missing:
                    raise RunError(f"vLLM did not ask for {shard.region}, or has it already")
                missing.remove(shard.region)
                whole[shard.region.name] = shard.tensor.to("cpu", copy=True)
        if missing:
            raise RunError(f"vLLM got no weights for {', '.join(sorted(r.name for r in missing)[:8])}")
        for b, scale in self._scaled:
            b.mul_(scale)
        if regions := list(dict.fromkeys(self._rewritten)) if self.has_base else self._weights.regions:
            self._weights.load(self._from_files(regions, whole), regions)
        self.has_base = True

    def _from_files(self, regions: Sequence[Region], factors: Mapping[str, Tensor]) -> Iterator[list[Shard]]:
        def read(region: Region) -> Shard:
            base = self._base.read(region, self._device.torch)
            return (
                Shard(region, self._adapter.merged(base, factors).to(region.dtype))
                if region.name in self._merged
                else base
            )

        for indices in batches((region.nbytes for region in regions), BUCKET_BYTES):
            yield [read(regions[index]) for index in indices]

    def _attach(self, module: Any, writes: Sequence[Write], dtype: torch.dtype) -> Iterator[Shard]:
        """Give a layer all its A stacked, and a B with a block for each. Yields the views to fill."""
        if not issubclass(type(module), LinearBase) or not all(
            _is_rows_of(module.weight, write) for write in writes
        ):
            raise InputError(
                f"rollout: vLLM does not run {writes[0].region.name} as a plain linear layer, so it takes no"
                " adapter. Use rollout.backend: transformers for this model"
            )
        by_matrix: dict[str, list[Write]] = defaultdict(list)
        for write in writes:
            by_matrix[write.region.name].append(write)
        (rows, columns), first = module.weight.shape, 0
        width = sum(self._adapter.targets[name].rank for name in by_matrix)
        for name, shape in (("lora_a", (width, columns)), ("lora_b", (rows, width))):
            module.register_buffer(
                name, torch.zeros(shape, dtype=dtype, device=self._device.torch), persistent=False
            )
        # In place, since some platforms' layers hold a second reference to their method.
        method: type = type(module.quant_method)
        module.quant_method.__class__ = _with_adapter(method)
        for name, own in by_matrix.items():
            target = self._adapter.targets[name]
            shapes, inner = target.shapes, slice(first, first := first + target.rank)
            a = Region(
                target.a, shapes[target.a], (0, own[0].region.offset[1]), (target.rank, columns), dtype
            )
            yield Shard(a, module.lora_a[inner])
            for write in own:
                count, row = write.region.size[0], write.target.start // columns
                b = Region(
                    target.b, shapes[target.b], (write.region.offset[0], 0), (count, target.rank), dtype
                )
                yield Shard(b, module.lora_b[row : row + count, inner])
            self._scaled.append((module.lora_b[:, inner], target.scale))


def _is_rows_of(weight: Tensor, write: Write) -> bool:
    target = write.target
    return (
        target.size == write.region.size
        and target.size[1] == weight.shape[1]
        and target.strides == weight.stride()
    )


@cache
def _with_adapter(method: Any) -> type:
    class WithAdapter(method):  # type: ignore[misc]
        """It runs before a row-parallel layer's sum, which then covers the update too."""

        def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
            output: Tensor = super().apply(layer, x, bias) + linear(linear(x, layer.lora_a), layer.lora_b)
            return output

    return WithAdapter

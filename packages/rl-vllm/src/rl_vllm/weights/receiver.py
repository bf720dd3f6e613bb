"""Write the trainer's shards straight into a vLLM model's parameters.

vLLM's own reloading takes whole tensors, keeps references to them, and only warns of a missing layer.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

from rl_core.errors import InputError, RunError
from rl_core.media import Naming
from rl_core.model import ModelSpec
from rl_core.records import Region, Shard
from rl_core.weights.coordinates import Coordinates
from rl_vllm.fp8 import FP8, SCALE, quantize_rows
from rl_vllm.weights.tracing import Trace, Write, trace_loading


def empty_model(spec: ModelSpec) -> transformers.PreTrainedModel:
    """transformers' language model, on the meta device: no weight file is opened."""
    config = spec.text_config()
    named = getattr(transformers, (config.architectures or [""])[0], None)
    model: transformers.PreTrainedModel
    with torch.device("meta"):
        if named is None or spec.trust_remote_code:
            model = transformers.AutoModelForCausalLM.from_config(
                config, trust_remote_code=spec.trust_remote_code
            )
        else:
            model = named(config)
    return model


def checkpoint_shapes(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    """The language model's tensors as the checkpoint lays them out, under the bare model's prefixes."""
    model, naming = empty_model(spec), spec.media.naming
    coordinates = Coordinates(model, Naming(media=naming.media, experts=naming.experts))
    state = model.state_dict()
    shards = (shard for name in coordinates.names for shard in coordinates.shards(name, state[name]))
    return {shard.region.name: shard.region.shape for shard in shards}


_Destination = tuple["_ModuleWeights", str, Write]  # with the name of the module's tensor


class Receiver:
    """Loads shards into a vLLM model. Build it before vLLM repacks the parameters for its kernels."""

    def __init__(
        self,
        model: nn.Module,
        shapes: Mapping[str, Sequence[int]],
        dtype: torch.dtype,
        naming: Naming | None = None,
    ) -> None:
        naming = naming or Naming()
        traces = trace_loading(model, shapes, dtype, naming)
        _check_coverage(model, traces)
        self._dtype = dtype
        by_module: dict[str, dict[str, Trace]] = defaultdict(dict)
        for name, trace in traces.items():
            path, _, leaf = name.rpartition(".")
            by_module[path][leaf] = trace
        self._layers = [_ModuleWeights(model.get_submodule(at), own, dtype) for at, own in by_module.items()]
        written = {layer.module for layer in self._layers}
        self._deriving = [  # walking the model at each sync would take longer than refreshing these
            module
            for module in model.modules()
            if isinstance(module, AttentionLayerBase) or (module not in written and hasattr(module, "weight"))
        ]
        kernels: list[Any] = [getattr(module, "impl", None) for module in model.modules()]
        self._sinks = [(own, own.sinks) for own in kernels if getattr(own, "sinks", None) is not None]
        # Layer by layer, so that few are open at once.
        self._writes: dict[Region, list[_Destination]] = defaultdict(list)
        for layer in self._layers:
            for leaf, trace in layer.traces.items():
                for write in trace.writes:
                    sent = dtype if write.region.dtype == FP8 else write.region.dtype
                    region = replace(write.region, name=naming.stored(write.region.name), dtype=sent)
                    self._writes[region].append((layer, leaf, write))

    @property
    def regions(self) -> list[Region]:
        return list(self._writes)

    def by_module(self) -> dict[nn.Module, list[Write]]:
        """What each module takes, with the regions under their stored names."""
        found = defaultdict(list)
        for region, writes in self._writes.items():
            for layer, _, write in writes:
                found[layer.module].append(write._replace(region=region))
        return found

    @torch.no_grad()
    def load(self, buckets: Iterable[Sequence[Shard]], regions: Iterable[Region] | None = None) -> None:
        """Load all regions, or the given ones, which must be all those of some modules."""
        missing = self._writes.copy() if regions is None else {r: self._writes[r] for r in regions}
        try:
            for bucket in buckets:
                self._take(bucket, missing)
                del bucket  # free it before the next bucket is built
        finally:
            for layer in self._layers:
                layer.restore()
        if missing:
            raise RunError(f"vLLM got no weights for {', '.join(sorted({r.name for r in missing})[:8])}")
        self._refresh_derived()

    def _take(self, bucket: Sequence[Shard], missing: dict[Region, list[_Destination]]) -> None:
        """Load one bucket. Copies run back to back, since each evicts the interpreter from the CPU cache."""
        copies, layers = [], {}
        for shard in bucket:
            if (destinations := missing.pop(shard.region, None)) is None:
                raise RunError(f"vLLM did not ask for {shard.region}, or has it already")
            if shard.tensor.shape != shard.region.size:
                raise RunError(f"{shard.region} came with a tensor of shape {tuple(shard.tensor.shape)}")
            for layer, leaf, write in destinations:
                copies.append((layer.target(leaf, write), write.arrange, shard.tensor))
                layers[layer.module] = layer
        for target, arrange, values in copies:
            target.copy_(arrange(values))
        for layer in layers.values():
            layer.close_if_written()

    def _refresh_derived(self) -> None:
        """Rebuild derived weights: a tied head's packed copy of the embedding, and attention's own."""
        for kernel, sinks in self._sinks:
            if kernel.sinks is not sinks:  # FlashInfer's float32 copy, which 0.23 makes only once
                kernel.sinks.copy_(sinks)
        for module in self._deriving:
            if not isinstance(module, AttentionLayerBase):
                _prepare_for_kernels(module)
            elif refresh := getattr(module, "process_weights_after_loading", None):
                refresh(self._dtype)


class _ModuleWeights:
    """One module's weights, which vLLM may keep transposed or shuffled for its kernels.

    While it is *open*, the module's tensors have the loader's layout, in the kernels' memory where that fits.
    Once all are written, vLLM repacks them, and the result is copied to where captured graphs expect it.
    An FP8 tensor is loaded in the model's `dtype`, and quantised before it is repacked.
    """

    def __init__(self, module: nn.Module, traces: Mapping[str, Trace], dtype: torch.dtype) -> None:
        self.module, self.traces = module, traces
        self._forms = {leaf: torch.empty_like(getattr(module, leaf), device="meta") for leaf in traces}
        self._quantized = [leaf for leaf, form in self._forms.items() if form.dtype == FP8]
        self._forms |= {leaf: self._forms[leaf].to(dtype) for leaf in self._quantized}
        self._layouts = {leaf: _layout(form) for leaf, form in self._forms.items()}
        self._padded = {
            leaf
            for leaf, trace in traces.items()
            if sum(math.prod(write.target.size) for write in trace.writes) < self._forms[leaf].numel()
        }
        self._kernel: dict[str, tuple[Tensor, Tensor]] = {}  # the module's tensor object, and its memory
        self._loading: dict[str, Tensor] = {}
        self._writes_left = 0

    def target(self, leaf: str, write: Write) -> Tensor:
        """The view that receives this write's values."""
        if not self._loading:
            self._open()
        self._writes_left -= 1
        return write.target.within(self._loading[leaf])

    def close_if_written(self) -> None:
        if self._writes_left:
            return
        for leaf in self._quantized:
            weight, scales = getattr(self.module, leaf), getattr(self.module, leaf + SCALE)
            self._kernel[leaf + SCALE] = scales, scales.data
            weight.data, scales.data = quantize_rows(self._loading[leaf])
        _prepare_for_kernels(self.module)
        for leaf, (_, memory) in self._kernel.items():
            if not (prepared := getattr(self.module, leaf)).is_set_to(memory):
                memory.copy_(prepared)
        self.restore()

    def restore(self) -> None:
        for leaf, (kernel, memory) in self._kernel.items():
            kernel.data = memory
            if getattr(self.module, leaf) is not kernel:
                setattr(self.module, leaf, kernel)
        self._kernel, self._loading, self._writes_left = {}, {}, 0

    def _open(self) -> None:
        for leaf, trace in self.traces.items():
            kernel = getattr(self.module, leaf)
            tensor = kernel.data
            self._kernel[leaf] = kernel, tensor
            if _layout(tensor) != self._layouts[leaf]:
                kernel.data = tensor = torch.empty_like(self._forms[leaf], device=kernel.device)
            if leaf in self._padded:
                tensor.zero_()  # sleep leaves padding undefined
            for view, value in trace.fills:
                view.within(tensor).fill_(value)
            self._loading[leaf] = tensor
            self._writes_left += len(trace.writes)


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype


def _prepare_for_kernels(module: nn.Module) -> None:
    if (method := getattr(module, "quant_method", None)) is not None:
        method.process_weights_after_loading(module)


def _check_coverage(model: nn.Module, traces: Mapping[str, Trace]) -> None:
    """Check that each row of each parameter comes from the checkpoint, or is padding that the loader sets.

    It checks rows because vLLM fuses projections and stacks experts by rows.
    """
    scales = {name + SCALE for name, parameter in model.named_parameters() if parameter.dtype == FP8}
    for name, parameter in model.named_parameters():
        if not parameter.numel() or name in scales:
            continue
        trace, rows = traces.get(name, Trace()), len(parameter) if parameter.ndim else 1
        row, covered = parameter.numel() // rows, torch.zeros(rows, dtype=torch.bool, device="cpu")
        for view in [write.target for write in trace.writes] + [view for view, _ in trace.fills]:
            if math.prod(view.size):
                reach = sum((size - 1) * stride for size, stride in zip(view.size, view.strides, strict=True))
                covered[view.start // row : (view.start + reach) // row + 1] = True
        if not covered.all():
            raise InputError(
                f"model.path: the checkpoint has nothing for {int((~covered).sum())} of the {rows} rows of "
                f"vLLM's {name}"
            )

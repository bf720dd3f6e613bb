"""One rank's vLLM engine: start-up beside a trainer, sleep and wake-up, and shutdown."""

import dataclasses
import gc
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from vllm import EngineArgs, LLMEngine
from vllm.config import get_current_vllm_config
from vllm.distributed import parallel_state
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.v1.engine import FinishReason
from vllm.v1.executor.uniproc_executor import ExecutorWithExternalLauncher
from vllm.v1.kv_cache_interface import FullAttentionSpec, MambaSpec, SlidingWindowSpec

from rl_core.attachments import AttachmentEmbedder
from rl_core.device import Device
from rl_core.errors import InputError, RunError
from rl_core.lora import adapter_of
from rl_core.model import ModelSpec
from rl_core.records import Region, Shard
from rl_vllm import ascend, memory, patches
from rl_vllm.arguments import LOAD_FORMAT, engine_arguments, keeps_whole_samples
from rl_vllm.attachments import PromptBuilder, add_layer_features
from rl_vllm.config import VllmRolloutConfig
from rl_vllm.drafts import Drafter
from rl_vllm.experts.maps import ExpertMap
from rl_vllm.fp8 import FP8
from rl_vllm.process import engine_call, same_global_state, variables
from rl_vllm.same_model import check_all_used, check_rotation
from rl_vllm.sampling import adapt_sampler
from rl_vllm.versions import capture_padded_shares, gather_lone_tokens, register_qwen3_5
from rl_vllm.weights.adapter import AdapterReceiver
from rl_vllm.weights.receiver import Receiver, checkpoint_shapes, empty_model

_WEIGHTS, _CACHE = "weights", "kv_cache"  # vLLM's sleep-mode memory tags


class Engine:
    """A vLLM engine in this process. Construction is collective over all ranks, and leaves it asleep."""

    llm: LLMEngine
    weights: Receiver | AdapterReceiver

    def __init__(
        self, config: VllmRolloutConfig, spec: ModelSpec, device: Device, max_prompt_tokens: int | None
    ) -> None:
        self._device, self._on_npu = device, device.kind == "npu"
        self._sleep_level = 2  # it drops the weights, where level 1 keeps a stale copy on the host
        if self._on_npu:
            ascend.require_platform()
            ascend.ignore_stored_quantisation()
            self._sleep_level = ascend.sleep_level(spec.text_config().get_text_config())
        memory.require_free_pool()
        self._asleep: list[str] = []
        self._owns_world = not dist.is_initialized()
        self._embedder = AttachmentEmbedder(spec, device)  # first, since vLLM sizes its cache by what is free
        arguments = engine_arguments(config, spec, device.kind, max_prompt_tokens)
        self._trace_while_loading(config, spec)
        try:
            with _in_world(config, device), same_global_state(device.torch), engine_call(device.kind):
                seconds = math.ceil(device.world_timeout().total_seconds())
                for name in ("distributed_timeout_seconds", "cpu_distributed_timeout_seconds"):
                    arguments.setdefault(name, seconds)
                _prepare_family(spec, device)
                if config.quantization:
                    import rl_vllm.fp8_layers  # noqa: F401  # it registers its method
                if arguments["enable_return_routed_experts"] and not self._on_npu:  # which has its own way
                    capture_padded_shares()
                with patches.keeping_transformers_configs():
                    self.llm = LLMEngine(_engine_config(arguments, device), _Executor, log_stats=False)
        except BaseException as error:
            self._leave_groups()
            if config.routing_replay is True and str(error).startswith("Routed-experts capture"):
                raise InputError(f"rollout.routing_replay: {error} Set it to false") from error
            raise
        self._worker: Any = self.llm.model_executor.driver_worker
        self.drafter: Drafter | None = self._worker.model_runner.drafter if config.draft_tokens else None
        if self.drafter:
            self.drafter.attach(self._worker.model_runner, spec.vocab_size)
        else:
            adapt_sampler(self._worker.model_runner, spec.vocab_size)
        if config.ascend.balance_scheduling:
            ascend.share_loads(self.llm)
        self.prompts = PromptBuilder(self._worker.model_runner, self._embedder.embed, spec.media.entry)
        _before_each_step(self._worker.model_runner, self.prompts)
        self.wanted: list[Region] = [*self.weights.regions, *self._embedder.wanted()]
        self.sleep()

    @property
    def model(self) -> nn.Module:
        model: nn.Module = self._worker.get_model()
        return model

    def abort(self) -> list[Any]:
        """Abort this rank's requests, and return vLLM's outputs for them. A step in flight is discarded."""
        with engine_call(self._device.kind):
            # vLLM's own abort returns nothing.
            states = list(self.llm.output_processor.request_states.values())
            outputs: list[Any] = [s.make_request_output([], None, FinishReason.ABORT, None) for s in states]
            self.llm.abort_request([output.request_id for output in outputs])
        return outputs

    def load(self, buckets: Iterable[Sequence[Shard]]) -> None:
        """Wake and load the weights. The KV cache stays asleep until the trainer has been offloaded."""
        self._drain()
        self._wake(_WEIGHTS)
        self.weights.load(self._embedder.taking_own(buckets))
        with engine_call(self._device.kind):
            self.llm.reset_encoder_cache()
            cleared = self.llm.reset_prefix_cache()
        if not cleared or self._worker.model_runner.encoder_cache:
            kind = "encoder" if cleared else "prefix"
            raise RunError(f"vLLM could not clear its {kind} cache, which the earlier weights filled")

    def wake_cache(self) -> None:
        self._wake(_CACHE)

    def sleep(self) -> None:
        if _WEIGHTS in self._asleep:
            return
        self._drain()
        self.wake_cache()  # vLLM ignores the call while any part is asleep
        with engine_call(self._device.kind), memory.collecting_young_objects():
            # Under LoRA a sync brings only the factors, so the base has to outlast the sleep.
            keeps = isinstance(self.weights, AdapterReceiver) and self.weights.has_base
            self.llm.sleep(level=1 if keeps else self._sleep_level)
        self._note_asleep([_WEIGHTS, _CACHE])
        self._embedder.sleep()
        self._device.release_cache()

    def close(self) -> None:
        """Shut down, or sleep for good if this vLLM cannot free its pool for another engine."""
        try:
            self.abort()
            if memory.can_free_pool():
                self._shut_down()
            else:
                self.sleep()
        finally:
            self._leave_groups()

    def _drain(self) -> None:
        """Finish the step that async scheduling leaves in flight after its requests stop or are aborted."""
        core: Any = self.llm.engine_core
        with engine_call(self._device.kind):
            while core.engine_core.batch_queue:
                self.llm.step()

    def _wake(self, part: str) -> None:
        if part in self._asleep:
            self._device.release_cache()  # vLLM maps its memory outside torch's allocator
            unchanged = ascend.same_parameters(self.model) if self._on_npu else nullcontext()
            with engine_call(self._device.kind), memory.collecting_young_objects(), unchanged:
                self.llm.wake_up([part])
            self._note_asleep([other for other in self._asleep if other != part])

    def _note_asleep(self, parts: list[str]) -> None:
        self._asleep = parts
        if self._device.kind != "cpu":
            self._device.note_unmapped(memory.pool_bytes(parts))

    def _shut_down(self) -> None:
        self._drain()
        for part in (_WEIGHTS, _CACHE):
            self._wake(part)  # freeing a block unmaps it, which fails if it is asleep
        self._embedder.sleep()
        memory.keep_allocators()
        del self.llm, self.weights, self.prompts, self.drafter
        with engine_call(self._device.kind):
            self._worker.shutdown()
        del self._worker
        if self._device.kind != "cpu":
            gc.collect()
            self._device.release_cache()

    def _leave_groups(self) -> None:
        if self._on_npu:
            ascend.leave_groups()
        parallel_state.destroy_model_parallel()
        if parallel_state._WORLD is not None:  # vLLM's own function would also destroy the trainer's world
            parallel_state._WORLD.destroy()
            parallel_state._WORLD = None
        if self._owns_world and dist.is_initialized():
            dist.destroy_process_group()

    def _trace_while_loading(self, config: VllmRolloutConfig, spec: ModelSpec) -> None:
        """Register a model loader, the only hook that sees parameters before vLLM repacks them."""
        engine, naming, adapter = self, spec.media.naming, adapter_of(spec)
        reference, shapes = empty_model(spec), checkpoint_shapes(spec)

        @register_model_loader(LOAD_FORMAT)
        class Loader(DummyModelLoader):
            def load_model(self, *args: Any, **kwargs: Any) -> Any:
                try:
                    return super().load_model(*args, **kwargs)
                # vLLM's models refuse a config this way
                except (AssertionError, NotImplementedError) as error:
                    raise InputError(f"rollout: vLLM cannot build this model: {error!r}") from error

            def load_weights(self, model: nn.Module, model_config: Any) -> None:
                if config.expert_map and engine._device.kind == "cpu":
                    from rl_vllm.cpu.experts import place_experts

                    place_experts(model, ExpertMap.read(Path(config.expert_map)))
                gather_lone_tokens(model)
                engine.weights = receiver = Receiver(model, shapes, spec.dtype, naming)
                if config.quantization and not any(p.dtype == FP8 for p in model.parameters()):
                    raise InputError("rollout.quantization: DockRL knows none of this model's layers by name")
                held, world = {r.name for r in receiver.regions}, parallel_state.get_world_group()
                adapted = [n for n, t in adapter.targets.items() if t.matrix.language] if adapter else []
                check_all_used([*map(naming.stored, shapes), *adapted], held, world.cpu_group)
                check_rotation(model, reference, model_config.max_model_len)
                super().load_weights(model, model_config)
                if layers := spec.media.entry.layers:
                    tokens = get_current_vllm_config().scheduler_config.max_num_batched_tokens
                    like = torch.empty(0, dtype=spec.dtype, device=engine._device.torch)
                    add_layer_features(model, layers, tokens, model_config.get_hidden_size(), like)
                if adapter:
                    engine.weights = AdapterReceiver(receiver, spec, adapter, engine._device)


def _prepare_family(spec: ModelSpec, device: Device) -> None:
    """Apply the patches that import a model's module, which only that family should wait for."""
    model_type = spec.text_config().model_type
    if model_type == "gpt_oss":
        patches.allow_any_world_for_gpt_oss()
    if model_type.startswith("qwen3_5"):
        register_qwen3_5()
    if device.kind == "cpu" and spec.media.entry.two_way:
        from rl_vllm.cpu.platform import has_own_kernels

        if has_own_kernels():
            raise InputError(
                "rollout: this model lets an image's tokens attend to one another, which vLLM's build for "
                "CPUs cannot. Install its official wheel, or use rollout.backend: transformers"
            )


def _before_each_step(runner: Any, prompts: PromptBuilder) -> None:
    """Hook in where the runner has put the step's requests in order, and has computed nothing yet."""
    update = runner._update_states
    groups = enumerate(runner.kv_cache_config.kv_cache_groups)
    recurrent = {n: group.layer_names for n, group in groups if isinstance(group.kv_cache_spec, MambaSpec)}

    def update_and_prepare(scheduled: Any) -> Any:
        result = update(scheduled)
        prompts.prepare_step(scheduled)
        for own_id, count in scheduled.num_scheduled_tokens.items() if recurrent else ():
            if count == 1 and not (request := runner.requests[own_id]).num_computed_tokens:
                _clear_states(runner, recurrent, request.block_ids)
        return result

    runner._update_states = update_and_prepare


def _clear_states(runner: Any, groups: dict[int, list[str]], blocks: Sequence[Sequence[int]]) -> None:
    """vLLM takes a sample's lone first token for a decoding step, and continues whatever its block held."""
    for group, names in groups.items():
        for name in names:
            for states in runner.compilation_config.static_forward_context[name].kv_cache:
                states[blocks[group][0]].zero_()


@contextmanager
def _in_world(config: VllmRolloutConfig, device: Device) -> Iterator[None]:
    """The environment for starting vLLM in the existing world, so that it needs no rendezvous address."""
    rank = dist.get_rank() if dist.is_initialized() else 0
    values = {"RANK": str(rank % config.replica_workers), "LOCAL_RANK": str(device.index)}
    values |= memory.allocator_variables() if device.kind == "cuda" else {}
    # vLLM silences stdout by file descriptor, which a notebook's or a captured stdout lacks.
    with variables(**values), device.in_world(), redirect_stdout(sys.__stdout__):
        yield


def _engine_config(arguments: dict[str, Any], device: Device) -> Any:
    try:
        config = EngineArgs(**arguments).create_engine_config()
    except (ValueError, NotImplementedError) as error:
        raise InputError(f"rollout: vLLM refuses this model or these settings: {error}") from error
    if device.kind == "cpu" and arguments.get("async_scheduling"):
        # vLLM turns it off on a CPU, where it gains nothing. Allow it, to test the accelerator's code path.
        config.scheduler_config.async_scheduling = True
    return config


class _Executor(ExecutorWithExternalLauncher):
    def get_kv_cache_specs(self) -> list[Any]:
        """Where only some layers have a window, pipeline stages keep whole samples in all of them.

        vLLM does that too, but each rank sees only its own stage, which may have layers of one kind.
        """
        (layers,) = super().get_kv_cache_specs()
        if keeps_whole_samples(self.model_config.hf_text_config, self.parallel_config.pipeline_parallel_size):
            fields = [field.name for field in dataclasses.fields(FullAttentionSpec)]
            for name, layer in layers.items():
                if isinstance(layer, SlidingWindowSpec):
                    layers[name] = FullAttentionSpec(
                        **{f: getattr(layer, f) for f in fields if hasattr(layer, f)}
                    )
        return [layers]

    def determine_available_memory(self) -> list[int]:
        """The KV cache's bytes: the same number of blocks on all ranks, capped at what the batch can use.

        Each rank has its own scheduler. vLLM gives all ranks the same bytes, so pipeline stages of different
        depth would get different numbers of blocks, and hang as soon as only some had to preempt a sample.
        """
        (free,) = super().determine_available_memory()
        (layers,) = self.get_kv_cache_specs()
        block = sum(layer.page_size_bytes for layer in layers.values())
        sequence = sum(layer.max_memory_usage_bytes(self.vllm_config) for layer in layers.values())
        blocks = torch.tensor(min(free, (self.scheduler_config.max_num_seqs + 1) * sequence) // block)
        dist.all_reduce(blocks, dist.ReduceOp.MIN, parallel_state.get_world_group().cpu_group)
        if (size := int(blocks) * block) < sequence + block:  # vLLM keeps one block empty
            raise InputError(
                f"rollout.memory_fraction leaves {size:,} bytes for the key-value cache, but the longest "
                f"sample needs {sequence + block:,}: raise it, or lower rollout.max_new_tokens"
            )
        return [size]

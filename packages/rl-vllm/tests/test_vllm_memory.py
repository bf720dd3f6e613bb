"""An engine's memory and its end, as far as a CPU can show what an accelerator would do."""

import gc
import importlib
import os
import sys
import weakref
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from rl_core import InputError
from rl_core.device import Device
from rl_core.records import Sampling
from rl_core.testing import Oracle, tiny_model
from rl_core.testing.rollout_contract import load_weights, some_requests
from rl_vllm import VllmRolloutConfig, memory
from rl_vllm.process import same_stream


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def pool(monkeypatch):
    """vLLM's own record of a GPU's pool, with a block of weights and one of cache."""
    monkeypatch.setitem(sys.modules, "vllm.cumem_allocator", None)  # its C part needs CUDA's driver
    kind = importlib.import_module("vllm.device_allocator.cumem").CuMemAllocator
    monkeypatch.setattr(kind, "instance", made := kind())
    for address, (made.current_tag, size) in enumerate([("weights", 300), ("kv_cache", 500)]):
        made.python_malloc_callback((0, size, address, 0))
    return made


def test_a_shutdown_leaves_nothing_that_holds_the_weights_or_the_cache(spec, build, monkeypatch):
    """A GPU's pool is free for a second engine only then."""
    from vllm.v1.worker.gpu_worker import Worker

    from rl_vllm.cpu.worker import SleepingWorker

    monkeypatch.setattr(SleepingWorker, "shutdown", Worker.shutdown)
    engine = build(spec, engine_args={"async_scheduling": True})
    load_weights(engine, Oracle(spec).weights())
    engine.add(some_requests(Sampling()))
    engine.step()
    model = engine._engine.model
    tensors = [*model.parameters(), *model.buffers(), model.model.layers[0].self_attn.attn.kv_cache]
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in tensors]
    del model, tensors
    engine.close()
    gc.collect()
    assert not [storage for storage in storages if storage() is not None]


def test_a_second_engine_is_refused_while_the_pool_is_held(spec, build, pool, monkeypatch):
    with pytest.raises(InputError, match="earlier vLLM engine still holds"):
        build(spec)
    monkeypatch.delattr(type(pool), "release_pools", raising=False)  # as in 0.23, where no shutdown frees it
    with pytest.raises(InputError, match="Start a new process"):
        VllmRolloutConfig().check_device(Device("cuda"))


def test_sleeping_memory_is_counted_by_its_part(pool):
    assert [memory.pool_bytes(parts) for parts in ([], ["kv_cache"], ["weights", "kv_cache"])] == [
        0,
        500,
        800,
    ]


def test_the_peak_leaves_out_what_sleeps(monkeypatch):
    """torch counts 80 bytes of engine throughout. The trainer has 10, then 70 while the engine sleeps."""
    counts = [80 + 10]
    counter = SimpleNamespace(
        max_memory_allocated=lambda index: max(counts),
        reset_peak_memory_stats=lambda index: counts.__delitem__(slice(-1)),
    )
    monkeypatch.setattr("torch.get_device_module", lambda kind: counter)
    for name in ("_unmapped", "_earlier_peak"):
        monkeypatch.setattr(f"rl_core.device.{name}", 0)
    device = Device("cuda")
    device.note_unmapped(80)
    counts += [80 + 70, 80 + 10]
    device.note_unmapped(0)
    assert device.peak_bytes() == 90
    device.note_unmapped(80)
    counts.append(80 + 95)
    assert device.peak_bytes() == 95


def test_sleeping_and_waking_run_no_full_collection(spec, build, monkeypatch):
    from rl_vllm.cpu.worker import SleepingWorker

    def collecting(method):  # as an accelerator's allocator does
        return lambda *args, **kwargs: (gc.collect(), method(*args, **kwargs))

    engine, weights, collect, generations = build(spec), Oracle(spec).weights(), gc.collect, []
    with monkeypatch.context() as patch:
        for name in ("sleep", "wake_up"):
            patch.setattr(SleepingWorker, name, collecting(getattr(SleepingWorker, name)))
        patch.setattr(gc, "collect", lambda generation=2: generations.append(generation))
        load_weights(engine, weights)
        engine.sleep()
    assert generations == [1, 1, 1] and gc.collect is collect and not gc.get_freeze_count()


@pytest.mark.parametrize(
    ("variables", "seen"),
    [
        ({}, None),
        ({"PYTORCH_ALLOC_CONF": "expandable_segments: True"}, "expandable_segments:True"),
        (
            {"PYTORCH_ALLOC_CONF": "expandable_segments:True", "PYTORCH_CUDA_ALLOC_CONF": "backend:native"},
            "backend:native",
        ),
    ],
)
def test_vllm_sees_the_allocator_settings_that_torch_took(monkeypatch, variables, seen):
    from rl_vllm.engine import _in_world

    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(Device, "in_world", lambda _: monkeypatch.context())  # it would need NCCL
    with _in_world(VllmRolloutConfig(), Device("cuda")):
        assert os.environ.get("PYTORCH_CUDA_ALLOC_CONF") == seen
    assert os.environ.get("PYTORCH_CUDA_ALLOC_CONF") == variables.get("PYTORCH_CUDA_ALLOC_CONF")


def test_the_trainers_stream_comes_back_and_waits_for_vllms():
    ours, theirs = Mock(), Mock()
    chosen = [ours]
    streams = SimpleNamespace(current_stream=lambda: chosen[-1], set_stream=chosen.append)
    with same_stream(streams):
        streams.set_stream(theirs)
    assert streams.current_stream() is ours
    ours.wait_stream.assert_called_once_with(theirs)

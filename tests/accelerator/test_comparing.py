"""`eval --against` on this machine's device."""

import gc
import weakref

import pytest

import rl_launch
from rl_launch.testing import TinyProject
from rl_launch.workers.worker import Worker

pytestmark = pytest.mark.accelerator


def test_the_paired_loss_is_the_run_s_and_one_side_is_in_memory_at_a_time(
    tmp_path, device, dtype, monkeypatch
):
    settings = f"cluster.device={device.kind}", f"model.dtype={dtype}", f"data.eval={tmp_path / 'test.jsonl'}"
    run = TinyProject(tmp_path).on_dataset("sft").train(tmp_path / "run", *settings)
    build, workers, alive = Worker.__init__, [], []

    def watched(self, *arguments):
        alive.append(sum(worker() is not None for worker in workers))
        build(self, *arguments)
        workers.append(weakref.ref(self))

    monkeypatch.setattr(Worker, "__init__", watched)
    gc.disable()  # so that no collection comes by chance
    try:
        found = rl_launch.evaluate(run.folder, against="base").difference
    finally:
        gc.enable()

    before, after = run.series("eval/loss")
    assert (found["against"], found["mean"]) == pytest.approx((before, after), rel=1e-3)
    assert (found["better"], alive) == (5, [0, 0])

"""Same run: with `cluster.deterministic`, two sets of new processes sample and train the same bits."""

import hashlib

import torch

from rl_core.device import Device
from rl_core.testing.oracle import copied
from rl_launch.doctor.bench import Bench
from rl_launch.doctor.policy import sampling_rounds, update
from rl_launch.doctor.records import Outcome


def same_bits(bench: Bench) -> Outcome:
    """With `cluster.deterministic`, two runs in new processes must sample and train bit for bit alike."""
    first, second = (bench.on_workers(_sample_and_train) for _ in range(2))
    for what in first[0]:
        if [rank[what] for rank in first] != [rank[what] for rank in second]:
            return Outcome("failed", f"two runs differ in {what}")
    return Outcome("passed", "two runs gave the same samples, log-probs and weights, bit for bit")


def _sample_and_train(bench: Bench, device: Device) -> dict[str, object]:
    """Return the results to compare, in the order produced, so that the first difference shows the cause."""
    torch.manual_seed(0)  # as a run seeds its workers
    results: dict[str, object] = {}
    for version, trainer, completions in sampling_rounds(bench, device):
        results[f"the samples after {version} update(s)"] = completions
        update(trainer, version)
        digest = hashlib.sha256()
        for shard in copied(trainer.weights()):
            digest.update(shard.tensor.float().numpy().tobytes())
        results[f"the weights after {version + 1} update(s)"] = digest.digest()
    return results

"""Plan the resharding of DeepSeek-V3 on 384 ranks, from shapes alone.

    python benchmarks/resharding_plan.py

For each pair of layouts it prints the bfloat16 bytes that a rank receives, beside what it would if the
whole model were gathered on it, and the CPU time that the slowest of a few ranks takes to make its plan.
tests/test_resharding.py checks that `held` and `wanted` are what real Megatron and vLLM ranks report.
"""

import argparse
import re
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from transformers import AutoConfig

from rl_core.model import ModelSpec
from rl_core.records import Region
from rl_core.weights.collectives import decode_regions, encode_regions
from rl_core.weights.geometry import overlap
from rl_core.weights.plan import plan_transfer
from rl_core.weights.transfer import BUCKET_BYTES
from rl_megatron import MegatronTrainerConfig
from rl_megatron.layout import stage_layers
from rl_megatron.models import describe
from rl_vllm import VllmRolloutConfig
from rl_vllm.weights.receiver import checkpoint_shapes

RANKS = 384
# The trainer's tensor, pipeline and expert parallelism, and the rollout's tensor and expert parallelism.
LAYOUTS = [((4, 6, 16), (2, 64)), ((2, 12, 32), (4, 128))]

_BY_ROWS = ("embed_tokens", "lm_head", "q_b_proj", "kv_b_proj", "gate_proj", "up_proj")
_BY_COLUMNS = ("o_proj", "down_proj")
_PLACE = re.compile(r"model\.layers\.(\d+)\.(?:mlp\.experts\.(\d+))?")


class Model:
    """The stored tensors of a DeepSeek model. Both sides split them along the same axes."""

    def __init__(self, spec: ModelSpec) -> None:
        config, self._architecture = spec.hf_config(), describe(spec)
        self._layers, self._experts = config.num_hidden_layers, config.n_routed_experts
        self._tensors: dict[tuple[int, int | None], list[Region]] = {}  # by layer and expert
        for name, shape in checkpoint_shapes(spec).items():
            layer, expert = (0 if "embed_tokens" in name else self._layers - 1), None
            if place := _PLACE.match(name):
                layer, expert = int(place[1]), int(place[2]) if place[2] else None
            self._tensors.setdefault((layer, expert), []).append(Region.whole(name, shape, spec.dtype))
        self.nbytes = sum(region.nbytes for regions in self._tensors.values() for region in regions)

    def held(self, trainer: MegatronTrainerConfig, rank: int, ranks: int) -> list[Region]:
        stage, counts = rank * trainer.pipeline_parallel // ranks, stage_layers(trainer, self._architecture)
        layers = range(sum(counts[:stage]), sum(counts[: stage + 1]))
        return self._share(rank, layers, trainer.tensor_parallel, trainer.expert_parallel)

    def wanted(self, rollout: VllmRolloutConfig, rank: int) -> list[Region]:
        regions = self._share(rank, range(self._layers), rollout.tensor_parallel, rollout.expert_parallel)
        if rollout.attention_groups == 1:
            return regions
        # vLLM then splits the tokens of the shared experts, rather than their matrices.
        return [Region.whole(r.name, r.shape, r.dtype) if "shared_experts" in r.name else r for r in regions]

    def _share(self, rank: int, layers: range, tensor_parallel: int, expert_parallel: int) -> list[Region]:
        count, regions = self._experts // expert_parallel, []
        first = rank % expert_parallel * count
        for layer in layers:
            regions += [_part(r, rank % tensor_parallel, tensor_parallel) for r in self._tensors[layer, None]]
            for expert in range(first, first + count):
                regions += self._tensors.get((layer, expert), [])
        return regions


def _part(whole: Region, part: int, parts: int) -> Region:
    module = whole.name.split(".")[-2]
    if module not in _BY_ROWS + _BY_COLUMNS:
        return whole
    axis, offset, size = int(module in _BY_COLUMNS), [0, 0], list(whole.shape)
    size[axis] //= parts
    offset[axis] = part * size[axis]
    return Region(whole.name, whole.shape, tuple(offset), tuple(size), whole.dtype)


def lacking_bytes(held: Sequence[Region], wanted: Sequence[Region]) -> int:
    own = {region.name: region for region in held}
    common = ((overlap(own[region.name], region), region) for region in wanted if region.name in own)
    return sum(r.nbytes for r in wanted) - sum(box.elements * r.dtype.itemsize for box, r in common if box)


def planning_seconds(held: Sequence[str], wanted: Sequence[str], rank: int, expected_bytes: int) -> float:
    """From all ranks' regions as they arrive, each distinct list once, to this rank's plan."""
    start = time.process_time()
    lists = {document: decode_regions(document) for document in {*held, *wanted}}
    plan = plan_transfer([lists[d] for d in held], [lists[d] for d in wanted], rank, BUCKET_BYTES)
    seconds = time.process_time() - start
    if plan.bytes_received != expected_bytes:
        raise AssertionError(f"rank {rank} lacks {expected_bytes} bytes, but is sent {plan.bytes_received}")
    return seconds


def measure(model: Model, trainer: MegatronTrainerConfig, rollout: VllmRolloutConfig, timed: int) -> str:
    held = [model.held(trainer, rank, RANKS) for rank in range(RANKS)]
    wanted = [model.wanted(rollout, rank) for rank in range(RANKS)]
    received = list(map(lacking_bytes, held, wanted))
    gathered = [model.nbytes - sum(region.nbytes for region in regions) for regions in held]
    documents = [list(map(encode_regions, side)) for side in (held, wanted)]
    sample = [(RANKS - 1) * i // max(1, timed - 1) for i in range(timed)]
    seconds = max(planning_seconds(documents[0], documents[1], rank, received[rank]) for rank in sample)
    mean, most, whole = statistics.mean(received) / 1e9, max(received) / 1e9, statistics.mean(gathered) / 1e9
    return (
        f"TP{trainer.tensor_parallel} PP{trainer.pipeline_parallel} EP{trainer.expert_parallel} to "
        f"TP{rollout.tensor_parallel} EP{rollout.expert_parallel}: a rank receives {mean:.1f} GB on average "
        f"and {most:.1f} GB at most, against {whole:.0f} GB by all-gather; it plans in {seconds:.1f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--timed-ranks", type=int, default=3, help="how many ranks' plans to make")
    timed = max(1, parser.parse_args().timed_ranks)
    with tempfile.TemporaryDirectory() as folder:
        config = AutoConfig.for_model("deepseek_v3")  # its defaults are the published model's
        config.save_pretrained(folder)
        spec = ModelSpec(Path(folder), torch.bfloat16, config.vocab_size)
        model = Model(spec)
        print(f"DeepSeek-V3: {model.nbytes / 2e9:.0f} billion parameters on {RANKS} ranks")
        for (tensor, pipeline, expert), (rollout_tensor, rollout_expert) in LAYOUTS:
            trainer = MegatronTrainerConfig(
                tensor_parallel=tensor, pipeline_parallel=pipeline, expert_parallel=expert
            )
            rollout = VllmRolloutConfig(tensor_parallel=rollout_tensor, expert_parallel=rollout_expert)
            trainer.check(spec, RANKS, "cuda")
            rollout.check(spec, RANKS, "cuda")
            print(measure(model, trainer, rollout, timed), flush=True)


if __name__ == "__main__":
    main()

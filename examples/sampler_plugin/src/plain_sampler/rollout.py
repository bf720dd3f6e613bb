"""The engine: an `rl_core.interfaces.Rollout`."""

from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from rl_core import RunError
from rl_core.device import Device
from rl_core.interfaces import Topology
from rl_core.model import ModelSpec
from rl_core.records import Completion, Finish, Region, Request, Shard


class Sample:
    """A request in progress. It has a generator of its own, so that its batch cannot change it."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.tokens: list[int] = []
        self.logprobs: list[float] = []
        self._random = torch.Generator().manual_seed(request.seed)

    @property
    def finish(self) -> Finish | None:
        if self.tokens and self.tokens[-1] in self.request.sampling.stop_ids:
            return Finish.STOP
        return Finish.LENGTH if len(self.tokens) == self.request.max_new_tokens else None

    def extend(self, logits: Tensor) -> None:
        """`logits` is [real vocabulary]. The log-prob is tempered, and taken before anything is cut off."""
        sampling = self.request.sampling
        logprobs = (logits / (sampling.temperature or 1)).log_softmax(0)
        probs, ids = logprobs.exp().sort(descending=True)
        probs = probs[: sampling.top_k if sampling.temperature else 1]
        probs = probs[probs.cumsum(0) - probs < sampling.top_p * probs.sum()]
        probs = probs[probs >= sampling.min_p * probs[0]]
        self.tokens.append(int(ids[torch.multinomial(probs, 1, generator=self._random)]))
        self.logprobs.append(float(logprobs[self.tokens[-1]]))


class PlainRollout:
    def __init__(self, batch_samples: int, spec: ModelSpec, device: Device) -> None:
        # Every worker holds a whole copy, so each is a replica of one rank.
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self.topology = Topology(rank, ranks, (rank,))
        self._batch_samples, self._vocab_size, self._device = batch_samples, spec.vocab_size, device
        model = AutoModelForCausalLM.from_config(spec.text_config(), dtype=spec.dtype)
        self._model = model.eval().requires_grad_(False).to(device.torch)
        self._weights = {Region.whole(name, p.shape, p.dtype): p for name, p in model.named_parameters()}
        self._samples: list[Sample] = []
        self._version: int | None = None

    @property
    def pending(self) -> int:
        return len(self._samples)

    def add(self, requests: Sequence[Request]) -> None:
        if self._version is None:
            raise RunError("the sampler has no weights")
        self._samples += map(Sample, requests)

    def step(self) -> list[Completion]:
        if batch := [sample for sample in self._samples if sample.finish is None][: self._batch_samples]:
            rows = [torch.tensor([*sample.request.prompt, *sample.tokens]) for sample in batch]
            padded = pad_sequence(rows, batch_first=True)  # on the right, where no real token looks
            hidden = self._model.model(padded.to(self._device.torch), use_cache=False).last_hidden_state
            last = hidden[range(len(rows)), [len(row) - 1 for row in rows]]
            logits = self._model.lm_head(last)[:, : self._vocab_size].float().cpu()
            for sample, own in zip(batch, logits, strict=True):
                sample.extend(own)
        return self._hand_back([sample for sample in self._samples if sample.finish is not None])

    def abort(self) -> list[Completion]:
        return self._hand_back(self._samples)

    def wanted(self) -> list[Region]:
        return list(self._weights)

    def load(self, buckets: Iterable[Sequence[Shard]], version: int) -> None:
        self.sleep()
        missing = dict(self._weights)
        for bucket in buckets:
            for shard in bucket:  # a copy, since the bucket's memory is used again
                missing.pop(shard.region).data = shard.tensor.to(self._device.torch, copy=True)
        if missing:
            raise RunError(f"the sampler got no weights for {', '.join(region.name for region in missing)}")
        self._version = version

    def sleep(self) -> None:
        if self._samples:
            raise RunError(f"the weights cannot change while {self.pending} requests are pending")
        self._version = None
        for weight in self._weights.values():
            weight.data = weight.new_empty(0)
        self._device.release_cache()

    def _hand_back(self, samples: Sequence[Sample]) -> list[Completion]:
        self._samples = [sample for sample in self._samples if sample not in samples]
        done = []
        for sample in samples:
            assert self._version is not None  # or `add` had refused it
            finish = Finish.ABORTED if sample.finish is None else sample.finish
            tokens, logprobs = tuple(sample.tokens), tuple(sample.logprobs)
            done.append(Completion(sample.request.id, tokens, logprobs, finish, self._version))
        return done

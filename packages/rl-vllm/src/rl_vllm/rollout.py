"""The `Rollout` on vLLM."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor
from vllm.distributed.parallel_state import get_dp_group

from rl_core.builtin.prefix_cache import RadixTree
from rl_core.device import Device
from rl_core.errors import InputError, RunError, warn_once
from rl_core.interfaces import Topology
from rl_core.model import ModelSpec
from rl_core.records import Completion, Finish, Region, Request, Shard
from rl_core.routing import ExpertShape, expert_shape, in_order
from rl_core.stop_strings import StopMatcher
from rl_vllm.config import MIN_TEMPERATURE, VllmRolloutConfig
from rl_vllm.engine import Engine
from rl_vllm.experts.maps import LoadRecorder
from rl_vllm.process import engine_call
from rl_vllm.sampling import sampling_params, watch_stop_strings


def _completion(
    request: Request, tokens: Sequence[int], logprobs: Sequence[float], version: int, *, stopped: bool = False
) -> Completion:
    finish = Finish.LENGTH if len(tokens) >= request.max_new_tokens else Finish.ABORTED
    if stopped or (tokens and tokens[-1] in request.sampling.stop_ids):
        finish = Finish.STOP
    return Completion(request.id, tuple(tokens), tuple(logprobs), finish, version)


def _routes(returned: Any, tokens: int, shape: ExpertShape, insist: bool) -> Tensor | None:
    """From vLLM's array, which has all layers. A kernel that reports no experts leaves zeros in it."""
    if returned is not None and len(returned) >= tokens - 1:
        routes = in_order(torch.from_numpy(returned[: tokens - 1, shape.layers]).to(shape.dtype).contiguous())
        if (routes[:, :, 1:] != routes[:, :, :-1]).all():
            return routes
    cause = "vLLM's kernels did not report every token's experts"
    if insist:
        raise RunError(f"{cause}. Set rollout.routing_replay=false")
    warn_once(f"{cause}, so the trainer picks its own for those samples")
    return None


class VllmRollout:
    """Construction is collective over all ranks. After that, replicas never wait for each other.

    Tensor-parallel groups that share experts form one replica: each generates a share of its requests, they
    step together, and all return every completion.
    """

    _current: ClassVar[VllmRollout | None] = None  # vLLM's groups are global, so a process has one engine

    def __init__(
        self, config: VllmRolloutConfig, spec: ModelSpec, device: Device, max_prompt_tokens: int | None
    ) -> None:
        if VllmRollout._current is not None:
            VllmRollout._current.close()
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        config.check(spec, ranks, device.kind)
        size = config.replica_workers
        first = rank - rank % size
        self.topology = Topology(rank // size, ranks // size, tuple(range(first, first + size)))
        self._recorder = None
        if config.record_expert_loads and rank % config.tensor_parallel == 0:
            self._recorder = LoadRecorder(Path(config.record_expert_loads), rank, spec)
        replays, self._insists_on_routes = config.routing_replay is True, config.insists_on_routes
        self._routed = expert_shape(spec.text_config().get_text_config()) if replays else None
        self._device = device.kind
        self._engine = Engine(config, spec, device, max_prompt_tokens)
        self._groups = get_dp_group()
        self._stop_matcher = StopMatcher(spec.load_tokenizer)
        self._version: int | None = None
        self._pending: dict[int, Request] = {}
        self._running: dict[str, Request] = {}  # this group's share
        self._empty: list[Request] = []  # requests with max_new_tokens of 0
        self._turn = 0
        self._forget_turns()
        VllmRollout._current = self

    @property
    def pending(self) -> int:
        return len(self._pending)

    def add(self, requests: Sequence[Request]) -> None:
        self._loaded_version()
        self._check(requests)
        self._engine.wake_cache()
        self._pending |= {request.id: request for request in requests}
        self._empty += [request for request in requests if request.max_new_tokens <= 0]
        with engine_call(self._device):
            for request in self._share([request for request in requests if request.max_new_tokens > 0]):
                self._running[str(request.id)] = request
                prompt: Any = self._engine.prompts.of(request)
                params = sampling_params(request, drafts=self._engine.drafter is not None)
                own_id = self._engine.llm.add_request(str(request.id), prompt, params)
                if self._engine.drafter:
                    self._engine.drafter.add(own_id, request)
                self._engine.prompts.added(request, own_id)
                if watcher := self._stop_matcher.watch(request):
                    watch_stop_strings(self._engine.llm, own_id, watcher)

    def step(self) -> list[Completion]:
        if not self._pending:
            return []
        with engine_call(self._device):
            # In a group without requests this call runs a dummy batch, so that the others can use its
            # experts.
            outputs = self._engine.llm.step() if self._engine.llm.has_unfinished_requests() else []
        return self._complete(outputs)

    def abort(self) -> list[Completion]:
        aborted = self._complete(self._engine.abort()) if self._pending else []
        self._forget_turns()
        return aborted

    def wanted(self) -> list[Region]:
        return self._engine.wanted

    def load(self, buckets: Iterable[Sequence[Shard]], version: int) -> None:
        self._require_idle("take new weights")
        self._version = None
        self._forget_turns()
        self._engine.load(buckets)
        self._version = version

    def sleep(self) -> None:
        self._require_idle("sleep")
        self._version = None
        self._engine.sleep()

    def close(self) -> None:
        """Shut the engine down, with any world that it created. Building another engine does this too."""
        if VllmRollout._current is self:
            VllmRollout._current, self._version, self._pending = None, None, {}
            self._engine.close()

    def _check(self, requests: Sequence[Request]) -> None:
        limit, ids = self._engine.llm.model_config.max_model_len, set(self._pending)
        for request in requests:
            if request.id in ids:
                raise ValueError(f"request {request.id} is pending already")
            ids.add(request.id)
            if not request.prompt:
                raise ValueError(f"request {request.id} has an empty prompt")
            if 0 < request.sampling.temperature < MIN_TEMPERATURE:
                raise ValueError(f"request {request.id}: vLLM has no temperature in (0, {MIN_TEMPERATURE})")
            if len(request.prompt) + request.max_new_tokens > limit:  # vLLM would cut the budget short
                raise InputError(
                    f"a prompt of {len(request.prompt)} tokens and {request.max_new_tokens} new ones exceed "
                    f"the engine's {limit}: lower data.max_prompt_tokens or rollout.max_new_tokens"
                )

    def _share(self, requests: Sequence[Request]) -> Sequence[Request]:
        """This group's requests: the later turns of its episodes, and a share of the others.

        A share is consecutive requests, which have the same prompts. Groups take small calls in turn.
        """
        size, rank = self._groups.world_size, self._groups.rank_in_group
        later, others = [], []
        for request in requests:
            lengths = [turns.prompt_length(request.prompt) for turns in self._earlier_turns]
            if not any(lengths):
                others.append(request)
            elif lengths.index(max(lengths)) == rank:
                later.append(request)
        self._turn += 1
        index = (rank + self._turn) % size
        return [*later, *others[len(others) * index // size : len(others) * (index + 1) // size]]

    def _forget_turns(self) -> None:
        self._earlier_turns = [RadixTree() for _ in range(self._groups.world_size)]  # what each group has run

    def _ended(self, output: Any, version: int) -> Completion:
        request, (sample,) = self._running.pop(output.request_id), output.outputs
        if sample.finish_reason not in ("stop", "length", "abort"):
            raise RunError(f"vLLM ended request {request.id} for the reason {sample.finish_reason!r}")
        if self._recorder and sample.finish_reason != "abort":
            self._recorder.add(sample.routed_experts)
        starts = sample.logprobs.start_indices[: len(sample.token_ids)]
        logprobs = [sample.logprobs.logprobs[start] for start in starts]
        completion = _completion(
            request, sample.token_ids, logprobs, version, stopped=sample.finish_reason == "stop"
        )
        if self._engine.drafter:
            drafted, accepted = self._engine.drafter.remove(request)
            completion = replace(completion, drafted=drafted, accepted=accepted)
        if self._routed is None or completion.finish == Finish.ABORTED:
            return completion
        tokens = len(request.prompt) + len(completion.tokens)
        routes = _routes(sample.routed_experts, tokens, self._routed, self._insists_on_routes)
        return replace(completion, routes=routes)

    def _complete(self, outputs: Sequence[Any]) -> list[Completion]:
        """vLLM's outputs for this group's ended requests -> the completions of the whole replica."""
        version = self._loaded_version()
        shares: list[Any] = [[self._ended(output, version) for output in outputs]] * self._groups.world_size
        if len(shares) > 1:
            dist.all_gather_object(shares, shares[0], self._groups.cpu_group)
            for turns, share in zip(self._earlier_turns, shares, strict=True):
                for completion in share:
                    if (request := self._pending[completion.id]).continues:
                        turns.add(request.prompt + completion.tokens, is_prompt=True)
        done = [_completion(request, (), (), version) for request in self._empty]
        done += [completion for share in shares for completion in share]
        self._empty = []
        for completion in done:
            del self._pending[completion.id]
        if not self._pending:
            self._engine.prompts.clear()
            if self._recorder:
                self._recorder.write()
        if not all(math.isfinite(sum(completion.logprobs)) for completion in done):
            raise RunError(f"the model's logits are not finite under weight version {version}")
        return done

    def _loaded_version(self) -> int:
        if self._version is None:
            raise RunError("vLLM has no weights: call load() first")
        return self._version

    def _require_idle(self, action: str) -> None:
        if VllmRollout._current is not self:
            raise RunError(f"vLLM cannot {action}: it was closed, or a newer engine took this process")
        if self.pending:
            raise RunError(f"vLLM cannot {action} while {self.pending} requests are pending")

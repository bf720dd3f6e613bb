"""Expected values under LoRA, from the real `peft` on plain transformers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rl_core.config import Head, LoraConfig
from rl_core.device import Device
from rl_core.interfaces import Rollout, Trainer
from rl_core.lora import Adapter, adapter_of
from rl_core.lora.adapter import B
from rl_core.lora.peft_folder import write_adapter
from rl_core.model import ModelSpec
from rl_core.records import Batch, Column, Completion, Ragged, Request, Sampling
from rl_core.testing.oracle import Oracle, generate, some_requests
from rl_core.testing.training import LR, ProbeLoss, random_batch, replica_share
from rl_core.weights import Transfer

_View = Callable[[Tensor], Tensor]


def with_lora(spec: ModelSpec, **keys: Any) -> ModelSpec:
    return replace(spec, lora=LoraConfig(**keys))


def written_by_peft(folder: Path, model: Any, **options: Any) -> str:
    """Let peft put a random adapter on a transformers model, and save it. Returns the folder's path."""
    import peft

    settings = {
        "r": 4,
        "lora_alpha": 2,
        "target_modules": "all-linear",
        "init_lora_weights": False,
        **options,
    }
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        peft.get_peft_model(model, peft.LoraConfig(**settings)).save_pretrained(
            folder, save_embedding_layers=False
        )
    return str(folder)


def with_trained_adapter(folder: Path, spec: ModelSpec, **keys: Any) -> ModelSpec:
    """The model with a new adapter, saved with a random B, since at 0 it would give A no gradient."""
    adapter = adapter_of(with_lora(spec, **{"rank": 4, "alpha": 6, **keys}))
    assert adapter is not None
    random = torch.Generator().manual_seed(0)
    factors = {
        name: 0.1 * torch.randn(shape, generator=random) if name.endswith(B) else adapter.initial(name)
        for name, shape in adapter.shapes.items()
    }
    write_adapter(folder, adapter, factors, str(spec.folder), None)
    return with_lora(spec, path=str(folder))


def check_same_policy(
    trainer: Trainer, engine: Rollout, device: Device | None = None, tolerance: float = 1e-4
) -> None:
    """After each of three large updates, the engine's log-probs for the same prompts are the trainer's."""
    requests, batch = some_requests(Sampling(temperature=0.7)), random_batch()
    held = [shard.region for shard in trainer.weights()]
    transfer = Transfer(held, engine.wanted(), (device or Device()).torch)
    earlier = None
    for version in range(4):
        if version:
            trainer.step(replica_share(batch, trainer.topology), ProbeLoss(), lr=2 * LR)
            assert earlier is not None
            moved = _logprobs(trainer, requests, earlier) - _sampled(earlier)
            assert moved.abs().max() > max(0.05, tolerance), "the update is too small to show stale weights"
        if version == 2:  # not every time, since sleep also clears an engine's caches
            engine.sleep()
        engine.load(transfer.run(trainer.weights()), version)
        earlier = generate(engine, requests)
        torch.testing.assert_close(
            _sampled(earlier), _logprobs(trainer, requests, earlier), rtol=0, atol=tolerance
        )


def _sampled(completions: Sequence[Completion]) -> Tensor:
    return torch.tensor([logprob for completion in completions for logprob in completion.logprobs])


def _logprobs(trainer: Trainer, requests: Sequence[Request], completions: Sequence[Completion]) -> Tensor:
    columns: dict[str, Ragged] = {
        Column.PROMPT: Ragged.from_lists([request.prompt for request in requests], torch.int64),
        Column.RESPONSE: Ragged.from_lists([completion.tokens for completion in completions], torch.int64),
    }
    batch = Batch(range(len(requests)), range(len(requests)), columns)
    return trainer.forward(batch, temperature=requests[0].sampling.temperature)[Column.LOGPROBS].values


class PeftOracle(Oracle):
    """An oracle whose model has the adapter of `spec.lora.path`, as peft loads it.

    Its weights and gradients are those of the factors, under our names.
    """

    def __init__(self, spec: ModelSpec, head: Head = "lm", plain: Oracle | None = None) -> None:
        """The adapter is put into the model of `plain`, which may be one that reads media."""
        vars(self).update(vars(plain := plain or Oracle(spec, head)))
        self._plain = plain
        self._load_adapter(spec, head)

    def outputs(self, batch: Batch, temperature: float = 1.0) -> dict[str, Ragged]:
        return self._plain.outputs(batch, temperature)

    def weights(self) -> dict[str, Tensor]:
        return {name: view(parameter.detach()).clone() for name, parameter, view in self._factors}

    def gradients(self) -> dict[str, Tensor]:
        return {
            name: view(torch.zeros_like(parameter) if parameter.grad is None else parameter.grad).clone()
            for name, parameter, view in self._factors
        }

    def _load_adapter(self, spec: ModelSpec, head: Head) -> None:
        import peft

        adapter = adapter_of(spec, head)
        assert adapter and spec.lora
        config = peft.LoraConfig.from_pretrained(spec.lora.path)
        config.task_type = None  # the head may be another than it was saved with
        peft.PeftModel.from_pretrained(self.model, spec.lora.path, config=config, is_trainable=True).eval()
        self._factors = list(_factors_in(self.model, adapter))
        # peft stacks the B of gate and up on a diagonal. The zeros beside them are not weights of ours.
        masks = {p: torch.zeros_like(p) for p in self.model.parameters() if p.requires_grad}
        for _, parameter, view in self._factors:
            view(masks[parameter]).fill_(1)
        for parameter, mask in masks.items():
            assert mask.any(), "peft adapts a layer that we do not"
            parameter.register_hook(mask.mul)
        if head != "lm":
            self._factors.append(
                ("score.weight", self.model.score.weight.requires_grad_(), lambda whole: whole)
            )


def _factors_in(model: Any, adapter: Adapter) -> Iterator[tuple[str, Tensor, _View]]:
    """Each factor's name, the parameter of peft that holds it, and where it is in that."""
    layers = {
        f"{path.replace('.base_layer', '')}.{getattr(layer, 'parameter_name', 'weight')}": layer
        for path, layer in model.named_modules()
        if hasattr(layer, "lora_A")
    }
    for parts in adapter.by_parameter.values():
        layer = layers[parts[0][0].matrix.peft_parameter]
        a, b = layer.lora_A["default"].weight, layer.lora_B["default"].weight
        shared = len({part[0].a for part in parts}) == 1
        for number, part in enumerate(parts):
            for target in part:
                matrix, first = target.matrix, 0 if shared else number * target.rank
                ranks, rows = (
                    slice(first, first + target.rank),
                    slice(matrix.first_row, matrix.first_row + matrix.outputs),
                )
                experts = getattr(layer, "num_experts", 1)
                expert = matrix.expert or 0 if len(matrix.shape) == 2 else slice(None)
                yield target.a, a, _slice_of(lambda t, n=experts: t.unflatten(0, (n, -1)), expert, ranks)
                yield (
                    target.b,
                    b,
                    _slice_of(
                        lambda t, n=experts: t.unflatten(1, (-1, n)).permute(2, 0, 1), expert, rows, ranks
                    ),
                )


def _slice_of(by_expert: Callable[..., Tensor], *index: int | slice) -> _View:
    return lambda whole: by_expert(whole)[index]

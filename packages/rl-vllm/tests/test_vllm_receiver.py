"""Tracing and writing, on small modules that do what the loaders and kernels of accelerators do."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from rl_core import InputError, RunError
from rl_core.records import Region, Shard
from rl_core.testing.oracle import cut

STORED = {"a": torch.arange(48.0).view(6, 8), "b": -torch.arange(48.0).view(6, 8)}


class Model(nn.Module):
    def __init__(self, shape, loader):
        super().__init__()
        self.weight, self._loader = nn.Parameter(torch.full(shape, torch.nan)), loader

    def load_weights(self, weights):
        self._loader(self.weight.data, **dict(weights))


def receiver(model):
    from rl_vllm.weights.receiver import Receiver

    return Receiver(model, {name: tensor.shape for name, tensor in STORED.items()}, torch.float32)


@pytest.mark.parametrize(
    ("take", "offset", "size"),
    [
        (lambda a: a[2:4, 4:], (2, 4), (2, 4)),
        (lambda a: a.t()[1:3], (0, 1), (6, 2)),
        (lambda a: a.view(3, 2, 8)[1:, 1], (3, 0), (3, 8)),
        (lambda a: a[:, 4:].t().contiguous(), (0, 4), (6, 4)),
        (lambda a: a[:, 4:].t().contiguous()[1:], (0, 0), (6, 8)),
        (lambda a: a[4].expand(2, 8), (4, 0), (1, 8)),
        (lambda a: a.flatten()[6:12], (0, 0), (6, 8)),
        (lambda a: -a.t().reshape(4, 12)[1:].double(), (0, 0), (6, 8)),
    ],
)
def test_any_view_or_function_of_a_tensor_is_followed(take, offset, size):
    expected = take(STORED["a"]).float()
    model = Model(expected.shape, lambda weight, a, b: weight.copy_(take(a)))
    target = receiver(model)
    assert target.regions == [Region("a", (6, 8), offset, size, torch.float32)]
    target.load([cut(STORED, target.regions)])
    assert torch.equal(model.weight, expected)


@pytest.mark.parametrize(
    ("loader", "message"),
    [
        (lambda weight, a, b: None, "nothing for 12 of the 12 rows of vLLM's weight"),
        (lambda weight, a, b: weight[:6].copy_(a), "nothing for 6 of the 12 rows"),
        (lambda weight, a, b: weight.copy_(torch.cat([a, b])), "combines it with another"),
        (lambda weight, a, b: (weight[:6].copy_(a), weight[6:].copy_(b), weight.exp_()), "computes weight"),
        (lambda weight, a, b: (weight[:6].copy_(a), b[:2].zero_(), weight[6:].copy_(b)), "changes b"),
    ],
)
def test_what_cannot_be_followed_is_refused(loader, message):
    with pytest.raises(InputError, match=message):
        receiver(Model((12, 8), loader))


@pytest.mark.parametrize("prepare", [lambda w: w.t().contiguous(), lambda w: w.flip(0)])
@pytest.mark.parametrize("in_place", [False, True])
def test_weights_are_prepared_for_kernels_again_in_the_same_memory(prepare, in_place):
    class Method:
        def process_weights_after_loading(self, layer):
            if in_place:
                layer.weight.data = prepare(layer.weight.data)
            else:
                layer.weight = nn.Parameter(prepare(layer.weight.data))

    model = Model(
        (14, 8), lambda weight, a, b: (weight[:6].copy_(a), weight[6:12].copy_(b), weight[12:].zero_())
    )
    model.quant_method = Method()
    target = receiver(model)
    model.quant_method.process_weights_after_loading(model)
    kernel, memory, shards = model.weight, model.weight.data, cut(STORED, target.regions)
    with pytest.raises(RunError, match="no weights for b"):
        target.load([shards[:1]])
    for _ in range(2):
        target.load([shard] for shard in shards)
        assert model.weight is kernel and kernel.is_set_to(memory)
        assert torch.equal(kernel, prepare(torch.cat([STORED["a"], STORED["b"], torch.zeros(2, 8)])))


def test_a_kernel_s_own_copy_of_the_sinks_follows_each_load():
    model = Model((8,), lambda weight, a, b: weight.copy_(a[1]))
    model.impl = SimpleNamespace(sinks=model.weight)
    target = receiver(model)
    model.impl.sinks = converted = model.weight.detach().double()
    target.load([cut(STORED, target.regions)])
    assert model.impl.sinks is converted and converted.tolist() == STORED["a"][1].tolist()


def test_a_shard_that_was_not_asked_for_is_an_error():
    target = receiver(Model((6, 8), lambda weight, a, b: weight.copy_(a)))
    (shard,) = cut(STORED, target.regions)
    for bucket, message in [
        ([shard, shard], "has it already"),
        ([shard.renamed("b")], "did not ask"),
        ([Shard(shard.region, shard.tensor[:1])], r"shape \(1, 8\)"),
    ]:
        with pytest.raises(RunError, match=message):
            target.load([bucket])

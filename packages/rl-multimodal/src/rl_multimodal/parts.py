"""A model's tower and projector as modules, with their checkpoint weight names."""

from collections.abc import Collection, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.initialization import no_init_weights

from rl_core.media import Embedder
from rl_multimodal.cells import Item, items_of
from rl_multimodal.family import Family, Prefixes

FEATURES = "features"


class Tower(nn.Module):
    """A model's vision or audio encoder. Its parameters are uninitialised until the caller loads them."""

    def __init__(self, family: Family, prefix: str, dtype: torch.dtype) -> None:
        super().__init__()
        self._family, self._prefix, self._dtype = family, prefix, dtype
        with no_init_weights():
            self.module = family.tower(dtype).eval()

    def stored(self) -> dict[str, nn.Parameter]:
        return {self._prefix + name: parameter for name, parameter in self.module.named_parameters()}

    def forward(self, inputs: Sequence[Item]) -> Sequence[Tensor]:
        device = next(self.parameters()).device
        moved = [
            {name: t.to(device, self._dtype if t.is_floating_point() else None) for name, t in item.items()}
            for item in inputs
        ]
        return self._family.run_tower(self.module, moved)


class MediaEmbedder(Embedder):
    """The projector, and also the tower unless the dock already holds the tower's output."""

    def __init__(
        self, family: Family, prefixes: Prefixes, dtype: torch.dtype, frozen: Collection[str], *, reuses: bool
    ) -> None:
        super().__init__()
        self._family, self._prefix, self._dtype = family, prefixes.projector, dtype
        self.tower = None if reuses else Tower(family, prefixes.tower, dtype)
        with no_init_weights():
            self.projector = family.projector().to(dtype)
        for name, part in self.named_children():
            if name in frozen:
                part.requires_grad_(False)
        self.eval()

    def stored(self) -> dict[str, nn.Parameter]:
        own = {self._prefix + name: parameter for name, parameter in self.projector.named_parameters()}
        return {**(self.tower.stored() if self.tower else {}), **own}

    def recompute_layers(self) -> None:
        if self.tower:
            for layers in self.tower.modules():
                for layer in layers if isinstance(layers, nn.ModuleList) else ():
                    layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)

    def forward(self, cells: Sequence[Tensor]) -> Tensor:
        items = [item for cell in cells for item in items_of(cell)]
        device = next(self.projector.parameters()).device
        features = self.tower(items) if self.tower else [i[FEATURES].to(device, self._dtype) for i in items]
        return torch.cat([self._family.project(self.projector, each) for each in features])

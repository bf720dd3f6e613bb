"""A transformers model as a function from a pack to one head's outputs."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from rl_core.batching import Pack
from rl_core.builtin.architecture import adopt_attention, has_plain_head, head_input, over_segments
from rl_core.builtin.delta_net import recurrence_over
from rl_core.builtin.gpu_layers import fuse_layers
from rl_core.builtin.gradients import accumulate_gradients
from rl_core.builtin.media_inputs import place_media
from rl_core.builtin.norms import fuse_norms
from rl_core.builtin.rotary import RotaryByRow
from rl_core.config import Head
from rl_core.errors import InputError
from rl_core.logprobs import Vocabulary, score_from_logits, token_logprobs
from rl_core.media import Embedder, Entry
from rl_core.pretrained import layers_of, rope_sections, scores_each_token
from rl_core.records import Column


class Network(nn.Module):
    """Runs a pack through the model: as one row if `shares_prefix`, otherwise as right-padded rows."""

    def __init__(self, model: PreTrainedModel, embedder: Embedder, head: Head, vocab_size: int) -> None:
        super().__init__()
        self.model = model
        self.embedder = embedder
        self.head = head
        self._vocabulary = Vocabulary(vocab_size)
        self._softcap: float | None = getattr(model.config.get_text_config(), "final_logit_softcapping", None)
        self._plain_head = head != "lm" or has_plain_head(model, self._softcap)
        self._pools = head == "score" and not scores_each_token(model)
        self.shares_prefix = not self._pools and adopt_attention(model)
        self._rotary = RotaryByRow(model)
        self._pad_id: int | None = getattr(model.config.get_text_config(), "pad_token_id", None)
        self._totals: Mapping[Tensor, Tensor] = {}
        fuse_norms(model)
        fuse_layers(model)

    def entries(self) -> dict[str, nn.Parameter]:
        """All parameters, by their names in `Coordinates`."""
        return {**dict(self.model.named_parameters()), **self.embedder.stored()}

    def accumulate_into(self, totals: Mapping[Tensor, Tensor]) -> None:
        """From now on, add each parameter's gradient to its float32 entry in `totals`."""
        self._totals = totals
        accumulate_gradients(self, totals)

    def recompute_layers(self) -> None:
        self.embedder.recompute_layers()
        # transformers' gradient checkpointing needs training mode, which also turns dropout on.
        if not (layers := layers_of(self.model)):
            raise InputError(f"trainer.recompute: {type(self.model).__name__} does not name its layers")
        for layer in layers:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)

    def forward(self, pack: Pack, temperature: float, entropy: bool) -> dict[str, Tensor]:
        """The head's columns, each float32 [reads]."""
        if self.head == "score":
            pack = pack.scored_before_padding(self._pad_id)
        with ExitStack() as hooks:
            return self._outputs(pack, *self._inputs(pack, hooks), temperature, entropy)

    def _outputs(
        self, pack: Pack, inputs: dict[str, Any], reads: Tensor, temperature: float, entropy: bool
    ) -> dict[str, Tensor]:
        if self._pools:
            return {Column.SCORE: score_from_logits(self._classify(inputs, pack)[: len(reads)])}
        if self.head != "lm":
            hidden = self.model.base_model(**inputs)[0].flatten(0, 1).index_select(0, reads)
            name = Column.VALUES if self.head == "value" else Column.SCORE
            return {name: score_from_logits(self.model.get_submodule("score")(hidden))}
        read = self._read_in_blocks if self._plain_head else self._read_whole
        logprobs, entropies = read(inputs, reads, pack.targets, temperature, entropy)
        return {Column.LOGPROBS: logprobs} | ({} if entropies is None else {Column.ENTROPY: entropies})

    def places(self, pack: Pack) -> Tensor:
        """The pack index of each token that the layers see; -1 for padding."""
        indices = torch.arange(len(pack.tokens))
        if self.shares_prefix:
            return indices
        rows = indices.split_with_sizes([segment.length for segment in pack.segments.all])
        return pad_sequence(list(rows), batch_first=True, padding_value=-1).flatten()

    def _inputs(self, pack: Pack, hooks: ExitStack) -> tuple[dict[str, Any], Tensor]:
        """The model's arguments, and where `pack.reads` lie in its flattened output."""
        if (axes := pack.positions.shape[1]) not in (1, len(rope_sections(self.model.config))):
            raise InputError(f"{self.model.config.model_type} takes no position ids of {axes} axes")
        name, values = "input_ids", pack.tokens
        if pack.embeds or self.embedder.learns:
            name, values = "inputs_embeds", self._embed(pack, hooks)
        if self.shares_prefix:
            inputs = {name: values[None], "position_ids": pack.positions.T, "use_cache": False}
            mixing = {"attention": over_segments(pack.segments), "recurrence": recurrence_over(pack.segments)}
            return {**inputs, **mixing}, pack.reads
        if pack.embeds and self.embedder.entry != Entry():
            raise InputError(f"{self.model.config.model_type} runs unpacked, and so can be given no media")
        lengths = [segment.length for segment in pack.segments.all]
        counted = torch.cat([torch.arange(length) for length in lengths]).to(values.device)
        if (pack.positions != counted[:, None]).any():
            raise InputError(f"{self.model.config.model_type} runs unpacked, and so takes no position ids")
        # Only the score head is fed a sample's last token.
        self._rotary.set_lengths([length + (self.head != "score") for length in lengths])
        rows = torch.repeat_interleave(torch.tensor(lengths))
        indices = rows.to(values.device) * max(lengths) + counted
        padded = pad_sequence(list(values.split_with_sizes(lengths)), batch_first=True)
        return {name: padded, "use_cache": False}, indices[pack.reads]

    def _embed(self, pack: Pack, hooks: ExitStack) -> Tensor:
        embedded = self.model.get_input_embeddings()(pack.tokens)
        if pack.embeds:
            embeds = self.embedder.embed(pack.embeds, len(pack.embed_slots))
            embedded = place_media(self.model, embedded, pack.embed_slots, embeds, hooks)
        return self.embedder.tie_in(embedded)

    def _classify(self, inputs: dict[str, Any], pack: Pack) -> Tensor:
        """[samples, labels]. An encoder attends to padding, so it gets a mask."""
        lengths = torch.tensor([segment.length for segment in pack.segments.all], device=pack.tokens.device)
        mask = torch.arange(int(lengths.max()), device=lengths.device) < lengths[:, None]
        ids = inputs["input_ids"].masked_fill(~mask, self._pad_id or 0)  # some models count positions by it
        logits: Tensor = self.model(input_ids=ids, attention_mask=mask.long()).logits
        return logits

    def _read_in_blocks(
        self, inputs: dict[str, Any], reads: Tensor, targets: Tensor, temperature: float, entropy: bool
    ) -> tuple[Tensor, Tensor | None]:
        captured: list[Tensor] = []

        def capture(hidden: Tensor) -> Tensor:
            captured.append(hidden.flatten(0, 1).index_select(0, reads))
            return hidden[:, :0]

        with head_input(self.model, capture):
            self.model(**inputs)
        head = self.model.get_output_embeddings()
        return token_logprobs(
            captured[0],
            head.weight,
            targets,
            self._vocabulary,
            bias=head.bias,
            soft_cap=self._softcap,
            temperature=temperature,
            entropy=entropy,
            weight_gradient=self._totals.get(head.weight),
        )

    def _read_whole(
        self, inputs: dict[str, Any], reads: Tensor, targets: Tensor, temperature: float, entropy: bool
    ) -> tuple[Tensor, Tensor | None]:
        with head_input(self.model, lambda hidden: hidden.flatten(0, 1)[reads][None]):
            logits = self.model(**inputs).logits[0, :, : self._vocabulary.size]
        logprobs = (logits.float() / temperature).log_softmax(1)
        entropies = -(logprobs.exp() * logprobs).sum(1) if entropy else None
        return logprobs.gather(1, targets[:, None]).squeeze(1), entropies

"""One pipeline stage: some layers, after the embedding on the first and before the head on the last."""

import re
import warnings
from collections.abc import Iterator

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.enums import ModelType
from megatron.core.transformer.transformer_block import TransformerBlock
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn
from torch.nn.functional import linear

from rl_core.config import Head
from rl_core.logprobs import Vocabulary, score_from_logits, token_logprobs
from rl_core.model import ModelSpec
from rl_core.records import Column
from rl_megatron.architecture import Architecture
from rl_megatron.coordinates import LocalTensor
from rl_megatron.expert_weights import weight_of
from rl_megatron.modules.classes import layer_classes
from rl_megatron.modules.inputs import StageInputs
from rl_megatron.modules.layers import decoder_spec
from rl_megatron.weight_map import WeightMap


class PipelineStage(nn.Module):
    """A pipeline stage. Its public attributes are the ones that Megatron's schedules expect of a model."""

    model_type = ModelType.encoder_or_decoder

    def __init__(
        self,
        config: TransformerConfig,
        model: Architecture,
        head: Head,
        spec: ModelSpec,
        layer_counts: tuple[int, ...],
        number: int,
        device: torch.device,
    ) -> None:
        super().__init__()
        self.config = config
        self.pre_process, self.post_process = number == 0, number == len(layer_counts) - 1
        self.share_embeddings_and_output_weights = model.tied and head == "lm"
        interleaved = config.virtual_pipeline_model_parallel_size is not None
        self.vp_stage = number // config.pipeline_model_parallel_size if interleaved else None
        self._head, self.first_layer = head, sum(layer_counts[:number])
        self.pad_id, self._logit_cap = model.pad_id, model.logit_cap
        # Rounded to the model's dtype, as in transformers.
        self._embedding_scale = torch.tensor(model.embedding_scale, dtype=config.params_dtype).item()
        # torch counts a negative `padding_idx` from the end, and some published configs have -1.
        self._pad_row = None if model.pad_id is None else model.pad_id % model.vocabulary

        group = parallel_state.get_tensor_model_parallel_group()
        rows = -(-model.vocabulary // group.size())
        self._vocabulary = Vocabulary(
            spec.vocab_size, rows * group.rank(), group if group.size() > 1 else None
        )
        if self.pre_process:
            self.embedding = tensor_parallel.VocabParallelEmbedding(
                rows * group.size(), model.hidden, init_method=config.init_method, config=config
            )
        layers = range(self.first_layer, self.first_layer + layer_counts[number])
        with warnings.catch_warnings():
            # These warn about unsplit experts and the shared expert's size. Both are intended.
            warnings.filterwarnings("ignore", "`sequence_parallel` is set|MLP requires ffn_hidden_size")
            self.decoder = TransformerBlock(
                config,
                decoder_spec(model, layers, layer_classes(config, device)),
                pre_process=self.pre_process,
                post_process=self.post_process,
                vp_stage=self.vp_stage,
            )
        if self.post_process and not (self.pre_process and self.share_embeddings_and_output_weights):
            shape = (rows if head == "lm" else model.head_rows(head), model.hidden)
            # Under LoRA all that is trained is float32, and so shares one gradient buffer.
            dtype = torch.float32 if spec.lora and head == "value" else config.params_dtype
            self.head_weight = nn.Parameter(torch.empty(shape, dtype=dtype, device=device))
        trains = spec.media.trains_language and not spec.lora
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(trains or (name == "head_weight" and head != "lm"))
        if self.pre_process:
            self.embedder = spec.media.embedder(spec.dtype).to(device)
            if spec.lora:
                self.embedder.requires_grad_(False)
            if config.recompute_granularity == "full":
                self.embedder.recompute_layers()

    def set_input_tensor(self, received: list[Tensor | None]) -> None:
        self.decoder.set_input_tensor(received[0])

    def shared_embedding_or_output_weight(self) -> Tensor:
        weight: Tensor = self.embedding.weight if self.pre_process else self.head_weight
        return weight

    def forward(self, inputs: StageInputs) -> Tensor:
        """[local tokens / tensor-parallel ranks, 1, hidden]."""
        embedded, later = self._embed(inputs) if self.pre_process else (None, None)
        hidden: Tensor = self.decoder(
            embedded, attention_mask=None, context=later, packed_seq_params=inputs.packing
        )
        return hidden

    def outputs(
        self, hidden: Tensor, inputs: StageInputs, temperature: float, entropy: bool
    ) -> dict[str, Tensor]:
        """The head's columns for the whole micro-batch, each float32 [outputs] and equal on all ranks."""
        if self._head == "lm":
            held = self._logprobs(hidden, inputs, temperature, entropy)
        else:
            logits = tensor_parallel.gather_from_sequence_parallel_region(
                linear(hidden, self.head_weight.to(hidden.dtype)), tensor_parallel_output_grad=False
            )
            name = Column.VALUES if self._head == "value" else Column.SCORE
            held = {name: score_from_logits(logits.squeeze(1).index_select(0, inputs.reads.tokens))}
        return {name: _from_all_context_ranks(values, inputs) for name, values in held.items()}

    def place(self, weights: WeightMap) -> Iterator[LocalTensor]:
        """Each parameter and buffer, with its entry in the map."""
        own = (*self.named_parameters(), *self.named_buffers())
        named = {self._name_in_model(name): t for name, t in own if not name.startswith("embedder.")}
        if self.pre_process:
            named |= {f"embedder.{name}": parameter for name, parameter in self.embedder.stored().items()}
        for name, tensor in named.items():
            weight = weight_of(name, weights)
            if weight.expert:
                group = parallel_state.get_expert_tensor_parallel_group()
            else:
                group = parallel_state.get_tensor_model_parallel_group()
            yield LocalTensor(tensor, weight, group.rank(), group.size())

    def _embed(self, inputs: StageInputs) -> tuple[Tensor, Tensor | None]:
        """The first layer's input, and any media features [tokens, layers, hidden] to add after the layers.

        Each rank replaces only its own tokens, so that the embedder's gradients add up over the ranks.
        """
        embedded = self.embedding(inputs.tokens)
        if self._embedding_scale != 1:
            embedded = embedded * self._embedding_scale
        if self._pad_row is not None:
            # As in transformers, looking up the pad token gives its row no gradient.
            embedded = embedded.where(inputs.tokens[:, None] != self._pad_row, embedded.detach())
        own, later = tensor_parallel.scatter_to_sequence_parallel_region(embedded[:, None]), None
        if len((slots := inputs.embed_slots).tokens):
            embeds = self.embedder.embed(inputs.pack.embeds, len(inputs.pack.embed_slots)).to(own)
            held = embeds[slots.entries].unflatten(1, (-1, own.shape[2]))
            own = own.index_copy(0, slots.tokens, held[:, :1])
            if layers := self.embedder.entry.layers:
                later = own.new_zeros(len(own), layers, own.shape[2]).index_copy(0, slots.tokens, held[:, 1:])
        # The clone frees the other ranks' tokens, and Megatron's schedules reject views.
        own = self.embedder.tie_in(own).clone()
        # Megatron recomputes a layer only if its input needs a gradient, which frozen embeddings do not.
        again = self.training and self.config.recompute_granularity is not None
        return (own.requires_grad_() if again and not own.requires_grad else own), later

    def _logprobs(
        self, hidden: Tensor, inputs: StageInputs, temperature: float, entropy: bool
    ) -> dict[str, Tensor]:
        # In the backward pass, this gather sums the gradients from each rank's part of the vocabulary.
        hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden).squeeze(1)
        tied = self.share_embeddings_and_output_weights
        logprobs, entropies = token_logprobs(
            hidden.index_select(0, inputs.reads.tokens),
            self.shared_embedding_or_output_weight() if tied else self.head_weight,
            inputs.pack.targets[inputs.reads.entries],
            self._vocabulary,
            soft_cap=self._logit_cap,
            temperature=temperature,
            entropy=entropy,
        )
        return {Column.LOGPROBS: logprobs} | ({} if entropies is None else {Column.ENTROPY: entropies})

    def _name_in_model(self, name: str) -> str:
        """The parameter's name in the weight map. Megatron numbers each stage's layers from 0."""
        return re.sub(r"(?<=layers\.)\d+", lambda found: str(self.first_layer + int(found[0])), name)


def _from_all_context_ranks(held: Tensor, inputs: StageInputs) -> Tensor:
    """Gather the outputs over context-parallel ranks. Each keeps the gradient of its own outputs."""
    group = parallel_state.get_context_parallel_group()
    if group.size() == 1:
        return held
    spread = held.new_zeros(len(inputs.pack.reads)).index_copy(0, inputs.reads.entries, held)
    whole: Tensor = tensor_parallel.reduce_from_tensor_model_parallel_region(spread, group=group)
    return whole

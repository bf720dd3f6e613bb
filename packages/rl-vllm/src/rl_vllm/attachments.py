"""Pass media to vLLM's language model as prompt embeddings and position ids.

vLLM's own multimodal models would run the tower again, and accept embeddings only for some families.
Features for later layers and two-way spans have no place in its prompts, so they go to its model runner.
"""

import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from vllm.multimodal.inputs import PlaceholderRange

from rl_core.attention.segments import runs_of
from rl_core.errors import InputError
from rl_core.media import Entry
from rl_core.records import Attachment, Request

_FEATURES = "media_features"


def add_layer_features(model: Any, layers: int, tokens: int, hidden: int, like: Tensor) -> None:
    """Make each of the first layers add a buffer, [tokens of a step, hidden], to its output.

    Call it before vLLM compiles the model. The buffers stay where they are, so captured graphs can read them.
    """

    def add(layer: nn.Module, _: Any, outputs: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        return outputs[0] + layer.media_features[: outputs[0].shape[0]], outputs[1]  # type: ignore[index]

    for layer in model.model.layers[model.model.start_layer : min(layers, model.model.end_layer)]:
        layer.register_buffer(_FEATURES, like.new_zeros(tokens, hidden), persistent=False)
        layer.register_forward_hook(add)


class _Span(NamedTuple):
    """What vLLM's model runner reads of an image, to let its tokens attend to one another."""

    mm_position: PlaceholderRange
    modality: str = "image"


class _Embedded(NamedTuple):
    attachment: Attachment
    rows: Tensor  # [tokens, hidden]
    features: Tensor  # [slots, layers, hidden]
    spans: list[_Span]


class PromptBuilder:
    """Builds vLLM's prompt inputs, and gives its model runner the rest of their media."""

    def __init__(self, runner: Any, embed: Callable[[Attachment], Tensor], entry: Entry) -> None:
        self._runner, self._entry = runner, entry
        self._embed, self._axes = embed, len(runner.mrope_positions.cpu) if runner.uses_mrope else 1
        self._latest: _Embedded | None = None  # a group's requests are consecutive
        self._requests: dict[str, Request] = {}  # by vLLM's own id
        self._media: dict[str, _Embedded] = {}
        layers = runner.get_model().model.layers[: entry.layers] if entry.layers else ()
        self._buffers = {
            n: layer.media_features for n, layer in enumerate(layers) if hasattr(layer, _FEATURES)
        }
        self._filled = False
        runner._init_mrope_positions = self._set_positions

    def of(self, request: Request) -> dict[str, Any]:
        tokens, attachment = list(request.prompt), request.attachment
        if attachment is None:
            return {"type": "token", "prompt_token_ids": tokens}
        counted = bool((attachment.positions == torch.arange(len(attachment.positions))[:, None]).all())
        if not counted and (self._axes == 1 or attachment.positions.shape[1] not in (1, self._axes)):
            raise InputError(f"request {request.id} has position ids that vLLM cannot give this model")
        is_token = torch.ones(len(tokens), dtype=torch.bool).index_fill_(0, attachment.slots, False)
        prompt = {
            "type": "embeds",
            "prompt_token_ids": tokens,
            "is_token_ids": is_token.tolist(),
            "prompt_embeds": self._spread(attachment, len(tokens)).rows[: len(tokens)],
        }
        if not counted:  # the prefix cache ignores position ids, in which two videos may differ
            prompt["cache_salt"] = hashlib.sha256(attachment.positions.numpy().tobytes()).hexdigest()
        return prompt

    def added(self, request: Request, own_id: str) -> None:
        """Call it with the request of the latest prompt."""
        self._requests[own_id] = request
        if request.attachment and self._latest and self._entry != Entry():
            self._media[own_id] = self._latest

    def prepare_step(self, scheduled: Any) -> None:
        """Give the runner the spans and the features for the step that the scheduler has decided on."""
        for own_id in scheduled.finished_req_ids:
            self._media.pop(own_id, None)
        for new in scheduled.scheduled_new_reqs if self._entry.two_way else ():
            if media := self._media.get(new.req_id):
                self._runner.requests[new.req_id].mm_features = media.spans
        if self._buffers:
            self._fill_features(scheduled.num_scheduled_tokens)

    def clear(self) -> None:
        """Drop cached embeddings. Called when nothing is pending, and so before the weights change."""
        self._latest, self._requests, self._media = None, {}, {}

    def _spread(self, attachment: Attachment, tokens: int) -> _Embedded:
        """Embeddings with a row for every token, as vLLM needs. A group's requests share one tensor."""
        if self._latest is None or self._latest.attachment is not attachment:
            embeds = self._embed(attachment).cpu().unflatten(1, (1 + self._entry.layers, -1))
            rows = embeds.new_zeros(tokens, embeds.shape[2]).index_copy_(0, attachment.slots, embeds[:, 0])
            spans = self._spans(attachment.slots) if self._entry.two_way else []
            self._latest = _Embedded(attachment, rows, embeds[:, 1:].clone(), spans)
        elif (missing := tokens - len(self._latest.rows)) > 0:  # a later turn
            self._latest = self._latest._replace(rows=pad(self._latest.rows, (0, 0, 0, missing)))
        return self._latest

    def _spans(self, slots: Tensor) -> list[_Span]:
        runs = runs_of(slots)
        window, longest = self._runner.model_config.get_sliding_window(), max(map(len, runs))
        if window and longest > window:
            raise InputError(
                f"rollout: an image has {longest} tokens, and vLLM lets them attend to one another only if "
                f"they fit in the model's window of {window}. Use rollout.backend: transformers"
            )
        return [_Span(PlaceholderRange(run.start, len(run))) for run in runs]

    def _fill_features(self, counts: dict[str, int]) -> None:
        places, features, start = [], [], 0
        for own_id in self._runner.input_batch.req_ids:
            done, count = self._runner.requests[own_id].num_computed_tokens, counts[own_id]
            if (media := self._media.get(own_id)) and done < len(media.rows):
                slots = media.attachment.slots
                now = (slots >= done) & (slots < done + count)
                places.append(slots[now] + (start - done))
                features.append(media.features[now])
            start += count
        for buffer in self._buffers.values() if self._filled else ():
            buffer.zero_()
        self._filled = bool(places)
        if places:
            rows, values = (torch.cat(parts).to(self._runner.device) for parts in (places, features))
            for layer, buffer in self._buffers.items():
                buffer[rows] = values[:, layer]

    def _set_positions(self, state: Any) -> None:
        request = self._requests[state.req_id]
        positions, shift = torch.arange(len(request.prompt))[:, None], 0
        if attachment := request.attachment:
            positions, shift = attachment.positions_of(len(request.prompt)), attachment.shift
        state.mrope_positions, state.mrope_position_delta = positions.T.expand(self._axes, -1), shift

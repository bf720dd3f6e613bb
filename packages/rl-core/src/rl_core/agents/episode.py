"""One episode's turns: its budget, its exact tokens, and the record from which it can be rebuilt."""

from __future__ import annotations

import base64
import hashlib
from array import array
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from torch import Tensor

from rl_core.agents.conversation import Conversation
from rl_core.agents.media import GroupMedia, split_images
from rl_core.agents.records import EpisodeEnded, Message, Observation, OutOfBudget, Reply, ToolSchema
from rl_core.agents.routes import TurnRoutes
from rl_core.agents.service import Sampled, Turn
from rl_core.records import Sampling
from rl_core.seeds import derive_seed
from rl_core.stop_strings import StopMatcher, StopWatcher


@dataclass(frozen=True)
class Budget:
    turns: int
    new_tokens: int
    """For the model's tokens of all turns, and for all that any one context holds after the prompt."""
    prompt_tokens: int
    prompt_is_known: bool = True
    """A program may begin any number of conversations, so each gets the room of the longest prompt."""


@dataclass
class Record:
    """What an unfinished episode has sampled and been told. A checkpoint holds it."""

    turns: dict[str, Sampled] = field(default_factory=dict)
    """By a digest of all that the turn followed from."""
    results: dict[str, Observation] = field(default_factory=dict)
    """Of the tools, by turn and call."""
    restarts: int = 0
    overlaps: bool = False
    """Whether a program has asked for several turns at once. It may then ask in any order."""
    routes: TurnRoutes = field(default_factory=TurnRoutes)

    def as_json(self) -> dict[str, Any]:
        return {
            "turns": {key: asdict(sampled) for key, sampled in self.turns.items() if sampled.tokens},
            "results": {
                key: asdict(result) | {"images": [base64.b64encode(i).decode() for i in result.images]}
                for key, result in self.results.items()
            },
            "restarts": self.restarts,
            "overlaps": self.overlaps,
            **({"routes": self.routes.as_json()} if self.routes.keys else {}),
        }

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Record:
        results = {
            key: Observation(**result | {"images": tuple(map(base64.b64decode, result["images"]))})
            for key, result in saved["results"].items()
        }
        turns = {key: Sampled(**turn) for key, turn in saved["turns"].items()}
        routes = TurnRoutes.from_json(saved["routes"]) if "routes" in saved else TurnRoutes()
        return cls(turns, results, saved["restarts"], saved["overlaps"], routes)


class Episode:
    """The `Chat` of one attempt at an episode.

    With a `record`, it replays: a turn that is asked for in a recorded context gets the recorded tokens.
    """

    def __init__(
        self,
        generate: Callable[[Turn], Awaitable[None]],
        conversation: Conversation,
        stop_matcher: StopMatcher,
        media: GroupMedia,
        sampling: Sampling,
        budget: Budget,
        seed: int,
        record: Record,
        stop: Sequence[str] = (),
    ) -> None:
        """The `stop` strings end every turn, besides those that a turn is asked with."""
        self._generate, self._conversation = generate, conversation
        self._stop_matcher, self._stop = stop_matcher, stop
        self._sampling, self._budget = sampling, budget
        self.media, self.seed, self.record = media, seed, record
        self._unreplayed, self._asked, self._diverged = set(record.turns), Counter[str](), False
        self._turns: list[Turn | None] = []  # in the order of asking; None unless it has ended
        self._ended: dict[str, Turn] = {}  # by their names in the record
        self._prompt_tokens = 0 if budget.prompt_is_known else budget.prompt_tokens
        self.messages: list[Message] = []
        """The latest conversation, without its image files."""
        self._openings: list[list[Message]] = []  # the first request of each conversation
        self.rewards: list[float] = []
        """Of the environment's steps."""
        self.counts = Counter[str]()
        self.finish: Literal["stop", "length", "max_turns"] = "stop"

    @property
    def turns(self) -> list[Turn]:
        return [turn for turn in self._turns if turn]

    def routes(self) -> dict[Turn, Tensor]:
        """For the `turns` that have them, the routes of their context and their tokens."""
        recorded = self.record.routes.whole()
        return {
            turn: recorded[key][: len(turn.context) + len(turn.sampled.tokens) - 1]
            for key, turn in self._ended.items()
            if key in recorded and len(recorded[key]) >= len(turn.context) + len(turn.sampled.tokens) - 1
        }

    @property
    def prompt_messages(self) -> int:
        """How many of `messages` their conversation began with."""
        return min((len(each) for each in self._openings if self.messages[: len(each)] == each), default=0)

    @property
    def has_turns_left(self) -> bool:
        return len(self._turns) < self._budget.turns

    @property
    def diverged(self) -> bool:
        """At its end: whether the replay took another course than the record."""
        return self._diverged or bool(self._unreplayed)

    @property
    def spent_tokens(self) -> int:
        """Of `Budget.new_tokens`."""
        grown = (len(t.context) + len(t.sampled.tokens) - self._prompt_tokens for t in self.turns)
        return max([self._sampled_tokens(), *grown])

    async def reply(
        self,
        messages: Sequence[Message],
        tools: Sequence[ToolSchema] = (),
        *,
        max_tokens: int | None = None,
        stop: Sequence[str] = (),
    ) -> Reply:
        messages, images = split_images(messages)
        written = self._conversation.context(messages, tools)
        context, media = await self.media.expand(written, images)
        if not self.has_turns_left:
            self.finish = "max_turns"
            raise OutOfBudget(f"the episode has had its {self._budget.turns} turns (agent.max_turns)")
        room = self._room(len(context))
        key = self._key(context, images)
        turn = Turn(
            context,
            min(room, max_tokens or room),
            derive_seed(self.seed, key),
            self._sampling,
            self.record.turns.setdefault(key, Sampled()),
            media,
            is_last=len(self._turns) + 1 == self._budget.turns,
            stop=(*self._stop, *stop),
        )
        self.record.overlaps |= None in self._turns
        place, self.finish = len(self._turns), "stop"
        self._turns.append(None)
        end = await self._sample(turn)
        room = self._room(len(context))  # turns that overlapped this one have used some of it
        size = min(end or len(turn.sampled.tokens), room)
        turn = replace(turn, sampled=Sampled(*(values[:size] for values in vars(turn.sampled).values())))
        if turn.routes is not None:
            self.record.routes.add(key, turn, turn.routes, self._ended)
        self._turns[place] = self._ended[key] = turn = replace(turn, routes=None)
        reply = self._conversation.reply(written, turn.sampled.tokens, tools)
        complete = reply.complete or size == end
        if size == room and not complete:
            self.finish = "length"
        if not any(messages[: len(each)] == each for each in self._openings):
            self._openings.append(messages)
        if not any(self._turns[place + 1 :]):
            self.messages = [*messages, reply.message]
        self.counts["calls"] += len(reply.calls)
        self.counts["malformed"] += sum(call.problem is not None for call in reply.calls)
        return replace(reply, complete=complete, prompt_tokens=len(context))

    async def _sample(self, turn: Turn) -> int | None:
        """Generate the turn. Returns its length up to the first of its stop strings, if it has one.

        The recorded tokens may have one already, and an engine without stop strings runs on past it.
        """
        if end := self._stop_string_end(turn):
            return end
        await self._generate(turn)
        return self._stop_string_end(turn)

    def _stop_string_end(self, turn: Turn) -> int | None:
        return StopWatcher(self._stop_matcher, turn.stop).find(turn.sampled.tokens) if turn.stop else None

    def _sampled_tokens(self) -> int:
        return sum(len(turn.sampled.tokens) for turn in self.turns)

    def _room(self, context_tokens: int) -> int:
        """The most tokens that a turn may have, beside those that have ended."""
        budget = self._budget
        self._prompt_tokens = self._prompt_tokens or min(context_tokens, budget.prompt_tokens)
        room = budget.new_tokens - max(self._sampled_tokens(), context_tokens - self._prompt_tokens)
        if room <= 0:
            self.finish = "length"
            raise OutOfBudget(
                f"a conversation of {context_tokens} tokens leaves the model no room, after"
                f" {self._sampled_tokens()} tokens of its own: data.max_prompt_tokens is"
                f" {budget.prompt_tokens}, and rollout.max_new_tokens is {budget.new_tokens}"
            )
        return room

    def _key(self, context: tuple[int, ...], images: Sequence[bytes]) -> str:
        """The turn's name in the record. It does not depend on the order in which a program asks."""
        digest = hashlib.blake2b(digest_size=12)
        for part in (array("q", context).tobytes(), array("d", self.rewards).tobytes(), *images):
            digest.update(part)
        self._asked[name := digest.hexdigest()] += 1
        key = f"{name}-{self._asked[name]}"
        is_early = self._unreplayed and key not in self._unreplayed and not self.record.overlaps
        if self._diverged or is_early:
            self._diverged = True
            raise EpisodeEnded("the episode did not repeat its record, and starts again")
        self._unreplayed.discard(key)
        return key

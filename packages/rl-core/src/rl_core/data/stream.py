"""The stream of rows that training draws from: its order, its mix of sources, and where a branch goes on."""

import logging
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from fractions import Fraction
from typing import Any, Generic

import numpy as np
from numpy.typing import NDArray

from rl_core.data.row_set import TOO_LONG, RowSet, RowT, SourceRows
from rl_core.data.solved import RowKey, SolvedRows
from rl_core.errors import InputError
from rl_core.seeds import derive_seed

SOLVED = "solved"
MAX_REPORTED_SOURCES = 64
"""So many values of `data_source` get metrics of their own."""

# If none of this many random rows fits, tokenising millions more would only delay the error.
_MAX_INITIAL_DROPS = 10_000
_SEARCHED_ROWS = 1024  # at a time, for the next one that is not solved
_WHOLE = "data.train"  # the name of the one source of a stream without weights
_log = logging.getLogger(__name__)


@dataclass
class _Position:
    """Where the draws from one source stand. Without weights, all of the data is one source."""

    name: str
    fingerprint: str
    drawn: int = 0
    shuffle_key: int = 0
    """Sources of equal size would otherwise be shuffled alike."""
    unfit: int = 0
    """The rows of this epoch that were dropped as unfit."""
    skips_solved: bool = True
    """Whether this epoch does."""


class _Epochs(Generic[RowT]):
    """One source's rows, epoch after epoch. What is read ahead never decides what is drawn."""

    def __init__(
        self, rows: RowSet[RowT], source: SourceRows, share: Fraction, seed: int, position: _Position
    ) -> None:
        self._rows, self.source, self._seed, self.position = rows, source, seed, position
        self._read_ahead = math.ceil(share * rows.read_ahead)
        self._order: tuple[int, NDArray[np.int64]] | None = None
        self._ahead: Iterator[tuple[int, int, RowT]] = iter(
            ()
        )  # each with `drawn` at its turn, and its index

    @property
    def epoch(self) -> int:
        return self.position.drawn // len(self.source.indices)

    @property
    def starts_epoch(self) -> bool:
        return self.position.drawn % len(self.source.indices) == 0

    def skip(self, solved: SolvedRows) -> int:
        """Pass over some of the solved rows that come next in this epoch, and say how many."""
        mask = solved.mask(self._rest()[:_SEARCHED_ROWS])
        count = len(mask) if mask.all() else int(mask.argmin())
        self.position.drawn += count
        return count

    def take(self, solved: SolvedRows | None) -> tuple[int, RowT]:
        """The next row, with its index. Rows that are `solved` are not read ahead."""
        turn = self.position.drawn
        found = next(self._ahead, None)
        while found and found[0] < turn:  # it has been solved since it was read
            found = next(self._ahead, None)
        if found is None or found[0] > turn:
            rest = self._rest()
            places = np.flatnonzero(~solved.mask(rest)) if solved else np.arange(len(rest))
            places = places[: self._read_ahead]
            indices = rest[places].tolist()
            turns = [turn + place for place in places.tolist()]
            self._ahead = zip(turns, indices, self._rows.read(indices), strict=True)
            found = next(self._ahead)
        self.position.drawn += 1
        return found[1:]

    def _rest(self) -> NDArray[np.int64]:
        """The indices that this epoch has yet to draw, in order."""
        indices, epoch = self.source.indices, self.epoch
        if self._order is None or self._order[0] != epoch:
            order = np.arange(indices.start, indices.stop)
            if self._rows.config.shuffle:
                key = [self.position.shuffle_key] if self.position.shuffle_key else []
                # Unlike Generator, RandomState promises the same numbers in every version of NumPy.
                np.random.RandomState(derive_seed(self._seed, "shuffle", epoch, *key) % 2**32).shuffle(order)
            self._order = epoch, order
        return self._order[1][self.position.drawn % len(indices) :]


class PromptStream(Generic[RowT]):
    """An endless stream of training rows. The seed and the `state` determine what comes next."""

    def __init__(self, prompt_set: RowSet[RowT], seed: int, prompts_per_step: int = 1) -> None:
        """`data.skip_solved` leaves each source at least its part of `prompts_per_step` rows."""
        self._prompts, self._seed, self._prompts_per_step = prompt_set, seed, prompts_per_step
        self._sources, self._shares = _mixed_sources(prompt_set)
        rules = prompt_set.config.skip_solved
        self._solved = SolvedRows(prompt_set, rules.times) if rules else None
        self._warned: set[int] = set()
        self.restore({"drawn": 0, "dropped": {}, **_order_settings(prompt_set, seed)})

    @property
    def epoch(self) -> int:
        """Completed passes over the set. In a mix, a pass is as many rows as all sources have together."""
        return sum(own.position.drawn for own in self._epochs) // len(self._prompts)

    @property
    def source_epochs(self) -> dict[str, float]:
        """In a mix, the passes over each source."""
        passes = {own.source.name: own.position.drawn / len(own.source.indices) for own in self._epochs}
        return passes if len(self._epochs) > 1 else {}

    @property
    def reported_sources(self) -> list[str]:
        """The values of `data_source` that have metrics of their own. A large file may reveal more later."""
        return list(self._reported)

    def draw(self, count: int) -> list[RowT]:
        """The next `count` rows that fit, continuing into the next epoch if needed."""
        return [row for _, row in self.draw_with_keys(count)]

    def draw_with_keys(self, count: int) -> list[tuple[RowKey | None, RowT]]:
        """With `data.skip_solved`, each row comes with the key that `record` takes."""
        drawn = [self._next_fitting(self._next_source()) for _ in range(count)]
        for _, row in drawn:
            if len(self._reported) < MAX_REPORTED_SOURCES and row.data_source not in self._reported:
                self._reported.append(row.data_source)
                self._found_sources.append(row.data_source)
        return [(self._solved.key_of(index) if self._solved else None, row) for index, row in drawn]

    def check_sources(self) -> None:
        """Draw a row from each source of a mix, to refuse now a rare one of which nothing fits."""
        for place in range(len(self._epochs)) if len(self._epochs) > 1 else ():
            self._next_fitting(place)

    def record(self, row: RowKey, *, solved: bool) -> None:
        """Note whether the row's latest group was solved. Call it in an order that no timing can change."""
        if self._solved:
            self._solved.record(row, solved)

    def state(self) -> dict[str, Any]:
        state = {"drawn": self.drawn, "dropped": dict(self.dropped)}
        state |= _order_settings(self._prompts, self._seed)
        first = self._epochs[0].position
        if len(self._epochs) > 1 or self._solved or first.drawn != self.drawn or first.shuffle_key:
            state["positions"] = [asdict(own.position) for own in self._epochs]
        if len(self._epochs) > 1:
            state["taken"] = list(self._taken)
        if self._solved:
            state["solved"] = {"rule": _solved_rule(self._prompts), "rows": self._solved.state()}
        return state | ({"found_sources": list(self._found_sources)} if self._found_sources else {})

    def restore(self, state: Mapping[str, Any]) -> None:
        """Resume from `state`, without reading the rows before that position."""
        for name, value in _order_settings(self._prompts, self._seed).items():
            if state.get(name) != value:
                raise InputError(
                    f"data.{self._prompts.split}: cannot resume, as its {name} was {state.get(name)} "
                    f"and is now {value}"
                )
        self.drawn: int = state["drawn"]
        """Rows taken so far, dropped ones included."""
        self.dropped: dict[str, int] = dict(state["dropped"])
        """The number of dropped rows, by reason."""
        positions = _positions(state) if self.drawn else _beginnings(self._sources)
        self._epochs = [
            _Epochs(self._prompts, source, share, self._seed, position)
            for source, share, position in zip(self._sources, self._shares, positions, strict=True)
        ]
        self._taken: list[int] = list(state.get("taken", [0] * len(positions)))
        if self._solved:
            self._solved.restore(state["solved"]["rows"] if "solved" in state else {})
        self._found_sources: list[str] = list(state.get("found_sources", ()))
        self._reported = [*self._prompts.data_sources[:MAX_REPORTED_SOURCES], *self._found_sources]

    def _next_source(self) -> int:
        """Of the sources that are behind their share, the one whose next row is due first.

        This is Balinski and Young's quota method: after any number of rows, each source's count is less than
        one away from its share. Only rows that fit are counted.
        """
        if len(self._epochs) == 1:
            return 0
        total, taken = sum(self._taken) + 1, self._taken
        behind = (i for i, share in enumerate(self._shares) if taken[i] < share * total)
        chosen = min(behind, key=lambda i: (taken[i] + 1) / self._shares[i])
        taken[chosen] += 1
        return chosen

    def _next_fitting(self, place: int) -> tuple[int, RowT]:
        own, config = self._epochs[place], self._prompts.config
        lengths: list[int] = []
        reasons: Counter[str] = Counter()
        while True:
            if own.starts_epoch:
                own.position.skips_solved, own.position.unfit = self._may_skip(place), 0
            solved = self._solved if own.position.skips_solved else None
            if solved and (count := own.skip(solved)):
                self._count(count, SOLVED)
                lengths.clear()  # those rows fit
                continue
            index, row = own.take(solved)
            self._count(1, row.unfit)
            if not row.unfit:
                return index, row
            own.position.unfit += 1
            lengths.append(row.tokens)
            reasons[row.unfit] += 1
            whole_epoch = len(lengths) >= len(own.source.indices) and own.starts_epoch
            if whole_epoch or (config.shuffle and len(lengths) == own.position.drawn == _MAX_INITIAL_DROPS):
                raise self._nothing_fits(own.source, lengths, reasons)

    def _count(self, rows: int, reason: str | None) -> None:
        self.drawn += rows
        if reason:
            self.dropped[reason] = self.dropped.get(reason, 0) + rows

    def _may_skip(self, place: int) -> bool:
        """Whether the epoch that begins skips solved rows. Too few others would fill a step with repeats."""
        own, rules = self._epochs[place], self._prompts.config.skip_solved
        if not (rules and self._solved):
            return True  # there is nothing to skip, until a branch turns it on
        if rules.retry_every and own.epoch % rules.retry_every == 0:
            return False
        solved = self._solved.count(own.source.indices)
        left = len(own.source.indices) - own.position.unfit - solved
        if not solved or left >= self._shares[place] * self._prompts_per_step:
            return True
        if place not in self._warned:
            self._warned.add(place)
            _log.warning(
                "data.skip_solved: %s prompts of %s are solved, and the other %s are too few for a step."
                " While that is so, each epoch draws all of them again",
                *(f"{solved:,}", self._described(own.source), f"{max(left, 0):,}"),
            )
        return False

    def _described(self, source: SourceRows) -> str:
        whole = f"data.{self._prompts.split}"
        return whole if len(self._epochs) == 1 else f"the source {source.name} of {whole}"

    def _nothing_fits(self, source: SourceRows, lengths: Sequence[int], reasons: Counter[str]) -> InputError:
        noun, key, where = self._prompts.noun, self._prompts.limit_key, self._described(source)
        if set(reasons) != {TOO_LONG}:
            counts = ", ".join(f"{count} as {name}" for name, count in reasons.items())
            return InputError(f"every {noun} of {where} is dropped: {counts}")
        return InputError(
            f"data.{key} is {getattr(self._prompts.config, key)}, and none of "
            f"{min(len(source.indices), len(lengths))} {noun}s of {where} fits: "
            f"they have {min(lengths)} to {max(lengths)} tokens"
        )


@dataclass(frozen=True)
class BranchedStream:
    state: dict[str, Any]
    """For the branch's `PromptStream.restore`. The counts of drawn and dropped rows go on."""
    kept: list[str]
    left: list[str]
    """In words, with the reason."""
    lost_rows: bool
    """Whether the parent may have drawn rows that the branch does not have."""


def branch_stream(
    stored: Mapping[str, Any], rows: RowSet[Any], seed: int, *, keep_solved: bool = True
) -> BranchedStream:
    """What a run with other data, weights or seed can keep of the `stored` state of its parent's stream."""
    (sources, _), now = _mixed_sources(rows), _order_settings(rows, seed)
    before = _positions(stored)
    same_files = stored["fingerprint"] == rows.fingerprint
    present = {source.fingerprint for source in rows.sources}
    lost_rows = not same_files and any(position.fingerprint not in present for position in before)
    reordered = "data.shuffle" if stored["shuffle"] != now["shuffle"] else None
    reordered = reordered or ("run.seed" if now["shuffle"] and stored["seed"] != seed else None)

    positions, kept = _beginnings(sources), []
    # A file may be in two sources, so those that also have the same name are paired first.
    for by_name in (True, False) if not reordered else ():
        for place, new in enumerate(positions):
            same = (
                p for p in before if p.fingerprint == new.fingerprint and (p.name == new.name or not by_name)
            )
            if not new.drawn and (old := next(same, None)):
                before.remove(old)
                positions[place] = replace(old, name=new.name)
                kept.append(f"the position in {new.name}")

    def reason(old: _Position) -> str:
        if reordered:
            return f"{reordered} has changed"
        if old.name == _WHOLE:
            return "its files or their weights have changed"
        is_there = old.fingerprint in present
        return "it is now shuffled with other sources" if is_there else "its rows have changed or are gone"

    left = [f"the position in {old.name} ({reason(old)})" for old in before]
    state = {"drawn": stored["drawn"], "dropped": dict(stored["dropped"]), **now}
    state["positions"] = [asdict(position) for position in positions]
    if same_files and stored.get("weights") == now["weights"]:
        state |= {key: stored[key] for key in ("taken", "found_sources") if key in stored}
    if "solved" in stored and stored["solved"]["rows"]:
        state |= _branch_solved(stored["solved"], rows, keep_solved, kept, left)
    return BranchedStream(state, kept, left, lost_rows)


def _branch_solved(
    stored: Mapping[str, Any], rows: RowSet[Any], keep: bool, kept: list[str], left: list[str]
) -> dict[str, Any]:
    """The part of the state that holds the solved rows. It adds to `kept` and `left`."""
    rules = rows.config.skip_solved
    if not (keep and rules) or stored["rule"] != _solved_rule(rows):
        left.append(f"which prompts are solved ({'data.skip_solved' if keep else 'the reward'} has changed)")
        return {}
    solved = SolvedRows(rows, rules.times)
    solved.restore(stored["rows"])
    for key, source in solved.sources.items():
        if key in stored["rows"]:
            kept.append(f"which prompts of {source.name} are solved ({solved.count(source.indices):,})")
    if stored["rows"].keys() - solved.sources.keys():
        left.append("which prompts are solved in the sources whose rows or prompts have changed or are gone")
    return {"solved": stored}


def _mixed_sources(rows: RowSet[Any]) -> tuple[list[SourceRows], list[Fraction]]:
    """The sources that go through epochs of their own, and their shares."""
    if len(rows.sources) == 1 or not any(source.weight for source in rows.sources):
        return [SourceRows(_WHOLE, None, range(len(rows)), rows.fingerprint)], [Fraction(1)]
    weights = [Fraction(str(source.weight or 1)) for source in rows.sources]
    return rows.sources, [weight / sum(weights) for weight in weights]


def _order_settings(rows: RowSet[Any], seed: int) -> dict[str, Any]:
    """What a resume must not change."""
    shares = _mixed_sources(rows)[1]
    weights = " : ".join(map(str, shares)) if len(shares) > 1 else None
    return {"fingerprint": rows.fingerprint, "seed": seed, "shuffle": rows.config.shuffle, "weights": weights}


def _solved_rule(rows: RowSet[Any]) -> dict[str, Any] | None:
    rules = rows.config.skip_solved
    return rules.model_dump(mode="json", exclude={"retry_every"}) if rules else None


def _beginnings(sources: Sequence[SourceRows]) -> list[_Position]:
    return [_Position(own.name, own.fingerprint, shuffle_key=place) for place, own in enumerate(sources)]


def _positions(state: Mapping[str, Any]) -> list[_Position]:
    if "positions" in state:
        return [_Position(**fields) for fields in state["positions"]]
    return [_Position(_WHOLE, state["fingerprint"], state["drawn"])]

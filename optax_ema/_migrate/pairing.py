"""Which states of an old optimizer belong to which of a new one."""

import collections
import itertools
from collections.abc import Hashable, Iterable, Iterator
from typing import TypeAlias

import numpy as np

from optax_ema._common.checks import is_traced
from optax_ema._common.trees import empty_nodes, format_path, is_under
from optax_ema._common.types import Path
from optax_ema._migrate.matching import Sources
from optax_ema._state.classes import Role
from optax_ema._state.inventory import Inventory, ListedState
from optax_ema._state.walk import are_in_one_partition, common_prefix_length

# One state or, under `optax.partition`, its parts.
Parts: TypeAlias = list[ListedState]
Pairs: TypeAlias = Iterator[tuple[Parts, Parts]]


class Pairing:
    """States pair by their kind, then by any name on the way to them, and last by their order."""

    def __init__(self, new: Inventory, old: Inventory) -> None:
        self.new, self.old = ([s for s in side.states if s.leaves] for side in (new, old))
        self.old_labels = {s.labels[:n] for s in old.states for n in range(len(s.labels) + 1)}
        self._names = [_names_in(side) for side in (new, old)]

        states = [*new.states, *old.states]
        # The keys of a named_chain, which a checkpoint does not tell from the names of optimizers.
        self._links = {turn.key for state in states for turn in state.route if turn.is_link}
        by_class = all(state.is_live for state in states)
        # Once restored, AdaBelief's state is Adam's, and so cannot be told from it.
        unclear = {_kind(s, by_class) for s in states if s.is_live and not s.kind.family}
        profiles = {s: sorted(s.with_role(Role.PROFILE), key=str) for s in states if s.is_power_ema}
        by_profile = not any(is_traced(x.value) for each in profiles.values() for x in each)
        self._kind_of: dict[ListedState, Hashable] = {}
        for state in states:
            profile = (np.float32(x.value).tobytes() for x in profiles.get(state, ()) if by_profile)
            fields = False, frozenset(state.kind.fields)
            kind = fields if fields in unclear else _kind(state, by_class)
            self._kind_of[state] = kind, state.is_power_ema, *profile

    def with_leaves(self) -> Pairs:
        for news, olds in self._by_kind(have_leaves=True):
            yield from self._pair(_joined(news), _joined(olds))

    def without_leaves(self, sources: Sources) -> Pairs:
        """A state without parameters follows the leaves of its label, if they come from one.

        Otherwise it pairs by its label, or with the same state before it was split into labels or
        after they were merged.
        """
        for news, olds in self._by_kind(have_leaves=False):
            labels = dict.fromkeys(state.labels for state in news)
            for label in labels:
                origin = self._origin(label, sources)
                found = (
                    [s for s in olds if s.labels == origin]
                    or [s for s in olds if s.labels == label]
                    or [s for s in olds if s.labels not in labels and are_nested(s.labels, label)]
                )
                ours = [state for state in news if state.labels == label]
                try:
                    yield from self._pair(_joined(ours), _joined(found))
                except ValueError:  # A lone clock needs no partner to go on.
                    if len(ours[0].schedule_counts) < len(ours[0].leaves):
                        raise

    def are_apart(self, new: ListedState, old: ListedState) -> bool:
        """Whether their names say that they are of two optimizers, as an actor's and a critic's."""
        ours, theirs = (set(state.outer_names) - self._links for state in (new, old))
        return self._crossings(ours, theirs) > 0

    def _crossings(self, new: Iterable[str], old: Iterable[str]) -> int:
        """How many of two states have a name that, on the other side, leads to other states."""
        ours, theirs = set(new) - set(old), set(old) - set(new)
        if not (ours and theirs):
            return 0
        return bool(ours & self._names[1]) + bool(theirs & self._names[0])

    def _by_kind(self, have_leaves: bool) -> Iterable[tuple[Parts, Parts]]:
        kinds = collections.defaultdict[Hashable, tuple[Parts, Parts]](lambda: ([], []))
        for side, states in enumerate((self.new, self.old)):
            for state in (s for s in states if bool(s.per_parameter) == have_leaves):
                kinds[self._kind_of[state]][side].append(state)
        return kinds.values()

    def _origin(self, label: Path, sources: Sources) -> Path | None:
        """The one old label that a new label's leaves come from."""
        origins = {
            # An optimizer such as Muon has labels of its own, below the user's.
            old.state.labels[: len(label) + len(old.state.labels) - len(state.labels)]
            for state in under(label, self.new)
            for leaf in state.per_parameter
            for old in (sources[leaf].leaves if leaf in sources else ())
        }
        return origins.pop() if len(origins) == 1 else None

    def _pair(self, new: list[Parts], old: list[Parts]) -> Pairs:
        count, marks = len(new), {parts[0]: _marks(parts[0]) for parts in (*new, *old)}
        outermost_first = sorted((at, len(m), m) for p in new for m, at in marks[p[0]].items())
        for mark in dict.fromkeys(mark for *_, mark in outermost_first):
            ours, theirs = ([p for p in side if mark in marks[p[0]]] for side in (new, old))
            if 0 < len(ours) == len(theirs) < len(marks) / 2:
                yield from self._pair(ours, theirs)
                new, old = [p for p in new if p not in ours], [p for p in old if p not in theirs]
        if not new or not old:
            return
        names = [set(parts[0].names) for parts in (*new, *old)]
        common = set.intersection(*names)
        if len(new) < count and all(own - common for own in names):
            return  # Names have paired the others, and say that these differ.

        pairs = [(a[0], b[0]) for a, b in zip(new, old, strict=False)]
        is_crossed = any(self._crossings(a.names, b.names) == 2 for a, b in pairs)
        if is_crossed and len(new) == len(old) == 1:
            return
        is_crossed |= any(a.moments and self.are_apart(a, b) for a, b in pairs)
        if is_crossed or len(new) != len(old) or not (_is_in_order(new) and _is_in_order(old)):
            places = (
                ", ".join(format_path(parts[0].path) for parts in side) for side in (new, old)
            )
            raise ValueError(
                "opt_state has states of one kind at {}, and old_state at {}, so it is not clear "
                "which belong together. Build the new chain with optax.named_chain, and name the "
                'old states by its keys: migrate(new, {{"opt": old[0], "slow": old[1]}}).'.format(
                    *places
                )
            )
        yield from zip(new, old, strict=True)


def name_among(state: ListedState, states: Parts) -> Path:
    """What tells a state from the others of its kind, if any: its name, or else its index."""
    others = [
        other.path
        for other in states
        if other is not state
        and _kind(other, by_class=False) == _kind(state, by_class=False)
        and not are_in_one_partition(state, other)
    ]
    names = [name for name in state.keys_of("key") if not any(name in path for path in others)]
    if others and names:
        return (names[-1],)
    forks = {common_prefix_length(state.path, path) for path in others}
    return tuple(key for depth, key in enumerate(state.path) if depth in forks)


def are_nested(a: Path, b: Path) -> bool:
    return a[: len(b)] == b[: len(a)]


def under(label: Path, states: Parts) -> Parts:
    return [state for state in states if state.labels[: len(label)] == label]


def _names_in(side: Inventory) -> set[str]:
    """Those of its optimizers, of which one such as SGD may hold nothing, or only NNX's step."""
    states = {state.path for state in side.states if state.leaves and state.is_optimizer}
    others = (
        *empty_nodes(side.tree.rebuild({})),
        *(x.tree_path for x in side.states[-1].leaves.values()),
    )
    names = {name for state in side.states for name in state.names}
    return names.union(*(path for path in others if not is_under(path, states)))


def _kind(state: ListedState, by_class: bool) -> Hashable:
    return state.kind.family or (by_class and state.kind.name, frozenset(state.kind.fields))


def _marks(state: ListedState) -> dict[Path, int]:
    """Each of its names and each tail of them, with its depth. One side may lie deeper."""
    return {mark: at for at, name in enumerate(state.names) for mark in ((name,), state.names[at:])}


def _is_in_order(states: list[Parts]) -> bool:
    pairs = itertools.pairwise(parts[0] for parts in states)
    return all(b.route[common_prefix_length(a.path, b.path)].keeps_order for a, b in pairs)


def _joined(states: Parts) -> list[Parts]:
    joined: list[Parts] = []
    for state in states:
        fitting = [p for p in joined if all(are_in_one_partition(state, other) for other in p)]
        if fitting:
            next((p for p in fitting if p[0].names == state.names), fitting[0]).append(state)
        else:
            joined.append([state])
    return joined

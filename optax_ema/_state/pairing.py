"""Which states of an old optimizer belong to which of a new one."""

import collections
from collections.abc import Hashable, Iterator
from typing import TypeAlias

import numpy as np

from optax_ema._base.checks import is_traced
from optax_ema._base.trees import show
from optax_ema._base.types import Leaf, Path
from optax_ema._nadam import NAdamLeafState, NAdamState
from optax_ema._state.inventory import State
from optax_ema._state.search import are_parts_of_one, fork

# One state or, under `optax.partition`, its parts.
Parts: TypeAlias = list[State]


def partners(new: list[State], old: list[State]) -> Iterator[tuple[Parts, Parts]]:
    by_class = all(state.is_live for state in (*new, *old))
    by_profile = not any(is_traced(x) for state in (*new, *old) for x in power_profile(state))
    kinds = collections.defaultdict[Hashable, tuple[Parts, Parts]](lambda: ([], []))
    for side, states in enumerate((new, old)):
        for state in states:
            if state.entries:
                profile = (float(np.float32(x)) if by_profile else 0 for x in power_profile(state))
                kinds[_kind(state, by_class), *profile][side].append(state)

    for news, olds in kinds.values():
        yield from _pair(*([s for s in side if s.per_parameter] for side in (news, olds)))
        # With no leaves to go by, a state pairs by its label. A label that only one side has also
        # pairs with the same state before it was split into labels, or after they were merged.
        news, olds = ([s for s in side if not s.per_parameter] for side in (news, olds))
        labels = dict.fromkeys(state.labels for state in news)
        for label in labels:
            same = [state for state in olds if state.labels == label]
            related = [s for s in olds if s.labels not in labels and _nest(s.labels, label)]
            yield from _pair([state for state in news if state.labels == label], same or related)


def name_among(state: State, states: list[State]) -> Path:
    """What tells a state from the others of its kind, if any: its name, or else its index."""
    others = [
        other.path
        for other in states
        if other is not state
        and _kind(other, by_class=False) == _kind(state, by_class=False)
        and not are_parts_of_one(state.path, other.path)
    ]
    names = [name for name in state.names if not any(name in path for path in others)]
    if others and names:
        return (names[-1],)
    forks = {fork(state.path, path) for path in others}
    return tuple(key for depth, key in enumerate(state.path) if depth in forks)


def is_nadam(state: State) -> bool:
    return state.fields in (NAdamState._fields, NAdamLeafState._fields)


def power_profile(state: State) -> tuple[Leaf, ...]:
    """A power average's width and stride. For any other state it is empty."""
    entries = (state.get("ema_profile", (key,)) for key in ("sigma_rel", "update_every"))
    return tuple(entry.value for entry in entries if entry)


def _kind(state: State, by_class: bool) -> Hashable:
    if is_nadam(state):
        return "NAdam"
    if "hyperparams" in state.fields:  # Without schedules, nnx.state makes its two classes alike.
        return "inject_hyperparams"
    name = state.kind.__name__ if by_class and state.kind else None
    return name, frozenset(state.fields)


def _nest(a: Path, b: Path) -> bool:
    return a[: len(b)] == b[: len(a)]


def _pair(new_states: list[State], old_states: list[State]) -> Iterator[tuple[Parts, Parts]]:
    new, old = _joined(new_states), _joined(old_states)
    count = len(new)
    for names in dict.fromkeys(parts[0].names for parts in new):
        # One side may lie deeper than the other, as under the key `opt_state` of a checkpoint.
        ours, theirs = (
            [p for p in side if names and p[0].names and _nest(p[0].names[::-1], names[::-1])]
            for side in (new, old)
        )
        if len(ours) == len(theirs):
            yield from zip(ours, theirs, strict=True)
            new, old = [p for p in new if p not in ours], [p for p in old if p not in theirs]

    names_decided = len(new) < count and all(parts[0].names for parts in (*new, *old))
    if not new or not old or names_decided:
        return
    # A checkpoint keeps the keys of a named_chain, but not their order.
    order_is_lost = any(
        len({p[0].names for p in side}) > 1 and not side[0][0].is_in_order for side in (new, old)
    )
    if len(new) != len(old) or order_is_lost:
        places = (", ".join(show(parts[0].path) for parts in side) for side in (new, old))
        raise ValueError(
            "opt_state has states of one kind at {}, and old_state at {}, so it is not clear which "
            "belong together. Build the new chain with optax.named_chain, and name the old states "
            'by its keys: migrate(new, {{"opt": old[0], "slow": old[1]}}).'.format(*places)
        )
    yield from zip(new, old, strict=True)


def _joined(states: list[State]) -> list[Parts]:
    joined: list[Parts] = []
    for state in states:
        fitting = [p for p in joined if all(are_parts_of_one(state.path, s.path) for s in p)]
        if fitting:
            next((p for p in fitting if p[0].names == state.names), fitting[0]).append(state)
        else:
            joined.append([state])
    return joined

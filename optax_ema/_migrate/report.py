"""Lists the leaves that a migration starts afresh, and those that it leaves behind.

An entry is a field and a path, such as `mu/head/kernel`. Options are never listed, because the new
ones always win. If a tree has several states of one kind, a prefix tells them apart.
"""

from collections.abc import Container

from optax_ema._common.types import Path
from optax_ema._migrate.compatibility import family_or_fields
from optax_ema._migrate.plan import Plan
from optax_ema._state.classes import Role
from optax_ema._state.inventory import Inventory, ListedState, StateLeaf
from optax_ema._state.route import KeyKind
from optax_ema._state.walk import are_in_one_partition, common_prefix_length


def list_started(new: Inventory, plan: Plan) -> tuple[str, ...]:
    """Returns the entries of the new leaves that are fresh, wholly or where they have grown."""
    wholly_filled = {leaf for leaf, transfer in plan.items() if not transfer.has_grown}
    return _list_leaves(new, excluding=wholly_filled)


def list_dropped(old: Inventory, plan: Plan) -> tuple[str, ...]:
    """Returns the entries of the old leaves that are lost, wholly or where they have shrunk."""
    wholly_kept = set()
    for transfer in plan.values():
        if not transfer.has_shrunk:
            wholly_kept.update(transfer.old_leaves)
    return _list_leaves(old, excluding=wholly_kept)


def _list_leaves(side: Inventory, *, excluding: Container[StateLeaf]) -> tuple[str, ...]:
    """Returns the sorted entries of a side's leaves, other than its options and `excluding`."""
    entries = set()
    for state in side.states:
        remaining = [leaf for leaf in state.leaves.values() if leaf not in excluding]
        listed = [leaf for leaf in remaining if leaf.role is not Role.OPTION]
        if not listed:
            continue
        prefix = _distinguishing_prefix(state, side.states)
        for leaf in listed:
            entries.add("/".join((*prefix, str(leaf))))
    return tuple(sorted(entries))


def _distinguishing_prefix(state: ListedState, all_states: list[ListedState]) -> Path:
    """Returns the keys that tell a state from the others of its kind, or () if there are none.

    That is the innermost dict key that only this state has, such as `slow` in a `named_chain`.
    Failing that, it is the keys at which its path forks from theirs, such as its index in a chain.
    The labels of one partition need no prefix, since their parameters differ.
    """
    kind = family_or_fields(state)
    other_paths = []
    for other in all_states:
        is_same_kind = other is not state and family_or_fields(other) == kind
        if is_same_kind and not are_in_one_partition(state, other):
            other_paths.append(other.path)
    if not other_paths:
        return ()

    for key in reversed(state.keys_of(KeyKind.NAME)):
        if not any(key in path for path in other_paths):
            return (key,)
    fork_depths = {common_prefix_length(state.path, path) for path in other_paths}
    return tuple(key for depth, key in enumerate(state.path) if depth in fork_depths)

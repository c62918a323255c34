"""What the names and labels on the way to a state say about whose it is.

A tree may hold several optimizers, as `{"actor": ..., "critic": ...}` does, and one must not get
another's state. But different names alone prove nothing, since a user may have renamed `"opt"` to
`"optimizer"`. They show two optimizers only if the other side uses the name too, for something
else: a new `"actor"` is not the old `"critic"` if the old tree has an `"actor"` of its own.
"""

from collections.abc import Iterable
from typing import NamedTuple

from optax_ema._common.trees import empty_nodes, is_under
from optax_ema._common.types import Path
from optax_ema._state.inventory import Inventory, ListedState


class _NameConflicts(NamedTuple):
    """Whether a new and an old state each have a name that leads elsewhere on the other side."""

    new_name_is_in_old_tree: bool
    old_name_is_in_new_tree: bool


class OptimizerNames:
    """The names that each side uses, by which the states of different optimizers are told apart."""

    def __init__(self, new: Inventory, old: Inventory) -> None:
        self._names_in_new_tree = _names_in(new)
        self._names_in_old_tree = _names_in(old)
        # The keys of a named_chain name the steps of one optimizer. In a checkpoint they look like
        # the names of optimizers, so they are collected from both sides.
        self._named_chain_keys: set[str] = set()
        for state in (*new.states, *old.states):
            self._named_chain_keys.update(
                step.key for step in state.route if step.is_named_chain_key
            )

    def are_of_different_optimizers(self, new: ListedState, old: ListedState) -> bool:
        """Returns whether either state has a name that the other side uses for something else.

        Only the names outside any wrapper count, and the keys of a `named_chain` do not.
        """
        new_names = set(new.outer_names) - self._named_chain_keys
        old_names = set(old.outer_names) - self._named_chain_keys
        return any(self._conflicts(new_names, old_names))

    def have_swapped_places(self, new: ListedState, old: ListedState) -> bool:
        """Returns whether each of the two states has a name that leads elsewhere on the other side.

        That holds for the two Adam states if the actor has changed from SGD to Adam, and the critic
        from Adam to SGD.
        """
        return all(self._conflicts(set(new.names), set(old.names)))

    def _conflicts(self, new_names: set[str], old_names: set[str]) -> _NameConflicts:
        """Looks for the names that only one of two states has in the other state's tree."""
        only_new = new_names - old_names
        only_old = old_names - new_names
        if not only_new or not only_old:  # One of them merely lies deeper, as under "opt_state".
            return _NameConflicts(new_name_is_in_old_tree=False, old_name_is_in_new_tree=False)
        return _NameConflicts(
            new_name_is_in_old_tree=bool(only_new & self._names_in_old_tree),
            old_name_is_in_new_tree=bool(only_old & self._names_in_new_tree),
        )


def labels_overlap(a: Path, b: Path) -> bool:
    """Returns whether two labels are the same, or one lies within the other.

    The empty label, outside any partition, overlaps with every label.
    """
    return a[: len(b)] == b[: len(a)]


def states_within_label(label: Path, states: Iterable[ListedState]) -> list[ListedState]:
    """Returns the states that lie under this label, directly or in a nested partition."""
    return [state for state in states if state.labels[: len(label)] == label]


def _names_in(side: Inventory) -> set[str]:
    """Returns every key that may be the name of an optimizer in this tree."""
    names: set[str] = set()
    for state in side.states:
        names.update(state.names)

    # An optimizer such as plain SGD may hold nothing, or only NNX's step. Its name then shows only
    # in the path of an empty node, or of a leaf outside any state.
    outside_any_state = side.states[-1].leaves.values()
    other_paths = list(empty_nodes(side.tree.rebuild({})))
    other_paths += [leaf.tree_path for leaf in outside_any_state]
    optimizer_paths = {state.path for state in side.states if state.leaves and state.is_optimizer}
    for path in other_paths:
        if not is_under(path, optimizer_paths):
            names.update(path)
    return names

"""Matches the per-parameter leaves of a new group of states with those of its old group.

1. A leaf matches the old leaf that has the same field, and the same path after `rename`. Labels do
   not matter, so `mu/head/kernel` is found after the head has moved to another label.
2. A leaf that `rename` moves to a path wins over one that was there already. With
   `rename={"a": "b"}`, the new `b` is the old `a`, even if there is an old `b`.
3. Leaves whose path is on one side only may match through a stack, as `layers/w` matches
   `layers/0/w`, `layers/1/w` and so on (see `stacking`). If `layers_0` is on both sides, it matches
   by rule 1 and stays out of the stack.
4. A match holds only if the dtypes are compatible and the shapes are equal, so a wider head starts
   afresh. A leaf that `resize` names needs only the same number of axes.
"""

import collections
from collections.abc import Iterator

from optax_ema._common.sharding.tiles import with_axes, without_axes
from optax_ema._common.types import Path, Shape
from optax_ema._migrate import stacking
from optax_ema._migrate.adafactor import PLACEHOLDER_SHAPE, FactorTracker
from optax_ema._migrate.leaves import have_compatible_dtypes, shape_of
from optax_ema._migrate.model_changes import ModelChanges
from optax_ema._migrate.plan import Plan, Transfer
from optax_ema._migrate.state_pairing import StateGroup
from optax_ema._state.classes import Role
from optax_ema._state.inventory import Inventory, StateLeaf


class LeafMatcher:
    """Matches per-parameter leaves, given how the model has changed."""

    def __init__(self, new: Inventory, old: Inventory, changes: ModelChanges) -> None:
        self._changes = changes
        self._factors = FactorTracker(new, old)

    def plan_per_parameter_leaves(self, new_group: StateGroup, old_group: StateGroup) -> Plan:
        """Returns a transfer for each per-parameter leaf of `new_group` that has a match."""
        new_leaves = self._matchable_leaves(new_group)
        new_by_field = collections.defaultdict(list)
        for leaf in new_leaves:
            new_by_field[leaf.field].append(leaf)
        old_by_field = self._by_destination_field(self._matchable_leaves(old_group), new_leaves)

        plan = {}
        for field, leaves in new_by_field.items():
            for leaf, candidate in self._match_paths(leaves, old_by_field.get(field, [])):
                transfer = self._fit(leaf, candidate)
                if transfer is not None:
                    plan[leaf] = transfer
        return plan

    def _matchable_leaves(self, group: StateGroup) -> list[StateLeaf]:
        """Returns a group's per-parameter leaves, less those that `rename` drops."""
        leaves = []
        for state in group:
            leaves += [leaf for leaf in state.per_parameter if leaf in self._changes.paths]
        return leaves

    def _by_destination_field(
        self, old_leaves: list[StateLeaf], new_leaves: list[StateLeaf]
    ) -> dict[str, list[StateLeaf]]:
        """Returns the old leaves by the field that each goes to.

        That is its own field, unless a resize has swapped Adafactor's `v_row` and `v_col`.
        """
        paths = self._changes.paths
        resizable_factors = {}
        for leaf in new_leaves:
            if leaf.role is Role.FACTOR and leaf in self._changes.resizable:
                resizable_factors[paths[leaf]] = leaf

        by_field = collections.defaultdict(list)
        for old in old_leaves:
            field = old.field
            if old.role is Role.FACTOR and paths[old] in resizable_factors:
                field = self._factors.field_after_resize(resizable_factors[paths[old]], old)
            by_field[field].append(old)
        return by_field

    def _match_paths(
        self, new_leaves: list[StateLeaf], old_leaves: list[StateLeaf]
    ) -> Iterator[tuple[StateLeaf, Transfer]]:
        """Yields the matches within one field by rules 1 to 3, whether their shapes fit or not."""
        paths = self._changes.paths
        stacks = self._changes.stacks
        old_by_path = self._old_leaves_by_path(old_leaves)

        new_unmatched = {}
        for new in new_leaves:
            path = paths[new]
            if path not in old_by_path:
                new_unmatched[path] = new
                continue
            old = _choose_among_same_path(new, old_by_path[path])
            if old is None:
                continue
            if new not in self._changes.resizable:
                stacking.check_same_number_of_layers(stacks, path, new, old)
            yield new, Transfer([old])

        new_paths = {paths[new] for new in new_leaves}
        old_unmatched = {path: old[0] for path, old in old_by_path.items() if path not in new_paths}
        yield from stacking.match_new_stacks(stacks, new_unmatched, old_unmatched)
        yield from stacking.match_old_stacks(stacks, new_unmatched, old_unmatched)

    def _old_leaves_by_path(self, old_leaves: list[StateLeaf]) -> dict[Path, list[StateLeaf]]:
        """Returns the old leaves at each matching path, where renamed ones displace the others."""
        by_path = collections.defaultdict(list)
        for leaf in old_leaves:
            by_path[self._changes.paths[leaf]].append(leaf)
        for path, leaves in by_path.items():
            renamed = [leaf for leaf in leaves if leaf in self._changes.renamed]
            by_path[path] = renamed or leaves
        return by_path

    def _fit(self, new: StateLeaf, transfer: Transfer) -> Transfer | None:
        """Returns the transfer with any resize noted in it, or None if it does not fit (rule 4)."""
        if not all(have_compatible_dtypes(old, new) for old in transfer.old_leaves):
            return None
        old_shape = _shape_before_resize(transfer)
        new_shape = shape_of(new)
        if old_shape == new_shape:
            return transfer
        if new not in self._changes.resizable or len(old_shape) != len(new_shape):
            return None
        # In a stack an old factor may be that of another axis, and a placeholder is no factor.
        is_placeholder = PLACEHOLDER_SHAPE in (old_shape, new_shape)
        if new.role is Role.FACTOR and (transfer.stack_axes or is_placeholder):
            return None
        sizes = list(zip(new_shape, old_shape, strict=True))
        return transfer._replace(
            has_grown=any(new_size > old_size for new_size, old_size in sizes),
            has_shrunk=any(new_size < old_size for new_size, old_size in sizes),
        )


def _choose_among_same_path(new: StateLeaf, candidates: list[StateLeaf]) -> StateLeaf | None:
    """Returns the one old leaf that matches among those at a new leaf's path, if there is one."""
    if len(candidates) > 1:  # Under optax.flatten, each label has a vector at the same path.
        same_label = [old for old in candidates if old.state.labels == new.state.labels]
        candidates = [old for old in same_label if old.path == new.path]
    return candidates[0] if len(candidates) == 1 else None


def _shape_before_resize(transfer: Transfer) -> Shape:
    """Returns the shape of a transfer's old value, once that is stacked or split."""
    shape = shape_of(transfer.old_leaves[0])
    if transfer.layer_counts:
        return with_axes(shape, dict(zip(transfer.stack_axes, transfer.layer_counts, strict=True)))
    return without_axes(shape, transfer.layer_to_take)

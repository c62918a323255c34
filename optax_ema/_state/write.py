"""Changing an EMA from outside the optimizer's step.

`reset_ema` and `set_ema_params` each say what a leaf of the state becomes, by its role, and
`rewrite` puts those values into the tree. `update_ema` runs the EMA's own `update` instead.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ema._common import checks
from optax_ema._common.storage import read, store_like, zeros_for
from optax_ema._common.trees import Leaves, is_numeric
from optax_ema._common.types import Count, Leaf, Name, OptState, Params, Path, PyTree
from optax_ema._common.variables import update_if_nnx_object
from optax_ema._ema.start import without_fresh_mark
from optax_ema._ema.targets import TowardParams, update_toward
from optax_ema._state import flattened
from optax_ema._state.classes import Role
from optax_ema._state.inventory import Inventory, StateLeaf
from optax_ema._state.read import has_values
from optax_ema._state.search import find_all_emas, find_ema, leaves_of
from optax_ema._state.walk import FoundState


def reset_ema(opt_state: OptState, params: Params, *, name: Name = None) -> OptState:
    """Restarts an EMA from `params`, with its count and its warmup. All else is untouched.

    Call it when you load other weights in mid-run. Before the first update it is not needed.

    Args:
        opt_state: Any tree that holds an EMA.
        params: The parameters to start from.
        name: As in `ema_params`.

    Returns:
        The new `opt_state`. An `nnx.Optimizer` or an `nnx.EMA` is changed in place, and returned.

    Examples:
        >>> state = optax.chain(oe.nadam(), oe.ema()).init({"w": 0.0})
        >>> oe.ema_params(oe.reset_ema(state, {"w": 5.0}))
        {'w': Array(5., dtype=float32)}
    """
    parts = find_ema(opt_state, name)
    weights = leaves_to_store(parts, params, "params")

    def reset_value(leaf: StateLeaf) -> Leaf | None:
        if leaf.role is None:
            return None  # Such as a key that the user has added to a restored state.
        if leaf.role is Role.AVERAGE:
            return weights[leaf.path]
        if leaf.role is Role.PROFILE:
            # A negative `sigma_rel` marks a profile that changed in mid-run. A reset clears it.
            return abs(read(leaf.value))
        return zeros_for(leaf.value)

    return rewrite(opt_state, reset_value, parts)


def set_ema_params(
    opt_state: OptState, values: Params, *, name: Name = None, step: Count | None = None
) -> OptState:
    """Replaces the values of an EMA. It is the inverse of `ema_params`.

    Use it to prune, re-tie or load an EMA. A debiased EMA gets full weight, and the residual of a
    compensated one becomes zero.

    Args:
        opt_state: Any tree that holds an EMA.
        values: A tree like the parameters. Leaves that are not averaged are ignored.
        name: As in `ema_params`.
        step: The calls of the EMA so far, from which its warmup resumes. None keeps the count,
            and is an error if that is known to be 0, where a warmup would erase the values.

    Returns:
        The new `opt_state`. An `nnx.Optimizer` or an `nnx.EMA` is changed in place, and returned.

    Examples:
        >>> state = oe.set_ema_params(oe.ema().init({"w": 0.0}), {"w": 2.0}, step=1000)
        >>> print(oe.ema_params(state)["w"], state.ema_count)
        2.0 1000
    """
    parts = find_ema(opt_state, name)
    leaves = leaves_to_store(parts, values, "values")
    count = checked_ema_count(parts, step)
    return with_ema_values(opt_state, parts, leaves, ema_count=count)


def update_ema(tx: optax.GradientTransformation, ema_state: OptState, tree: PyTree) -> OptState:
    """Advances an EMA toward any tree: batch statistics, a whole model, a saved checkpoint.

    It starts from the tree that `init` saw, as PyTorch's EMAs do. Integer and bool leaves and PRNG
    keys are copied.

    Args:
        tx: An EMA or another weight average, or a chain of them, with no optimizer in it.
        ema_state: Its state, from `tx.init(tree)`.
        tree: The values to move toward.

    Returns:
        The new `ema_state`.

    Examples:
        >>> tx = oe.ema(0.5)
        >>> state = oe.update_ema(tx, tx.init({"mean": 0.0, "seen": 0}), {"mean": 1.0, "seen": 8})
        >>> oe.ema_params(state)
        {'mean': Array(0.5, dtype=float32), 'seen': Array(8, dtype=int32)}
    """
    find_all_emas(ema_state)  # It raises an error if there is none.
    updates, new_state = _update_toward_tree(tx, ema_state, tree)

    # An EMA returns the very updates that it was given, and an optimizer does not. But a `jit`
    # around `tx.update` returns new arrays in either case, so those need a closer look.
    if not _have_identical_leaves(updates, tree):
        _check_updates_unchanged(tx, ema_state, tree)
    return new_state


def _update_toward_tree(
    tx: optax.GradientTransformation, state: OptState, tree: PyTree
) -> tuple[PyTree, OptState]:
    """Calls `tx.update` with `tree` as both the updates and the parameters.

    `TowardParams` has each EMA move toward the parameters themselves, without adding the updates.
    """
    return update_toward(TowardParams(), tx, tree, state, tree)


def _have_identical_leaves(a: PyTree, b: PyTree) -> bool:
    """Returns whether the leaves of two trees are the same objects, and not merely equal."""
    ids_in_a = [id(leaf) for leaf in jax.tree.leaves(a)]
    ids_in_b = [id(leaf) for leaf in jax.tree.leaves(b)]
    return ids_in_a == ids_in_b


def _check_updates_unchanged(
    tx: optax.GradientTransformation, state: OptState, tree: PyTree
) -> None:
    """Raises an error if `tx` changes its updates. It traces `tx`, but does not run it."""
    arrays = jax.tree.map(lambda leaf: leaf if is_numeric(leaf) else None, tree)
    if _true_if_updates_unchanged.eval_shape(tx, state, arrays) is None:
        raise ValueError(
            "tx changes its updates, so it is more than an EMA. Pass the EMA alone, "
            "with a state of its own from its init(tree)."
        )


@functools.partial(jax.jit, static_argnums=0)  # The trace is cached for each `tx`.
def _true_if_updates_unchanged(
    tx: optax.GradientTransformation, state: OptState, tree: PyTree
) -> bool | None:
    """Returns True if `tx` returns the very updates that it is given, and else None.

    The caller sees only the result's shape, which tells True from None, but not from False.
    """
    with jax.disable_jit():  # So a `jit` around `tx.update` makes no new tracers.
        updates, _ = _update_toward_tree(tx, state, tree)
    return True if _have_identical_leaves(updates, tree) else None


def leaves_to_store(parts: list[FoundState], tree: Params, argument: str) -> dict[Path, Leaf]:
    """Returns the leaves of `tree` that an EMA has, by the paths under which it stores them.

    Args:
        parts: The parts of the EMA. If it is flattened, the result is one vector.
        tree: A tree like the parameters.
        argument: What to call `tree` in the error for when it does not fit the EMA.
    """
    stored = leaves_of(parts, "ema_params")
    given = Leaves(tree)
    if flattened.is_flattened(stored, given):
        return {(): flattened.join(given, stored[()].dtype)}
    return stored.match(given, argument, allow_extra=True)


def checked_ema_count(parts: list[FoundState], step: Count | None) -> Count | None:
    """Returns the count to give an EMA along with new values, or None to keep its own.

    It raises an error if `step` is not a count, or is None while the EMA's is known to be 0.
    """
    if step is not None:
        return checks.whole_number("step", step, 0)
    for part in parts:
        count = part.scalar("ema_count")
        if has_values(count) and not np.any(np.asarray(count)):
            raise ValueError(
                "The EMA's count is 0, so a warmup would erase the values on the next step. "
                "Pass step=, the number of steps that they have averaged. With a constant decay it "
                "may be 0."
            )
    return None


def with_ema_values(
    opt_state: OptState,
    parts: list[FoundState],
    leaves: Mapping[Path, Leaf],
    *,
    ema_count: Leaf | None = None,
    ema_decay: Leaf | None = None,
) -> OptState:
    """Returns `opt_state` with new values in an EMA, which then has full weight and no residual.

    Args:
        opt_state: The whole tree.
        parts: The parts of the EMA.
        leaves: The new values, as `leaves_to_store` returns them.
        ema_count: The new count. None keeps the present one.
        ema_decay: The new last decay. None keeps the present one, without the mark of a fresh EMA.
    """

    def new_value(leaf: StateLeaf) -> Leaf | None:
        if leaf.role is Role.AVERAGE:
            return leaves[leaf.path]
        if leaf.role is Role.RESIDUAL:
            return zeros_for(leaf.value)
        if leaf.role is Role.DEBIAS_WEIGHT:
            return 1.0
        if leaf.field == "ema_count":
            return ema_count
        if leaf.field == "ema_decay":
            return clear_fresh_mark(leaf.value) if ema_decay is None else ema_decay
        return None

    return rewrite(opt_state, new_value, parts)


def clear_fresh_mark(decay: Leaf) -> Leaf:
    """Returns an `ema_decay` without the negative value by which `init` marks a fresh EMA.

    With that mark, the first update would replace the EMA's values by the live weights.
    """
    if isinstance(decay, jax.ShapeDtypeStruct):
        return decay
    return without_fresh_mark(read(decay))


def rewrite(
    opt_state: OptState,
    new_value: Callable[[StateLeaf], Leaf | None],
    parts: Iterable[FoundState] = (),
) -> OptState:
    """Returns a copy of a tree with some leaves replaced, each in the format of the old leaf.

    An NNX object is changed in place instead, as is usual in NNX.

    Args:
        opt_state: The whole tree.
        new_value: Returns the new value for a leaf, or None to keep the leaf.
        parts: The states for whose leaves `new_value` is called. By default it is called for all.
    """
    inventory = Inventory(opt_state)
    part_paths = {part.path for part in parts}
    replacements = {}
    for leaf in inventory.leaves:
        if part_paths and leaf.state.path not in part_paths:
            continue
        value = new_value(leaf)
        if value is None:
            continue
        if np.shape(value) != np.shape(leaf.value):  # Under pmap, a count has an axis of devices.
            value = jnp.full(np.shape(leaf.value), value)
        replacements[leaf.tree_path] = store_like(value, leaf.value)
    return update_if_nnx_object(opt_state, inventory.tree.rebuild(replacements))

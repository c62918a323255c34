"""Changing an average from outside the optimizer's step."""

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
from optax_ema._ema.targets import TowardParams, update_toward
from optax_ema._ema.start import without_fresh_mark
from optax_ema._state import flattened
from optax_ema._state.classes import Role
from optax_ema._state.inventory import Inventory, StateLeaf
from optax_ema._state.read import has_values
from optax_ema._state.search import find_all_emas, find_ema, leaves_of
from optax_ema._state.walk import FoundState


def reset_ema(opt_state: OptState, params: Params, *, name: Name = None) -> OptState:
    """Starts an average again from `params`, its count and warmup too. All else is untouched.

    Call it when you load other weights in mid-run. Before the first update it is not needed.

    Args:
        opt_state: Any tree that holds an average.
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
    leaves = as_stored(parts, params, "params")

    def fresh(leaf: StateLeaf) -> Leaf:
        if leaf.role is Role.PROFILE:
            return abs(read(leaf.value))
        return (
            leaves[leaf.path] if leaf.role is Role.AVERAGE else leaf.role and zeros_for(leaf.value)
        )

    return rewrite(opt_state, fresh, parts)


def set_ema_params(
    opt_state: OptState, values: Params, *, name: Name = None, step: Count | None = None
) -> OptState:
    """Replaces the values of an average: the inverse of `ema_params`.

    Use it to prune, re-tie or load an average. A debiased average gets full weight, and a residual
    becomes zero.

    Args:
        opt_state: Any tree that holds an average.
        values: A tree like the parameters. Leaves that are not averaged are ignored.
        name: As in `ema_params`.
        step: The calls of the average so far, from which its warmup goes on. None keeps the count,
            and is an error if that is known to be 0, where a warmup would erase the values.

    Returns:
        The new `opt_state`. An `nnx.Optimizer` or an `nnx.EMA` is changed in place, and returned.

    Examples:
        >>> state = oe.set_ema_params(oe.ema().init({"w": 0.0}), {"w": 2.0}, step=1000)
        >>> print(oe.ema_params(state)["w"], state.ema_count)
        2.0 1000
    """
    parts = find_ema(opt_state, name)
    leaves = as_stored(parts, values, "values")
    return with_ema_values(opt_state, parts, leaves, ema_count=checked_step(parts, step))


def checked_step(parts: list[FoundState], step: Count | None) -> Count | None:
    """The count for new values. None keeps the average's own, unless that is known to be 0."""
    if step is not None:
        return checks.whole_number("step", step, 0)
    for count in (part.scalar("ema_count") for part in parts):
        if has_values(count) and not np.any(np.asarray(count)):
            raise ValueError(
                "The average's count is 0, so a warmup would erase the values on the next step. "
                "Pass step=, the number of steps that they have averaged. With a constant decay it "
                "may be 0."
            )
    return None


def update_ema(tx: optax.GradientTransformation, ema_state: OptState, tree: PyTree) -> OptState:
    """Advances an average toward any tree: batch statistics, a whole model, a saved checkpoint.

    It starts from the tree that `init` saw, as PyTorch's EMAs do. Integer and bool leaves and PRNG
    keys are copied.

    Args:
        tx: An average, or a chain of averages, with no optimizer in it.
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
    find_all_emas(ema_state)  # For its error.
    passed, new_state = update_toward(TowardParams(), tx, tree, ema_state, tree)
    if _are_same(passed, tree):
        return new_state
    arrays = jax.tree.map(lambda leaf: leaf if is_numeric(leaf) else None, tree)
    if _passes_updates.eval_shape(tx, ema_state, arrays) is None:
        raise ValueError(
            "tx changes its updates, so it is more than an average. Pass the average alone, "
            "with a state of its own from its init(tree)."
        )
    return new_state


def _are_same(a: PyTree, b: PyTree) -> bool:
    return list(map(id, jax.tree.leaves(a))) == list(map(id, jax.tree.leaves(b)))


@functools.partial(jax.jit, static_argnums=0)
def _passes_updates(tx: optax.GradientTransformation, state: OptState, tree: PyTree) -> bool | None:
    """True or None, which shows without running it. It sees through a `jit` around `tx.update`."""
    with jax.disable_jit():
        return _are_same(update_toward(TowardParams(), tx, tree, state, tree)[0], tree) or None


def with_ema_values(
    opt_state: OptState, parts: list[FoundState], leaves: Mapping[Path, Leaf], **numbers: Leaf
) -> OptState:
    """`opt_state` with new values in an average, and new `numbers` in the fields of those names."""

    def value(leaf: StateLeaf) -> Leaf:
        if leaf.role is Role.AVERAGE:
            return leaves[leaf.path]
        if leaf.role is Role.RESIDUAL:
            return zeros_for(leaf.value)
        if leaf.field == "ema_decay" and numbers.get("ema_decay") is None:
            return clear_fresh_mark(leaf.value)
        return 1.0 if leaf.role is Role.DEBIAS_WEIGHT else numbers.get(leaf.field)

    return rewrite(opt_state, value, parts)


def clear_fresh_mark(decay: Leaf) -> Leaf:
    """Returns the `ema_decay` of a state whose first update is to keep its values."""
    return decay if isinstance(decay, jax.ShapeDtypeStruct) else without_fresh_mark(read(decay))


def as_stored(parts: list[FoundState], tree: Params, argument: str) -> dict[Path, Leaf]:
    stored, given = leaves_of(parts, "ema_params"), Leaves(tree)
    if flattened.is_flattened(stored, given):
        return {(): flattened.join(given, stored[()].dtype)}
    return stored.match(given, argument, allow_extra=True)


def rewrite(
    opt_state: OptState, value: Callable[[StateLeaf], Leaf], parts: Iterable[FoundState] = ()
) -> OptState:
    """A copy in which each leaf of `parts`, or of all, has its `value`, unless that is None.

    An NNX object is changed in place instead, as is usual in NNX.
    """
    inventory, paths, values = Inventory(opt_state), {part.path for part in parts}, {}
    for leaf in (leaf for leaf in inventory.leaves if leaf.state.path in paths or not paths):
        if (new := value(leaf)) is not None:
            has_axis = np.shape(new) != np.shape(leaf.value)  # As a number has under pmap.
            new = jnp.full(np.shape(leaf.value), new) if has_axis else new
            values[leaf.tree_path] = store_like(new, leaf.value)
    return update_if_nnx_object(opt_state, inventory.tree.rebuild(values))

"""Changing an average from outside the optimizer's step."""

import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ema._base import checks
from optax_ema._base.trees import Leaves, is_numeric, strings
from optax_ema._base.types import Count, KeyPath, Leaf, Name, OptState, Params, Path, PyTree, Scalar
from optax_ema._ema.moving import TowardParams, update_by
from optax_ema._state import flattened
from optax_ema._state.search import find_average, find_averages, leaves_of
from optax_ema._state.walk import FoundState, class_of
from optax_ema._storage import HeldLeaves, placed_like, read, zeroed


def reset_ema(opt_state: OptState, params: Params, *, name: Name = None) -> OptState:
    """Starts an average again from `params`, its count and warmup too. All else is untouched.

    Call it when weights are loaded after `init`, or the average keeps the random ones.

    Args:
        opt_state: Any tree that holds an average.
        params: The parameters to start from.
        name: As in `ema_params`.

    Returns:
        The new `opt_state`.

    Examples:
        >>> state = optax.chain(oe.nadam(), oe.ema()).init({"w": 0.0})
        >>> oe.ema_params(oe.reset_ema(state, {"w": 5.0}))
        {'w': Array(5., dtype=float32)}
    """
    parts = find_average(opt_state, name)
    leaves = as_stored(parts, params, "params")

    def fields(part: FoundState) -> dict[str, PyTree]:
        starting_at_zero = ("ema_count", "ema_decay", "ema_weight", "ema_residual")
        fresh = {field: zeroed(part.field(field)) for field in starting_at_zero}
        profile = Leaves(part.field("ema_profile")).map(lambda x: placed_like(abs(read(x)), x))
        average = refilled(part.field("ema_params"), leaves)
        return fresh | {"ema_params": average, "ema_profile": profile}

    return rewrite(opt_state, parts, fields)


def set_ema_params(
    opt_state: OptState, values: Params, *, name: Name = None, step: Count | None = None
) -> OptState:
    """Replaces the values of an average: the inverse of `ema_params`.

    Use it to prune, re-tie or load an average. A debiased average gets full weight, and a residual
    becomes zero.

    Args:
        opt_state: Any tree that holds an average.
        values: A tree like the parameters. Leaves that the average masks out are ignored.
        name: As in `ema_params`.
        step: The calls of the average so far, from which its warmup goes on. None keeps the count,
            and is an error if that is known to be 0, where a warmup would erase the values.

    Returns:
        The new `opt_state`.

    Examples:
        >>> state = oe.set_ema_params(oe.ema().init({"w": 0.0}), {"w": 2.0}, step=1000)
        >>> print(oe.ema_params(state)["w"], state.ema_count)
        2.0 1000
    """
    parts = find_average(opt_state, name)
    leaves = as_stored(parts, values, "values")
    count = checked_step(parts, step)
    return rewrite(opt_state, parts, lambda part: fields_holding(part, leaves, count))


def checked_step(parts: list[FoundState], step: Count | None) -> Count | None:
    """The count for new values. None keeps the average's own, unless that is known to be 0."""
    if step is not None:
        return checks.whole("step", step, 0)
    for count in (part.scalar("ema_count") for part in parts):
        is_known = not (checks.is_traced(count) or isinstance(count, jax.ShapeDtypeStruct))
        if is_known and not np.any(np.asarray(count)):
            raise ValueError(
                "The average's count is 0, so a warmup would erase the values on the next step. "
                "Pass step=, the number of steps that they have averaged. With a constant decay it "
                "may be 0."
            )
    return None


def update_ema(tx: optax.GradientTransformation, ema_state: OptState, tree: PyTree) -> OptState:
    """Advances an average toward any tree: batch statistics, a whole model, a saved checkpoint.

    Integer and bool leaves and PRNG keys are copied.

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
    find_averages(ema_state)  # For its error.
    passed, new_state = update_by(TowardParams(), tx, tree, ema_state, tree)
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
        return _are_same(update_by(TowardParams(), tx, tree, state, tree)[0], tree) or None


def fields_holding(
    part: FoundState, leaves: Mapping[Path, Leaf], count: Count | None = None
) -> dict[str, PyTree]:
    """The fields that change when an average is given new values, and perhaps a count."""
    scalars = {"ema_weight": 1.0} | ({} if count is None else {"ema_count": count})
    return filled_with(part, scalars) | {
        "ema_params": refilled(part.field("ema_params"), leaves),
        "ema_residual": zeroed(part.field("ema_residual")),
    }


def filled_with(part: FoundState, scalars: Mapping[str, Scalar]) -> dict[str, PyTree]:
    """Fields of one number each, which under pmap has an axis."""

    def full(field: str, value: Scalar) -> PyTree:
        return Leaves(part.field(field)).map(lambda x: placed_like(jnp.full(np.shape(x), value), x))

    return {field: full(field, value) for field, value in scalars.items()}


def as_stored(parts: list[FoundState], tree: Params, argument: str) -> dict[Path, Leaf]:
    stored, given = leaves_of(parts, "ema_params"), Leaves(tree)
    if flattened.is_flattened(stored, given):
        return {(): flattened.join(given, stored[()].dtype)}
    return stored.match(given, argument)


def refilled(tree: PyTree, values: Mapping[Path, Leaf]) -> PyTree:
    """A state's tree with new values, in the dtypes and shardings of the old."""
    leaves = HeldLeaves(tree)
    return leaves.rebuild({path: placed_like(values[path], old) for path, old in leaves.items()})


def rewrite(
    opt_state: OptState,
    parts: list[FoundState],
    fields: Callable[[FoundState], Mapping[str, PyTree]],
) -> OptState:
    """A copy of `opt_state` in which each part has the given fields replaced."""
    by_path = {part.path: part for part in parts}
    kinds = [part.kind for part in parts]

    def replace(keys: KeyPath, node: PyTree) -> PyTree:
        part = by_path.get(strings(keys))
        if part is None:
            return node
        if isinstance(node, Mapping):
            return type(node)({**node, **{k: v for k, v in fields(part).items() if k in node}})  # type: ignore[call-arg]
        return node._replace(**fields(part))

    def is_like_a_part(node: PyTree) -> bool:
        return class_of(node, kinds) in kinds

    return jax.tree.map_with_path(replace, opt_state, is_leaf=is_like_a_part)

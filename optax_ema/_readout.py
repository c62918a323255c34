"""Reading, resetting and advancing an average from outside the optimizer's step."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ema._ema import TOWARD_PARAMS, ParamsEmaState
from optax_ema._placement import copied, placed_like, zeroed
from optax_ema._search import Found, find_all, find_average, leaves_of, merged, rewrite
from optax_ema._trees import Leaves, Path, PyTree, is_masked, is_vector, show


def ema_params(opt_state: PyTree, params: PyTree = None, *, name: Any = None) -> PyTree:
    """A copy of the averaged parameters, from anywhere in an optimizer's state.

    It looks through Optax's wrappers, NNX's, and the dicts of a checkpoint restored without a
    template, and merges the parts of `optax.partition`. It works under `jit`.

    Args:
        opt_state: Any tree that holds an average.
        params: The live parameters. The result takes their structure, dtypes and shardings, and
            their values where the average has none. Without them it is returned as stored.
        name: Chooses among several averages: any key on the way, such as of `optax.named_chain`.

    Examples:
        >>> tx = optax.named_chain(("fast", oe.ema(0.5)), ("slow", oe.ema(0.75)))
        >>> state = oe.update_ema(tx, tx.init({"w": 0.0}), {"w": 1.0})
        >>> oe.ema_params(state, name="slow")
        {'w': Array(0.25, dtype=float32)}
    """
    parts = find_average(opt_state, name)
    stored = leaves_of(parts, "ema_params")
    if params is not None:
        return shaped_like(stored, params)
    refuse_holes(stored)
    return copied(merged(parts, "ema_params"))


def reset_ema(opt_state: PyTree, params: PyTree, *, name: Any = None) -> PyTree:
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
    stored, live = leaves_of(parts, "ema_params"), Leaves(params)
    values: dict[Path, Any]
    if _is_flattened(stored, live):
        dtype = stored[()].dtype
        values = {(): jnp.concatenate([jnp.ravel(jnp.asarray(x, dtype)) for x in live.values()])}
    else:
        values = stored.match(live, "params")

    def fields(part: Found) -> dict[str, PyTree]:
        starting_at_zero = ("ema_count", "ema_decay", "ema_weight", "ema_residual")
        fresh = {field: zeroed(part.field(field)) for field in starting_at_zero}
        return fresh | {"ema_params": refilled(part.field("ema_params"), values)}

    return rewrite(opt_state, parts, fields)


def update_ema(tx: optax.GradientTransformation, ema_state: PyTree, tree: PyTree) -> PyTree:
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
    if not find_all(ema_state, ParamsEmaState):
        find_average(ema_state)  # For its error, which lists what is there instead.
    update = optax.with_extra_args_support(tx).update
    passed, new_state = update(tree, ema_state, tree, **{TOWARD_PARAMS: True})
    if list(map(id, jax.tree.leaves(passed))) != list(map(id, jax.tree.leaves(tree))):
        raise ValueError(
            "tx changes its updates, so it is more than an average. Pass the average alone, "
            "with a state of its own from its init(tree)."
        )
    return new_state


def shaped_like(stored: Leaves, params: PyTree) -> PyTree:
    """Copies of the stored leaves in the form of `params`, whose own leaves fill the holes."""
    live = Leaves(params)
    if _is_flattened(stored, live):
        pieces = jnp.split(stored[()], np.cumsum([np.size(x) for x in live.values()])[:-1])
        values = {
            p: piece.reshape(np.shape(live[p])) for p, piece in zip(live, pieces, strict=True)
        }
    else:
        values = {path: stored[path] for path in stored.match(live, "params")}
    return live.rebuild(
        {p: placed_like(values[p], x) if p in values else copied(x) for p, x in live.items()}
    )


def refuse_holes(stored: Leaves) -> None:
    for path, hole in stored.holes.items():
        if is_masked(hole):
            raise ValueError(
                f"The average has no value at {show(path)}, which is masked out. "
                "Pass params, to fill it from the live parameters."
            )


def refilled(tree: PyTree, values: Mapping[Path, Any]) -> PyTree:
    """A state's tree with new values, in the dtypes and shardings of the old."""
    leaves = Leaves(tree)
    return leaves.rebuild({path: placed_like(values[path], old) for path, old in leaves.items()})


def _is_flattened(stored: Leaves, live: Leaves) -> bool:
    """Whether the average is the one vector that `optax.flatten` makes of all the parameters."""
    vector: Any = stored.get(())
    if not is_vector(vector) or is_vector(live.get(())):
        return False
    size = sum(np.size(leaf) for leaf in live.values())
    if size != np.size(vector):
        raise ValueError(
            f"params has {size} elements, but the average is one vector of {np.size(vector)}. "
            "Pass the tree that the state was made from."
        )
    return True

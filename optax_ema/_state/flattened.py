"""Splitting and joining an EMA under `optax.flatten`, which is one vector for all the parameters.

The vector has the parameters in the order of their leaves, but keeps no record of that order. This
matters for numbered layers. A model that trains as `{2: a, 10: b}` has the vector `[a, b]`. A
checkpoint restores it as `{"2": a, "10": b}`, whose leaves JAX sorts as `b, a`. For such keys,
`split` confirms the order by the values, and `join` raises an error.
"""

import jax
import jax.numpy as jnp
import numpy as np

from optax_ema._common.checks import is_traced
from optax_ema._common.storage import read
from optax_ema._common.trees import Leaves, is_vector
from optax_ema._common.types import DType, Leaf, Path

_AMBIGUOUS_ORDER = (
    'params has keys such as "10" and "2", which sort one way as text and another as numbers, and '
    "optax.flatten keeps no record of the order in its vector."
)


def is_one_vector(leaves: Leaves) -> bool:
    """Returns whether a tree is a vector and nothing else, bare or in an NNX Variable."""
    if len(leaves.leaf_keys) != 1 or not is_vector(leaves.get(())):
        return False
    keys = leaves.leaf_keys[()].full
    if not keys:
        return True
    # A parameter that is named "value" has the empty path too. That key is a Variable's only in
    # NNX's state or in a checkpoint of it, and those are open-ended.
    return leaves.open_ended and keys == ("value",)


def is_flattened(stored: Leaves, live: Leaves) -> bool:
    """Returns whether the `stored` EMA is the vector that `optax.flatten` makes of `live`.

    It raises an error if the EMA is one vector, but of another size than the live weights.
    """
    if not is_one_vector(stored):
        return False
    vector = stored[()]
    if () in live and np.shape(live[()]) == np.shape(vector):
        return False  # The parameters are one vector themselves.

    size = sum(np.size(leaf) for leaf in live.values())
    if size != np.size(vector):
        raise ValueError(
            f"params has {size} elements, but the EMA is one vector of {np.size(vector)}. "
            "Pass the tree that the state was made from."
        )
    return True


def split(vector: Leaf, live: Leaves) -> dict[Path, jax.Array]:
    """Returns the piece of the vector for each live weight, in that weight's shape.

    It raises an error if the keys allow two orders, and the values do not confirm that of `live`.
    """
    vector = read(vector)
    pieces = _split_in_order(vector, live, list(live))
    numeric_order = _order_with_numeric_keys(live)
    if numeric_order == list(live):
        return pieces

    if any(is_traced(leaf) for leaf in (vector, *live.values())):
        raise ValueError(
            f"{_AMBIGUOUS_ORDER} Under jit it cannot be confirmed. Read outside jit, or leave "
            "params out and split the vector with jax.flatten_util.ravel_pytree."
        )
    other_pieces = _split_in_order(vector, live, numeric_order)
    if all(np.array_equal(pieces[path], other_pieces[path]) for path in live):
        return pieces

    # An EMA lies near the weights that it follows, so the right order is clearly the nearer one.
    is_confirmed = _squared_distance(pieces, live) < _squared_distance(other_pieces, live) / 2
    if not is_confirmed:
        raise ValueError(
            f"{_AMBIGUOUS_ORDER} Pass the live parameters, with the keys of their training."
        )
    return pieces


def join(live: Leaves, dtype: DType) -> jax.Array:
    """Returns all the leaves as one vector, or raises an error if their keys allow two orders."""
    if _order_with_numeric_keys(live) != list(live):
        raise ValueError(
            f"{_AMBIGUOUS_ORDER} Pass the vector that jax.flatten_util.ravel_pytree makes of a "
            "tree with the keys of the training."
        )
    pieces = [jnp.ravel(jnp.asarray(leaf, dtype)) for leaf in live.values()]
    return jnp.concatenate(pieces)


def _split_in_order(vector: Leaf, live: Leaves, order: list[Path]) -> dict[Path, jax.Array]:
    """Returns the piece for each live weight, if the vector has the weights in this order."""
    sizes = [np.size(live[path]) for path in order]
    boundaries = np.cumsum(sizes)[:-1]
    pieces = zip(order, jnp.split(vector, boundaries), strict=True)
    return {path: piece.reshape(np.shape(live[path])) for path, piece in pieces}


def _order_with_numeric_keys(live: Leaves) -> list[Path]:
    """Returns the paths in the order that they would have if keys such as "10" were numbers.

    Among siblings, the numbers come first, by value. The other keys keep their present order.
    """
    first_seen: dict[Path, int] = {}  # The rank of each node whose key is not a number.

    def sort_key(path: Path) -> list[tuple[int, int]]:
        keys = live.leaf_keys[path].full
        ranks = []
        for length, key in enumerate(keys, start=1):
            if key.isdecimal():
                ranks.append((0, int(key)))
            else:
                rank = first_seen.setdefault(keys[:length], len(first_seen))
                ranks.append((1, rank))
        return ranks

    return sorted(live, key=sort_key)


def _squared_distance(pieces: dict[Path, jax.Array], live: Leaves) -> float:
    """Returns the sum of squared differences from the live weights, skipping NaNs and shapes."""
    sums = []
    for path, weight in live.items():
        if isinstance(weight, jax.ShapeDtypeStruct):
            continue
        gap = pieces[path] - jnp.asarray(weight, pieces[path].dtype)
        sums.append(float(jnp.nansum(abs(gap) ** 2)))
    return sum(sums)

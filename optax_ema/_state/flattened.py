"""An average under `optax.flatten`, which is one vector for all the parameters."""

import jax
import jax.numpy as jnp
import numpy as np

from optax_ema._common.checks import is_traced
from optax_ema._common.storage import read
from optax_ema._common.trees import Leaves, is_vector
from optax_ema._common.types import DType, Leaf, Path

_AMBIGUOUS = (
    'params has keys such as "10" and "2", which sort one way as text and another as numbers, and '
    "optax.flatten keeps no record of the order in its vector."
)


def is_one_vector(leaves: Leaves) -> bool:
    """Returns whether a tree is a vector and nothing else, bare or in an NNX Variable."""
    if len(leaves.leaf_keys) != 1 or not is_vector(leaves.get(())):
        return False
    # A leaf that is named "value" has no path either. Only NNX's state, which is open-ended, or a
    # checkpoint of it, has that key for a Variable.
    keys = leaves.leaf_keys[()].full
    return not keys or (leaves.open_ended and keys == ("value",))


def is_flattened(stored: Leaves, live: Leaves) -> bool:
    """Whether the average is the one vector that `optax.flatten` makes of all the parameters."""
    if not is_one_vector(stored):
        return False
    vector = stored[()]
    if () in live and np.shape(live[()]) == np.shape(vector):
        return False
    size = sum(np.size(leaf) for leaf in live.values())
    if size != np.size(vector):
        raise ValueError(
            f"params has {size} elements, but the average is one vector of {np.size(vector)}. "
            "Pass the tree that the state was made from."
        )
    return True


def split(vector: Leaf, live: Leaves) -> dict[Path, jax.Array]:
    vector = read(vector)
    pieces = _pieces(vector, live, list(live))
    if (numeric := _numeric_order(live)) is None:
        return pieces
    if any(is_traced(leaf) for leaf in (vector, *live.values())):
        raise ValueError(
            f"{_AMBIGUOUS} Under jit it cannot be confirmed. Read outside jit, or leave params out "
            "and split the vector with jax.flatten_util.ravel_pytree."
        )
    # The vector keeps no record of its order, but an average lies near the weights that it follows.
    others = _pieces(vector, live, numeric)
    if all(np.array_equal(pieces[path], others[path]) for path in live):
        return pieces
    if not _distance(pieces, live) < _distance(others, live) / 2:
        raise ValueError(f"{_AMBIGUOUS} Pass the live parameters, with the keys of their training.")
    return pieces


def join(live: Leaves, dtype: DType) -> jax.Array:
    if _numeric_order(live) is not None:
        raise ValueError(
            f"{_AMBIGUOUS} Pass the vector that jax.flatten_util.ravel_pytree makes of a tree with "
            "the keys of the training."
        )
    return jnp.concatenate([jnp.ravel(jnp.asarray(x, dtype)) for x in live.values()])


def _pieces(vector: Leaf, live: Leaves, order: list[Path]) -> dict[Path, jax.Array]:
    pieces = jnp.split(vector, np.cumsum([np.size(live[path]) for path in order])[:-1])
    return {p: piece.reshape(np.shape(live[p])) for p, piece in zip(order, pieces, strict=True)}


def _numeric_order(live: Leaves) -> list[Path] | None:
    """The order of the leaves if keys such as "10" and "2" were numbers, where that differs."""
    first_seen: dict[Path, int] = {}

    def rank(path: Path) -> list[tuple[int, int]]:
        return [
            (0, int(key))
            if key.isdecimal()
            else (1, first_seen.setdefault(path[: i + 1], len(first_seen)))
            for i, key in enumerate(path)
        ]

    order = sorted(live, key=lambda path: rank(live.leaf_keys[path].full))
    return None if order == list(live) else order


def _distance(pieces: dict[Path, jax.Array], live: Leaves) -> float:
    arrays = [path for path, leaf in live.items() if not isinstance(leaf, jax.ShapeDtypeStruct)]
    gaps = (pieces[path] - jnp.asarray(live[path], pieces[path].dtype) for path in arrays)
    return sum(float(jnp.nansum(abs(gap) ** 2)) for gap in gaps)

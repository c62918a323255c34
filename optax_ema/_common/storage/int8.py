"""The format of 8 bits, whose leaf is a node of two arrays."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_ema._common.dtypes import NEGATIVE_ZERO, as_float32
from optax_ema._common.sharding.placing import with_dependency_on
from optax_ema._common.storage import int8_formulas as formulas
from optax_ema._common.types import Leaf, PyTree

_SHORTEST_ROW = 64
_WIDEST = 6  # A last axis over this many times the one before is likely to be a vocabulary.


class Coded(NamedTuple):
    """A moment in 8 bits. Its `shape` and `dtype` are those of the numbers that it stands for.

    Attributes:
        codes: int8 for a signed moment, and uint8 for one that is never negative.
        top: The level of each row's largest number. It has length 1 along the row.
    """

    codes: Leaf
    top: Leaf

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float32)

    @property
    def rows(self) -> tuple[int, ...]:
        """The axis that a row runs along, with any others of length 1."""
        return tuple(axis for axis, size in enumerate(self.top.shape) if size == 1)


Coded.__module__ = "optax_ema._low_memory"  # Which is where users' pickles look for it.


def is_quantized(node: PyTree) -> bool:
    """Whether it is a `Coded`, or the mapping that a checkpoint makes of one."""
    if not isinstance(node, Mapping) or len(node) != 2 or set(node) != set(Coded._fields):
        return isinstance(node, Coded)
    dtypes = [getattr(leaf, "dtype", None) for leaf in jax.tree.leaves(dict(node))]
    return dtypes in ([np.int8, np.int16], [np.uint8, np.int16])


def row_axis(shape: tuple[int, ...]) -> int | None:
    """The axis that a row runs along, or None if this shape is too small to be coded."""
    if len(shape) < 2 or max(shape[-2:]) < _SHORTEST_ROW:
        return None
    before, last = shape[-2:]
    is_unfit = last < _SHORTEST_ROW or last > _WIDEST * before
    return len(shape) - (2 if before >= _SHORTEST_ROW and is_unfit else 1)


def template(shape: tuple[int, ...], axis: int, is_signed: bool) -> Coded:
    codes = jax.ShapeDtypeStruct(shape, jnp.int8 if is_signed else jnp.uint8)
    return Coded(codes, jax.ShapeDtypeStruct((*shape[:axis], 1, *shape[axis + 1 :]), jnp.int16))


def has_same_format(held: PyTree, like: Coded) -> bool:
    return holds(held) and (held.codes.dtype, held.rows) == (like.codes.dtype, like.rows)


def holds(held: PyTree) -> bool:
    return isinstance(held, Coded)


def decode(held: Coded) -> jax.Array:
    return (formulas.decode if isinstance(held.codes, np.ndarray) else _decode)(*held)


_decode = jax.jit(formulas.decode)  # Step by step, it would hold several float32 copies.


def encode(each: Sequence[tuple[jax.Array, Coded, jax.Array]], is_divided: bool) -> list[Coded]:
    """Moments that are computed from the same arrays, each with its old self and its noise."""
    each = [(as_float32(x), like, noise) for x, like, noise in each]
    squares = next((x for x, like, _ in each if like.codes.dtype == np.uint8), None)

    def top(x: jax.Array, like: Coded) -> jax.Array:
        # A gradient whose square has overflowed would leave no code for the rest of its row.
        if squares is not None and x is not squares:
            x = jnp.where(jnp.isfinite(squares), x, NEGATIVE_ZERO)
        return formulas.top_of(x, like.codes.dtype, like.rows)

    def codes(x: jax.Array, like: Coded, noise: jax.Array, top: jax.Array) -> jax.Array:
        # The comparison always holds in Adamax, which has Adam's state but takes no root of it.
        is_wary = is_divided if squares is None else abs(x) <= 2 * squares
        return formulas.encode(x, top, like.codes.dtype, noise, is_wary)

    tops = [top(x, like) for x, like, _ in each]
    # So a GPU finds all the tops in one pass over those arrays, and does all the rest in another.
    tops = jax.lax.optimization_barrier(tops) if len(tops) > 1 else tops
    return [Coded(codes(*moment, top), top) for moment, top in zip(each, tops, strict=True)]


def nearest(value: jax.Array, like: Coded) -> Coded:
    return _nearest(value, jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), like))


@functools.partial(jax.jit, static_argnums=1)
def _nearest(value: jax.Array, like: Coded) -> Coded:
    x = jax.lax.stop_gradient(as_float32(value))
    # XLA takes a minute to fold the maxima of a fresh state, unless it cannot see their values.
    x *= jax.lax.optimization_barrier(
        with_dependency_on(jnp.float32(1), x.sum())
    )  # Tied for old shard_maps.
    # Unlike one reduction, two at once need no copy of their input on a CPU.
    least, most = jax.lax.reduce(
        (jnp.where(jnp.isfinite(x), x, 0),) * 2,
        (np.float32(0),) * 2,
        lambda a, b: (jax.lax.min(a[0], b[0]), jax.lax.max(a[1], b[1])),
        like.rows,
    )
    largest = jnp.expand_dims(jnp.maximum(-least, most), like.rows)
    top = formulas.top_of(largest, like.codes.dtype, like.rows)
    return Coded(formulas.encode(x, top, like.codes.dtype, jnp.uint32(2**31)), top)

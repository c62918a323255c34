"""Quantized leaves: their class, the axis of their rows, and how moments are quantized.

`int8_formulas` explains the format itself.
"""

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
# A last axis that is over this many times as long as the one before is likely to be a vocabulary.
_VOCABULARY_RATIO = 6


class Coded(NamedTuple):
    """A moment quantized to 8 bits. Its `shape` and `dtype` are those of the values it stands for.

    Attributes:
        codes: One for each element: int8 for a signed moment, and uint8 for a nonnegative one.
        top: The row scales, as int16, under the name that checkpoints have for them. It has the
            shape of `codes`, but length 1 along the row.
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
    def row_axes(self) -> tuple[int, ...]:
        """The axis that a row runs along, together with any other axis of length 1."""
        return tuple(axis for axis, size in enumerate(self.top.shape) if size == 1)


Coded.__module__ = "optax_ema._low_memory"  # Users' pickles look for the class there.


def is_quantized(node: PyTree) -> bool:
    """Returns whether a node is a `Coded`, or the mapping that a checkpoint restores one as."""
    if not isinstance(node, Mapping):
        return isinstance(node, Coded)
    if len(node) != 2 or set(node) != set(Coded._fields):
        return False
    # A model may have two parameters named "codes" and "top", so the dtypes must fit too.
    dtypes = [getattr(leaf, "dtype", None) for leaf in jax.tree.leaves(dict(node))]
    return dtypes in ([np.int8, np.int16], [np.uint8, np.int16])


def has_same_format(stored: PyTree, like: Coded) -> bool:
    """Returns whether `stored` is a `Coded` with the signedness and the row axes of `like`."""
    if not isinstance(stored, Coded):
        return False
    return stored.codes.dtype == like.codes.dtype and stored.row_axes == like.row_axes


def row_axis(shape: tuple[int, ...]) -> int | None:
    """Returns the axis that a row runs along, or None if this shape is too small to be quantized.

    It is the last axis, unless that is short, as in (768, 16), or looks like a vocabulary, as in
    (768, 50257). The moments of rare words are too small to share a scale with those of common
    ones. The axis before the last is then used, if it is long enough.
    """
    if len(shape) < 2 or max(shape[-2:]) < _SHORTEST_ROW:
        return None
    before_last, last = shape[-2:]
    last_is_unsuitable = last < _SHORTEST_ROW or last > _VOCABULARY_RATIO * before_last
    if before_last >= _SHORTEST_ROW and last_is_unsuitable:
        return len(shape) - 2
    return len(shape) - 1


def template(shape: tuple[int, ...], axis: int, *, is_signed: bool) -> Coded:
    """Returns a `Coded` of `ShapeDtypeStruct`s, for a moment whose rows run along `axis`."""
    codes = jax.ShapeDtypeStruct(shape, jnp.int8 if is_signed else jnp.uint8)
    scale_shape = (*shape[:axis], 1, *shape[axis + 1 :])
    return Coded(codes, jax.ShapeDtypeStruct(scale_shape, jnp.int16))


# Run one operation at a time, it would keep several float32 copies of the leaf in memory.
_jitted_dequantize = jax.jit(formulas.dequantize)


def dequantize(stored: Coded) -> jax.Array:
    """Returns the float32 values of a quantized leaf. NumPy arrays give a NumPy array."""
    if isinstance(stored.codes, np.ndarray):
        return formulas.dequantize(stored.codes, stored.top)
    return _jitted_dequantize(stored.codes, stored.top)


class MomentToQuantize(NamedTuple):
    """The new value of a moment, a leaf with the format to store it in, and its random bits."""

    value: jax.Array
    like: Coded
    random_bits: jax.Array


def quantize_moments(
    moments: Sequence[MomentToQuantize], *, may_have_other_divisor: bool
) -> list[Coded]:
    """Quantizes the moments of one parameter stochastically, and returns them in the order given.

    Args:
        moments: Moments of one shape that are computed from the same gradient, such as Adam's two.
        may_have_other_divisor: Whether the optimizer may divide them by an array that is not among
            them. It matters only if none of them is nonnegative. See `_must_cap_round_up`.
    """
    moments = [moment._replace(value=as_float32(moment.value)) for moment in moments]
    second_moment = _find_second_moment(moments)

    row_scales = [_row_scale_without_overflows(moment, second_moment) for moment in moments]
    if len(row_scales) > 1:
        # With the barrier, a GPU finds all the scales in one pass over the gradient and the old
        # moments, and does all the rest in a second pass. Without it, it makes three passes.
        row_scales = jax.lax.optimization_barrier(row_scales)

    quantized = []
    for (value, like, random_bits), row_scale in zip(moments, row_scales, strict=True):
        cap = _must_cap_round_up(
            value, second_moment, may_have_other_divisor=may_have_other_divisor
        )
        codes = formulas.quantize(value, row_scale, like.codes.dtype, random_bits, cap_round_up=cap)
        quantized.append(Coded(codes, row_scale))
    return quantized


def _find_second_moment(moments: Sequence[MomentToQuantize]) -> jax.Array | None:
    """Returns the value of the first nonnegative moment, such as Adam's `nu`, if there is one."""
    for moment in moments:
        if moment.like.codes.dtype == np.uint8:
            return moment.value
    return None


def _row_scale_without_overflows(
    moment: MomentToQuantize, second_moment: jax.Array | None
) -> jax.Array:
    """Returns a moment's row scales, ignoring the elements whose second moment is not finite.

    A gradient of 3e19 has an infinite square, but a finite first moment. If that set the scale, the
    rest of its row would fall below code 1.
    """
    value = moment.value
    if second_moment is not None and value is not second_moment:
        # With `isfinite`, a GPU may store the mask in order to share it with `row_scale_of`.
        value = jnp.where(second_moment < np.inf, value, NEGATIVE_ZERO)
    return formulas.row_scale_of(value, moment.like.codes.dtype, moment.like.row_axes)


def _must_cap_round_up(
    value: jax.Array, second_moment: jax.Array | None, *, may_have_other_divisor: bool
) -> jax.Array | bool:
    """Returns where rounding a tiny signed value up to code 1 could make a step huge.

    Code 1 is about 2**-16 of the row's largest value. Rounding up to it is safe in Adam: a
    quantized second moment is at least 2**-32 of its row's largest, so its root has the same floor
    of 2**-16. It is also safe with no divisor, as in SGD with momentum. It is unsafe in two cases:

    - The divisor is stored elsewhere, with no floor, as when only AMSGrad's `mu` is quantized.
    - The divisor is the second moment itself and not its root, as in Adamax.
    """
    if second_moment is None:
        return may_have_other_divisor
    # Adamax has Adam's class of state, so only the values tell them apart. Its second moment tracks
    # the largest |gradient|, so it is never much below |value|, and the 2 is a margin. Adam's
    # tracks the square, which is far smaller for a small gradient. An element of Adam's that
    # is capped too is merely biased toward 0, by less than the value of code 1.
    return abs(value) <= 2 * second_moment


def quantize_to_nearest(value: jax.Array, like: Coded) -> Coded:
    """Quantizes `value` to the format of `like` without noise, for a new or a migrated state."""
    hashable_like = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), like)
    return _quantize_to_nearest(value, hashable_like)


@functools.partial(jax.jit, static_argnames="like")
def _quantize_to_nearest(value: jax.Array, like: Coded) -> Coded:
    x = jax.lax.stop_gradient(as_float32(value))
    x = _hide_from_constant_folding(x)
    largest = _largest_finite_magnitude(x, like.row_axes)
    row_scale = formulas.row_scale_of(largest, like.codes.dtype, like.row_axes)
    one_half = jnp.uint32(2**31)  # In the place of the random bits, it rounds to nearest.
    codes = formulas.quantize(x, row_scale, like.codes.dtype, one_half)
    return Coded(codes, row_scale)


def _hide_from_constant_folding(x: jax.Array) -> jax.Array:
    """Returns `x` times a 1 that XLA cannot see.

    The moments of a new state are constants, and XLA would take a minute to compute their row
    maxima while it compiles.
    """
    # Under the `shard_map` of old JAX versions, the barrier's operand has to depend on `x`.
    one = with_dependency_on(jnp.float32(1), x.sum())
    return x * jax.lax.optimization_barrier(one)


def _largest_finite_magnitude(x: jax.Array, row_axes: tuple[int, ...]) -> jax.Array:
    """Returns the largest finite |x| of each row, with length 1 along `row_axes`."""

    def min_and_max(left: Sequence[jax.Array], right: Sequence[jax.Array]) -> tuple[Leaf, Leaf]:
        return jax.lax.min(left[0], right[0]), jax.lax.max(left[1], right[1])

    finite = jnp.where(jnp.isfinite(x), x, 0)
    zero = np.float32(0)
    # A CPU copies the input of a single reduction, but not that of two reductions done at once.
    minimum, maximum = jax.lax.reduce((finite, finite), (zero, zero), min_and_max, row_axes)
    return jnp.expand_dims(jnp.maximum(-minimum, maximum), row_axes)

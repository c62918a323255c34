"""Reading a stored leaf at the start of a step, and writing its new value at the end."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_ema._common.dtypes import BFLOAT16, as_float32, compute_dtype, dtype_of, is_float
from optax_ema._common.storage import int8
from optax_ema._common.storage.int8 import Coded
from optax_ema._common.storage.noise import Noise, Stream
from optax_ema._common.storage.offloading import in_memory_of, to_device
from optax_ema._common.storage.rounding import round_to_bfloat16, round_to_small_float
from optax_ema._common.trees import is_array
from optax_ema._common.types import Leaf, PyTree


def is_low_precision(stored: PyTree) -> bool:
    """Returns whether a leaf is in one of a state's two small formats: bfloat16, or quantized."""
    if isinstance(stored, Coded):
        return True
    return hasattr(stored, "dtype") and stored.dtype == BFLOAT16


def needs_noise(stored: PyTree) -> bool:
    """Returns whether a new value for this leaf is rounded stochastically.

    Besides the low-precision formats, that holds for float16 and float8. No state is stored in
    those, but weights and updates may be.
    """
    if is_low_precision(stored):
        return True
    return is_array(stored) and stored.dtype.itemsize < 4 and is_float(stored)


def read(stored: PyTree) -> jax.Array:
    """Returns the values of a stored leaf on the device, with floats in float32 or wider."""
    stored = jax.tree.map(to_device, stored)
    if isinstance(stored, Coded):
        return int8.dequantize(stored)
    if is_float(stored):
        return jnp.asarray(stored, compute_dtype(dtype_of(stored)))
    return stored


def dequantized(stored: PyTree) -> Leaf:
    """Returns the float32 values of a quantized leaf, and any other leaf as it is.

    Unlike `read`, it casts no array, and does not send a NumPy array to the device.
    """
    return read(stored) if isinstance(stored, Coded) else stored


def write(value: jax.Array, like: Leaf, noise: Noise, stream: Stream) -> jax.Array:
    """Returns `value` as it is to be stored, rounded stochastically if to a float under 32 bits.

    Args:
        value: The new value, on the device.
        like: An array whose dtype the result gets. If it is offloaded, so is the result. For a
            quantized leaf, call `write_moments`.
        noise: The noise of this parameter on this step.
        stream: Which of the parameter's arrays this is, so that each gets noise of its own.
    """
    if not needs_noise(like):
        stored = value.astype(dtype_of(like))
    elif like.dtype == BFLOAT16:
        stored = round_to_bfloat16(as_float32(value), noise.draw(value.shape, stream))
    else:
        stored = round_to_small_float(
            as_float32(value), like.dtype, noise.draw(value.shape, stream)
        )
    return in_memory_of(like, stored)


class NewMoment(NamedTuple):
    """The arguments of `write` for one moment, except that `like` may be a `Coded`."""

    value: jax.Array
    like: PyTree
    noise: Noise
    stream: Stream


def write_moments(moments: Sequence[NewMoment], *, may_have_other_divisor: bool) -> list[PyTree]:
    """Returns the moments of one parameter as they are to be stored, in the order given.

    They come in one call because quantizing a first moment depends on the second moment.

    Args:
        moments: The parameter's moments, such as Adam's `mu` and `nu`. All are on the device. The
            first that is nonnegative and quantized counts as the second moment.
        may_have_other_divisor: Whether the optimizer may divide them by an array that is not among
            them. `int8.quantize_moments` says why that matters.
    """
    to_quantize = []
    for value, like, noise, stream in moments:
        if isinstance(like, Coded):
            random_bits = noise.draw(value.shape, stream)
            to_quantize.append(int8.MomentToQuantize(value, like, random_bits))
    quantized = int8.quantize_moments(to_quantize, may_have_other_divisor=may_have_other_divisor)

    stored: list[PyTree] = []
    for value, like, noise, stream in moments:
        if isinstance(like, Coded):
            stored.append(quantized.pop(0))
        else:
            stored.append(write(value, like, noise, stream))
    return stored

"""Names for the values that pass through the package."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax

PyTree: TypeAlias = Any
Params: TypeAlias = PyTree
Updates: TypeAlias = PyTree
OptState: TypeAlias = PyTree

# An array of JAX or NumPy, a tracer, a Python number, or a ShapeDtypeStruct that stands for one.
Leaf: TypeAlias = Any
# A NumPy dtype, a name or a scalar type for one, or the dtype of a PRNG key.
DType: TypeAlias = Any
Shape: TypeAlias = tuple[int, ...]
# What a user passed, before it is checked.
Unchecked: TypeAlias = Any

# The keys that lead to a node: as JAX gives them, and as text.
KeyPath: TypeAlias = tuple[Any, ...]
Path: TypeAlias = tuple[str, ...]
# Chooses among several averages: a key of `optax.named_chain`, or an index in `optax.chain`.
Name: TypeAlias = str | int | None

Scalar: TypeAlias = float | jax.Array
Count: TypeAlias = int | jax.Array
Schedule: TypeAlias = Callable[[Any], Any]
Mask: TypeAlias = PyTree | Callable[[Params], PyTree] | None

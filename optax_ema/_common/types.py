"""Type aliases for the values that pass through the package."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax

PyTree: TypeAlias = Any
Params: TypeAlias = PyTree
Updates: TypeAlias = PyTree
OptState: TypeAlias = PyTree

# A JAX or NumPy array, a tracer, a Python number, or a ShapeDtypeStruct that stands for an array.
Leaf: TypeAlias = Any
# A NumPy dtype, its name, its scalar type, or the dtype of a PRNG key.
DType: TypeAlias = Any
Shape: TypeAlias = tuple[int, ...]
# What a user passed, before it is checked.
Unchecked: TypeAlias = Any

# The keys that lead to a node, as JAX gives them: `(DictKey("layers"), SequenceKey(0))`.
KeyPath: TypeAlias = tuple[Any, ...]
# The keys that lead to a node, as strings: `("layers", "0")`.
Path: TypeAlias = tuple[str, ...]
# Selects one of several weight averages: a key of `optax.named_chain`, or an `optax.chain` index.
Name: TypeAlias = str | int | None

Scalar: TypeAlias = float | jax.Array
Count: TypeAlias = int | jax.Array
Schedule: TypeAlias = Callable[[Any], Any]
Mask: TypeAlias = PyTree | Callable[[Params], PyTree] | None

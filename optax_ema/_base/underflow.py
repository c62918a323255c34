"""Updates keep the gradients' dtype, which may be too narrow for them."""

import warnings
from collections.abc import Mapping

import jax.numpy as jnp

from optax_ema._base.trees import Leaves
from optax_ema._base.types import Leaf, Path


def warn_of_narrow_updates(updates: Leaves, params: Mapping[Path, Leaf]) -> None:
    examples = {
        (updates[path].dtype, getattr(param, "dtype", jnp.dtype("float32"))): path
        for path, param in params.items()
        if hasattr(updates.get(path), "dtype") and updates[path].dtype.itemsize <= 2
    }
    for (narrow, wide), path in examples.items():
        floats = [dtype for dtype in (narrow, wide) if jnp.issubdtype(dtype, jnp.floating)]
        smallest = [float(jnp.finfo(dtype).tiny) for dtype in floats]
        if len(floats) == 2 and narrow != jnp.bfloat16 and smallest[0] > smallest[1]:
            warnings.warn(
                f"The gradient at {updates.show(path)} is {narrow} and its parameter {wide}. The "
                "update keeps the gradient's dtype, where small steps and weight decay underflow. "
                "Cast the gradients up to the parameters' dtype first.",
                stacklevel=3,
            )

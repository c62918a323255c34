"""Adding a micro-batch's gradient to the sums, without ever holding it as a second tree.

`sums + jax.grad(...)` holds two trees for a scanned model, because its backward pass fills a whole
stack of gradients before any is added. But `backward.with_refs(refs)`, where `backward` comes from
`jax.vjp`, takes mutable arrays, and each layer adds its gradient straight into its slice of them.
"""

import functools
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from optax_ema._common.dtypes import BFLOAT16, compute_dtype, is_half
from optax_ema._common.storage import ByPath
from optax_ema._common.types import DType, Path, PyTree, Unchecked
from optax_ema._gradients.half_sums import run_diverted

# The function that `jax.vjp` returns. It is also a pytree, of what the forward pass has saved.
Backward: TypeAlias = Any

# A bfloat16 sum is about 0.4% off after 16 additions, 7% after 256 and 34% after 1,024.
MAX_BFLOAT16_MICROBATCHES = 16

_SUM_DTYPES = (BFLOAT16, np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64))


def checked_sum_dtype(sum_dtype: Unchecked) -> np.dtype | None:
    """Returns the option `sum_dtype`, which may be a dtype or its name, as a NumPy dtype."""
    if sum_dtype is None:
        return None
    if sum_dtype not in _SUM_DTYPES:
        raise ValueError(
            f'sum_dtype is {sum_dtype!r}. Pass a float dtype of at least 16 bits, such as "float32"'
            ", or None to have it chosen."
        )
    return jax.dtypes.canonicalize_dtype(sum_dtype)


def dtype_of_sum(param: jax.Array, count: int, sum_dtype: np.dtype | None) -> np.dtype:
    """Returns the dtype in which to add up `count` gradients of a parameter."""
    if jnp.iscomplexobj(param):
        return param.dtype
    if sum_dtype is not None:
        return sum_dtype
    if param.dtype == BFLOAT16 and count <= MAX_BFLOAT16_MICROBATCHES:
        return BFLOAT16
    return compute_dtype(param.dtype)


def add_gradient(backward: Backward, cotangent: jax.Array, params: ByPath, sums: ByPath) -> ByPath:
    """Returns `sums` plus `backward(cotangent)`, which is a gradient of `params`."""
    dtypes = {path: param.dtype for path, param in params.items()}

    # JAX cannot batch a ref that a `scan` slices, nor differentiate one inside `jax.checkpoint`. So
    # under `vmap`, `grad` and `jvp`, `_add_by_value` takes the place of `_add_in_place`.
    def add(backward: Backward, cotangent: jax.Array, sums: ByPath) -> ByPath:
        return _add_in_place(backward, cotangent, sums, dtypes)

    batchable = jax.custom_batching.custom_vmap(add)
    batchable.def_vmap(_add_batched)
    differentiable = jax.custom_jvp(batchable)
    differentiable.defjvp(functools.partial(jax.jvp, _add_by_value))
    return differentiable(backward, cotangent, sums)


def _add_in_place(
    backward: Backward, cotangent: jax.Array, sums: ByPath, dtypes: dict[Path, DType]
) -> ByPath:
    """Returns the sums after the backward pass has added to them. `dtypes` are the gradients'."""
    # Refs from `jax.new_ref` cannot be compiled inside a `custom_jvp`, and those of this can.
    from jax.experimental.pallas import run_state

    # A backward pass can add only to an array of the gradient's dtype. A sum of another dtype gets
    # the whole gradient afterwards, so it needs room for that too.
    whole_grads = {}
    scratch = {}
    for path, total in sums.items():
        if total.dtype != dtypes[path]:
            whole_grads[path] = jnp.zeros_like(total, dtypes[path])
        elif is_half(total):
            scratch[path] = jnp.zeros_like(total)  # XLA removes those that stay unused.

    def run_backward(refs: ByPath) -> None:
        backward.with_refs(refs)(cotangent)

    def add_to_refs(refs: tuple[ByPath, ByPath, ByPath]) -> None:
        sums, whole_grads, scratch = refs
        if scratch:
            run_diverted(run_backward, sums | whole_grads, scratch)
        else:
            run_backward(sums | whole_grads)
        for path, grad in whole_grads.items():
            sums[path][...] = _add_leaf(sums[path][...], grad[...])

    new_sums, _, _ = run_state(add_to_refs)((sums, whole_grads, scratch))
    return new_sums


def _add_by_value(backward: Backward, cotangent: jax.Array, sums: ByPath) -> ByPath:
    """Returns the same new sums without refs. A scanned model then holds a second tree."""
    (grads,) = backward(cotangent)
    return jax.tree.map(_add_leaf, sums, jax.lax.optimization_barrier(grads))


def _add_leaf(total: jax.Array, grad: jax.Array) -> jax.Array:
    """Returns `total + grad` in the dtype of `total`."""
    return total + grad.astype(total.dtype)


def _add_batched(size: int, is_batched: PyTree, *arguments: PyTree) -> tuple[ByPath, ByPath]:
    """Runs `_add_by_value` under `vmap`. Returns the new sums, and that each is batched."""
    in_axes = jax.tree.map(lambda batched: 0 if batched else None, tuple(is_batched))
    sums = jax.vmap(_add_by_value, in_axes, axis_size=size)(*arguments)
    return sums, dict.fromkeys(sums, True)

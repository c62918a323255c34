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
from optax_ema._common.types import PyTree, Unchecked
from optax_ema._gradients.half_sums import add_once, run_diverted
from optax_ema._gradients.without_refs import has_own_refs, paths_without_refs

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
    arguments = (backward, cotangent, sums)
    if any(sums[path].dtype != params[path].dtype for path in sums):
        # A backward pass can add only to an array of the gradient's own dtype.
        return _add_by_value(*arguments)
    if has_own_refs(backward.jaxpr):
        return _add_by_value(*arguments)
    if any(is_half(total) for total in sums.values()):
        # To add to one layer of a half-precision stack, a CPU would copy the whole stack.
        return jax.lax.platform_dependent(*arguments, cpu=_add_by_value, default=_add_in_place)
    return _add_in_place(*arguments)


def _add_by_value(backward: Backward, cotangent: jax.Array, sums: ByPath) -> ByPath:
    """Computes the whole gradient, and then adds it. A scanned model holds a second tree."""
    (grads,) = backward(cotangent)
    new_sums = {}
    for path, total in sums.items():
        grad = grads[path].astype(total.dtype)
        new_sums[path] = add_once(total, grad) if is_half(total) else total + grad
    return new_sums


def _add_in_place(backward: Backward, cotangent: jax.Array, sums: ByPath) -> ByPath:
    """Calls `_add_to_refs`, or under `vmap`, `grad` and `jvp` calls `_add_by_value`.

    JAX cannot batch a ref that a `scan` slices, nor differentiate one inside `jax.checkpoint`.
    """
    batchable = jax.custom_batching.custom_vmap(_add_to_refs)
    batchable.def_vmap(_add_batched)
    differentiable = jax.custom_jvp(batchable)
    differentiable.defjvp(functools.partial(jax.jvp, _add_by_value))
    return differentiable(backward, cotangent, sums)


def _add_to_refs(backward: Backward, cotangent: jax.Array, sums: ByPath) -> ByPath:
    """Lets the backward pass add to the sums, which have the gradients' dtypes."""
    # Refs from `jax.new_ref` cannot be compiled inside a `custom_jvp`, and those of this can.
    from jax.experimental.pallas import run_state

    no_ref = jax.ad.GradValue()  # type: ignore[attr-defined]
    by_value = dict.fromkeys(paths_without_refs(backward, sums), no_ref)

    def run_backward(refs: ByPath) -> None:
        (grads,) = backward.with_refs(refs | by_value)(cotangent)
        for path in by_value:
            jax.ref.addupdate(refs[path], ..., grads[path])

    # XLA removes each scratch that stays unused.
    scratch = {path: jnp.zeros_like(total) for path, total in sums.items() if is_half(total)}
    if not scratch:
        return run_state(run_backward)(sums)
    new_sums, _ = run_state(lambda refs: run_diverted(run_backward, *refs))((sums, scratch))
    return new_sums


def _add_batched(size: int, is_batched: PyTree, *arguments: PyTree) -> tuple[ByPath, ByPath]:
    """Runs `_add_by_value` under `vmap`. Returns the new sums, and that each is batched."""
    in_axes = jax.tree.map(lambda batched: 0 if batched else None, tuple(is_batched))
    sums = jax.vmap(_add_by_value, in_axes, axis_size=size)(*arguments)
    return sums, dict.fromkeys(sums, True)

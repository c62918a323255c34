"""From the options `state_dtype` and `offload` to the leaves of a new state.

`StorageOptions` serves NAdam and the weight averages. `MomentFormat` serves `low_memory`, which
alone can quantize. The options matter when a state is made: a step keeps whatever format it finds.
"""

from collections.abc import Callable, Container, Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ema._common import checks
from optax_ema._common.dtypes import BFLOAT16, compute_dtype, dtype_of, is_float
from optax_ema._common.messages import warn, with_migrate_advice
from optax_ema._common.sharding.annotations import sharded_for_optimizer
from optax_ema._common.storage import int8
from optax_ema._common.storage.int8 import Coded
from optax_ema._common.storage.offloading import HAS_HOST_MEMORY, to_device, to_host
from optax_ema._common.storage.read_write import is_low_precision
from optax_ema._common.trees import Leaves
from optax_ema._common.types import DType, Leaf, Params, Path, PyTree, Unchecked


class StorageOptions:
    """The checked options `state_dtype` and `offload` of NAdam or of a weight average.

    Attributes:
        dtype: The dtype of the state. None means each parameter's own, but at least float32.
        is_low_precision: Whether that is bfloat16.
        offload: Whether the state is kept in the host's pinned memory.
    """

    def __init__(self, state_dtype: Unchecked, offload: Unchecked = False) -> None:
        self.dtype = None if state_dtype is None else _checked_float_dtype(state_dtype)
        self.is_low_precision = self.dtype == BFLOAT16
        self.offload = checks.boolean("offload", offload)
        if self.offload and not HAS_HOST_MEMORY:
            raise ValueError(
                f"offload=True needs JAX 0.10 or later, and this is {jax.__version__}. Upgrade "
                "JAX, or leave the option out."
            )

    def init(
        self, make: Callable[[Leaf, DType], Leaf], params: Params, paths: Container[Path]
    ) -> PyTree:
        """Returns a tree like `params`, of new leaves in the requested dtype and memory.

        Args:
            make: Makes a leaf from a parameter and a dtype, such as zeros or a copy.
            params: The parameters.
            paths: The parameters that get a leaf. The others get an `optax.MaskedNode`.
        """
        if self.offload:
            # nnx.Optimizer would shard an annotated state itself, and so bring it to the device.
            params = sharded_for_optimizer(params)
        leaves = Leaves(params)

        new_leaves = {}
        for path, param in leaves.items():
            if path in paths:
                new_leaves[path] = self._new_leaf(make, param)
            else:
                new_leaves[path] = optax.MaskedNode()
        return leaves.rebuild(new_leaves)

    def _new_leaf(self, make: Callable[[Leaf, DType], Leaf], param: Leaf) -> Leaf:
        """Makes one parameter's leaf on the device, and offloads it before the next is made."""
        leaf = make(to_device(param), self._dtype_for(param))
        return self.offload_if_asked(leaf)

    def offload_if_asked(self, stored: PyTree) -> PyTree:
        """Returns the tree with its arrays on the host if `offload` is set.

        A step calls it too, because a state restored from a checkpoint may be on the device.
        """
        if not self.offload:
            return stored
        # A scalar saves nothing on the host, and JAX confuses it with the step's other scalars.
        return jax.tree.map(lambda leaf: to_host(leaf) if np.ndim(leaf) > 0 else leaf, stored)

    def warn_of_other_dtypes(self, stored: Leaves, params: Mapping[Path, Leaf]) -> None:
        """Warns if a state was made with another `state_dtype`, once for each pair of dtypes."""
        seen_dtypes = set()
        for path, leaf in stored.items():
            if getattr(leaf, "dtype", None) is None:
                continue
            param: Leaf = params.get(path)
            if not _has_own_dtype(param):
                param = leaf  # The stored leaf is then the only guide to the parameter's dtype.
            dtypes = (leaf.dtype, param.dtype)
            if dtypes in seen_dtypes:
                continue
            seen_dtypes.add(dtypes)

            if not (is_float(leaf) and is_float(param)):
                continue
            expected = self._dtype_for(param)
            if dtype_of(leaf) != expected:
                message = (
                    f"The state is {leaf.dtype} at {stored.quoted_name(path)} and keeps that "
                    f"dtype, although state_dtype={self.dtype} asks for {expected}."
                )
                warn(with_migrate_advice(message))

    def _dtype_for(self, param: Leaf) -> DType:
        """Returns the dtype in which the state of this parameter is stored."""
        param_dtype = dtype_of(param)
        if not is_float(param):
            return param_dtype
        if self.dtype is None:
            return compute_dtype(param_dtype)
        if jax.dtypes.canonicalize_dtype(self.dtype) != self.dtype:
            raise ValueError(
                f"state_dtype={self.dtype} needs 64-bit mode. "
                'Call jax.config.update("jax_enable_x64", True), or pass state_dtype=None.'
            )
        if jnp.issubdtype(param_dtype, jnp.complexfloating):  # There is no complex bfloat16.
            return np.promote_types(compute_dtype(self.dtype), np.complex64)
        return self.dtype


class MomentFormat:
    """The checked option `state_dtype` of `low_memory`.

    Attributes:
        dtype: float32, bfloat16 or int8. With int8, a moment that is too small to be quantized is
            stored in bfloat16.
        is_low_precision: Whether it is bfloat16 or int8.
    """

    def __init__(self, state_dtype: Unchecked) -> None:
        remedy = 'Pass "float32", "bfloat16" or "int8".'
        self.dtype = _parse_dtype(state_dtype, remedy)
        if self.dtype not in (np.float32, BFLOAT16, np.int8):
            raise ValueError(f"state_dtype={state_dtype!r} is not a format for moments. {remedy}")
        self.is_low_precision = self.dtype != np.float32

    def store_initial(self, moment: jax.Array, *, is_signed: bool) -> PyTree:
        """Returns the initial value of a real moment in this format, rounded to nearest."""
        if not self.is_low_precision:
            return moment.astype(compute_dtype(moment.dtype))
        if self.dtype == np.int8:
            axis = int8.row_axis(moment.shape)
            if axis is not None:
                like = int8.template(moment.shape, axis, is_signed=is_signed)
                return int8.quantize_to_nearest(moment, like)
        return moment.astype(BFLOAT16)

    def matches(self, stored: PyTree) -> bool:
        """Returns whether `store_initial` could have given a stored moment its format."""
        if isinstance(stored, Coded):
            return self.dtype == np.int8
        if not is_low_precision(stored):
            return self.dtype == np.float32
        if self.dtype == np.int8:  # It stores only small moments in bfloat16.
            has_symbolic_size = not all(isinstance(size, int) for size in stored.shape)
            return has_symbolic_size or int8.row_axis(stored.shape) is None
        return self.dtype == BFLOAT16


def _has_own_dtype(param: Leaf) -> bool:
    """Returns False for None, and for a Python number, which `jit` makes a weakly typed array."""
    return hasattr(param, "dtype") and not getattr(param, "weak_type", False)


def _parse_dtype(state_dtype: Unchecked, remedy: str) -> np.dtype:
    """Returns `state_dtype` as a NumPy dtype, or raises an error that ends with `remedy`."""
    if isinstance(state_dtype, jax.Array | np.ndarray):
        raise TypeError(
            f"state_dtype arrived as the array {state_dtype!r}: optax.inject_hyperparams calls a "
            'dtype as a schedule. Pass it static_args="state_dtype", or name the dtype by a string.'
        )
    try:
        return np.dtype(state_dtype)
    except TypeError:
        raise TypeError(f"state_dtype={state_dtype!r} is not a dtype. {remedy}") from None


def _checked_float_dtype(state_dtype: Unchecked) -> np.dtype:
    """Returns the dtype, or raises an error unless it has at least the range of float32."""
    remedy = 'Pass None, "bfloat16", "float32" or "float64".'
    dtype = _parse_dtype(state_dtype, remedy)
    if dtype == np.int8:
        remedy += ' For an optimizer\'s moments in 8 bits, use low_memory(optimizer, "int8").'
    if dtype not in (BFLOAT16, np.float32, np.float64):
        raise ValueError(f"state_dtype={dtype} cannot hold the range of the state. {remedy}")
    return dtype

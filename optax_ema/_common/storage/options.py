"""From the options `state_dtype` and `offload` to the leaves of a state."""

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
from optax_ema._common.storage.memory import HAS_HOST_MEMORY, to_device, to_host
from optax_ema._common.storage.noise import is_low_precision
from optax_ema._common.trees import Leaves
from optax_ema._common.types import DType, Leaf, Params, Path, PyTree, Unchecked


class Storage:
    """How a transformation asks for its state to be held."""

    def __init__(self, state_dtype: Unchecked, offload: Unchecked = False) -> None:
        self.dtype = None if state_dtype is None else _checked(state_dtype)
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
        """A tree with `make(parameter, dtype)` at `paths`, and holes elsewhere."""
        # nnx.Optimizer shards an annotated state itself, and so would bring it to the device.
        leaves = Leaves(sharded_for_optimizer(params) if self.offload else params)

        def fresh(param: Leaf) -> Leaf:
            return self.offload_if_asked(make(to_device(param), self._dtype_for(param)))

        return leaves.rebuild(
            {p: fresh(x) if p in paths else optax.MaskedNode() for p, x in leaves.items()}
        )

    def offload_if_asked(self, held: PyTree) -> PyTree:
        """Leaves in the memory that was asked for, which a restored state may have lost."""
        if not self.offload:
            return held
        # A scalar saves nothing on the host, and JAX confuses it with the step's other scalars.
        return jax.tree.map(lambda leaf: to_host(leaf) if np.ndim(leaf) else leaf, held)

    def warn_of_other_dtypes(self, held: Leaves, params: Mapping[Path, Leaf]) -> None:
        """Warns of leaves that other options made."""
        checked = set()
        for path, leaf in held.items():
            param = params.get(path)
            # A Python number has no dtype of its own to go by.
            typed = hasattr(param, "dtype") and not getattr(param, "weak_type", False)
            model = param if typed else leaf
            dtypes = getattr(leaf, "dtype", None), getattr(model, "dtype", None)
            if dtypes in checked or dtypes[0] is None:
                continue
            checked.add(dtypes)
            if is_float(leaf) and is_float(model) and dtype_of(leaf) != self._dtype_for(model):
                asked = f"state_dtype={self.dtype} asks for {self._dtype_for(model)}"
                fault = f"The state is {leaf.dtype} at {held.quoted_name(path)}, and stays so, but {asked}"
                warn(with_migrate_advice(f"{fault}."))

    def _dtype_for(self, param: Leaf) -> DType:
        dtype = dtype_of(param)
        if not is_float(param):
            return dtype
        if self.dtype is None:
            return compute_dtype(dtype)
        if jax.dtypes.canonicalize_dtype(self.dtype) != self.dtype:
            raise ValueError(
                f"state_dtype={self.dtype} needs 64-bit mode. "
                'Call jax.config.update("jax_enable_x64", True), or pass state_dtype=None.'
            )
        if jnp.issubdtype(dtype, jnp.complexfloating):  # There is no complex bfloat16.
            return np.promote_types(compute_dtype(self.dtype), np.complex64)
        return self.dtype


class MomentFormat:
    """How `low_memory` asks for a moment to be held."""

    def __init__(self, state_dtype: Unchecked) -> None:
        remedy = 'Pass "float32", "bfloat16" or "int8".'
        self.dtype = _dtype(state_dtype, remedy)
        if self.dtype not in (np.float32, BFLOAT16, np.int8):
            raise ValueError(f"state_dtype={state_dtype!r} is no format for moments. {remedy}")
        self.is_narrow = self.dtype != np.float32

    def initial(self, moment: jax.Array, is_signed: bool) -> PyTree:
        """A real moment's first value, inside a program."""
        if self.dtype == np.int8 and (axis := int8.row_axis(moment.shape)) is not None:
            return int8.nearest(moment, int8.template(moment.shape, axis, is_signed))
        return moment.astype(BFLOAT16 if self.is_narrow else compute_dtype(moment.dtype))

    def may_have_made(self, held: PyTree) -> bool:
        if int8.holds(held) or not is_low_precision(held):
            return self.dtype == (np.int8 if int8.holds(held) else np.float32)
        is_known = all(isinstance(size, int) for size in held.shape)  # A size may be symbolic.
        is_small = not is_known or int8.row_axis(held.shape) is None
        return self.dtype == BFLOAT16 or (self.is_narrow and is_small)


def _dtype(state_dtype: Unchecked, remedy: str) -> np.dtype:
    if isinstance(state_dtype, jax.Array | np.ndarray):
        raise TypeError(
            f"state_dtype arrived as the array {state_dtype!r}: optax.inject_hyperparams calls a "
            'dtype as a schedule. Pass it static_args="state_dtype", or name the dtype by a string.'
        )
    try:
        return np.dtype(state_dtype)
    except TypeError:
        raise TypeError(f"state_dtype={state_dtype!r} is not a dtype. {remedy}") from None


def _checked(state_dtype: Unchecked) -> np.dtype:
    remedy = 'Pass None, "bfloat16", "float32" or "float64".'
    dtype = _dtype(state_dtype, remedy)
    if dtype == np.int8:
        remedy += ' For an optimizer\'s moments in 8 bits, use low_memory(optimizer, "int8").'
    if dtype not in (BFLOAT16, np.float32, np.float64):
        raise ValueError(f"state_dtype={dtype} cannot hold the range of the state. {remedy}")
    return dtype

"""Updates keep the gradients' dtype, which may be too narrow for them."""

from collections.abc import Mapping

from optax_ema._base.dtypes import dtype_of, is_float
from optax_ema._base.trees import Leaves, is_array, is_numeric
from optax_ema._base.types import Leaf, Path


def refuse_float8_updates(updates: Leaves, params: Mapping[Path, Leaf]) -> None:
    for path, param in params.items():
        update: Leaf = updates.get(path)
        is_float8 = is_array(update) and update.dtype.itemsize == 1 and is_float(update)
        if is_float8 and is_numeric(param) and dtype_of(param).itemsize > 1:
            raise ValueError(
                f"The gradient at {updates.show(path)} is {update.dtype} and its parameter "
                f"{dtype_of(param)}. An update keeps its gradient's dtype, which cannot hold such "
                "a parameter's steps. Cast the gradients up to the parameters' dtype first."
            )

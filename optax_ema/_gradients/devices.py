"""What varies over the devices of `shard_map` or `pmap`.

Only `shard_map` with its default `check_vma=True` records that in an array's type. Under `pmap`
every array looks replicated. Outside both there are no axes.
"""

from collections.abc import Hashable, Iterable
from typing import TypeAlias

import jax

from optax_ema._common.types import Leaf

AxisNames: TypeAlias = tuple[Hashable, ...]


def as_axis_names(axis_name: Hashable | list[Hashable]) -> AxisNames:
    """Returns the option `axis_name`, which is None, one name or several, as a tuple."""
    if axis_name is None:
        return ()
    if isinstance(axis_name, tuple | list):
        return tuple(axis_name)
    return (axis_name,)


def sum_over(leaf: Leaf, axes: AxisNames) -> Leaf:
    """Returns the sum of an array over the devices along `axes`, of which there may be none."""
    return jax.lax.psum(leaf, axes) if axes else leaf


def varying_axes(leaf: Leaf) -> AxisNames:
    """Returns the axes over which an array's type says that it varies."""
    axes = jax.typeof(leaf).manual_axis_type.varying
    # The order of a set may differ between processes, which must all make the same program.
    return tuple(sorted(axes, key=str))


def replicated_axes(leaf: Leaf, axes: Iterable[Hashable]) -> AxisNames:
    """Returns those of `axes` over which an array does not vary."""
    return tuple(axis for axis in axes if axis not in varying_axes(leaf))


def varying_like(leaf: Leaf, like: Leaf) -> Leaf:
    """Returns `leaf` unchanged, but typed as varying over the axes of `like` too."""
    missing_axes = replicated_axes(leaf, varying_axes(like))
    return jax.lax.pcast(leaf, missing_axes, to="varying")


def as_varying(leaf: Leaf, axes: AxisNames) -> Leaf:
    """Returns `leaf` unchanged, but typed as varying over `axes`, wherever types record that."""
    return varying_like(leaf, jax.lax.axis_index(axes))

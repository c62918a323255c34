"""Keeping an optimizer from use while its model holds the average."""

import contextlib
from collections.abc import Iterator
from typing import NoReturn

import jax
from flax import nnx


class _Locked:
    """It stands for a state. Whatever saves or steps one has to take it apart, which fails."""

    def refuse(self, *_: object) -> NoReturn:
        raise ValueError(
            "Inside average_parameters the model holds the average in place of its live weights, "
            "so the optimizer can be neither saved, stepped nor read. Do that outside the block, "
            "and pass a jitted evaluation the model alone."
        )

    __getitem__ = __reduce_ex__ = refuse


jax.tree_util.register_pytree_node(_Locked, _Locked.refuse, lambda *_: _Locked())


@contextlib.contextmanager
def locked(optimizer: nnx.Optimizer) -> Iterator[None]:
    opt_state = optimizer.opt_state
    # `nnx.cached_partial`, or a state that was taken earlier, reaches the Variables directly.
    # A hijax Variable, which is not of that class, can hold nothing but arrays.
    nodes = jax.tree.leaves(opt_state, is_leaf=lambda node: isinstance(node, nnx.Variable))
    values = [(x, x.get_raw_value()) for x in nodes if issubclass(type(x), nnx.Variable)]
    try:
        vars(optimizer)["opt_state"] = _Locked()  # An assignment would take it apart.
        for variable, _ in values:
            variable.set_raw_value(_Locked())
        yield
    finally:
        vars(optimizer)["opt_state"] = opt_state
        for variable, value in values:
            variable.set_raw_value(value)

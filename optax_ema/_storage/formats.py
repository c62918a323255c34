"""The narrow formats. An array that none of them claims is held as it is."""

from typing import Protocol

import jax

from optax_ema._base.types import PyTree
from optax_ema._storage import bfloat16, int8


class Format(Protocol):
    """A module that holds numbers in too few bits to round them to nearest.

    `held` is an array or a node of several, and is on the device.
    """

    def holds(self, held: PyTree) -> bool:
        """Whether `held` is in this format, which must show in its types."""

    def decode(self, held: PyTree) -> jax.Array:
        """Its numbers, in float32."""

    def encode(self, value: jax.Array, like: PyTree, noise: jax.Array) -> PyTree:
        """`value`, held as `like` is. `noise` has a uniform uint32 for each element."""


FORMATS: list[Format] = [bfloat16, int8]


def format_of(held: PyTree) -> Format | None:
    return next((each for each in FORMATS if each.holds(held)), None)


def is_rounded(held: PyTree) -> bool:
    return format_of(held) is not None

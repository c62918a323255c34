"""Writing in one process, while all hosts gather the tensors."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from optax_ema._base.types import Leaf


class Hosts:
    """Those that hold a part of the leaves."""

    def __init__(self, leaves: Iterable[Leaf]) -> None:
        self._are_several = not all(getattr(x, "is_fully_addressable", True) for x in leaves)
        self.is_writer = not self._are_several or jax.process_index() == 0

    def write(self, action: Callable[..., object], *arguments: Any) -> None:
        """The writer acts. If it fails, the others raise too, instead of waiting for it forever."""
        is_done = False
        try:
            if self.is_writer:
                action(*arguments)
            is_done = True
        finally:
            if self._are_several:
                is_done = bool(multihost_utils.broadcast_one_to_all(np.int32(is_done)))
        if not is_done:
            raise OSError("The first process could not write the folder. Its error says why.")

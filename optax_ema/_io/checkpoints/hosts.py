"""The processes of a job that write one result together, of which only the first touches files."""

from collections.abc import Callable

import jax
import numpy as np
from jax.experimental import multihost_utils


class Hosts:
    """Either this process alone, or all the processes of a `jax.distributed` job.

    Attributes:
        is_writer: Whether this process is the one that writes.
    """

    def __init__(self, *, is_alone: bool) -> None:
        self._is_alone = is_alone
        self.is_writer = is_alone or jax.process_index() == 0

    def run_on_writer(self, action: Callable[[], object]) -> None:
        """Runs `action` on the writer only. Every process must call this, and waits for the writer.

        If the action fails, the others raise an error too, instead of waiting forever.
        """
        if self._is_alone:
            action()
            return
        succeeded = False
        try:
            if self.is_writer:
                action()
            succeeded = True
        finally:
            # The writer sends its outcome even while its own error is propagating.
            writer_succeeded = multihost_utils.broadcast_one_to_all(np.int32(succeeded))
        if not writer_succeeded:
            raise OSError("The first process could not write the folder. Its error says why.")

    def random_name(self) -> str:
        """Returns a random text that is the same in each process. All of them must call this."""
        numbers = np.random.default_rng().integers(256, size=8, dtype=np.uint8)
        if not self._is_alone:
            numbers = multihost_utils.broadcast_one_to_all(numbers)
        return bytes(numbers.tolist()).hex()

"""The errors of a pairing, which are raised at once, or kept for `describe` to list."""

import contextlib
from collections.abc import Iterable, Iterator


class Faults:
    """What becomes of the errors about single tensors.

    Attributes:
        messages: The error of each tensor that has one, by its name.
    """

    def __init__(self, *, are_raised: bool) -> None:
        self.are_raised = are_raised
        self.messages: dict[str, str] = {}

    @contextlib.contextmanager
    def of(self, names: Iterable[str]) -> Iterator[None]:
        """Attributes a `ValueError` in the `with` block to these tensors, or lets it pass."""
        try:
            yield
        except ValueError as error:
            if self.are_raised:
                raise
            self.messages.update(dict.fromkeys(names, str(error)))

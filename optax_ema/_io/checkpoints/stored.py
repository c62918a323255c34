"""Arrays on disk. A checkpoint of any format is opened as a pytree of `LazyArray`s."""

import collections
import contextlib
import os
import re
from collections.abc import Callable, Container, Hashable, Iterator, Mapping
from typing import Protocol, TypeAlias, TypeVar

import jax
import numpy as np
from jax.sharding import Sharding

from optax_ema._common.trees import Leaves
from optax_ema._common.types import DType, Leaf, Path, PyTree
from optax_ema._io.checkpoints.paths import FilePath

# A path as the user gives it.
Location: TypeAlias = str | os.PathLike[str]
# What to read of an array: this host's shards of a `Sharding`, a slice of rows, or None for all.
Part: TypeAlias = Sharding | slice | None
_Name = TypeVar("_Name", bound=Hashable)


class Store(Protocol):
    """A file or a folder that holds arrays, each under a string key.

    Attributes:
        path: The path that error messages name.
        batch_bytes: How many bytes are best read in one call.
        reads_rows: Whether `read` accepts a slice of rows as a `Part`.
    """

    path: FilePath
    batch_bytes: int
    reads_rows: bool

    def read(self, wanted: Mapping[str, Part]) -> Mapping[str, Leaf]:
        """Returns the wanted part of each array, by key.

        Each is a NumPy array or, if the format allows it, has the sharding that was asked for.
        """


class LazyArray(jax.ShapeDtypeStruct):
    """An array that has not been read: its shape and dtype, its store, and its key there."""

    store: Store
    key: str

    def __init__(self, shape: tuple[int, ...], dtype: DType, store: Store, key: str) -> None:
        super().__init__(tuple(shape), np.dtype(dtype))
        # This bypasses `__setattr__`, since a ShapeDtypeStruct is meant to be immutable.
        vars(self).update(store=store, key=key)

    @property
    def nbytes(self) -> int:
        """The size of the array in bytes."""
        return self.size * self.dtype.itemsize

    @property
    def may_be_key(self) -> bool:
        """Whether this could be a PRNG key, which on disk is 2 or 4 numbers of uint32."""
        has_short_last_axis = not self.shape or self.shape[-1] <= 4
        return self.dtype == np.uint32 and has_short_last_axis


def read(
    leaves: Mapping[_Name, LazyArray], parts: Mapping[_Name, Part] | None = None
) -> dict[_Name, Leaf]:
    """Reads lazy arrays, with one call to each store, and returns them under the same names.

    Args:
        leaves: The arrays to read, under any names.
        parts: The part to read of some of them, by name. The others are read whole.
    """
    parts = parts or {}
    wanted_by_store: dict[Store, dict[str, Part]] = collections.defaultdict(dict)
    for name, leaf in leaves.items():
        wanted_by_store[leaf.store][leaf.key] = parts.get(name)
    arrays_by_store = {store: store.read(wanted) for store, wanted in wanted_by_store.items()}
    return {name: arrays_by_store[leaf.store][leaf.key] for name, leaf in leaves.items()}


def read_partly(leaves: Leaves, wanted: Container[Path] = ()) -> PyTree:
    """Returns the pytree of `leaves`, with those at `wanted` read and the others still lazy.

    A leaf that may be a PRNG key is read too, because only reading it reveals its true dtype.
    """
    to_read = {path: leaf for path, leaf in leaves.items() if path in wanted or leaf.may_be_key}
    return leaves.rebuild(read(to_read))


@contextlib.contextmanager
def replacing_errors(make_error: Callable[[str], Exception]) -> Iterator[None]:
    """Replaces any error in the block, except a MemoryError, by `make_error(its description)`.

    It catches so broadly because each library has its own exceptions for a damaged file or a full
    disk, and some raise a bare `Exception`.
    """
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise make_error(_describe(error)) from error


def reporting_read_errors(path: Location) -> contextlib.AbstractContextManager[None]:
    """Turns an error in the block into a ValueError that says `path` is damaged or forbidden."""

    def make_error(cause: str) -> ValueError:
        if "Permission denied" in cause:
            return ValueError(f"{path} may not be read ({cause}). Get the permission to read it.")
        return ValueError(f"{path} is damaged ({cause}). Restore it, or move it out of the folder.")

    return replacing_errors(make_error)


def _describe(error: Exception) -> str:
    """Returns the type and the cause of an error, in one short line."""
    message = str(error.__cause__ or error)
    # TensorStore appends notes such as [tensorstore_spec='...'], which would hide the cause.
    cause = re.split(r"\n| \[[\w ]+='", message)[0]
    if len(cause) > 200:
        # The end is kept, because Orbax says what went wrong only after several long paths.
        cause = f"{cause[:60]} ... {cause[-140:]}"
    return f"{type(error).__name__}: {cause}"

"""Arrays on disk. A checkpoint of any format is a tree of these, of which any part can be read."""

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

Location: TypeAlias = str | os.PathLike[str]
# What is wanted of an array: the shards of this host, some of its rows, or all of it.
Part: TypeAlias = Sharding | slice | None
_Key = TypeVar("_Key", bound=Hashable)


class Store(Protocol):
    """A file or a folder that holds arrays under keys of its own."""

    path: os.PathLike[str]
    batch: int  # The bytes that are best read at once.
    reads_rows: bool  # Whether a `Part` may be a slice.

    def read(self, wanted: Mapping[str, Part]) -> Mapping[str, Leaf]:
        """Each as a NumPy array or, if the format allows, with the sharding asked for."""


class LazyArray(jax.ShapeDtypeStruct):
    """An array that has not been read."""

    store: Store
    key: str

    def __init__(self, shape: tuple[int, ...], dtype: DType, store: Store, key: str) -> None:
        super().__init__(tuple(shape), np.dtype(dtype))
        vars(self).update(store=store, key=key)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def may_be_key(self) -> bool:
        """On disk, a PRNG key is 2 or 4 of uint32."""
        return self.dtype == np.uint32 and self.shape[-1:] <= (4,)


def read(
    leaves: Mapping[_Key, LazyArray], parts: Mapping[_Key, Part] | None = None
) -> dict[_Key, Leaf]:
    wanted = collections.defaultdict[Store, dict[str, Part]](dict)
    for name, leaf in leaves.items():
        wanted[leaf.store][leaf.key] = (parts or {}).get(name)
    arrays = {store: store.read(keys) for store, keys in wanted.items()}
    return {name: arrays[leaf.store][leaf.key] for name, leaf in leaves.items()}


def outline(leaves: Leaves, wanted: Container[Path] = ()) -> PyTree:
    """The tree, of which only `wanted` is read, and what only reading can tell from a PRNG key."""
    needed = {path: x for path, x in leaves.items() if path in wanted or x.may_be_key}
    return leaves.rebuild(read(needed))


@contextlib.contextmanager
def failing_as(replacement: Callable[[str], Exception]) -> Iterator[None]:
    """Each library has exceptions of its own for a damaged file or a full disk, even bare ones."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        # TensorStore appends notes such as [tensorstore_spec='...'], which would hide the cause.
        cause = re.split(r"\n| \[[\w ]+='", str(error.__cause__ or error))[0]
        if len(cause) > 200:  # Orbax says what went wrong only after several long paths.
            cause = f"{cause[:60]} ... {cause[-140:]}"
        raise replacement(f"{type(error).__name__}: {cause}") from error


def reporting_read_errors(path: Location) -> contextlib.AbstractContextManager[None]:
    def fault(why: str) -> ValueError:
        if "Permission denied" in why:
            return ValueError(f"{path} may not be read ({why}). Get the permission to read it.")
        return ValueError(f"{path} is damaged ({why}). Restore it, or move it out of the folder.")

    return failing_as(fault)

"""The tensors of a new folder: each from its leaves, from the one that it is tied to, or copied."""

import collections
import functools
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeAlias

import jax
import numpy as np

from optax_ema._common import checks
from optax_ema._common.messages import short_list
from optax_ema._common.trees import Leaves
from optax_ema._common.types import DType, Leaf, Params, Path, Unchecked
from optax_ema._io.checkpoints import models
from optax_ema._io.checkpoints.orbax import epath
from optax_ema._io.checkpoints.stored import read
from optax_ema._io.convert import calling, tensors
from optax_ema._io.convert.by_name import RENAME_ADVICE, ByName, by_name, convert_or_default
from optax_ema._io.convert.calling import Convert
from optax_ema._io.convert.inverse import inverse
from optax_ema._io.convert.pairing import TensorPairing
from optax_ema._io.convert.ties import tied_names
from optax_ema._io.huggingface import entries, rounding, writer
from optax_ema._io.huggingface.model_folder import ModelFolder
from optax_ema._io.huggingface.writer import Hosts

# Gives the values of some leaves, each of which is wanted in a tensor of some dtype.
Fetch: TypeAlias = Callable[[dict[Path, DType]], Iterable[tuple[Path, Leaf]]]

_OTHER_FORMAT = (
    "transformers renames some tensors as it loads them. For the names of state_dict(), pass a "
    "like from save_pretrained(..., save_original_format=False)."
)


class ExportRequest(NamedTuple):
    """The arguments of `save_like`, but for the parameters."""

    out: epath.Path
    like: ModelFolder
    convert: Convert | None = None
    frozen: Unchecked = ()
    dtype: Unchecked = None
    config: Unchecked = None


def export_model(shipment: ExportRequest, params: Params, fetch: Fetch | None = None) -> list[str]:
    """With `fetch`, `params` may be shapes, and a leaf is in memory only while it is needed.

    It returns the entries of `like` that are left out.
    """
    out, like, convert, frozen, dtype, config = shipment
    frozen, dtype = checks.glob_patterns("frozen", frozen), rounding.checked_dtype(dtype)
    configs = entries.configs_of(like.folder, config, dtype)
    params = jax.tree.map(lambda x: tensors.to_numpy(x) if tensors.is_tensor(x) else x, params)
    hosts = Hosts((leaves := Leaves(params)).values())
    if fetch is None:
        _refuse_shapes(leaves)
    if not isinstance(convert := convert_or_default(convert), ByName):
        leaves, convert = Leaves(_converted(convert, leaves, like)), by_name(None)
    leaves = Leaves(leaves.rebuild(dict.fromkeys(_aliases(leaves, like))))
    is_state_dict = any("." in leaves.name(path) for path in leaves)
    pairing = convert.pair(
        like.lazy_tensors,
        leaves,
        ignore=frozen,
        may_resize=config is not None,
        remedy=f"Is like of the same model? {_OTHER_FORMAT}" if is_state_dict else RENAME_ADVICE,
    )
    if not pairing.pieces:
        raise ValueError("params has no array to write. Pass the model's parameters.")
    pairing.check_transforms(like)
    values = _Values(
        pairing,
        _ties(pairing, like, frozen),
        like,
        dtype,
        fetch or (lambda paths: ((p, leaves[p]) for p in paths if p in leaves)),
    )
    return writer.write(out, like, values.of, configs, hosts)


class _Values:
    def __init__(
        self,
        pairing: TensorPairing,
        ties: dict[str, str],
        like: ModelFolder,
        dtype: np.dtype | None,
        fetch: Fetch,
    ) -> None:
        self._pairing, self._like, self._fetch = pairing, like, fetch
        self._sources = {name: name for name in pairing.shapes} | ties
        self._dtypes = {
            name: rounding.target_dtype(x.dtype, dtype) for name, x in like.lazy_tensors.items()
        }
        self._held: dict[Path, Leaf] = {}
        self._uses = collections.Counter(p for name in self._sources for p in self._paths(name))

    def of(self, names: list[str]) -> Iterator[tuple[str, np.ndarray]]:
        """The largest come first, while the shard still takes little room."""
        names = sorted(names, key=lambda name: -self._like.lazy_tensors[name].size)
        paths = {path: self._dtypes[name] for name in names for path in self._paths(name)}
        arriving = iter(self._fetch({p: x for p, x in paths.items() if p not in self._held}))
        for name in names:
            own = set(self._paths(name))
            while not own <= self._held.keys() and (leaf := next(arriving, None)):
                self._held.update([leaf])
            yield name, self._tensor(name)
            self._uses.subtract(own)
            for path in (path for path in own if self._uses[path] <= 0):
                self._held.pop(path, None)

    def _paths(self, name: str) -> list[Path]:
        pieces = self._pairing.pieces_of[self._sources[name]] if name in self._sources else []
        return [piece.path for piece in pieces]

    def _tensor(self, name: str) -> np.ndarray:
        dtype, source = self._dtypes[name], self._sources.get(name)
        bits = np.random.PCG64(zlib.crc32((source or name).encode()))  # A tie gets the same.
        cast = functools.partial(rounding.cast, name, dtype=dtype, bits=bits)
        if source is None:
            return cast(np.array(self._like[name]))  # A map would keep its file open.
        self._refuse_new_nan(name, array := self._pairing.tensor(source, self._held, cast))
        return array

    def _refuse_new_nan(self, name: str, array: np.ndarray) -> None:
        flat = array.reshape(-1)
        if all(np.isfinite(flat[at : at + 2**18]).all() for at in range(0, flat.size, 2**18)):
            return
        old = self._like[name]
        if old.shape != array.shape or np.any(np.isfinite(old) & ~np.isfinite(array)):
            raise ValueError(
                f"{name!r} would hold NaN or an infinity where like has none, so the run has "
                "diverged. Ship the weights of an earlier step."
            )


def _refuse_shapes(leaves: Leaves) -> None:
    if shapes := [
        leaves.quoted_name(p) for p, x in leaves.items() if isinstance(x, jax.ShapeDtypeStruct)
    ]:
        raise TypeError(f"params has only the shapes of {short_list(shapes)}. Pass real arrays.")


def _aliases(leaves: Leaves, like: ModelFolder) -> list[Path]:
    """A torch state dict has a tied weight under all its names, of which a folder may have one."""
    arrays = {leaves.name(p): x for p, x in leaves.items() if isinstance(x, np.ndarray)}
    own = {name for name in arrays if tensors.clean_name(name) in like}
    ties = tied_names(arrays.keys() - own, own, arrays) if own else {}
    return [path for path in leaves if leaves.name(path) in ties]


def _converted(convert: Convert, leaves: Leaves, like: ModelFolder) -> tensors.Arrays:
    """Through the inverse of a user's own function, which takes all the tensors at once."""
    weights = read(like.lazy_tensors)
    try:
        made = calling.to_tree(convert, weights).keys()
    except calling.MissingTensorError as error:
        cause = str(error).partition(". If")[0]
        raise ValueError(
            f"{cause}. Pass a convert for the tensors of like: {short_list(like)}."
        ) from None
    if lacking := [
        leaves.quoted_name(path) for path in calling.weights_in(leaves) if path not in made
    ]:
        raise ValueError(
            f"convert makes no leaf at {short_list(lacking)}, so those would be lost. Pass a convert that "
            "makes all of params, or leave them out, as for a tied weight."
        )
    del made
    return inverse(convert, weights)(leaves.rebuild({}))


def _ties(pairing: TensorPairing, like: ModelFolder, frozen: tuple[str, ...]) -> dict[str, str]:
    """The tensors that get the value of another. Any other that is spare would be left behind."""
    # Loading may do without a head that the config ties, but the base's would untie it again.
    heads = [name for name in pairing.ignored if name.endswith("lm_head.weight")]
    heads = [name for name in heads if not tensors.matches(name, frozen)]
    is_tied = heads and models.config(like.folder).get("tie_word_embeddings")
    ties = tied_names(pairing.unused + (heads if is_tied else []), pairing.shapes, like)
    if stale := [name for name in pairing.unused if name not in ties]:
        raise ValueError(
            f"These tensors of like have no leaf, and would keep their old values: {short_list(stale)}. "
            "Pass all that has changed, batch statistics too. If they have not changed, pass "
            f"frozen={tensors.patterns_for(stale, list(ties))} (--frozen)."
        )
    return ties

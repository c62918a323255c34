"""What a folder gives to a `convert`: its tensors, with a tied head and an adapter's scale."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

import numpy as np

from optax_ema._io.checkpoints.stored import Location
from optax_ema._io.convert import through
from optax_ema._io.convert.by_name import ByName
from optax_ema._io.convert.calling import MissingTensorError
from optax_ema._io.convert.faults import Faults
from optax_ema._io.huggingface import aliases, lora
from optax_ema._io.huggingface.model_folder import ModelFolder
from optax_ema._io.huggingface.opening import open_source

_Result = TypeVar("_Result")


def with_head_if_needed(folder: ModelFolder, use: Callable[[ModelFolder], _Result]) -> _Result:
    """Returns `use(folder)`. If that misses a tensor, it tries again with the folder's tied head.

    A tied folder stores no head, but a model may have one of its own. The second try offers the
    embedding under each name that a head can have. Those are in `added`, and need no leaf.
    """
    try:
        return use(folder)
    except MissingTensorError:
        heads = aliases.unstored_heads(folder)
        if heads:
            # A user's `rename` may be a lookup in a dict, which knows only the stored names.
            with contextlib.suppress(KeyError):
                return use(folder.with_aliases(heads))
        raise


class ScaledTensors(Mapping[str, np.ndarray]):
    """Tensors of which some are multiplied by a number as they are read, in float32 or wider."""

    def __init__(self, tensors: Mapping[str, np.ndarray], factors: Mapping[str, float]) -> None:
        self._tensors = tensors
        self._factors = factors

    def __getitem__(self, name: str) -> np.ndarray:
        tensor = self._tensors[name]
        if name not in self._factors:
            return tensor
        return tensor.astype(through.widened(tensor.dtype)) * self._factors[name]

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


def describe(convert: ByName, location: Location) -> str:
    """Returns the text of `by_name(...).describe` for the model at a path."""
    folder = open_source(location)
    notes = {}
    for name, scale in lora.adapter_scales(folder).items():
        if scale != 1:
            notes[name] = f"multiplied by {scale:g} / lora_scale"

    heads = _heads_with_leaves(convert, folder)
    for head, embedding in heads.items():
        notes[head] = f"not stored but tied to {embedding}"
    folder = folder.with_aliases(heads)
    return convert.report(folder, folder.lazy_tensors, notes)


def _heads_with_leaves(convert: ByName, folder: ModelFolder) -> dict[str, str]:
    """Returns those of a tied folder's unstored heads for which the model has a leaf."""
    heads = aliases.unstored_heads(folder)
    faults = Faults(are_raised=False)
    try:
        pairing = convert.pair(folder.with_aliases(heads).lazy_tensors, faults=faults)
    except KeyError:  # As in `with_head_if_needed`.
        return {}
    with_leaves = pairing.used_shapes.keys() | faults.messages.keys()
    return {head: embedding for head, embedding in heads.items() if head in with_leaves}

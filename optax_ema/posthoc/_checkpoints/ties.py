"""The weights of `params` that no checkpoint has, because they are tied to other weights.

A language model's output head is often its embedding too, and is then saved only once. In a merge,
the head must get the mean of the embedding, and not keep its live value.

A frozen copy of a layer is equal to it too, until training begins. In JAX it may even be the very
same array. So the names must show a tie as well, unless the two are NumPy views of one buffer.
"""

import re

import jax
import numpy as np

from optax_ema._common.messages import short_list
from optax_ema._common.trees import Leaves, is_array
from optax_ema._common.types import Leaf, Path
from optax_ema._io.convert.calling import weights_in
from optax_ema._io.convert.ties import share_memory, tied_names
from optax_ema._state import flattened
from optax_ema.posthoc._mean.loading import match_live_paths
from optax_ema.posthoc._mean.sources import SourceTree

_HEAD_NAME = re.compile("head|logits|output|proj_out|decoder|unembed")


def find_ties(source: SourceTree, live: Leaves) -> dict[Path, Path]:
    """Returns, for each weight of `live` that `source` lacks, the path of the one it is tied to.

    Raises an error if such a weight is tied to none.
    """
    weights = {path: leaf for path, leaf in weights_in(live).items() if is_array(leaf)}
    if flattened.is_flattened(source.leaves, live):  # That one vector holds every weight.
        return {}
    saved = set(match_live_paths(source, live).values())

    # These two are keyed by name, as `tied_names` needs. A candidate has a missing weight's shape.
    missing = {live.name(path): path for path, x in weights.items() if path not in saved and x.size}
    missing_shapes = {weights[path].shape for path in missing.values()}
    candidates = {live.name(path): path for path, x in weights.items() if x.shape in missing_shapes}

    # A tie is usually the very same array. That shows even for an array on several hosts, whose
    # values cannot be compared here.
    saved_by_id = {id(weights[path]): name for name, path in candidates.items() if path in saved}
    ties = {}
    for name, path in missing.items():
        if id(weights[path]) in saved_by_id:
            ties[name] = saved_by_id[id(weights[path])]

    # In a copy of the tree, only equal values show a tie.
    if len(ties) < len(missing):
        arrays = _values_on_this_host({name: weights[path] for name, path in candidates.items()})
        unresolved_names = (arrays.keys() & missing) - ties.keys()
        saved_names = arrays.keys() - missing
        ties |= tied_names(unresolved_names, saved_names, arrays)

    certain = set()
    for name, other in ties.items():
        if _is_certain_tie(name, other, weights[missing[name]], weights[candidates[other]]):
            certain.add(name)
    untied = [repr(name) for name in missing if name not in certain]
    if untied:
        raise ValueError(
            f"No checkpoint has {short_list(untied)}, nor is that tied to another leaf of params, "
            "as a head is to its embedding. Pass only the part of params that was saved, and add "
            "the rest to the result."
        )
    return {missing[name]: candidates[other] for name, other in ties.items()}


def _is_certain_tie(name: str, other_name: str, leaf: Leaf, other_leaf: Leaf) -> bool:
    """Returns whether two equal leaves are one weight, and not a weight and its frozen copy."""
    are_numpy = isinstance(leaf, np.ndarray) and isinstance(other_leaf, np.ndarray)
    if are_numpy and share_memory(leaf, other_leaf):
        return True
    is_head_and_embedding = bool(_HEAD_NAME.search(name)) != bool(_HEAD_NAME.search(other_name))
    return is_head_and_embedding or "shared" in other_name  # T5 calls its one embedding "shared".


def _values_on_this_host(leaves: dict[str, Leaf]) -> dict[str, np.ndarray]:
    """Returns the leaves as NumPy arrays, without those that are shapes or span several hosts."""
    arrays = {}
    for name, leaf in leaves.items():
        has_values = not isinstance(leaf, jax.ShapeDtypeStruct)
        if has_values and getattr(leaf, "is_fully_addressable", True):
            arrays[name] = np.asarray(leaf)
    return arrays

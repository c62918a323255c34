"""Converts the pytrees in an optimizer's state, and checks that nothing is lost on the way.

Such a pytree has the structure of the parameters: it is an EMA, or one of the moments. Beside the
converted values, the loaders and exporters need the *destinations*: which leaves each tensor goes
to, or which tensors each leaf goes to. A `by_name` has those in its pairing. A user's own function
is probed for them, as `probing.py` explains.
"""

import functools
from collections.abc import Container, Mapping, Sequence
from typing import TypeAlias

import jax
import numpy as np

from optax_ema._common.dtypes import is_float
from optax_ema._common.storage import dequantized
from optax_ema._common.trees import Leaves, format_path
from optax_ema._common.types import Leaf, Params, Path
from optax_ema._io.convert.by_name import ByName
from optax_ema._io.convert.calling import (
    Convert,
    MissingTensorError,
    ShapeMismatchError,
    check_shape,
    to_named_arrays,
    to_tree,
    weights_in,
)
from optax_ema._io.convert.inverse import ByNameInverse
from optax_ema._io.convert.pairing import TensorPairing
from optax_ema._io.convert.probing import destinations
from optax_ema._io.convert.tensors import Arrays, to_numpy
from optax_ema._io.convert.ties import share_memory

# The converted values of each set of tensors or each pytree, and the destinations of those traced.
_Loaded: TypeAlias = tuple[Sequence[Mapping[Path, Leaf]], dict[str, set[Path]]]
_Exported: TypeAlias = tuple[list[Arrays], dict[Path, set[str]]]

_MISSING_TENSOR_ADVICE = (
    "Check by_name's rename=. For a frozen or tied one, pass weights=model.state_dict()."
)


def load_trees(
    convert: Convert,
    stored: Leaves,
    tensor_sets: Sequence[Arrays],
    traced: list[str],
    reference_weights: Arrays | None,
    are_moments: bool = False,
) -> _Loaded:
    """Converts sets of torch tensors to the leaves of an optimizer's state.

    Args:
        convert: A `by_name`, or a user's function from named arrays to a pytree.
        stored: The leaves that the state holds, each of which must get a value.
        tensor_sets: Sets of tensors with the same names: an EMA, or the first and second moments.
        traced: The tensors whose destinations the caller needs.
        reference_weights: The model's weights, with which to confirm names that were given by their
            order alone. If it is empty, none is confirmed. None means that the checkpoint has the
            names itself, so that there is nothing to confirm.
        are_moments: Whether the sets are the two moments, which `convert` may only rearrange.

    Returns:
        The leaves that each set gives, and the paths that each traced tensor goes to. A `by_name`
        lists no paths for a tensor that it ignores, nor for a buffer without a leaf.
    """
    if isinstance(convert, ByName):
        pairing = convert.pair(tensor_sets[0], stored, remedy=_MISSING_TENSOR_ADVICE)
        if reference_weights is not None:
            _check_assumed_in_out(pairing, tensor_sets[0], reference_weights)
        if are_moments:
            pairing = pairing.for_moments(set(traced))
        return _load_by_pairing(pairing, stored, tensor_sets, traced)
    return _load_by_function(convert, stored, tensor_sets, traced, are_moments=are_moments)


def _check_assumed_in_out(
    pairing: TensorPairing, arrays: Arrays, reference_weights: Arrays
) -> None:
    """Raises an error if a matrix may only seem to be `(in, out)` because it has the wrong name.

    If `param_names` swaps an `up.weight` of (3, 2) with a `down.weight` of (2, 3), each fits the
    other's kernel untransposed. So the model's own weight of that name must confirm the shape.
    """
    for name in pairing.assumed_in_out:
        if name not in reference_weights or np.shape(reference_weights[name]) != arrays[name].shape:
            raise ShapeMismatchError(
                f"{name!r} fits its kernel only if it is not transposed. If that is right, pass "
                "weights=, or name it in by_name's in_out=."
            )


def _load_by_pairing(
    pairing: TensorPairing, stored: Leaves, tensor_sets: Sequence[Arrays], traced: list[str]
) -> _Loaded:
    """Loads each set of tensors by a `by_name`'s pairing, which also has the destinations."""
    reported = {*pairing.unused, *pairing.destinations} - pairing.ignored
    leaf_paths = {n: pairing.destinations.get(n, set()) for n in traced if n in reported}

    paths = [path for path in stored if path in pairing.pieces_by_leaf]
    trees = []
    for arrays in tensor_sets:
        trees.append({path: pairing.load_leaf(path, arrays) for path in paths})
    return trees, leaf_paths


def _load_by_function(
    convert: Convert,
    stored: Leaves,
    tensor_sets: Sequence[Arrays],
    traced: list[str],
    *,
    are_moments: bool,
) -> _Loaded:
    """Loads each set of tensors with a user's function, and probes it for the destinations."""
    run = functools.partial(to_tree, convert)
    trees = [run(arrays) for arrays in tensor_sets]
    leaf_paths, computed_with = destinations(run, tensor_sets[0], traced)
    _check_all_leaves_loaded(stored, trees[0], leaf_paths)
    if are_moments:
        second_moments = {stored.name(path): trees[1][path] for path in weights_in(stored)}
        _check_only_rearranges(computed_with, second_moments)
    return trees, leaf_paths


def _check_all_leaves_loaded(
    stored: Leaves, loaded: Leaves, leaf_paths: Mapping[str, set[Path]]
) -> None:
    """Raises an error unless `loaded` has an array of the right shape for every stored weight."""
    for path in weights_in(stored):
        if path not in loaded:
            raise MissingTensorError(
                f"convert gave nothing for the parameter at {stored.quoted_name(path)}. If the "
                "checkpoint lacks it because it is frozen or tied, pass weights=model.state_dict()."
            )
        if np.shape(loaded[path]) != np.shape(stored[path]):
            sources = [repr(name) for name, paths in leaf_paths.items() if path in paths]
            made_of = " and ".join(sources) or "weights"
            description = f"{stored.quoted_name(path)}, made of {made_of},"
            check_shape(description, loaded[path], stored[path])


def export_trees(
    convert: Convert,
    trees: Sequence[Leaves],
    params: Params,
    traced: list[Path],
    are_moments: bool = False,
) -> _Exported:
    """Converts the pytrees of an optimizer's state to NumPy arrays under torch's names.

    Args:
        convert: The `inverse` of a `by_name`, or any function from a pytree to named arrays.
        trees: The pytrees to convert, such as an EMA, or the first and second moments.
        params: The whole model, or None. A leaf of it that a pytree lacks, as a frozen one, is
            filled in: with its own value for an EMA, and with zeros for moments.
        traced: The leaves whose destinations the caller needs.
        are_moments: Whether the pytrees are the two moments, which `convert` may only rearrange.

    Returns:
        The arrays that each pytree gives, and the names that each traced leaf goes to.
    """
    if params is None:
        model = trees[0]
    else:
        model = Leaves(params)
        trees[0].match(model, "params", allow_extra=True)  # Raises an error if a leaf differs.
    value_sets = [_complete_values(tree, model, are_moments=are_moments) for tree in trees]
    if isinstance(convert, ByNameInverse):
        return _export_by_pairing(convert, model, value_sets, traced, are_moments=are_moments)
    return _export_by_function(convert, model, value_sets, traced, are_moments=are_moments)


def _complete_values(tree: Leaves, model: Leaves, *, are_moments: bool) -> dict[Path, np.ndarray]:
    """Returns a NumPy array for every weight of `model`, which is that of `tree` if it has one."""
    values = {}
    for path in weights_in(model):
        if path in tree:
            # A quantized leaf is a node of several arrays.
            values[path] = to_numpy(dequantized(jax.tree.map(to_numpy, tree[path])))
        elif are_moments:
            values[path] = np.zeros(np.shape(model[path]), np.float32)
        else:
            values[path] = to_numpy(model[path])
    return values


def _export_by_pairing(
    convert: ByNameInverse,
    model: Leaves,
    value_sets: Sequence[Mapping[Path, Leaf]],
    traced: list[Path],
    *,
    are_moments: bool,
) -> _Exported:
    """Exports each set of values by a `by_name`'s pairing, which also has the destinations."""
    tensor_names = {}
    for path in traced:
        tensor_names[path] = {piece.name for piece in convert.pairing.pieces_by_leaf.get(path, ())}
    if are_moments:
        trained: set[str] = set().union(*tensor_names.values())
        convert = ByNameInverse(convert.pairing.for_moments(trained))
    exported = [to_named_arrays(convert, model.rebuild(values)) for values in value_sets]
    return exported, tensor_names


def _export_by_function(
    convert: Convert,
    model: Leaves,
    value_sets: Sequence[Mapping[Path, Leaf]],
    traced: list[Path],
    *,
    are_moments: bool,
) -> _Exported:
    """Exports each set of values with a user's function, and probes it for the destinations."""

    def run(values: Mapping[Path, Leaf]) -> Arrays:
        return to_named_arrays(convert, model.rebuild(values))

    exported = [run(values) for values in value_sets]
    tensor_names, computed_with = destinations(run, value_sets[0], traced)
    if are_moments:
        computed_names = [model.name(path) for path in computed_with]
        _check_only_rearranges(computed_names, second_moments=exported[1])
    return exported, tensor_names


def _check_only_rearranges(computed_with: list[str], second_moments: Mapping[str, Leaf]) -> None:
    """Raises an error if a user's function does arithmetic on moments.

    Args:
        computed_with: The inputs whose values it changes, according to the probing.
        second_moments: The converted second moments. They are means of squares, so a negative one
            shows a change of sign. The probing misses that if the rest of the input is unchanged.
    """
    negative = []
    for name, moment in second_moments.items():
        if is_float(moment) and np.any(np.asarray(moment).real < 0):
            negative.append(name)
    changed = computed_with or negative
    if changed:
        raise ValueError(
            f"convert changes the values of {changed[:10]}, as by a factor or a sign. Moments do "
            "not transform as weights do, and a negative second moment gives NaN. Pass a convert "
            "that only rearranges."
        )


def check_ties_share_memory(
    ties: Mapping[str, str], live: Arrays, leaf_paths: Mapping[str, set[Path]], stored: Leaves
) -> None:
    """Raises an error if a tie may as well be a weight and its frozen copy, and that matters.

    Equal values do not tell the two cases apart, but shared memory does. It matters if both names
    go to leaves of the state, since the copy would then be given the state of the original.

    Args:
        ties: Maps a name that has no state in the checkpoint to the name that it seems tied to.
        live: The model's weights.
        leaf_paths: The paths that each tensor goes to.
        stored: The leaves that the state holds.
    """

    def reaches_state(name: str) -> bool:
        return any(path in stored for path in leaf_paths.get(name, ()))

    for alias, name in ties.items():
        both_reach_state = reaches_state(alias) and reaches_state(name)
        if both_reach_state and not share_memory(live[alias], live[name]):
            raise ValueError(
                f"In weights, {alias!r} has the values of {name!r} but not its memory, so it may "
                "be a tie or a frozen copy. For a tie, pass the model's own state_dict(). Leave a "
                "frozen copy out of opt_state."
            )


def check_exported(tensor_names: Mapping[Path, set[str]], template_names: Container[str]) -> None:
    """Raises an error if a leaf goes to no name in the template, the state dict being filled.

    Args:
        tensor_names: The names that each leaf goes to.
        template_names: The names for which the template has a place.
    """
    for path, names in tensor_names.items():
        if any(name in template_names for name in names):
            continue
        fault = f"names it {sorted(names)}, which the template lacks" if names else "drops it"
        raise ValueError(
            f"The state of the parameter at {format_path(path)} would be lost: convert {fault}. "
            "Check convert and param_names."
        )

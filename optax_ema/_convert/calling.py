"""Calling the user's `convert`, and checking what it gives."""

import contextlib
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, TypeAlias

import jax
import numpy as np

from optax_ema._base.dtypes import is_key
from optax_ema._base.messages import warn
from optax_ema._base.trees import Leaves, is_numeric, show
from optax_ema._base.types import Leaf, Params, Path, PyTree
from optax_ema._convert.tensors import Arrays, StateDict, arrays_and_faults, named_arrays, to_numpy
from optax_ema._convert.ties import share_memory
from optax_ema._storage import is_coded, numbers_of

# From names to a tree for the loaders, and from a tree to names for the exporters.
Convert: TypeAlias = Callable[[Any], Any]


class LackError(ValueError):
    """`convert` needs a tensor that it was not given."""


class MisfitError(ValueError):
    """A tensor has the name of a leaf, but another shape."""


@contextlib.contextmanager
def readable(name: str, state_dict: StateDict | None) -> Iterator[Arrays]:
    """The tensors that NumPy can hold. The others matter only if one turns out to be lacking."""
    arrays, faults = arrays_and_faults(name, state_dict)
    try:
        yield arrays
    except LackError as error:
        if not faults:
            raise
        others = f" The same goes for {len(faults) - 1} more." * (len(faults) > 1)
        raise ValueError(f"In {name}, {faults[0]}{others} Without it: {error}") from None


@contextlib.contextmanager
def named_in(order: str | None) -> Iterator[None]:
    """Where a checkpoint has only the `order` of its tensors, a misfit is first blamed on that."""
    try:
        yield
    except MisfitError as error:
        if order is None:
            raise
        raise ValueError(
            f"Check the order of param_names first, which must be that of {order}. In this order "
            f"the shapes do not fit. {error}"
        ) from None


def to_tree(convert: Convert, arrays: Arrays) -> Leaves:
    try:
        return Leaves(convert(dict(arrays)))
    except KeyError as error:
        raise LackError(
            f"convert needs {error}, which the checkpoint lacks. If it is a frozen weight, a tied "
            "one or a buffer, pass weights=model.state_dict()."
        ) from error


def to_names(convert: Convert, tree: PyTree) -> Arrays:
    try:
        return named_arrays("The result of convert", convert(tree))
    except KeyError as error:
        raise ValueError(
            f"convert needs {error}, which opt_state lacks. If it is frozen or masked out, pass "
            "params=."
        ) from error


def random_streams(leaves: Leaves) -> set[Path]:
    """NNX's keys and their counts, of which a torch checkpoint knows nothing."""
    keys = {path for path, leaf in leaves.items() if is_numeric(leaf) and is_key(leaf)}
    return keys | {(*path[:-1], "count") for path in keys if path[-1:] == ("key",)} & leaves.keys()


def weights_in(leaves: Leaves) -> dict[Path, Leaf]:
    """The leaves that a torch checkpoint can have."""
    streams = random_streams(leaves)
    return {p: x for p, x in leaves.items() if (is_numeric(x) or is_coded(x)) and p not in streams}


def check_loaded(stored: Leaves, loaded: Leaves, sent: Mapping[str, set[Path]]) -> None:
    """Every leaf of the state must get an array of its own shape."""
    for path in weights_in(stored):
        if path not in loaded:
            raise LackError(
                f"convert gave nothing for the parameter at {stored.show(path)}. If the checkpoint "
                "lacks it because it is frozen or tied, pass weights=model.state_dict()."
            )
        if np.shape(loaded[path]) != np.shape(stored[path]):
            names = " and ".join(repr(name) for name, paths in sent.items() if path in paths)
            check_shape(
                f"{stored.show(path)}, made of {names or 'weights'},", loaded[path], stored[path]
            )


def check_shape(what: str, converted: Leaf, expected: Leaf) -> None:
    if np.shape(converted) != tuple(np.shape(expected)):
        raise MisfitError(
            f"convert gave {what} the shape {np.shape(converted)}, where "
            f"{tuple(np.shape(expected))} is expected. Check its transposes."
        )


def warn_of_copies(
    ties: Mapping[str, str], live: Arrays, sent: Mapping[str, set[Path]], stored: Leaves
) -> None:
    """Two names with equal values that go to two leaves may be a weight and its frozen copy."""
    copies = {
        alias: name
        for alias, name in ties.items()
        if not share_memory(live[alias], live[name])
        and all(any(path in stored for path in sent[n]) for n in (alias, name))
    }
    if copies:
        warn(
            f"These have equal values in weights but share no memory, and are taken as tied: "
            f"{copies}. If one is a frozen copy, it has wrongly got the other's state: leave it "
            "out of opt_state."
        )


def export(
    convert: Convert, stored: Leaves, params: Params, fill: Callable[[Leaf], Leaf]
) -> tuple[Callable[[dict[Path, Leaf]], Arrays], dict[Path, Leaf]]:
    """`convert` as a function of leaves by path, and the leaves, with `fill(param)` in gaps."""
    form = stored if params is None else Leaves(params)
    if params is not None:
        stored.match(form, "params")
    leaves = {
        p: to_numpy(numbers_of(jax.tree.map(to_numpy, stored[p]))) if p in stored else fill(x)
        for p, x in weights_in(form).items()
    }
    return lambda values: to_names(convert, form.rebuild(values)), leaves


def check_exported(sent: Mapping[Path, set[str]], wanted: Container[str]) -> None:
    """Every traced leaf must reach a name that the template has a place for."""
    for path, names in sent.items():
        if not any(name in wanted for name in names):
            fate = f"names it {sorted(names)}, which the template lacks" if names else "drops it"
            raise ValueError(
                f"The state of the parameter at {show(path)} would be lost: convert {fate}. "
                "Check convert and param_names."
            )

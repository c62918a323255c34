"""Converting the trees of an optimizer's state, and checking that nothing is lost on the way.

A `by_name` says where each tensor goes. A user's own function is probed for that.
"""

import functools
from collections.abc import Container, Mapping, Sequence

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
    to_names,
    to_tree,
    weights_in,
)
from optax_ema._io.convert.inverse import Inverse
from optax_ema._io.convert.probing import destinations
from optax_ema._io.convert.tensors import Arrays, to_numpy
from optax_ema._io.convert.ties import share_memory

_WEIGHTS = "Check by_name's rename=. For a frozen or tied one, pass weights=model.state_dict()."


def load_trees(
    convert: Convert,
    stored: Leaves,
    each: Sequence[Arrays],
    traced: list[str],
    witnesses: Arrays | None,
    are_moments: bool = False,
) -> tuple[Sequence[Mapping[Path, Leaf]], dict[str, set[Path]]]:
    """The leaves that each set of tensors gives, and where those in `traced` go, unless excused.

    If the tensors are named by their order alone, `witnesses` are weights under their true names.
    """
    if not isinstance(convert, ByName):
        run = functools.partial(to_tree, convert)
        trees, (sent, computed_with) = list(map(run, each)), destinations(run, each[0], traced)
        _check_loaded(stored, trees[0], sent)
        if are_moments:
            _refuse_arithmetic(
                computed_with, {stored.name(p): trees[1][p] for p in weights_in(stored)}
            )
        return trees, sent
    pairing = convert.pair(each[0], stored, remedy=_WEIGHTS)
    for name in pairing.guessed:
        if witnesses is not None and np.shape(witnesses.get(name, ())) != each[0][name].shape:
            raise ShapeMismatchError(
                f"{name!r} fits its kernel only if it is not transposed. If that is right, pass "
                "weights=, or name it in by_name's in_out=."
            )
    pairing = pairing.for_moments(set(traced)) if are_moments else pairing
    accounted = {*pairing.unused, *pairing.sent} - pairing.ignored
    sent = {name: pairing.sent.get(name, set()) for name in traced if name in accounted}
    paths = [path for path in stored if path in pairing.pieces_of]
    return [{p: pairing.leaf(p, arrays) for p in paths} for arrays in each], sent


def export_trees(
    convert: Convert,
    each: Sequence[Leaves],
    params: Params,
    traced: list[Path],
    are_moments: bool = False,
) -> tuple[list[Arrays], dict[Path, set[str]]]:
    """The same for the way out. `params` fill the gaps of an average, or zeros those of moments."""
    form = each[0] if params is None else Leaves(params)
    if params is not None:
        each[0].match(form, "params", allow_extra=True)

    def value(stored: Leaves, path: Path) -> np.ndarray:
        if path in stored:
            return to_numpy(dequantized(jax.tree.map(to_numpy, stored[path])))
        return np.zeros(np.shape(form[path]), np.float32) if are_moments else to_numpy(form[path])

    def run(values: Mapping[Path, Leaf]) -> Arrays:
        return to_names(convert, form.rebuild(values))

    inputs = [{path: value(stored, path) for path in weights_in(form)} for stored in each]
    if not isinstance(convert, Inverse):
        made, (sent, computed_with) = list(map(run, inputs)), destinations(run, inputs[0], traced)
        if are_moments:
            _refuse_arithmetic(list(map(form.name, computed_with)), made[1])
        return made, sent
    sent = {p: {piece.name for piece in convert.pairing.pieces_of.get(p, ())} for p in traced}
    if are_moments:
        convert = Inverse(convert.pairing.for_moments(set[str]().union(*sent.values())))
    return list(map(run, inputs)), sent


def _refuse_arithmetic(computed_with: list[str], squares: Mapping[str, Leaf]) -> None:
    negative = [n for n, x in squares.items() if is_float(x) and np.any(np.asarray(x).real < 0)]
    if changed := computed_with or negative:
        raise ValueError(
            f"convert changes the values of {changed[:10]}, as by a factor or a sign. Moments do "
            "not transform as weights do, and a negative second moment gives NaN. Pass a convert "
            "that only rearranges."
        )


def _check_loaded(stored: Leaves, loaded: Leaves, sent: Mapping[str, set[Path]]) -> None:
    """Every leaf of the state must get an array of its own shape."""
    for path in weights_in(stored):
        if path not in loaded:
            raise MissingTensorError(
                f"convert gave nothing for the parameter at {stored.quoted_name(path)}. If the checkpoint "
                "lacks it because it is frozen or tied, pass weights=model.state_dict()."
            )
        if np.shape(loaded[path]) != np.shape(stored[path]):
            names = " and ".join(repr(name) for name, paths in sent.items() if path in paths)
            check_shape(
                f"{stored.quoted_name(path)}, made of {names or 'weights'},",
                loaded[path],
                stored[path],
            )


def check_ties_share_memory(
    ties: Mapping[str, str], live: Arrays, sent: Mapping[str, set[Path]], stored: Leaves
) -> None:
    """Two names with equal values that go to two leaves may be a weight and its frozen copy."""
    for alias, name in ties.items():
        are_apart = all(any(path in stored for path in sent.get(n, ())) for n in (alias, name))
        if are_apart and not share_memory(live[alias], live[name]):
            raise ValueError(
                f"In weights, {alias!r} has the values of {name!r} but not its memory, so it may "
                "be a tie or a frozen copy. For a tie, pass the model's own state_dict(). Leave a "
                "frozen copy out of opt_state."
            )


def check_exported(sent: Mapping[Path, set[str]], wanted: Container[str]) -> None:
    """Every traced leaf must reach a name that the template has a place for."""
    for path, names in sent.items():
        if not any(name in wanted for name in names):
            fate = f"names it {sorted(names)}, which the template lacks" if names else "drops it"
            raise ValueError(
                f"The state of the parameter at {format_path(path)} would be lost: convert {fate}. "
                "Check convert and param_names."
            )

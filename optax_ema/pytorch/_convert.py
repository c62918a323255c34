"""Calling the user's `convert`, and finding out where it sends each parameter."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np

from optax_ema._precision import is_key
from optax_ema._trees import Leaves, Path, PyTree, is_numeric, show
from optax_ema.pytorch._tensors import Arrays, named_arrays, to_numpy

Convert: TypeAlias = Callable[[Any], Any]
Routes: TypeAlias = dict[Any, set[Any]]


def to_tree(convert: Convert, arrays: Arrays) -> Leaves:
    try:
        return Leaves(convert(dict(arrays)))
    except KeyError as error:
        raise ValueError(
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


def routes(run: Callable[[Any], Any], inputs: dict[Any, Any], traced: Iterable[Any]) -> Routes:
    """For each traced input, the keys of the outputs of `run` that it ends up in."""

    def probe(values: dict[Any, float]) -> dict[Any, np.ndarray]:
        marked = {
            key: np.broadcast_to(np.float32(values.get(key, 0)), np.shape(array))
            for key, array in inputs.items()
        }
        return {key: np.asarray(output) for key, output in run(marked).items()}

    # One run with each input filled with a number of its own shows all that is merely rearranged.
    # Only the top 16 bits differ, as far as they go, so that a cast to half precision keeps them.
    found: Routes = {key: set() for key in traced}
    step = 2**16 if len(found) < 2**14 else 1
    marks = (0x3890_0000 + step * np.arange(len(found), dtype=np.uint32)).view(np.float32).tolist()
    owner = dict(zip(marks, found, strict=True))
    for key, output in probe(dict(zip(found, marks, strict=True))).items():
        uniform = output.size and np.all(output == output.flat[0])
        for mark in (output.flat[:1] if uniform else np.unique(output)).tolist():
            if mark in owner:
                found[owner[mark]].add(key)
    # What does not show was dropped or rescaled. NaN tells the two apart.
    for source in [source for source, outputs in found.items() if not outputs]:
        found[source] = {key for key, out in probe({source: np.nan}).items() if np.any(out != out)}
    return found


def check_loaded(stored: Leaves, loaded: Leaves, sent: Routes) -> None:
    """Every leaf of the state must get an array of its own shape."""
    for path, leaf in stored.items():
        if path not in loaded:
            raise ValueError(
                f"convert gave nothing for the parameter at {show(path)}. If the checkpoint lacks "
                "it because it is frozen or tied, pass weights=model.state_dict()."
            )
        names = " and ".join(repr(name) for name, paths in sent.items() if path in paths)
        check_shape(f"{show(path)}, made of {names or 'weights'},", loaded[path], leaf)


def check_shape(what: str, converted: Any, expected: Any) -> None:
    if np.shape(converted) != tuple(np.shape(expected)):
        raise ValueError(
            f"convert gave {what} the shape {np.shape(converted)}, where "
            f"{tuple(np.shape(expected))} is expected. Check its transposes, and the order of "
            "param_names."
        )


def export(
    convert: Convert, stored: Leaves, params: PyTree, fill: Callable[[Any], Any]
) -> tuple[Callable[[dict[Path, Any]], Arrays], dict[Path, Any]]:
    """`convert` as a function of leaves by path, and the leaves: `fill(param)` in the holes."""
    form = stored if params is None else Leaves(params)
    if params is not None:
        stored.match(form, "params")
    numeric = {p: x for p, x in form.items() if is_numeric(x) and not is_key(x)}
    leaves = {p: to_numpy(stored[p]) if p in stored else fill(x) for p, x in numeric.items()}
    return lambda values: to_names(convert, form.rebuild(values)), leaves


def check_exported(sent: Routes, wanted: Iterable[str]) -> None:
    """Every traced leaf must reach a name that the template has a place for."""
    wanted = set(wanted)
    for path, names in sent.items():
        if not names & wanted:
            fate = f"names it {sorted(names)}, which the template lacks" if names else "drops it"
            raise ValueError(
                f"The state of the parameter at {show(path)} would be lost: convert {fate}. "
                "Check convert and param_names."
            )

"""Reading an average, and refusing to hand out one that is not of the model's weights."""

from collections.abc import Iterator

import jax
import numpy as np
import optax

from optax_ema._base.dtypes import is_float
from optax_ema._base.trees import Leaves, is_masked, is_under, show
from optax_ema._base.types import Leaf, Name, OptState, Params, Path, PyTree
from optax_ema._ema import ParamsEmaState
from optax_ema._rounding import StochasticRoundingState
from optax_ema._state import flattened
from optax_ema._state.search import find_average, leaves_of, merged
from optax_ema._state.walk import FoundState, links_after, states_in
from optax_ema._storage import HeldLeaves, copied, placed_like


def ema_params(opt_state: OptState, params: Params = None, *, name: Name = None) -> Params:
    """A copy of the averaged parameters, from anywhere in an optimizer's state.

    It looks through Optax's wrappers, NNX's, and the dicts of a checkpoint restored without a
    template, and merges the parts of `optax.partition`. It works under `jit`. It refuses an
    average that holds no leaf, or that is not at the end of its chain.

    Args:
        opt_state: Any tree that holds an average.
        params: The live parameters. The result takes their structure, dtypes and shardings, and
            their values where the average has none. Without them it is returned as stored.
        name: Chooses among several averages: any key on the way, such as of `optax.named_chain`.

    Examples:
        >>> tx = optax.named_chain(("fast", oe.ema(0.5)), ("slow", oe.ema(0.75)))
        >>> state = oe.update_ema(tx, tx.init({"w": 0.0}), {"w": 1.0})
        >>> oe.ema_params(state, name="slow")
        {'w': Array(0.25, dtype=float32)}
    """
    parts = find_average(opt_state, name)
    refuse_misplaced(opt_state, parts)
    stored = leaves_of(parts, "ema_params")
    if params is None:
        refuse_masked(stored)
        return copied(merged(parts, "ema_params"))
    return filled(live := Leaves(params), averaged_leaves(stored, live))


def filled(live: Leaves, values: dict[Path, Leaf]) -> Params:
    """The tree of `live` with `values` in it, and copies of its own leaves in the gaps."""
    return live.rebuild({p: values[p] if p in values else copied(x) for p, x in live.items()})


def averaged_leaves(stored: Leaves, live: Leaves) -> dict[Path, Leaf]:
    """Copies of the stored leaves, in the dtypes and shardings of the live ones."""
    if flattened.is_flattened(stored, live):
        values = flattened.split(stored[()], live)
    else:
        values = {path: stored[path] for path in stored.match(live, "params")}
    return {path: placed_like(value, live[path]) for path, value in values.items()}


def is_of_params(stored: Leaves, live: Leaves) -> bool:
    """Whether `live` is all of Linen's variables, of which only the `params` are averaged."""
    return all(("params", *path) in live and path not in live for path in stored)


def refuse_masked(stored: Leaves) -> None:
    for path, node in stored.absent.items():
        if is_masked(node):
            raise ValueError(
                f"The average has no value at {stored.show(path)}, which is masked out. "
                "Pass params, to fill it from the live parameters."
            )


def refuse_misplaced(opt_state: OptState, parts: list[FoundState]) -> None:
    """`parts` are those of the average that is read."""
    averaged = leaves_of(parts, "ema_params")
    if not averaged:
        raise ValueError(
            f"The average at {show(parts[0].path)} holds no leaf, so all that you would read are "
            "live weights. Its mask must be True for the parameters to average."
        )
    if inner := [p.path for p in parts if {"fast_state", "base_optimizer_state"} & set(p.path)]:
        raise ValueError(
            f"The average at {show(inner[0])} lies inside lookahead, schedule_free, mechanize or "
            "the like, which change the updates after it, so it does not follow the model's "
            "weights. Put it last in a chain around that wrapper."
        )
    for state in filter(_is_last_link, states_in(opt_state)):
        for path, link in links_after(opt_state, state.path):
            if any(_changes_updates(link, averaged)):
                name = "The average" if state.is_a(ParamsEmaState) else "stochastic_rounding"
                raise ValueError(
                    f"{name} comes before the optimizer or another transformation, at "
                    f"{show(path)}, so it does not see the weights' final steps. Put it last in "
                    "the chain. If these are not one chain, pass the average's state alone."
                )


def _is_last_link(state: FoundState) -> bool:
    return state.is_a(ParamsEmaState) or state.is_a(StochasticRoundingState)


def _changes_updates(link: PyTree, averaged: Leaves) -> Iterator[bool]:
    """For each state in a later link of a chain, whether it is taken to."""
    if not (found := states_in(link)):
        # A transformation by hand may keep nothing, or a count. More may be a user's parameters.
        yield not any(map(np.ndim, jax.tree.leaves(link)))
    # Optax's ways to freeze are these, and `partition` holds one for each label.
    masks = {state.path for state in found if state.is_a(optax.MaskedState)}
    for state in (state for state in found if state.is_live and not _is_last_link(state)):
        if is_under(state.path, masks):  # Under optax.flatten, the moments have no path.
            yield any(path in averaged or not path for path in _per_parameter(state))
        else:  # A wrapper, such as inject_hyperparams, is judged by the states in it.
            yield bool(_per_parameter(state)) or not state.nesting


def _per_parameter(state: FoundState) -> list[Path]:
    """The paths of the parameters for which it holds floats of its own."""
    return [
        path
        for field in set(state.kind.fields).difference(state.nesting)
        for path, leaf in HeldLeaves(state.field(field)).items()
        if state.kind.is_per_parameter(field, path, leaf) and is_float(leaf)
    ]

"""Reading an EMA, after checking that it does follow the model's weights.

In this module, `stored` is the leaves of the EMA and `live` is those of the model's parameters.

An EMA is *fresh* from `init` until its first update, at which it starts from the weights that it
is then given. Trainers often load their weights after `init`, so a fresh EMA reads as the live
weights, and not as the values that it holds.
"""

from __future__ import annotations

from collections.abc import Container

import jax

from optax_ema._common import checks
from optax_ema._common.dtypes import is_half
from optax_ema._common.messages import warn
from optax_ema._common.storage import copy_tree, read, rounded_like
from optax_ema._common.trees import Leaves, format_path, is_masked, is_under
from optax_ema._common.types import Leaf, Name, OptState, Params, Path
from optax_ema._ema import start
from optax_ema._nadam import NAdamLeafState, NAdamState
from optax_ema._state import flattened
from optax_ema._state.classes import LowMemoryState, Role
from optax_ema._state.order import order_fault
from optax_ema._state.search import find_ema, leaves_of, merge_parts
from optax_ema._state.walk import FoundState, are_in_one_chain, states_in

_READ_ALONE = "To read it anyway, pass the EMA's state alone to ema_params."


def ema_params(
    opt_state: OptState, params: Params = None, *, name: Name = None, share_frozen: bool = False
) -> Params:
    """Returns a copy of the EMA of the parameters, from anywhere in an optimizer's state.

    It looks through Optax's wrappers, NNX's, and the dicts of a checkpoint restored without a
    template, and merges the parts of `optax.partition`. It works under `jit`. It raises an error
    for an EMA that holds no leaf, or whose chain is in the wrong order.

    Before the first update, the EMA is `params` themselves. Under `jit`, or without `params`, it is
    then the weights that `init` saw.

    Args:
        opt_state: Any tree that holds an EMA, or another weight average of this library.
        params: The live parameters. The result takes their structure, dtypes and shardings, and
            their values where the EMA has none. For bfloat16 or float16 parameters, it is
            stochastically rounded, the same way on each call. Without `params`, the EMA is
            returned as stored.
        name: Chooses among several EMAs: any key on the way to one, such as a name in
            `optax.named_chain`, or its whole path.
        share_frozen: Makes no copy of the leaves that are not averaged, such as the base model
            under LoRA. A step that donates `params` then invalidates the result.

    Returns:
        A pytree like the parameters. Without `params`, a leaf that is masked out is an
        `optax.MaskedNode`.

    Examples:
        >>> tx = optax.named_chain(("fast", oe.ema(0.5)), ("slow", oe.ema(0.75)))
        >>> state = oe.update_ema(tx, tx.init({"w": 0.0}), {"w": 1.0})
        >>> oe.ema_params(state, name="slow")
        {'w': Array(0.25, dtype=float32)}
    """
    share_frozen = checks.boolean("share_frozen", share_frozen)
    parts = find_ema(opt_state, name)
    check_readable(opt_state, parts)
    stored = leaves_of(parts, "ema_params")
    if params is None:
        check_none_masked(stored)
        return copy_tree(merge_parts(parts, "ema_params"))

    live = Leaves(params)
    values = averaged_leaves(stored, live, fresh_paths(parts))
    if share_frozen:
        return live.rebuild(values)
    return fill_from_live(live, values)


def fill_from_live(live: Leaves, values: dict[Path, Leaf]) -> Params:
    """Returns the tree of `live` with `values` in it, and copies of its own leaves elsewhere."""
    filled = {}
    for path, leaf in live.items():
        filled[path] = values[path] if path in values else copy_tree(leaf)
    return live.rebuild(filled)


def averaged_leaves(stored: Leaves, live: Leaves, fresh: Container[Path] = ()) -> dict[Path, Leaf]:
    """Returns copies of the EMA's leaves, in the dtypes and shardings of the live weights.

    Args:
        stored: The leaves of the EMA.
        live: The leaves of the parameters.
        fresh: The paths in `stored` that have had no update. The live weight is copied for those,
            unless it is only a tracer or a shape.
    """
    is_flattened = flattened.is_flattened(stored, live)
    copies = {}
    for path, value in stored_values(stored, live).items():
        weight = live[path]
        stored_path = () if is_flattened else path
        source = weight if stored_path in fresh and has_values(weight) else value
        copies[path] = rounded_like(source, weight)
    return copies


def stored_values(stored: Leaves, live: Leaves) -> dict[Path, Leaf]:
    """Returns the EMA's value for each live weight that it has, not yet in that weight's dtype.

    It raises an error if `live` lacks a leaf of the EMA, or has it in another shape.
    """
    if flattened.is_flattened(stored, live):
        return flattened.split(stored[()], live)
    matched = stored.match(live, "params", allow_extra=True)
    return {path: stored[path] for path in matched}


def fresh_paths(parts: list[FoundState]) -> set[Path]:
    """Returns the paths of the EMA's leaves that have had no update. Under `jit`, it finds none."""
    paths = set[Path]()
    for part in parts:
        if is_fresh(part.scalar("ema_count"), part.scalar("ema_decay")):
            paths.update(Leaves(part.field("ema_params")))
    return paths


def is_fresh(count: Leaf, decay: Leaf) -> bool:
    """Returns whether an EMA with this `ema_count` and `ema_decay` is known to be fresh.

    If `pmap` has stacked the state, it must be fresh on all devices.
    """
    if not (has_values(count) and has_values(decay)):
        return False
    fresh = start.is_fresh(read(count), read(decay)).all()
    # Inside `jit`, the result is traced even if the state is a constant from outside.
    return has_values(fresh) and bool(fresh)


def has_values(leaf: Leaf) -> bool:
    """Returns whether a leaf's numbers are at hand: it is neither a tracer nor only a shape."""
    return not (checks.is_traced(leaf) or isinstance(leaf, jax.ShapeDtypeStruct))


def averages_params_collection(stored: Leaves, live: Leaves) -> bool:
    """Returns whether `live` is all of Linen's variables, and the EMA only their "params"."""
    return all(("params", *path) in live and path not in live for path in stored)


def check_none_masked(stored: Leaves) -> None:
    """Raises an error if a mask has left a parameter out of the EMA."""
    for path, node in stored.absent.items():
        if is_masked(node):
            raise ValueError(
                f"The EMA has no value at {stored.quoted_name(path)}, which is masked out. "
                "Pass params, to fill it from the live parameters."
            )


def check_readable(opt_state: OptState, parts: list[FoundState], anyway: str = _READ_ALONE) -> None:
    """Raises an error if an EMA is empty, or is in the wrong place in its chain.

    It also warns if the optimizer in that chain has second moments that stall in half precision.

    Args:
        opt_state: The whole tree.
        parts: The parts of the EMA.
        anyway: A sentence on how to read the EMA all the same, which ends the error for a wrong
            order. The user may learn of the mistake only after training.
    """
    check_not_empty(parts)
    states = states_in(opt_state)
    fault = order_fault(opt_state, states, parts)
    if fault:
        raise ValueError(f"{fault} {anyway}")
    _warn_of_stalled_moments(states, parts[0])


def check_not_empty(parts: list[FoundState]) -> None:
    """Raises an error if no part of an EMA holds a leaf."""
    if not leaves_of(parts, "ema_params"):
        raise ValueError(
            f"The EMA at {format_path(parts[0].path)} holds no leaf, so all that you would read "
            "are live weights. Its mask must be True for the parameters to average."
        )


def _warn_of_stalled_moments(states: list[FoundState], ema: FoundState) -> None:
    """Warns once if an Optax optimizer in the EMA's chain has second moments in half precision.

    Optax keeps moments in the weights' dtype and rounds them to nearest, which loses small changes.
    """
    known_states = [state for state in states if state.is_live and state.kind.is_known]
    safe_paths = {state.path for state in known_states if _rounds_stochastically(state)}
    for state in known_states:
        fields = state.kind.with_role(Role.SECOND_MOMENT, Role.FACTOR)
        if not fields or is_under(state.path, safe_paths) or not are_in_one_chain(ema, state):
            continue
        second_moments = jax.tree.leaves([state.field(field) for field in fields])
        if any(is_half(leaf) for leaf in second_moments):
            warn(
                f"The EMA is right, but the optimizer at {format_path(state.path)} keeps its "
                "second moments in half precision, where they stall, so its steps can be far too "
                "short. Wrap it, as in optax.chain(low_memory(optax.adamw(...)), ema()), and "
                "resume through migrate."
            )
            return


def _rounds_stochastically(state: FoundState) -> bool:
    """Returns whether the moments in and below a state are stochastically rounded."""
    return any(state.is_a(cls) for cls in (LowMemoryState, NAdamState, NAdamLeafState))

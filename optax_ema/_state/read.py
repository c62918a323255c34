"""Reading an average, and refusing to hand out one that is not of the model's weights."""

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

_READ_ALONE = "To read it anyway, pass the average's state alone to ema_params."


def ema_params(
    opt_state: OptState, params: Params = None, *, name: Name = None, share_frozen: bool = False
) -> Params:
    """A copy of the averaged parameters, from anywhere in an optimizer's state.

    It looks through Optax's wrappers, NNX's, and the dicts of a checkpoint restored without a
    template, and merges the parts of `optax.partition`. It works under `jit`. It raises an error
    for an average that holds no leaf, or whose chain is in the wrong order.

    Before the first update, the EMA is `params` themselves. Under `jit`, or without `params`, it is
    then the weights that `init` saw.

    Args:
        opt_state: Any tree that holds an average.
        params: The live parameters. The result takes their structure, dtypes and shardings, and
            their values where the average has none. Into bfloat16 or float16, it is stochastically
            rounded, the same way on each call. Without them it is returned as stored.
        name: Chooses among several averages: any key on the way, such as of `optax.named_chain`,
            or the whole path.
        share_frozen: Makes no copy of the leaves that are not averaged, such as the base under
            LoRA. A step that donates `params` then invalidates the result.

    Examples:
        >>> tx = optax.named_chain(("fast", oe.ema(0.5)), ("slow", oe.ema(0.75)))
        >>> state = oe.update_ema(tx, tx.init({"w": 0.0}), {"w": 1.0})
        >>> oe.ema_params(state, name="slow")
        {'w': Array(0.25, dtype=float32)}
    """
    shares = checks.boolean("share_frozen", share_frozen)
    parts = find_ema(opt_state, name)
    check_readable(opt_state, parts)
    stored = leaves_of(parts, "ema_params")
    if params is None:
        check_none_masked(stored)
        return copy_tree(merge_parts(parts, "ema_params"))
    live = Leaves(params)
    values = averaged_leaves(stored, live, fresh_paths(parts))
    return live.rebuild(values) if shares else fill_from_live(live, values)


def fill_from_live(live: Leaves, values: dict[Path, Leaf]) -> Params:
    """The tree of `live` with `values` in it, and copies of its own leaves in the gaps."""
    return live.rebuild({p: values[p] if p in values else copy_tree(x) for p, x in live.items()})


def averaged_leaves(stored: Leaves, live: Leaves, fresh: Container[Path] = ()) -> dict[Path, Leaf]:
    """Returns copies of the stored leaves, in the dtypes and shardings of the live ones.

    For the stored paths in `fresh`, they are copies of the live leaves, where those have values.
    """
    is_flattened = flattened.is_flattened(stored, live)
    copies = {}
    for path, value in stored_values(stored, live).items():
        is_fresh = (() if is_flattened else path) in fresh
        source = live[path] if is_fresh and has_values(live[path]) else value
        copies[path] = rounded_like(source, live[path])
    return copies


def stored_values(stored: Leaves, live: Leaves) -> dict[Path, Leaf]:
    """Returns the EMA's value for each live leaf that it has, in the dtype that it is stored in."""
    if flattened.is_flattened(stored, live):
        return flattened.split(stored[()], live)
    return {path: stored[path] for path in stored.match(live, "params", allow_extra=True)}


def fresh_paths(parts: list[FoundState]) -> set[Path]:
    """Returns the paths of the leaves that still wait for the first update. Under `jit`, none."""
    paths = set[Path]()
    for part in parts:
        if is_fresh(part.scalar("ema_count"), part.scalar("ema_decay")):
            paths.update(Leaves(part.field("ema_params")))
    return paths


def is_fresh(count: Leaf, decay: Leaf) -> bool:
    """Returns whether a state is known to be fresh, on all devices if `pmap` has stacked it."""
    if not (has_values(count) and has_values(decay)):
        return False
    fresh = start.is_fresh(read(count), read(decay)).all()
    return has_values(fresh) and bool(fresh)


def has_values(leaf: Leaf) -> bool:
    return not (checks.is_traced(leaf) or isinstance(leaf, jax.ShapeDtypeStruct))


def averages_params_collection(stored: Leaves, live: Leaves) -> bool:
    """Whether `live` is all of Linen's variables, of which only the `params` are averaged."""
    return all(("params", *path) in live and path not in live for path in stored)


def check_none_masked(stored: Leaves) -> None:
    for path, node in stored.absent.items():
        if is_masked(node):
            raise ValueError(
                f"The average has no value at {stored.quoted_name(path)}, which is masked out. "
                "Pass params, to fill it from the live parameters."
            )


def check_readable(opt_state: OptState, parts: list[FoundState], anyway: str = _READ_ALONE) -> None:
    """Raises an error if the average with these `parts` is empty, or stands in the wrong place.

    That shows only after training, so the error ends with `anyway`, a way to read it all the same.
    """
    check_not_empty(parts)
    states = states_in(opt_state)
    fault = order_fault(opt_state, states, parts)
    if fault:
        raise ValueError(f"{fault} {anyway}")
    _warn_of_stalled_moments(states, parts[0])


def check_not_empty(parts: list[FoundState]) -> None:
    if not leaves_of(parts, "ema_params"):
        raise ValueError(
            f"The average at {format_path(parts[0].path)} holds no leaf, so all that you would read are "
            "live weights. Its mask must be True for the parameters to average."
        )


def _warn_of_stalled_moments(states: list[FoundState], ema: FoundState) -> None:
    """Optax keeps moments in the weights' dtype, and rounds them to nearest."""
    states = [state for state in states if state.is_live and state.kind.is_known]
    ours = (LowMemoryState, NAdamState, NAdamLeafState)  # These round stochastically.
    safe = {state.path for state in states if any(map(state.is_a, ours))}
    for state in states:
        fields = state.kind.with_role(Role.SECOND_MOMENT, Role.FACTOR)
        if not fields or is_under(state.path, safe) or not are_in_one_chain(ema, state):
            continue
        if any(map(is_half, jax.tree.leaves([state.field(field) for field in fields]))):
            warn(
                f"The EMA is right, but the optimizer at {format_path(state.path)} keeps its second "
                "moments in half precision, where they stall, so its steps can be far too short. "
                "Wrap it, as in optax.chain(low_memory(optax.adamw(...)), ema()), and resume "
                "through migrate."
            )
            return

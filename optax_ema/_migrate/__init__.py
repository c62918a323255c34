"""Carrying an optimizer's state over a change in the run.

    pairing     which old states belong to which new ones
    arguments   rename, resize, drop and stacked, checked against the states
    matching    which old leaves go into each new per-parameter leaf
    factors     which of Adafactor's two factors is which, after a resize
    numbers     which old leaves go into a state's counters and other shared numbers
    clocks      the same for the counts of schedules
    weights     the model's own leaves, beside the states
    refusals    what would go on wrongly
    values      the new arrays

They know a field by its role in `_state/classes.py`, and not by its name.
"""

from collections.abc import Callable, Container, Iterable, Mapping
from typing import NamedTuple

import jax

from optax_ema._common import checks
from optax_ema._common.trees import describe_contents
from optax_ema._common.types import OptState
from optax_ema._migrate import refusals, weights
from optax_ema._migrate.matching import Matching, Sources
from optax_ema._migrate.numbers import shared_sources
from optax_ema._migrate.pairing import Pairing, name_among
from optax_ema._migrate.schedule_counts import Clocks
from optax_ema._migrate.values import filled
from optax_ema._state.classes import Role
from optax_ema._state.inventory import Inventory, ListedState, StateLeaf


class Migration(NamedTuple):
    """The result of `migrate`. A leaf is listed by its field and its path: `"mu/head/kernel"`.

    Where a chain has several states of one kind, the state's name or else its index comes first:
    `"slow/ema_params/head/kernel"`.

    Attributes:
        opt_state: The new state, filled with all of the old one that fits.
        started: The new state's leaves that start afresh: wholly, or where they have grown.
        dropped: The old state's leaves that are left behind: wholly, or where they have shrunk.
    """

    opt_state: OptState
    started: tuple[str, ...]
    dropped: tuple[str, ...]


def migrate(
    opt_state: OptState,
    old_state: OptState,
    *,
    rename: Mapping[str, str | None] | Callable[[str], str | None] | None = None,
    stacked: Mapping[str, int] | None = None,
    resize: str | Iterable[str] = (),
    drop: str | Iterable[str] = (),
    restart_average: bool | None = None,
) -> Migration:
    """Fills a fresh optimizer state with all of an old one that still fits.

    Call it whenever the parameters or the transformation change. It serves any Optax state. States
    pair by their class, then by any name on the way to them, and last by their order. Leaves pair
    by their path and shape. What finds no partner keeps its fresh value. Given two trees of
    parameters, it pairs those. Schedules go on, and Adam and NAdam take each other's moments. It
    refuses to leave weights behind, or to start new moments under an old count.

    It works under `jit` if you return `opt_state` alone, but raises an error where it would have to
    read a count. Power averages then pair by name or order instead of by width. They all start
    again if a pair's widths or strides differ, and `started` does not list them.

    Args:
        opt_state: From the new `tx.init(params)`. The result has its structure, dtypes and
            shardings.
        old_state: Live, or as Orbax or `flax.serialization` restores it without a template.
        rename: Maps old prefixes of parameter paths to new ones, as `{"encoder": "model/encoder"}`.
            Or it is a function of the old path, which gives the new one. None drops a leaf.
        stacked: Maps the path of a stack of layers to the axis that `scan` runs over, as
            `{"model/layers": 0}`. Its leaves pair with those under `model/layers/0` or
            `model/layers_0`, and so on. Either side may be the stack. It applies after `rename`.
            Stacks may nest, as `{"layers": 0, "layers/experts": 1}`.
        resize: Shell patterns for new paths. Such a leaf whose shape has changed keeps the leading
            block that both shapes have, as the old rows of a grown vocabulary.
        drop: Shell patterns for the old paths of weights that may be left behind. One that fits is
            still carried.
        restart_average: For new leaves or rows in an average, where None is an error after 100
            steps. True starts that average again as a whole, as a new head needs. False lets them
            join it, which is right for weights that were only frozen.

    Examples:
        >>> tx = oe.nadam(per_leaf_count=True)
        >>> old = tx.init({"body": 0.0, "head": 0.0})
        >>> state, started, dropped = oe.migrate(tx.init({"body": 0.0, "adapter": 0.0}), old)
        >>> started
        ('leaf_count/adapter', 'leaf_mu_product/adapter', 'mu/adapter', 'nu/adapter')
    """
    new = _with_values("opt_state", Inventory(opt_state))
    old = _with_values("old_state", Inventory(old_state, like=new))
    pairing, matching = Pairing(new, old), Matching(new, old, rename, stacked, resize, drop)
    sources = Clocks(pairing, matching, _sources(pairing, matching)).sources()
    is_meant = matching.droppable and matching.droppable >= {x for x in old.leaves if x.name}
    if not sources and not is_meant and (new.leaves or old.leaves):
        raise ValueError(
            f"Nothing in old_state fits opt_state. The old one holds {describe_contents(old_state)}, and "
            f"the new one {describe_contents(opt_state)}. If paths have changed, pass rename= or stacked=, "
            "and if shapes have, resize=. To start afresh, use opt_state as it is."
        )
    restarts = restart_average is not None and checks.boolean("restart_average", restart_average)
    restarted = _restarted(pairing, sources, restarts)
    sources = {leaf: source for leaf, source in sources.items() if leaf.state not in restarted}

    refusals.check_order(matching, sources)
    weights.check_kept(new, old, matching, sources)
    for state in pairing.new:
        refusals.check_moments(state, sources)
    for parts, old_parts in pairing.with_leaves() if restart_average is None else ():
        refusals.check_average(parts, old_parts, matching, sources)

    whole = {leaf for leaf, source in sources.items() if not source.has_grown}
    used = {leaf for source in sources.values() if not source.has_shrunk for leaf in source.leaves}
    state = filled(new, sources | weights.starts(new, sources))
    return Migration(state, _listed(new, without=whole), _listed(old, without=used))


def _with_values(argument: str, inventory: Inventory) -> Inventory:
    for leaf in inventory.leaves:
        if isinstance(jax.tree.leaves(leaf.value)[0], jax.ShapeDtypeStruct):
            raise TypeError(
                f"{argument} has no values, only {leaf.value!r} at {str(leaf)!r}. Call migrate "
                "on the result of tx.init(params) for real parameters."
            )
    return inventory


def _sources(pairing: Pairing, matching: Matching) -> Sources:
    sources: Sources = {}
    for parts, old_parts in pairing.with_leaves():
        sources |= matching.sources(parts, old_parts)
        for part in parts:
            sources |= shared_sources(part, old_parts, sources)
    for parts, old_parts in pairing.without_leaves(sources):
        for part in parts:
            sources |= shared_sources(part, old_parts, sources)
    return sources


def _restarted(pairing: Pairing, sources: Sources, restarts: bool) -> set[ListedState]:
    """The averages that start again as a whole."""
    averages = (parts for parts, _ in pairing.with_leaves() if restarts)
    found = {
        s for parts in averages if any(refusals.joining(p, sources) for p in parts) for s in parts
    }
    powers = {state for state in pairing.new if state.is_power_ema and state.per_parameter}
    if any(state in found or sources.keys().isdisjoint(state.per_parameter) for state in powers):
        return found | {state for state in pairing.new if state.is_power_ema}  # They share a clock.
    return found


def _listed(inventory: Inventory, without: Container[StateLeaf]) -> tuple[str, ...]:
    listed = set[str]()
    for state in inventory.states:
        left = [x for x in state.leaves.values() if x not in without and x.role is not Role.OPTION]
        name = name_among(state, inventory.states) if left else ()
        listed.update("/".join((*name, str(leaf))) for leaf in left)
    return tuple(sorted(listed))

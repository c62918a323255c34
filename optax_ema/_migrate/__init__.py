"""Carrying an optimizer's state over a change in the run.

    pairing     which old states belong to which new ones
    arguments   rename, resize and stacked, checked against the states
    matching    which old leaves go into each new per-parameter leaf
    numbers     the same for a state's counters and other shared numbers
    values      the new arrays
    cautions    the warnings

They know a field by its role in `_state/classes.py`, and not by its name.
"""

from collections.abc import Callable, Container, Iterable, Mapping
from typing import NamedTuple

import jax

from optax_ema._base.messages import warn
from optax_ema._base.trees import contents
from optax_ema._base.types import OptState
from optax_ema._migrate.cautions import cautions
from optax_ema._migrate.matching import Matching, Sources
from optax_ema._migrate.numbers import shared_sources
from optax_ema._migrate.pairing import Pairing, name_among
from optax_ema._migrate.values import filled
from optax_ema._state.classes import Role
from optax_ema._state.inventory import Inventory, StateLeaf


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
) -> Migration:
    """Fills a fresh optimizer state with all of an old one that still fits.

    Call it whenever the parameters or the transformation change. It serves any Optax state. States
    pair by their class, then by any name on the way to them, and last by their order. Leaves pair
    by their path and shape. What finds no partner keeps its fresh value. Given two trees of
    parameters, it pairs those. It warns where something new goes on beside something old, such as a
    schedule that starts again beside old moments.

    It works under `jit` if you return `opt_state` alone, but it cannot see values there. So it
    cannot merge counts, and power averages pair by name or order instead of by width. They all
    start again if a pair's widths or strides differ, and `started` does not list them.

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

    Examples:
        >>> tx = oe.nadam(per_leaf_count=True)
        >>> old = tx.init({"body": 0.0, "head": 0.0})
        >>> state, started, dropped = oe.migrate(tx.init({"body": 0.0, "adapter": 0.0}), old)
        >>> started
        ('leaf_count/adapter', 'leaf_mu_product/adapter', 'mu/adapter', 'nu/adapter')
    """
    new = _with_values("opt_state", Inventory(opt_state))
    old = _with_values("old_state", Inventory(old_state, like=new))
    pairing, matching = Pairing(new, old), Matching(new, old, rename, stacked, resize)
    sources = _sources(new, pairing, matching)
    if not sources and (new.leaves or old.leaves):
        raise ValueError(
            f"Nothing in old_state fits opt_state. The old one holds {contents(old_state)}, and "
            f"the new one {contents(opt_state)}. If paths have changed, pass rename= or stacked=, "
            "and if shapes have, resize=. To start afresh, use opt_state as it is."
        )
    for message in dict.fromkeys(cautions(pairing, matching, sources)):
        warn(message)

    whole = {leaf for leaf, source in sources.items() if not source.has_grown}
    used = {leaf for source in sources.values() if not source.has_shrunk for leaf in source.leaves}
    return Migration(filled(new, sources), _listed(new, without=whole), _listed(old, without=used))


def _with_values(argument: str, inventory: Inventory) -> Inventory:
    for leaf in inventory.leaves:
        if isinstance(jax.tree.leaves(leaf.value)[0], jax.ShapeDtypeStruct):
            raise TypeError(
                f"{argument} has no values, only {leaf.value!r} at {str(leaf)!r}. Call migrate "
                "on the result of tx.init(params) for real parameters."
            )
    return inventory


def _sources(new: Inventory, pairing: Pairing, matching: Matching) -> Sources:
    sources: Sources = {}
    for parts, old_parts in pairing.with_leaves():
        sources |= matching.sources(parts, old_parts)
        for part in parts:
            sources |= shared_sources(part, old_parts, sources)
    for parts, old_parts in pairing.without_leaves(sources):
        for part in parts:
            sources |= shared_sources(part, old_parts, sources)

    powers = {state for state in new.states if state.is_power}
    if any(s.per_parameter and sources.keys().isdisjoint(s.per_parameter) for s in powers):
        # Their snapshots must share a clock.
        return {leaf: source for leaf, source in sources.items() if leaf.state not in powers}
    return sources


def _listed(inventory: Inventory, without: Container[StateLeaf]) -> tuple[str, ...]:
    listed = set[str]()
    for state in inventory.states:
        left = [x for x in state.leaves.values() if x not in without and x.role is not Role.OPTION]
        name = name_among(state, inventory.states) if left else ()
        listed.update("/".join((*name, str(leaf))) for leaf in left)
    return tuple(sorted(listed))

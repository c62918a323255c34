"""Carrying an optimizer's state over a change in the run."""

import warnings
from collections.abc import Container, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_ema._base.checks import is_traced
from optax_ema._base.dtypes import bare, cast, is_float, saturated
from optax_ema._base.placement import bound_sharding
from optax_ema._base.trees import contents
from optax_ema._base.types import Leaf, OptState, Path, Unchecked
from optax_ema._state.carrying import OldLeaves, Sources, is_option, sources_of
from optax_ema._state.inventory import Entry, Inventory, State
from optax_ema._state.pairing import is_nadam, name_among, partners, power_profile
from optax_ema._storage import placed_like, read


class Migration(NamedTuple):
    """The result of `migrate`. A leaf is listed by its field and its path: `"mu/head/kernel"`.

    Where a chain has several states of one kind, the state's name or else its index comes first:
    `"slow/ema_params/head/kernel"`.

    Attributes:
        opt_state: The new state, filled with all of the old one that fits.
        started: The new state's leaves that found no partner, and so start afresh.
        dropped: The old state's leaves that found no partner.
    """

    opt_state: OptState
    started: tuple[str, ...]
    dropped: tuple[str, ...]


def migrate(
    opt_state: OptState, old_state: OptState, *, rename: Mapping[str, str] | None = None
) -> Migration:
    """Fills a fresh optimizer state with all of an old one that still fits.

    Call it whenever the parameters or the transformation change. It serves any Optax state. States
    pair by their class, wherever they stand in the chain, and leaves by their path and shape. What
    finds no partner keeps its fresh value. Given two trees of parameters, it pairs those.

    It works under `jit` if you return `opt_state` alone, but it cannot see values there. So it
    cannot merge counts, and power averages pair by name or order instead of by width. They all
    start again if a pair's widths or strides differ, and `started` does not list them.

    Args:
        opt_state: From the new `tx.init(params)`. The result has its structure, dtypes and
            shardings.
        old_state: Live, or as Orbax or `flax.serialization` restores it without a template.
        rename: Maps old prefixes of parameter paths to new ones, as `{"encoder": "model/encoder"}`.

    Examples:
        >>> tx = oe.nadam(per_leaf_count=True)
        >>> old = tx.init({"body": 0.0, "head": 0.0})
        >>> state, started, dropped = oe.migrate(tx.init({"body": 0.0, "adapter": 0.0}), old)
        >>> started
        ('leaf_count/adapter', 'leaf_mu_product/adapter', 'mu/adapter', 'nu/adapter')
    """
    new = Inventory(opt_state)
    old = Inventory(old_state, like=new)
    new_entries, old_entries = _entries("opt_state", new), _entries("old_state", old)
    renamed = _renamed(old_entries, {} if rename is None else rename)

    by_state: dict[State, Sources] = {}
    for new_parts, old_parts in partners(new.states, old.states):
        old_leaves = OldLeaves(old_parts, renamed)
        by_state |= {part: sources_of(part, old_leaves) for part in new_parts}
    powers = [state for state in new.states if power_profile(state)]
    if any(state.per_parameter and not by_state.get(state) for state in powers):
        by_state |= {state: {} for state in powers}  # Their snapshots must share a clock.
    sources = {entry: found for each in by_state.values() for entry, found in each.items()}
    if not sources and (new_entries or old_entries):
        raise ValueError(
            f"Nothing in old_state fits opt_state. The old one holds {contents(old_state)}, and "
            f"the new one {contents(opt_state)}. If paths have changed, pass rename=. To start "
            "afresh, use opt_state as it is."
        )
    for state, carried in by_state.items():
        _warn_of_overshoot(state, carried)

    used = {source for found in sources.values() for source in found}
    values = {e.place: _value(e, by_state.get(e.state, {})) for e in new_entries}
    values |= _restarted_if_changed({s: by_state.get(s, {}) for s in powers}, values)
    return Migration(
        new.leaves.rebuild(values),
        started=_listed(new, without=sources),
        dropped=_listed(old, without=used),
    )


def _entries(argument: str, inventory: Inventory) -> list[Entry]:
    entries = [entry for state in inventory.states for entry in state.entries.values()]
    for entry in entries:
        if isinstance(entry.value, jax.ShapeDtypeStruct):
            raise TypeError(
                f"{argument} has no values, only {entry.value!r} at {str(entry)!r}. Call migrate "
                "on the result of tx.init(params) for real parameters."
            )
    return entries


def _listed(inventory: Inventory, without: Container[Entry]) -> tuple[str, ...]:
    listed = set[str]()
    for state in inventory.states:
        name = name_among(state, inventory.states)
        entries = (e for e in state.entries.values() if e not in without and not is_option(e))
        listed.update("/".join((*name, str(entry))) for entry in entries)
    return tuple(sorted(listed))


def _renamed(entries: list[Entry], rename: Unchecked) -> dict[Entry, str]:
    """The new name of each old leaf under a prefix in `rename`. The longest prefix wins."""
    texts = isinstance(rename, Mapping) and all(
        isinstance(x, str) for p in rename.items() for x in p
    )
    if not texts:
        raise TypeError(f'rename is {rename!r}. Pass a dict of paths: {{"old/path": "new/path"}}.')
    prefixes = {old.strip("/"): new.strip("/") for old, new in rename.items()}
    renamed, unused, origins = {}, set(prefixes), dict[str, str]()
    for entry in (entry for entry in entries if entry.is_per_parameter and entry.name):
        keys = "/".join(entry.name).split("/")
        lengths = [n for n in range(len(keys) + 1) if "/".join(keys[:n]) in prefixes]
        unused -= {"/".join(keys[:n]) for n in lengths}
        if lengths:
            new_prefix, name = prefixes["/".join(keys[: lengths[-1]])], "/".join(keys)
            renamed[entry] = target = "/".join([new_prefix, *keys[lengths[-1] :]]).lstrip("/")
            if origins.setdefault(target, name) != name:
                raise ValueError(
                    f"rename sends both {origins[target]!r} and {name!r} to {target!r}. Keep one."
                )
    if unused:
        names = sorted({"/".join(entry.name) for entry in entries if entry.is_per_parameter})
        raise ValueError(
            f"rename has {sorted(unused)}, with which no path in old_state starts. Use a prefix of "
            f"its paths, which include {names[:8]}."
        )
    return renamed


def _warn_of_overshoot(state: State, carried: Sources) -> None:
    count = state.get("count")
    if count not in carried or "nu" not in state.fields or "leaf_count" in state.fields:
        return
    fresh = [
        e for e in state.per_parameter if e.field == "nu" and e not in carried and is_float(e.value)
    ]
    steps = carried[count][0].value
    if fresh and (is_traced(steps) or steps > 0):
        known = "that is carried over" if is_traced(steps) else f"of {int(steps)}"
        warnings.warn(
            f"The moments of {'/'.join(fresh[0].name)!r} start at zero under a count {known}, "
            "which corrects no bias, so their first steps overshoot. Use "
            f"{'' if is_nadam(state) else 'optax_ema.nadam with '}per_leaf_count=True, or give the "
            "new parameters a label of their own in optax.partition.",
            stacklevel=3,
        )


def _restarted_if_changed(
    powers: dict[State, Sources], values: dict[Path, Leaf]
) -> dict[Path, Leaf]:
    """Under `jit`, only the running program sees if power averages have kept their profiles."""
    pairs = [
        (new.value, found[0].value)
        for carried in powers.values()
        for new, found in carried.items()
        if new.field == "ema_profile"
    ]
    if not any(map(is_traced, jax.tree.leaves(pairs))):
        return {}
    kept = jnp.stack([jnp.equal(*cast(pair, jnp.float32)) for pair in pairs]).all()

    def chosen(carried: Leaf, fresh: Leaf) -> Leaf:
        return placed_like(jnp.where(kept, read(carried), read(fresh)), fresh)

    return {e.place: chosen(values[e.place], e.value) for s in powers for e in s.entries.values()}


def _value(new: Entry, carried: Sources) -> Leaf:
    if new not in carried:
        is_newly_debiased = new.field == "ema_weight" and carried
        return _like(1.0 if is_newly_debiased else new.value, new.value)
    old = carried[new][0]
    value = old.value
    residual = old.state.get("ema_residual", old.path) if new.field == "ema_params" else None
    if residual and is_float(value) and not new.state.get("ema_residual", new.path):
        value = read(value)
        value += jnp.where(jnp.isfinite(value), read(residual.value), 0)
    return _like(value, new.value)


def _like(value: Leaf, fresh: Leaf) -> Leaf:
    """A copy of `value` that is what `fresh` is, and lies where it lies."""
    value = bare(value)
    if is_traced(value) or is_traced(fresh):
        return placed_like(value, fresh)
    if isinstance(fresh, np.ndarray):
        return np.array(saturated(value, fresh.dtype), fresh.dtype)
    if not isinstance(fresh, jax.Array):
        return type(fresh)(value)
    if bound_sharding(fresh) is None and bound_sharding(value) is not None:
        value = np.asarray(value)  # The fresh leaf is free to follow others, and must stay so.
    return placed_like(value, fresh)

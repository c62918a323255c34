"""Which leaves of an old state go into which of a new one."""

import collections
from collections.abc import Mapping
from typing import TypeAlias

import jax.numpy as jnp
import numpy as np

from optax_ema._base.checks import is_traced
from optax_ema._base.dtypes import bare, dtype_of, is_float, is_key
from optax_ema._base.trees import without_value
from optax_ema._state.inventory import Entry, State
from optax_ema._state.pairing import Parts, is_nadam

# For each new entry that is carried, the old ones that it stands for. The first gives its value.
Sources: TypeAlias = dict[Entry, list[Entry]]


class OldLeaves:
    """The per-parameter leaves of a state's parts, under their new names."""

    def __init__(self, parts: Parts, renamed: Mapping[Entry, str]) -> None:
        self.parts, self._renamed = parts, renamed
        self._by_name = collections.defaultdict[tuple[str, str], list[Entry]](list)
        for entry in (entry for part in parts for entry in part.per_parameter):
            self._by_name[_key(entry.field, renamed.get(entry, "/".join(entry.path)))].append(entry)

    def partner(self, new: Entry) -> Entry | None:
        found = self._by_name[_key(new.field, "/".join(new.path))]
        found = [old for old in found if old in self._renamed] or found
        if len(found) > 1:  # Under optax.flatten, each label has a vector at the same path.
            found = [
                old for old in found if (old.state.labels, old.path) == (new.state.labels, new.path)
            ]
        return found[0] if len(found) == 1 and _fits(found[0], new) else None


def sources_of(state: State, old: OldLeaves) -> Sources:
    sources = {new: [partner] for new in state.per_parameter if (partner := old.partner(new))}
    if state.per_parameter and not sources:
        return {}
    donors = list(dict.fromkeys(partner.state for (partner,) in sources.values())) or old.parts
    donors = sorted(donors, key=lambda donor: donor.labels != state.labels)
    for (field, path), new in state.entries.items():
        if new.is_per_parameter or (field.startswith("leaf_") and state.per_parameter):
            continue
        found = [x for donor in donors if (x := donor.get(field, path)) and _fits(x, new)]
        if found and not any(map(is_option, (new, *found))):
            sources[new] = found
    if is_nadam(state):
        _carry_nadam_clocks(state, sources)
    for new, found in sources.items():
        if len(found) > 1:
            _check_counts_agree(new, found)
    return sources


def is_option(entry: Entry) -> bool:
    """Whether it is a constant under `optax.inject_hyperparams`, and not a schedule's value."""
    if entry.field != "hyperparams":
        return False
    schedules = (path[:1] for field, path in entry.state.entries if field == "hyperparams_states")
    return entry.path[:1] not in schedules


def _carry_nadam_clocks(state: State, sources: Sources) -> None:
    """Each carried moment brings its count and its product, whether they were its own or shared."""
    moments = [(new, found[0]) for new, found in sources.items() if new.field == "mu"]
    for own, shared in (("leaf_count", "count"), ("leaf_mu_product", "mu_product")):
        for new, old in moments:
            source = old.state.get(own, old.path) or old.state.get(shared)
            target = state.get(own, new.path) or (
                state.get(shared) if is_float(new.value) else None
            )
            if source and target and (source.field == own or target.field == own):
                sources.setdefault(target, []).append(source)


def _check_counts_agree(new: Entry, found: list[Entry]) -> None:
    if not jnp.issubdtype(dtype_of(new.value), jnp.integer):
        return
    if any(is_traced(old.value) for old in found):
        raise TypeError(
            f"opt_state has one {new.field} where old_state has several, and jit hides their "
            "values. Call migrate outside jit."
        )
    counts = {int(old.value): old for old in found}
    if "leaf_count" in new.state.fields:  # Only the schedules read it, and they go on.
        found.sort(key=lambda old: -int(old.value))
    elif len(counts) > 1:
        listed = ", ".join(f"{count} at {'/'.join(old.place)!r}" for count, old in counts.items())
        remedy = ", or use per_leaf_count=True" if is_nadam(new.state) else ""
        raise ValueError(
            f"opt_state has one {new.field} where old_state has several: {listed}. Keep those "
            f"parameters under separate labels of optax.partition{remedy}."
        )


def _key(field: str, name: str) -> tuple[str, str]:
    return field, "/".join(without_value(tuple(name.split("/"))))


def _fits(old: Entry, new: Entry) -> bool:
    if is_key(old.value) or is_key(new.value):  # A checkpoint may hold a key's bare data.
        shapes = (np.shape(bare(x)) for x in (old.value, new.value))
        return len(set(shapes)) == 1 and not (is_float(old.value) or is_float(new.value))
    kinds = {(is_float(x), jnp.iscomplexobj(x)) for x in (old.value, new.value)}
    return np.shape(old.value) == np.shape(new.value) and len(kinds) == 1

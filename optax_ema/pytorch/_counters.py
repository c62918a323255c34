"""The counts of the other transformations in a chain, which torch keeps in its schedulers."""

from optax_ema._base import checks
from optax_ema._base.messages import warn
from optax_ema._base.trees import show
from optax_ema._base.types import OptState
from optax_ema._state.classes import Role
from optax_ema._state.inventory import Inventory, StateLeaf
from optax_ema._storage import placed_like


def advanced(opt_state: OptState, step: int, advance: bool | None) -> OptState:
    if advance is not None and not checks.flag("advance_counters", advance):
        return opt_state
    inventory = Inventory(opt_state)
    counters = list(filter(_is_counter, inventory.leaves))
    if advance:
        return inventory.tree.rebuild({e.place: placed_like(step, e.value) for e in counters})
    if behind := [e for e in counters if not hasattr(e.value, "item") or e.value.item() != step]:
        warn(
            f"The count at {', '.join(show(entry.place) for entry in behind)} is not at step "
            f"{step}, so a schedule that reads it starts again. Pass advance_counters=True to "
            "set it too, or False to leave it."
        )
    return opt_state


def _is_counter(leaf: StateLeaf) -> bool:
    is_injected = leaf.state.kind.family == "inject_hyperparams"
    return leaf.role is Role.CLOCK or (is_injected and leaf.field == "count")

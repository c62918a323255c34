"""What a migration refuses, since the optimizer or the average would go on wrongly."""

from optax_ema._common.trees import empty_nodes, format_path, is_masked, is_under
from optax_ema._migrate.arguments import is_flattened
from optax_ema._migrate.matching import Matching, Sources, shape_of
from optax_ema._migrate.numbers import count_of
from optax_ema._migrate.pairing import Parts
from optax_ema._state.classes import Role
from optax_ema._state.inventory import ListedState, StateLeaf

# An average's state does not show its stride, so only its age can tell that it is slow to move.
_OLD_COUNT = 100


def check_order(matching: Matching, sources: Sources) -> None:
    vectors = [leaf for leaf in sources if leaf.is_per_parameter and is_flattened(leaf)]
    if vectors and (matching.may_reorder or any(source.axes for source in sources.values())):
        raise ValueError(
            f"The state at {format_path(vectors[0].tree_path)} is one vector, as optax.flatten makes, in "
            "which rename and stacked cannot move the leaves. Leave it out of old_state, so that "
            "it starts afresh."
        )


def check_moments(state: ListedState, sources: Sources) -> None:
    squares = state.with_role(Role.SECOND_MOMENT, Role.FACTOR)
    fresh = [leaf for leaf in squares if leaf not in sources and leaf.has_floats]
    if (
        fresh
        and not state.kind.with_role(Role.PER_LEAF_SCALAR)
        and (steps := _steps(state, sources))
    ):
        other = "give the new parameters a label of their own in optax.partition"
        if sources.keys().isdisjoint(state.per_parameter):
            other = "start the schedule again, by leaving the old optimizer out of old_state"
        raise ValueError(
            f"The moments of {format_path(fresh[0].name)} would start at zero under a count of {steps}, "
            "which corrects no bias, so their first steps would overshoot. Use optax_ema.nadam "
            f"with per_leaf_count=True, or {other}."
        )


def joining(state: ListedState, sources: Sources) -> list[StateLeaf]:
    """The leaves of an average that are new, or have new rows."""
    averaged = (leaf for leaf in state.with_role(Role.AVERAGE) if leaf.has_floats)
    return [leaf for leaf in averaged if leaf not in sources or sources[leaf].has_grown]


def check_average(parts: Parts, old_parts: Parts, matching: Matching, sources: Sources) -> None:
    if not (fresh := [leaf for part in parts for leaf in joining(part, sources)]):
        return
    # A leaf was masked out if the average has a hole for it or, since NNX keeps none, if it has
    # trained. A checkpoint does not tell a hole from a None.
    holes = {
        moved
        for old in old_parts
        for field in old.kind.with_role(Role.AVERAGE)
        for path, node in empty_nodes(old.field(field)).items()
        for moved in matching.moved(path)
        if is_masked(node) or not old.is_live
    }
    whole = (x for x in sources if x.is_per_parameter and not sources[x].has_grown)
    trained = {(matching.keys[x], shape_of(x)) for x in whole if x.state.is_optimizer}
    for leaf in fresh:
        keys = matching.keys[leaf]
        was_masked = is_under(keys, holes) or (keys, shape_of(leaf)) in trained
        if (leaf in sources or not was_masked) and _steps(leaf.state, sources) > _OLD_COUNT:
            raise ValueError(
                f"What is new of {format_path(leaf.name)} would join an average of "
                f"{_steps(leaf.state, sources)} steps, and stay near its initial value for long. "
                "Pass restart_average=True to start that average again, as a new head needs, or "
                "False to let it join, as is right for weights that were only frozen."
            )


def _steps(state: ListedState, sources: Sources) -> int:
    leaf = state.leaf_with_role(Role.COUNTER)
    return count_of(sources[leaf].leaves[0]) if leaf in sources else 0

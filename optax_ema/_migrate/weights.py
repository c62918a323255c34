"""The model's weights, where the trees hold them: none is lost, and new averages start there."""

import glob

from optax_ema._common.messages import short_list
from optax_ema._common.trees import format_path
from optax_ema._migrate.arguments import is_flattened
from optax_ema._migrate.matching import Matching, Sources, shape_of
from optax_ema._state.classes import Role
from optax_ema._state.inventory import Inventory


def check_kept(new: Inventory, old: Inventory, matching: Matching, sources: Sources) -> None:
    if not new.weights:
        return
    kept = {leaf for source in sources.values() for leaf in source.leaves} | matching.excused
    lost = [str(leaf) for leaf in old.weights if leaf not in kept]
    if lost:
        raise ValueError(
            f"These weights of old_state would be lost: {short_list(map(repr, lost))}. If their shapes "
            "have changed, pass resize=, and if their paths have, rename= or stacked=. To leave "
            f"them behind, name them, as in drop={glob.escape(lost[0])!r}."
        )


def starts(new: Inventory, sources: Sources) -> Sources:
    """A fresh copy of the weights is of those that `init` saw, which the old ones now replace."""
    weights, found = {leaf.tree_path: leaf for leaf in new.weights}, Sources()
    if sources.keys().isdisjoint(weights.values()):
        return found
    for state in new.states:
        copies = [x for x in state.with_role(Role.AVERAGE, Role.WEIGHTS) if x.has_floats]
        if not (fresh := [leaf for leaf in copies if leaf not in sources]):
            continue
        roots = {place[: len(place) - len(fresh[0].path)] for place in weights}
        ranks = {
            root: (len({*root} & {*state.path}), root[-1:] in (("params",), ("model",)))
            for root in roots
            if all((w := weights.get(root + x.path)) and shape_of(w) == shape_of(x) for x in fresh)
        }
        best = [root for root in ranks if ranks[root] == max(ranks.values())]
        if best[1:] or (not best and is_flattened(fresh[0])):
            raise ValueError(
                f"The state at {format_path(state.path)} must start from the weights, but its paths do "
                "not show which those are. Migrate them first, make the optimizer's state from "
                "the result, and migrate that in a call of its own."
            )
        pairs = ((leaf, weights[root + leaf.path]) for root in best for leaf in fresh)
        found |= {leaf: sources[weight] for leaf, weight in pairs if weight in sources}
    return found

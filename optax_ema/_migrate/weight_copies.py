"""Starts a state's fresh copy of the weights from the migrated weights.

A new EMA, or Prodigy's `params0`, holds a copy of the weights that `init` saw. If a whole
`TrainState` is migrated, those random weights are replaced by the trained ones, and the copy must
be too. So each fresh leaf of the copy gets the same transfer as its weight.

A copy's paths lack the prefix under which the model lies in the tree, such as `params`. That
prefix, the model's *root*, is found as follows:

1. Under the root, there must be a weight of the same path and shape for each fresh leaf.
2. The root that shares the most keys with the state's own path wins. In a list of two
   `TrainState`s, each EMA takes the weights of its own.
3. Among those, one that ends in `params` or `model` wins, as in `{"params": ..., "ema": ...}`.
4. A tie, as between `"student"` and `"teacher"`, is an error. So is a copy under `optax.flatten`,
   which has no paths. Any other copy that no root fits keeps its fresh values.
"""

from collections.abc import Mapping

from optax_ema._common.trees import format_path
from optax_ema._common.types import Path
from optax_ema._migrate.leaves import is_flattened, shape_of
from optax_ema._migrate.plan import Plan, is_any_transferred
from optax_ema._state.classes import Role
from optax_ema._state.inventory import Inventory, ListedState, StateLeaf

_USUAL_MODEL_KEYS = ("params", "model")


def plan_weight_copies(plan: Plan, new: Inventory) -> Plan:
    """Returns a transfer for each fresh copy of a weight that the plan replaces."""
    if not is_any_transferred(new.weights, plan):
        return {}
    weights = {leaf.tree_path: leaf for leaf in new.weights}
    transfers = {}
    for state in new.states:
        copies = state.with_role(Role.AVERAGE, Role.WEIGHTS)
        fresh = [leaf for leaf in copies if leaf.has_floats and leaf not in plan]
        if not fresh:
            continue
        root = _model_root(state, fresh, weights)
        if root is None:
            continue
        for leaf in fresh:
            weight = weights[root + leaf.path]
            if weight in plan:
                transfers[leaf] = plan[weight]
    return transfers


def _model_root(
    state: ListedState, copies: list[StateLeaf], weights: Mapping[Path, StateLeaf]
) -> Path | None:
    """Returns the root of the model whose weights these leaves copy, or None if there is none."""
    path_length = len(copies[0].path)
    possible_roots = {path[: len(path) - path_length] for path in weights}
    roots = [root for root in possible_roots if _has_all_originals(root, copies, weights)]
    if not roots and not is_flattened(copies[0]):
        return None

    ranks = {root: _rank(root, state) for root in roots}
    best_rank = max(ranks.values(), default=None)
    best_roots = [root for root in roots if ranks[root] == best_rank]
    if len(best_roots) != 1:
        raise ValueError(
            f"The state at {format_path(state.path)} must start from the weights, but its paths "
            "do not show which those are. Migrate them first, make the optimizer's state from "
            "the result, and migrate that in a call of its own."
        )
    return best_roots[0]


def _has_all_originals(
    root: Path, copies: list[StateLeaf], weights: Mapping[Path, StateLeaf]
) -> bool:
    """Returns whether each copy has a weight of its path and shape under this root (rule 1)."""
    for copy in copies:
        weight = weights.get(root + copy.path)
        if weight is None or shape_of(weight) != shape_of(copy):
            return False
    return True


def _rank(root: Path, state: ListedState) -> tuple[int, bool]:
    """Returns a key that is highest for the likeliest root of a state's model (rules 2 and 3)."""
    keys_in_common = len(set(root) & set(state.path))
    has_usual_name = bool(root) and root[-1] in _USUAL_MODEL_KEYS
    return keys_in_common, has_usual_name

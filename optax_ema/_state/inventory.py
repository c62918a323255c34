"""Every leaf of a tree, under the state that holds it, and with its role there."""

import dataclasses
import functools

import jax
import numpy as np

from optax_ema._common.dtypes import is_float
from optax_ema._common.storage import StoredLeaves, is_quantized
from optax_ema._common.trees import (
    ancestors,
    is_array,
    is_numeric,
    is_under,
    path_from_keys,
    strip_value_keys,
)
from optax_ema._common.types import Leaf, OptState, Path
from optax_ema._common.variables import is_nnx_optimizer_variable, is_wrapper
from optax_ema._state.classes import MOMENTS, PER_PARAMETER, READ_SCHEDULES, Role, StateClass
from optax_ema._state.recognition import OPTIMIZER_KEYS
from optax_ema._state.walk import FoundState, states_in

_OUTSIDE = StateClass("", (), {})


@dataclasses.dataclass(eq=False)
class ListedState(FoundState):
    """A state with its own leaves, by field and path."""

    leaves: dict[tuple[str, Path], "StateLeaf"] = dataclasses.field(default_factory=dict)

    def get(self, field: str, path: Path = ()) -> "StateLeaf | None":
        return self.leaves.get((field, path))

    def with_role(self, *roles: Role) -> list["StateLeaf"]:
        return [leaf for leaf in self.leaves.values() if leaf.role in roles]

    def leaf_with_role(self, role: Role, path: Path = ()) -> "StateLeaf | None":
        """The leaf at `path` in the first field that has this role."""
        return next((self.get(field, path) for field in self.kind.with_role(role)), None)

    @functools.cached_property
    def per_parameter(self) -> list["StateLeaf"]:
        return [leaf for leaf in self.leaves.values() if leaf.is_per_parameter]

    @property
    def is_for_parameters(self) -> bool:
        """Whether it keeps something for each parameter, even if its label has none."""
        return bool(self.per_parameter or self.kind.with_role(*PER_PARAMETER))

    @functools.cached_property
    def schedule_counts(self) -> list["StateLeaf"]:
        """The counts at which a schedule may be read."""
        is_timer = self.is_optimizer and not self.is_for_parameters
        reads = is_timer or self.kind.name.startswith(READ_SCHEDULES)
        return self.with_role(Role.SCHEDULE_COUNT, *[Role.COUNTER] * reads)

    @functools.cached_property
    def moments(self) -> list["StateLeaf"]:
        """Whatever a stranger's state keeps for each parameter may be one."""
        roles = {*MOMENTS, None} if self.is_optimizer and not self.kind.is_known else MOMENTS
        return [leaf for leaf in self.per_parameter if leaf.role in roles]

    @functools.cached_property
    def scheduled(self) -> set[Path]:
        """The options that have a schedule."""
        fields = self.kind.with_role(Role.SCHEDULES)
        return {path[:1] for field, path in self.leaves if field in fields}


@dataclasses.dataclass(eq=False)
class StateLeaf:
    state: ListedState
    field: str
    path: Path  # Within the field.
    name: Path  # The same, as a user would write it.
    tree_path: Path  # Within the whole tree.
    value: Leaf

    @functools.cached_property
    def is_per_parameter(self) -> bool:
        return self.state.kind.is_per_parameter(self.field, self.name, self.value)

    @functools.cached_property
    def role(self) -> Role | None:
        role = self.state.kind.roles.get(self.field)
        if role is Role.SCHEDULES:
            return Role.SCHEDULE_COUNT if self.path[1:] == ("count",) else Role.SHARED
        if role is Role.OPTION and self.path[:1] in self.state.scheduled:
            return Role.SHARED
        return None if role is Role.COUNTER and self.is_per_parameter else role

    @property
    def has_floats(self) -> bool:
        return is_float(self.value) and 0 not in np.shape(self.value)

    @property
    def is_schedule_count(self) -> bool:
        return self in self.state.schedule_counts

    def __str__(self) -> str:
        return "/".join((self.field, *self.name) if self.field else self.name)


class Inventory:
    """`states` ends with one of no class, for the leaves that lie outside all the others."""

    is_plain: bool  # Whether it counts as a tree of weights alone, in which no state is listed.
    states: list[ListedState]

    def __init__(self, tree: OptState, like: "Inventory | None" = None) -> None:
        self.tree, self._like = StoredLeaves(tree), like
        if like is None:
            self.found = states_in(tree)
        else:
            self.found = states_in(tree, like.found, like.weight_subtrees)
        self.is_plain = like.is_plain if like else not self.found
        states = {}
        for state in [] if self.is_plain else self.found:
            states[state.path] = ListedState(
                state.kind, state.node, state.route, state.inner_fields, state.is_optimizer
            )
        outside = ListedState(_OUTSIDE, (), is_optimizer=False)
        self.states = [*states.values(), outside]
        for place, value in self.tree.items():
            if not (is_numeric(value) or is_quantized(value)):  # Equinox also holds functions.
                continue
            full, name = self.tree.leaf_keys[place]
            depth = next((n for n in reversed(range(len(full))) if full[:n] in states), None)
            state, field = (outside, "") if depth is None else (states[full[:depth]], full[depth])
            start = 0 if depth is None else depth + 1
            path = strip_value_keys(full[start:])
            state.leaves[field, path] = StateLeaf(state, field, path, name[start:], place, value)
        self.leaves = [leaf for state in self.states for leaf in state.leaves.values()]

    @functools.cached_property
    def weights(self) -> list[StateLeaf]:
        """The arrays of floats that belong to no optimizer."""
        optimizers = {state.path for state in self.found if state.is_optimizer}
        optimizers |= self._optimizer_variables() | self._optimizer_subtrees()
        weights = []
        for leaf in self.leaves:
            path = self.tree.leaf_keys[leaf.tree_path].full
            if is_array(leaf.value) and leaf.has_floats and not is_under(path, optimizers):
                weights.append(leaf)
        return weights

    @functools.cached_property
    def weight_subtrees(self) -> set[Path]:
        """The paths of the largest subtrees that hold weights and no state."""
        above_states = set[Path]()
        for state in self.found:
            above_states.update(ancestors(state.path))
        subtrees = set()
        for leaf in self.weights:
            prefixes = ancestors(self.tree.leaf_keys[leaf.tree_path].full)[1:]
            below_states = [prefix for prefix in prefixes if prefix not in above_states]
            subtrees.update(below_states[:1])
        return subtrees

    def _optimizer_variables(self) -> set[Path]:
        """The paths of the Variables of an `nnx.Optimizer`, whose state has lost its classes."""
        variables = jax.tree.leaves_with_path(self.tree.rebuild({}), is_leaf=is_wrapper)
        return {path_from_keys(keys) for keys, node in variables if is_nnx_optimizer_variable(node)}

    def _optimizer_subtrees(self) -> set[Path]:
        """The paths, such as "opt_state", below which even a plain tree is an optimizer's.

        In a live tree, such a key counts only if a state lies below it. In an old one, it counts
        unless the live tree has weights there.
        """
        if self._like is None:
            paths = [state.path for state in self.found]
        else:
            paths = [spelling.full for spelling in self.tree.leaf_keys.values()]
            paths = [path for path in paths if not is_under(path, self._like.weight_subtrees)]
        subtrees = set[Path]()
        for path in paths:
            for depth, key in enumerate(path, 1):
                if key in OPTIMIZER_KEYS:
                    subtrees.add(path[:depth])
        return subtrees

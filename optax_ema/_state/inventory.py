"""Every leaf of a tree, under the state that holds it, and with its role there."""

import dataclasses
import functools

import numpy as np

from optax_ema._base.dtypes import is_float
from optax_ema._base.trees import is_numeric, without_value
from optax_ema._base.types import Leaf, OptState, Path
from optax_ema._state.classes import MOMENTS, PER_PARAMETER, READ_SCHEDULES, Role, StateClass
from optax_ema._state.walk import FoundState, is_plain, states_in
from optax_ema._storage import HeldLeaves, is_coded

_OUTSIDE = StateClass("", (), {})


@dataclasses.dataclass(eq=False)
class ListedState(FoundState):
    """A state with its own leaves, by field and path."""

    leaves: dict[tuple[str, Path], "StateLeaf"] = dataclasses.field(default_factory=dict)

    def get(self, field: str, path: Path = ()) -> "StateLeaf | None":
        return self.leaves.get((field, path))

    def with_role(self, *roles: Role) -> list["StateLeaf"]:
        return [leaf for leaf in self.leaves.values() if leaf.role in roles]

    def beside(self, role: Role, path: Path = ()) -> "StateLeaf | None":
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
    def clocks(self) -> list["StateLeaf"]:
        """The counts at which a schedule may be read."""
        is_timer = self.kind.is_state and not self.is_for_parameters
        reads = is_timer or self.kind.name.startswith(READ_SCHEDULES)
        return self.with_role(Role.CLOCK, *[Role.COUNTER] * reads)

    @functools.cached_property
    def moments(self) -> list["StateLeaf"]:
        """Whatever a stranger's state keeps for each parameter may be one."""
        roles = {*MOMENTS, None} if self.kind.is_state and not self.kind.is_known else MOMENTS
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
    place: Path  # Within the whole tree.
    value: Leaf

    @functools.cached_property
    def is_per_parameter(self) -> bool:
        return self.state.kind.is_per_parameter(self.field, self.name, self.value)

    @functools.cached_property
    def role(self) -> Role | None:
        role = self.state.kind.roles.get(self.field)
        if role is Role.SCHEDULES:
            return Role.CLOCK if self.path[1:] == ("count",) else Role.SHARED
        if role is Role.OPTION and self.path[:1] in self.state.scheduled:
            return Role.SHARED
        return None if role is Role.COUNTER and self.is_per_parameter else role

    @property
    def has_floats(self) -> bool:
        return is_float(self.value) and 0 not in np.shape(self.value)

    @property
    def is_clock(self) -> bool:
        return self in self.state.clocks

    def __str__(self) -> str:
        return "/".join((self.field, *self.name) if self.field else self.name)


class Inventory:
    """`states` ends with one of no class, for the leaves that lie outside all the others."""

    is_plain: bool
    states: list[ListedState]

    def __init__(self, tree: OptState, like: "Inventory | None" = None) -> None:
        self.found, self.tree = states_in(tree, like.states if like else ()), HeldLeaves(tree)
        self.is_plain = like.is_plain if like else is_plain(self.found)
        found = [] if self.is_plain else self.found
        states = {s.path: ListedState(s.kind, s.node, s.route, nesting=s.nesting) for s in found}
        self.states = [*states.values(), outside := ListedState(_OUTSIDE, ())]
        for place, value in self.tree.items():
            if not (is_numeric(value) or is_coded(value)):  # Equinox also holds functions.
                continue
            full, name = self.tree.spellings[place]
            depth = next((n for n in reversed(range(len(full))) if full[:n] in states), None)
            state, field = (outside, "") if depth is None else (states[full[:depth]], full[depth])
            start = 0 if depth is None else depth + 1
            path = without_value(full[start:])
            state.leaves[field, path] = StateLeaf(state, field, path, name[start:], place, value)
        self.leaves = [leaf for state in self.states for leaf in state.leaves.values()]

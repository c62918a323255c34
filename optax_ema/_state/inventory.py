"""Every leaf of a tree, listed under the state that holds it, with its role there.

`migrate`, `low_memory` and `write.rewrite` work on any optimizer from this list. The rules are:

- A leaf belongs to the innermost state or holder around it.
- The leaves outside all of them belong to one more entry, which has no class and comes last.
- A leaf has the role of its field, with the exceptions in `StateLeaf.role`.
- The arrays of floats that belong to no optimizer are the model's `weights`.

Examples:
    >>> params = {"w": jnp.ones(2)}
    >>> tx = optax.apply_if_finite(optax.scale_by_adam(), 5)
    >>> inventory = Inventory({"params": params, "opt_state": tx.init(params)})
    >>> for leaf in inventory.leaves:
    ...     print(leaf.state.path, repr(leaf.field), leaf.path, leaf.role)
    ('opt_state',) 'notfinite_count' () Role.SHARED
    ('opt_state',) 'last_finite' () Role.SHARED
    ('opt_state',) 'total_notfinite' () Role.SHARED
    ('opt_state', 'inner_state') 'count' () Role.COUNTER
    ('opt_state', 'inner_state') 'mu' ('w',) Role.MOMENT
    ('opt_state', 'inner_state') 'nu' ('w',) Role.SECOND_MOMENT
    () '' ('params', 'w') None
    >>> [str(leaf) for leaf in inventory.weights]
    ['params/w']
"""

import dataclasses
import functools
from collections.abc import Mapping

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
from optax_ema._state.classes import (
    MOMENTS,
    PER_PARAMETER,
    SCHEDULE_READER_PREFIXES,
    Role,
    StateClass,
)
from optax_ema._state.recognition import OPTIMIZER_KEYS
from optax_ema._state.walk import FoundState, hints_from, states_in

_NO_CLASS = StateClass(name="", fields=(), roles={})


@dataclasses.dataclass(eq=False)
class ListedState(FoundState):
    """A `FoundState` with its own leaves, which exclude those of the states inside it.

    Attributes:
        leaves: The leaves, by their field and their path within it, such as `("mu", ("w",))`.
    """

    leaves: dict[tuple[str, Path], "StateLeaf"] = dataclasses.field(default_factory=dict)

    def get(self, field: str, path: Path = ()) -> "StateLeaf | None":
        """Returns the leaf at `path` within a field, or None if there is none."""
        return self.leaves.get((field, path))

    def with_role(self, *roles: Role) -> list["StateLeaf"]:
        """Returns its leaves that have one of these roles."""
        return [leaf for leaf in self.leaves.values() if leaf.role in roles]

    def leaf_with_role(self, role: Role, path: Path = ()) -> "StateLeaf | None":
        """Returns the leaf at `path` in the first field with this role, or None."""
        fields = self.kind.with_role(role)
        return self.get(fields[0], path) if fields else None

    @functools.cached_property
    def per_parameter(self) -> list["StateLeaf"]:
        """Its leaves that each belong to one parameter."""
        return [leaf for leaf in self.leaves.values() if leaf.is_per_parameter]

    @property
    def has_per_parameter_fields(self) -> bool:
        """Whether it keeps something for each parameter.

        Adam's state does, even under a label of `optax.partition` that has no parameters.
        """
        return bool(self.per_parameter or self.kind.with_role(*PER_PARAMETER))

    @functools.cached_property
    def schedule_counts(self) -> list["StateLeaf"]:
        """Its step counts at which a schedule may be evaluated.

        A plain counter is one in an optimizer that takes a schedule itself, such as NAdam. It is
        also one in a transformation that keeps nothing for the parameters, such as `add_noise`.
        The `count` of Optax's Adam is not, since it serves only the bias correction.
        """
        reads_a_schedule = self.kind.name.startswith(SCHEDULE_READER_PREFIXES)
        only_counts = self.is_optimizer and not self.has_per_parameter_fields
        if reads_a_schedule or only_counts:
            return self.with_role(Role.SCHEDULE_COUNT, Role.COUNTER)
        return self.with_role(Role.SCHEDULE_COUNT)

    @functools.cached_property
    def moments(self) -> list["StateLeaf"]:
        """The leaves of its moments."""
        roles: set[Role | None] = set(MOMENTS)
        if self.is_optimizer and not self.kind.is_known:
            roles.add(None)  # An unknown optimizer's moment may have any name, such as `velocity`.
        return [leaf for leaf in self.per_parameter if leaf.role in roles]

    @functools.cached_property
    def scheduled_options(self) -> set[Path]:
        """The paths of its injected options that have a schedule, such as `("learning_rate",)`."""
        schedule_fields = self.kind.with_role(Role.SCHEDULES)
        return {path[:1] for field, path in self.leaves if field in schedule_fields}


@dataclasses.dataclass(eq=False)
class StateLeaf:
    """One leaf of a tree, with its place in the state that holds it.

    Attributes:
        state: The innermost state or holder around it.
        field: The field of that state, such as "mu". It is "" outside every state.
        path: Its path within the field, such as `("dense", "kernel")`, by which leaves are matched.
        name: That path as a user would write it. It differs only for a parameter that is named
            "value", a key that `path` drops because NNX Variables have it too.
        tree_path: Its path within the whole tree, which is its key in `Inventory.tree`.
        value: The array, number or quantized moment.
    """

    state: ListedState
    field: str
    path: Path
    name: Path
    tree_path: Path
    value: Leaf

    @functools.cached_property
    def is_per_parameter(self) -> bool:
        """Whether it belongs to one parameter, and not to the state as a whole."""
        return self.state.kind.is_per_parameter(self.field, self.name, self.value)

    @functools.cached_property
    def role(self) -> Role | None:
        """The role of its field, made more exact where the leaves of one field can differ."""
        role = self.state.kind.roles.get(self.field)
        if role is Role.SCHEDULES:
            is_count = self.path[1:] == ("count",)  # As in hyperparams_states/learning_rate/count.
            return Role.SCHEDULE_COUNT if is_count else Role.SHARED
        if role is Role.OPTION and self.path[:1] in self.state.scheduled_options:
            return Role.SHARED  # It is the schedule's latest value, and not the user's argument.
        if role is Role.COUNTER and self.is_per_parameter:
            return None  # An unknown optimizer's `count` is a tree, and so not its one counter.
        return role

    @property
    def has_floats(self) -> bool:
        """Whether it is of a floating dtype, and has at least one element."""
        return is_float(self.value) and 0 not in np.shape(self.value)

    @property
    def is_schedule_count(self) -> bool:
        """Whether it is a step count at which a schedule may be evaluated."""
        return self in self.state.schedule_counts

    def __str__(self) -> str:
        """Returns its name for a message, such as "mu/dense/kernel"."""
        keys = (self.field, *self.name) if self.field else self.name
        return "/".join(keys)


class Inventory:
    """The states of a tree, each with its leaves.

    Args:
        tree: Any tree, live or restored.
        like: If `tree` is the old tree of a migration, the inventory of the new one. It shows which
            of the old tree's dicts are states, and which are weights.

    Attributes:
        tree: All the leaves, by their path in the whole tree. Its `rebuild` makes a changed copy.
        states: The states and holders, and last an entry for the leaves outside all of them.
        leaves: The numeric leaves, in the order of `states`.
    """

    def __init__(self, tree: OptState, like: "Inventory | None" = None) -> None:
        self.tree = StoredLeaves(tree)
        self._like = like
        if like is None:
            self._found = states_in(tree)
            self._is_weights_only: bool = not self._found
        else:
            self._found = states_in(tree, hints_from(like._found, like._weight_subtrees))
            # A new tree without states is matched by whole paths, so the old one must be too.
            self._is_weights_only = like._is_weights_only

        states_by_path = {}
        if not self._is_weights_only:
            states_by_path = {state.path: _without_leaves(state) for state in self._found}
        outside = ListedState(_NO_CLASS, node=(), is_optimizer=False)
        self._distribute_leaves(states_by_path, outside)

        self.states: list[ListedState] = [*states_by_path.values(), outside]
        self.leaves: list[StateLeaf] = []
        for state in self.states:
            self.leaves.extend(state.leaves.values())

    def _distribute_leaves(
        self, states_by_path: Mapping[Path, ListedState], outside: ListedState
    ) -> None:
        """Adds each numeric leaf to the innermost state around it, or else to `outside`."""
        for tree_path, value in self.tree.items():
            if not (is_numeric(value) or is_quantized(value)):
                continue  # An Equinox model also holds functions.

            # The keys are those to the state, then its field, and then those within the field.
            keys = self.tree.leaf_keys[tree_path]
            state = _innermost_state(keys.full, states_by_path)
            if state is None:
                state = outside
                field = ""
                start = 0
            else:
                field = keys.full[len(state.path)]
                start = len(state.path) + 1

            path = strip_value_keys(keys.full[start:])
            name = keys.name[start:]
            state.leaves[field, path] = StateLeaf(state, field, path, name, tree_path, value)

    @functools.cached_property
    def weights(self) -> list[StateLeaf]:
        """The arrays of floats that belong to no optimizer."""
        optimizer_paths = {state.path for state in self._found if state.is_optimizer}
        optimizer_paths |= self._nnx_optimizer_variables()
        optimizer_paths |= self._subtrees_named_as_optimizers()

        weights = []
        for leaf in self.leaves:
            is_float_array = is_array(leaf.value) and leaf.has_floats
            if is_float_array and not is_under(self._full_path(leaf), optimizer_paths):
                weights.append(leaf)
        return weights

    @functools.cached_property
    def _weight_subtrees(self) -> set[Path]:
        """The paths of the largest subtrees below the root that hold weights and no state.

        For `{"actor": {"params": ..., "opt_state": ...}}`, that is `("actor", "params")`.
        """
        paths_with_states = set[Path]()
        for state in self._found:
            paths_with_states.update(ancestors(state.path))

        subtrees = set[Path]()
        for leaf in self.weights:
            below_root = ancestors(self._full_path(leaf))[1:]
            for path in below_root:
                if path not in paths_with_states:
                    subtrees.add(path)
                    break
        return subtrees

    def _nnx_optimizer_variables(self) -> set[Path]:
        """Returns the paths of the Variables that an `nnx.Optimizer` owns.

        Their type still shows that after `nnx.state` has dropped the classes of the states.
        """
        whole_tree = self.tree.rebuild({})
        variables = jax.tree.leaves_with_path(whole_tree, is_leaf=is_wrapper)
        return {path_from_keys(keys) for keys, node in variables if is_nnx_optimizer_variable(node)}

    def _subtrees_named_as_optimizers(self) -> set[Path]:
        """Returns the paths that end in a key such as "opt_state", and are an optimizer's.

        Below them even a plain tree of arrays, as a hand-written optimizer keeps, is not weights.
        But a model may have a layer named "optimizer". So such a key counts only if it leads to a
        state or, in the old tree of a migration, to a leaf outside the new tree's weights.
        """
        if self._like is None:
            paths = [state.path for state in self._found]
        else:
            leaf_paths = [keys.full for keys in self.tree.leaf_keys.values()]
            paths = [path for path in leaf_paths if not is_under(path, self._like._weight_subtrees)]

        subtrees = set[Path]()
        for path in paths:
            for length, key in enumerate(path, start=1):
                if key in OPTIMIZER_KEYS:
                    subtrees.add(path[:length])
        return subtrees

    def _full_path(self, leaf: StateLeaf) -> Path:
        """Returns all the keys from the root to a leaf, with the "value" of any NNX Variable."""
        return self.tree.leaf_keys[leaf.tree_path].full


def _without_leaves(state: FoundState) -> ListedState:
    """Returns a state as a `ListedState` whose leaves are still to be added."""
    return ListedState(
        state.kind, state.node, state.route, state.inner_fields, is_optimizer=state.is_optimizer
    )


def _innermost_state(path: Path, states_by_path: Mapping[Path, ListedState]) -> ListedState | None:
    """Returns the deepest state above the leaf at `path`, or None if there is none."""
    for length in reversed(range(len(path))):
        state = states_by_path.get(path[:length])
        if state is not None:
            return state
    return None

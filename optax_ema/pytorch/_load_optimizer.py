"""Loads the state of torch's NAdam, Adam or AdamW into an Optax state."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeVar

import numpy as np

from optax_ema._common import checks
from optax_ema._common.storage import StoredLeaves, zeros_for
from optax_ema._common.trees import Leaves, format_path, is_under
from optax_ema._common.types import Leaf, Path
from optax_ema._io.convert import calling, states, tensors
from optax_ema._io.convert.calling import Convert
from optax_ema._io.convert.tensors import Arrays, StateDict
from optax_ema._io.convert.ties import tied_names
from optax_ema._state.classes import Role
from optax_ema._state.inventory import ListedState, StateLeaf
from optax_ema._state.search import leaves_of
from optax_ema._state.walk import FoundState, are_in_one_chain
from optax_ema._state.write import rewrite
from optax_ema.pytorch._algorithms import (
    ADAM,
    NADAM,
    TORCH_MOMENT_KEYS,
    TORCH_SCALAR_KEYS,
    Algorithm,
    find_optimizer,
    is_count_for_schedules_only,
)
from optax_ema.pytorch._optimizer_state_dict import TorchOptimizer, read_torch_optimizer

_OptState = TypeVar("_OptState")

# What torch's scalars are for a parameter that has taken no step.
_INITIAL_SCALARS = {"step": 0, "mu_product": 1}


class _Checkpoint(NamedTuple):
    """A torch optimizer's state after `convert`. Before its first step, all the dicts are empty.

    Attributes:
        step: The largest step of any parameter, which is taken for the step of the run.
        param_states: Torch's state of each parameter that has one, by name.
        moments: The converted moments, by field (`"mu"` or `"nu"`) and then by path.
        names_by_path: For each leaf, the names in `param_states` that it is made of. A leaf that
            torch has never trained is not listed.
    """

    step: int
    param_states: dict[str, StateDict]
    moments: dict[str, Mapping[Path, Leaf]]
    names_by_path: dict[Path, list[str]]


def load_nadam(
    opt_state: _OptState,
    state_dict: StateDict,
    *,
    convert: Convert,
    param_names: Iterable[str] | None = None,
    weights: StateDict | None = None,
    advance_counters: bool = True,
) -> _OptState:
    """Returns `opt_state` with the moments and the steps of a `torch.optim.NAdam`.

    Hyperparameters are not read: they are yours to give to `nadam`. Parameters with unequal steps
    need `per_leaf_count=True`, or labels of their own in `optax.partition`. An `nnx.Optimizer` is
    changed in place, and returned.

    Args:
        opt_state: Any tree that holds NAdam's state, whose dtypes and shardings are kept.
        state_dict: The optimizer's, of tensors or NumPy arrays. It may also be in the flat form of
            `torch.distributed.checkpoint`, with keys such as `state.fc.weight.exp_avg`.
        convert: Maps `{torch name: NumPy array}` to the parameter tree, as `by_name` gives it. It
            may only rearrange: rename, transpose, reshape, split and join.
        param_names: The names in the order of the optimizer's groups, unless it holds them.
        weights: The model's `state_dict()`. It shows ties, and gives zero moments to frozen
            weights and buffers that `convert` needs. To train those, give them counts of their own.
        advance_counters: Sets the step counts of the chain's schedules to the optimizer's step, so
            that they resume, and the `step` of an `nnx.Optimizer` or a `TrainState` too. False
            leaves them.
    """
    return _load(
        NADAM,
        opt_state,
        state_dict,
        convert,
        param_names,
        weights,
        advance_counters=advance_counters,
    )


def load_adam(
    opt_state: _OptState,
    state_dict: StateDict,
    *,
    convert: Convert,
    param_names: Iterable[str] | None = None,
    weights: StateDict | None = None,
    advance_counters: bool = True,
) -> _OptState:
    """Returns `opt_state` with the moments and the step of a `torch.optim.Adam` or `AdamW`.

    `opt_state` holds the state of `optax.adam` or `adamw`. The arguments are as in `load_nadam`.
    """
    return _load(
        ADAM,
        opt_state,
        state_dict,
        convert,
        param_names,
        weights,
        advance_counters=advance_counters,
    )


def _load(
    algorithm: Algorithm,
    opt_state: _OptState,
    state_dict: StateDict,
    convert: Convert,
    param_names: Iterable[str] | None,
    weights: StateDict | None,
    *,
    advance_counters: bool,
) -> _OptState:
    """Returns `opt_state` with the optimizer's state loaded, and its schedules advanced."""
    parts = find_optimizer(algorithm, opt_state)
    torch_optimizer = read_torch_optimizer(algorithm, state_dict, param_names)
    checkpoint = _convert_checkpoint(convert, torch_optimizer, weights, parts)

    advance_counters = checks.boolean("advance_counters", advance_counters)
    optimizer_paths = {part.path for part in parts}
    untrained_labels = _untrained_labels(parts, checkpoint)

    # `rewrite` calls this for every array of `opt_state`, and keeps those for which it gets None.
    # `leaf.state` is the Optax state that holds the array, `leaf.field` is the field of that, such
    # as "mu", and `leaf.path` is the parameter's path within the field.
    def new_value(leaf: StateLeaf) -> Leaf | None:
        if leaf.state.path in optimizer_paths:
            return _optimizer_value(leaf, checkpoint)
        if not advance_counters or leaf.state.labels in untrained_labels:
            return None
        if _is_schedule_count_of(parts[0], leaf) or _is_trainer_step_of(parts[0], leaf):
            return checkpoint.step
        return None

    return rewrite(opt_state, new_value)


def _convert_checkpoint(
    convert: Convert,
    torch_optimizer: TorchOptimizer,
    weights: StateDict | None,
    parts: list[FoundState],
) -> _Checkpoint:
    """Runs `convert` on both of torch's moments, and checks that the results fit `parts`."""
    param_states = torch_optimizer.param_states
    if not param_states:
        return _Checkpoint(step=0, param_states={}, moments={}, names_by_path={})
    step = max(int(tensors.to_number(state["step"])) for state in param_states.values())
    old_moments = leaves_of(parts, "mu")

    # The first gives `weights` as NumPy arrays, or {} for None. Both improve the errors raised
    # inside them: for a missing tensor, and for a wrong shape.
    with (
        calling.readable_arrays("weights", weights) as live_weights,
        calling.blame_name_order(torch_optimizer.required_name_order),
    ):
        # The optimizer lists a tied weight once, while `weights` has it under each of its names.
        only_in_weights = live_weights.keys() - torch_optimizer.ids.keys()
        ties = tied_names(only_in_weights, param_states, live_weights)
        inputs = [
            _moment_arrays(key, param_states, live_weights, ties)
            for key in TORCH_MOMENT_KEYS.values()
        ]

        names_to_follow = [*param_states, *ties]
        # Where only `param_names` names the tensors, a wrong order could pass for a transposed
        # kernel. The live weights have their true names, so their shapes can tell.
        reference_weights = live_weights if torch_optimizer.required_name_order else None
        (mu, nu), paths_by_name = states.load_trees(
            convert, old_moments, inputs, names_to_follow, reference_weights, are_moments=True
        )

    _check_no_moment_is_lost(param_states, ties, paths_by_name, old_moments)
    states.check_ties_share_memory(ties, live_weights, paths_by_name, old_moments)

    names_by_path = dict[Path, list[str]]()
    for name, paths in paths_by_name.items():
        name_with_state = ties.get(name, name)
        for path in paths:
            names_by_path.setdefault(path, []).append(name_with_state)
    return _Checkpoint(step, param_states, {"mu": mu, "nu": nu}, names_by_path)


def _moment_arrays(
    key: str, param_states: Mapping[str, StateDict], live_weights: Arrays, ties: Mapping[str, str]
) -> Arrays:
    """Returns the moment under `key`, such as "exp_avg", for every name that `convert` may need.

    The alias of a tied weight gets the moment of its other name. Frozen weights and buffers get
    zeros, which are broadcast so that they take no memory.
    """
    trained = {}
    for name, state in param_states.items():
        trained[name] = tensors.to_array(f"{key} of {name}", state[key])
    zeros = {}
    for name, weight in live_weights.items():
        zeros[name] = np.broadcast_to(np.zeros((), weight.dtype), weight.shape)
    aliases = {alias: trained[name] for alias, name in ties.items()}
    return zeros | aliases | trained


def _check_no_moment_is_lost(
    trained_names: Iterable[str],
    ties: Mapping[str, str],
    paths_by_name: Mapping[str, set[Path]],
    moment_leaves: Leaves,
) -> None:
    """Raises an error if a parameter that torch has trained reaches no leaf, under any name."""
    loaded = set()
    for name, paths in paths_by_name.items():
        if any(path in moment_leaves for path in paths):
            loaded.add(ties.get(name, name))

    # A name that the user has told `by_name` to ignore is not in `paths_by_name`.
    lost = [name for name in trained_names if name in paths_by_name and name not in loaded]
    if lost:
        raise ValueError(
            f"The moments of {lost} would be lost: convert sends them to no parameter that "
            "opt_state trains. Check convert, and what is frozen on each side."
        )


def _optimizer_value(leaf: StateLeaf, checkpoint: _Checkpoint) -> Leaf | None:
    """Returns the new value of one array in the state of Adam or NAdam, or None to keep it."""
    if leaf.field in TORCH_MOMENT_KEYS:
        if not checkpoint.moments:
            return zeros_for(leaf.value)
        return checkpoint.moments[leaf.field][leaf.path]
    if is_count_for_schedules_only(leaf.state, leaf.field):
        return checkpoint.step
    if leaf.field not in TORCH_SCALAR_KEYS:
        return None

    if leaf.role is Role.PER_LEAF_SCALAR:  # `leaf_count` or `leaf_mu_product`.
        names = checkpoint.names_by_path.get(leaf.path, [])
    else:
        names = _names_sharing_a_count(leaf.state, checkpoint.names_by_path)
    return _common_scalar(TORCH_SCALAR_KEYS[leaf.field], names, checkpoint.param_states)


def _names_sharing_a_count(
    state: ListedState, names_by_path: Mapping[Path, list[str]]
) -> list[str]:
    """Returns the torch names of all the parameters of a state that has one count for them.

    Raises an error if torch has trained only some of them. The bias correction depends on the
    count, so it would be wrong for the moments that start at zero.
    """
    names = []
    untrained = []
    for moment in state.with_role(Role.MOMENT):
        if moment.path in names_by_path:
            names.extend(names_by_path[moment.path])
        elif moment.has_floats:
            untrained.append(moment)
    if names and untrained:
        raise ValueError(
            f"Torch has no moments for {format_path(untrained[0].name)}, so they would start at "
            "zero under an old count, and their first steps would overshoot. Freeze it here too, "
            "use nadam with per_leaf_count=True, or give it a label of its own in optax.partition."
        )
    return names


def _common_scalar(key: str, names: list[str], param_states: Mapping[str, StateDict]) -> float:
    """Returns the "step" or "mu_product" of these parameters, or raises an error if they differ.

    Torch stores that scalar for each parameter, where our state has room for only one value.
    """
    if not names:
        return _INITIAL_SCALARS[key]

    name_by_value = {}
    for name in sorted(names, reverse=True):  # So that the error cites each value's first name.
        value = tensors.to_number(param_states[name][key])
        name_by_value[value] = name
    values = sorted(name_by_value, reverse=True)
    if len(values) > 1:
        examples = ", ".join(f"{name_by_value[value]!r} has {value}" for value in values)
        raise ValueError(
            f"The parameters have unequal values of {key}: {examples}. Use nadam with "
            "per_leaf_count=True, or give each group a label of its own in optax.partition."
        )
    return values[0]


def _untrained_labels(parts: list[FoundState], checkpoint: _Checkpoint) -> set[Path]:
    """Returns the labels of `optax.partition` under which torch has trained no parameter.

    The schedules under such a label, such as that of a new head, are not advanced.
    """
    if not checkpoint.param_states:  # A fresh torch optimizer sets all the schedules back to 0.
        return set()
    labels = set()
    for part in parts:
        parameter_paths = StoredLeaves(part.field("mu")).keys()
        if parameter_paths.isdisjoint(checkpoint.names_by_path):
            labels.add(part.labels)
    return labels


def _is_trainer_step_of(optimizer: FoundState, leaf: StateLeaf) -> bool:
    """Returns whether an array is the `step` beside the `opt_state` that holds the optimizer.

    An `nnx.Optimizer` and a `TrainState` have one.
    """
    if leaf.tree_path[-1:] != ("step",):
        return False
    opt_state_path = (*leaf.tree_path[:-1], "opt_state")
    return is_under(optimizer.path, [opt_state_path])


def _is_schedule_count_of(optimizer: FoundState, leaf: StateLeaf) -> bool:
    """Returns whether an array outside the optimizer's own state is a step count of its schedules.

    Torch keeps those counts in its schedulers, which have one for all the groups. So they are not
    in the state dict, and each is set to the step of the run.
    """
    is_wrapper_count = leaf.role is Role.STEP  # As that of `optax.inject_hyperparams`.
    # As that of `optax.scale_by_schedule`. A count beside moments belongs to those moments.
    is_lone_schedule_count = leaf.is_schedule_count and not leaf.state.has_per_parameter_fields
    if not (is_wrapper_count or is_lone_schedule_count):
        return False
    if not optimizer.is_live:
        # It was restored without a template, as plain dicts. All the schedules count as its own.
        return True
    # In {"actor": adam_state, "critic": sgd_state}, the critic's schedule is not Adam's.
    return are_in_one_chain(optimizer, leaf.state)

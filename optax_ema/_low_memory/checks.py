"""The errors and warnings about the inner optimizer, its state, and the inputs of a step."""

from collections.abc import Collection, Container, Mapping

import numpy as np

from optax_ema._common import storage
from optax_ema._common.dtypes import dtype_of, is_half, is_real_float
from optax_ema._common.messages import warn, with_migrate_advice
from optax_ema._common.trees import Leaves, format_path, is_vector
from optax_ema._common.types import Leaf, Path
from optax_ema._low_memory.moments import IS_SIGNED_BY_ROLE, LowMemoryOptions, Moments
from optax_ema._state.classes import Role
from optax_ema._state.inventory import Inventory, StateLeaf

_PUT_IT_AFTER = "Put it after: optax.chain(low_memory(optimizer), ema())."
# The error for each state class whose transformation must not be inside `low_memory`.
_NESTING_ERRORS = {
    "ParamsEmaState": (
        "The tx inside low_memory contains a weight average, which would see float32 weights. "
        f"{_PUT_IT_AFTER}"
    ),
    "StochasticRoundingState": (
        "The tx inside low_memory contains stochastic_rounding, which would see float32 weights. "
        f"{_PUT_IT_AFTER}"
    ),
    "LowMemoryState": (
        "The tx inside low_memory contains another low_memory. Keep only one of the two."
    ),
}
# Rounding makes centred RMSProp's nu - mu**2 negative, and AMSGrad's maximum ratchets on the noise.
_SPOILED_BY_ROUNDING = {
    "ScaleByAmsgradState",
    "ScaleByRStdDevState",
    "ScaleByRStdDevWithCountState",
}


def check_nesting(inventory: Inventory) -> None:
    """Raises an error if the inner optimizer contains a transformation that belongs outside."""
    for state in inventory.states:
        is_inner = bool(state.path)  # Our own `LowMemoryState` is the root, whose path is empty.
        if is_inner and state.kind.is_known and state.kind.name in _NESTING_ERRORS:
            raise ValueError(_NESTING_ERRORS[state.kind.name])


def check_not_already_rounded(moments: Moments, state: Leaves) -> None:
    """Raises an error if the inner optimizer returns a moment in half precision.

    `optax.adam(mu_dtype=jnp.bfloat16)` does, and rounds to nearest. `state` has the leaves as the
    inner optimizer has returned them, before `low_memory` rounds any.
    """
    for leaf in moments:
        value = state[leaf.tree_path]
        if is_half(value):
            raise ValueError(
                f"The optimizer inside low_memory rounds {_quoted_path(leaf)} to {value.dtype} "
                "itself, which stalls it or rounds it twice. Leave out its mu_dtype, "
                "accumulator_dtype or state_dtype, and give it to low_memory alone."
            )


def check_tolerates_rounding(inventory: Inventory, params: Mapping[Path, Leaf]) -> None:
    """Raises an error for an optimizer in which the noise of rounding does not average out.

    Those are AdaBelief with quantized moments, and Schedule-Free on half-precision weights.
    """
    half_precision_paths = {path for path, param in params.items() if is_half(param)}
    if half_precision_paths:
        # Under optax.flatten, one leaf with an empty path stands for all the parameters.
        half_precision_paths.add(())

    for leaf in inventory.leaves:
        class_name = leaf.state.kind.name
        if class_name == "ScaleByBeliefState" and storage.is_quantized(leaf.value):
            raise ValueError(
                "AdaBelief would mistake the noise of 8-bit moments for that of the gradients, and "
                'shorten its steps. Pass low_memory "bfloat16", and migrate a stored state to that.'
            )
        is_schedule_free = class_name == "ScheduleFreeState" and leaf.role is Role.AVERAGE
        if is_schedule_free and leaf.path in half_precision_paths:
            raise ValueError(
                "Schedule-Free keeps its average in the weights, where the noise of half precision "
                "never fades. Keep the weights in float32, or use primal_averaging(presets.swa())."
            )


def check_fields_exist(inventory: Inventory, fields: Mapping[str, bool]) -> None:
    """Raises an error if `fields` has a name that no state of the inner optimizer has."""
    available = set[str]()
    for state in inventory.states:
        if state.path:  # This skips our own `LowMemoryState`, at the root.
            # The `inner_fields` hold further states, and not arrays.
            available |= set(state.kind.fields).difference(state.inner_fields)

    unknown = sorted(fields.keys() - available)
    if unknown:
        raise ValueError(
            f"fields names {unknown}, but no NamedTuple in tx's state has such a field of arrays. "
            f"Choose from {sorted(available)}."
        )


def check_maskable(moments: Moments, param_paths: Container[Path]) -> None:
    """Raises an error if a moment has no parameter whose entry in `mask` could apply to it."""
    for leaf in moments:
        if leaf.path not in param_paths:
            raise ValueError(
                f"The moment at {_quoted_path(leaf)} belongs to no single parameter, as under "
                "optax.flatten, so mask cannot select it. Leave mask out."
            )


def warn_of_no_saving(inventory: Inventory, params: Collection[Leaf]) -> None:
    """Warns of an array that looks like a moment. Call it if the whole optimizer has no moment.

    Adagrad's state gets the warning. Those of plain SGD and Adafactor do not, since they have no
    memory to save.
    """
    full_shapes = {np.shape(param) for param in params}
    total_size = sum(np.size(param) for param in params)
    full_shapes.add((total_size,))  # The shape of a moment under optax.flatten.

    for leaf in inventory.leaves:
        if not (_could_be_moment(leaf) and np.shape(leaf.value) in full_shapes):
            continue
        class_name = leaf.state.kind.name
        if class_name in _SPOILED_BY_ROUNDING:
            remedy = (
                'Rounding spoils them, so do not name them in fields. Pass state_dtype="float32".'
            )
        else:
            remedy = (
                'To store them in low precision, name each in fields, as "signed" or "nonnegative".'
            )
        warn(
            f"low_memory saves no memory: it keeps full precision for the arrays of {class_name}, "
            f"such as {_quoted_path(leaf)}. {remedy}"
        )
        return


def _could_be_moment(leaf: StateLeaf) -> bool:
    """Returns whether a leaf is a per-parameter float, with a moment's role or an unknown one."""
    if not (leaf.is_per_parameter and is_real_float(leaf.value)):
        return False
    if leaf.state.kind.with_role(Role.FACTOR):  # Adafactor and SM3 are small already.
        return False
    return leaf.role is None or leaf.role in IS_SIGNED_BY_ROLE


def warn_of_other_formats(moments: Moments, options: LowMemoryOptions) -> None:
    """Gives one warning if any moment was made with another `state_dtype`."""
    for leaf in moments:
        may_be_masked_out = options.mask is not None and not storage.is_low_precision(leaf.value)
        if may_be_masked_out or options.format.matches(leaf.value):
            continue
        found = "in 8 bits" if storage.is_quantized(leaf.value) else dtype_of(leaf.value)
        message = (
            f"The state is {found} at {_quoted_path(leaf)} and keeps that format, although "
            f"low_memory has state_dtype={options.format.dtype}."
        )
        warn(with_migrate_advice(message))
        return


def check_trees_match_state(moments: Moments, grads: Leaves, params: Leaves) -> None:
    """Raises an error that names the leaf, if the gradients or parameters do not fit the moments.

    It compares paths and shapes. That is too strict for some valid steps, such as one with
    per-example gradients, so it is called only after a step has failed or broadcast.
    """
    moment_fields = [(leaf.state, leaf.field) for leaf in moments]
    for state, field in dict.fromkeys(moment_fields):  # Each once, in order.
        tree = state.field(field)
        if is_vector(tree):  # Under optax.flatten, there are no paths to compare.
            continue
        stored = storage.StoredLeaves(tree)
        stored.match(grads, "updates", optional=True)
        stored.match(params, "params", optional=True)


def check_nothing_broadcast(
    moments: Moments, new_state: Leaves, updates: Leaves, grads: Leaves, params: Leaves
) -> None:
    """Raises an error if the inner step has broadcast an input of the wrong shape.

    Optax's transformations accept, say, a scalar gradient for a matrix without an error.

    Args:
        moments: The moments before the step.
        new_state: The state that the inner optimizer has returned.
        updates: The updates that it has returned.
        grads: The gradients that it was given.
        params: The parameters that it was given.
    """
    if _any_moment_changed_shape(moments, new_state) or _any_input_differs(updates, grads, params):
        check_trees_match_state(moments, grads, params)


def _any_moment_changed_shape(moments: Moments, new_state: Leaves) -> bool:
    return any(np.shape(new_state[leaf.tree_path]) != np.shape(leaf.value) for leaf in moments)


def _any_input_differs(updates: Leaves, grads: Leaves, params: Leaves) -> bool:
    """Returns whether a gradient or a parameter has another shape than its update."""
    for path, update in updates.items():
        for inputs in (grads, params):
            if path not in inputs:
                continue
            # Per-example gradients, as `optax.contrib.dpsgd` takes, rightly have one more axis.
            has_more_axes = np.ndim(inputs[path]) > np.ndim(update)
            if not has_more_axes and np.shape(inputs[path]) != np.shape(update):
                return True
    return False


def _quoted_path(leaf: StateLeaf) -> str:
    """Returns a leaf's path for a message, without the leading "inner_state"."""
    return format_path(leaf.tree_path[1:])

"""The role of each field, for each class of state that we know: ours and Optax's.

Code that works on any optimizer goes by roles and not by names. Adam's `nu` and Adagrad's
`sum_of_squares` are both a `Role.SECOND_MOMENT`, so they are treated alike.

To support another class of Optax's or ours, add a row to `ROLES_BY_CLASS`. A class without a row
gets its roles from `_USUAL_ROLES`, and some of its fields may have none. Some classes need more:

    one of ours                                     `_OUR_CLASSES` in recognition.py
    it takes several calls for one step             `_ACCUMULATORS` in order.py
    it changes the updates of the chain it wraps    `_FIELDS_OF_CHANGING_WRAPPERS` in order.py

To choose the role of a count, consider what `migrate` should do with it. A COUNTER corrects a bias,
so it follows the moments, and two that merge must be equal. A STEP is the run's step, and is taken
from the schedules if its wrapper is new. A SHARED count, such as of micro-batches, is only copied.
"""

import dataclasses
import enum
import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np

from optax_ema._common.types import Leaf, OptState, Path


# It is defined here because `recognition` needs it, and `_low_memory` imports this folder.
class LowMemoryState(NamedTuple):
    """The state of `low_memory`.

    Attributes:
        storage_count: The calls so far, from which the random bits come.
        inner_state: The state of the wrapped transformation, with its moments in low precision. A
            moment that is quantized to 8 bits is a `NamedTuple` of two arrays, `codes` and `top`,
            which are not its values. To get those, `migrate` into a state of the plain
            transformation.
    """

    storage_count: jax.Array
    inner_state: OptState


LowMemoryState.__module__ = "optax_ema._low_memory"  # Which is where users' pickles look for it.


class Role(enum.Enum):
    """What a field of a state is for."""

    # These fields are trees with a leaf for each parameter.
    MOMENT = enum.auto()  # A running statistic of the gradients or the updates: Adam's `mu`.
    SECOND_MOMENT = enum.auto()  # A moment that is never negative and divides the step: `nu`.
    FACTOR = enum.auto()  # A second moment that is reduced over an axis: Adafactor's `v_row`.
    HISTORY = enum.auto()  # The last few values, along an extra leading axis: L-BFGS's memory.
    SCRATCH = enum.auto()  # Kept only until the optimizer's next step: accumulated gradients.
    WEIGHTS = enum.auto()  # A copy of the weights: Prodigy's `params0`.
    AVERAGE = enum.auto()  # A copy of the weights whose averaging depends on a counter: the EMA.
    RESIDUAL = enum.auto()  # What rounding has left out of the EMA, for Kahan summation.

    # These belong to the state as a whole.
    COUNTER = enum.auto()  # The transformation's steps so far: Adam's `count`.
    SCHEDULE_COUNT = enum.auto()  # A step count that exists only for a schedule to read.
    STEP = enum.auto()  # A wrapper's count of the run's steps, which sets no learning rate.
    SCHEDULES = enum.auto()  # The state of each injected schedule, by the name of its option.
    OPTION = enum.auto()  # An argument of the transformation: an injected hyperparameter.
    PROFILE = enum.auto()  # Options that make it a different EMA if they change: `sigma_rel`.
    DEBIAS_WEIGHT = enum.auto()  # The total weight of the updates in a debiased EMA.
    SHARED = enum.auto()  # Anything else that all the parameters share: a PRNG key.

    # These are in neither group.
    PER_LEAF_SCALAR = enum.auto()  # A scalar that is kept once for each parameter: `leaf_count`.
    INNER = enum.auto()  # The state of the transformation that a wrapper wraps.


MOMENTS = frozenset({Role.MOMENT, Role.SECOND_MOMENT, Role.FACTOR, Role.HISTORY})
PER_PARAMETER = MOMENTS | {Role.SCRATCH, Role.WEIGHTS, Role.AVERAGE, Role.RESIDUAL}
COUNTERS = frozenset({Role.COUNTER, Role.SCHEDULE_COUNT})

# Rows that several classes have, or extend.
_ADAM = {"count": Role.COUNTER, "mu": Role.MOMENT, "nu": Role.SECOND_MOMENT}
_INJECTED = {"count": Role.STEP, "hyperparams": Role.OPTION, "inner_state": Role.INNER}
_LINE_SEARCH = {
    "grad": Role.SCRATCH,
    **dict.fromkeys(["learning_rate", "value", "info"], Role.SHARED),
}
_MOMO = {
    "count": Role.COUNTER,
    "exp_avg": Role.MOMENT,
    "barf": Role.SHARED,
    "gamma": Role.SHARED,
    "lb": Role.SHARED,  # It may be an option or an estimate, and the state does not say which.
}
_D_ADAPT = {
    "count": Role.COUNTER,
    "exp_avg": Role.MOMENT,
    "grad_sum": Role.MOMENT,
    "exp_avg_sq": Role.SECOND_MOMENT,
    "estim_lr": Role.SHARED,
    "numerator_weighted": Role.SHARED,
}

# The role of each field, by the name of the class. The keys are names and not classes, since Optax
# does not export them all, and not every version has them all.
ROLES_BY_CLASS: dict[str, dict[str, Role]] = {
    # Ours.
    "NAdamState": {**_ADAM, "mu_product": Role.SHARED},
    "NAdamLeafState": {
        **_ADAM,
        "leaf_count": Role.PER_LEAF_SCALAR,
        "leaf_mu_product": Role.PER_LEAF_SCALAR,
    },
    "DecoupledWeightDecayState": {"decay_count": Role.SCHEDULE_COUNT},
    "StochasticRoundingState": {"rounding_count": Role.SHARED},
    "LowMemoryState": {"storage_count": Role.SHARED, "inner_state": Role.INNER},
    "ParamsEmaState": {
        "ema_count": Role.COUNTER,
        "ema_decay": Role.SHARED,
        "ema_params": Role.AVERAGE,
        "ema_weight": Role.DEBIAS_WEIGHT,
        "ema_residual": Role.RESIDUAL,
        "ema_profile": Role.PROFILE,
    },
    # Optax's optimizers.
    "ScaleByAdamState": _ADAM,
    "ScaleByBeliefState": _ADAM,
    "ScaleByNovogradState": _ADAM,
    "ScaleByRStdDevWithCountState": _ADAM,
    "ScaleByAmsgradState": {**_ADAM, "nu_max": Role.SECOND_MOMENT},
    "ScaleByRStdDevState": {"mu": Role.MOMENT, "nu": Role.SECOND_MOMENT},
    "ScaleByRmsState": {"nu": Role.SECOND_MOMENT},
    "ScaleByRmsWithCountState": {"count": Role.COUNTER, "nu": Role.SECOND_MOMENT},
    "ScaleByRssState": {"sum_of_squares": Role.SECOND_MOMENT},
    "ScaleByLionState": {"count": Role.COUNTER, "mu": Role.MOMENT},
    "ScaleByAdaDeltaState": {"e_x": Role.MOMENT, "e_g": Role.SECOND_MOMENT},
    "ScaleByAdanState": {
        "t": Role.COUNTER,
        "n": Role.SECOND_MOMENT,
        **dict.fromkeys(["m", "v", "g"], Role.MOMENT),
    },
    "ScaleByRpropState": {"step_sizes": Role.MOMENT, "prev_updates": Role.MOMENT},
    "ScaleBySM3State": {"mu": Role.FACTOR, "nu": Role.MOMENT},
    "TraceState": {"trace": Role.MOMENT},
    "EmaState": {"count": Role.COUNTER, "ema": Role.MOMENT},
    "FactoredState": {
        "count": Role.COUNTER,
        "v_row": Role.FACTOR,
        "v_col": Role.FACTOR,
        "v": Role.SECOND_MOMENT,
    },
    "ScaleByLBFGSState": {
        "count": Role.COUNTER,
        "params": Role.WEIGHTS,
        "updates": Role.MOMENT,
        "diff_params_memory": Role.HISTORY,
        "diff_updates_memory": Role.HISTORY,
        "weights_memory": Role.SHARED,
    },
    "ScaleByBacktrackingLinesearchState": _LINE_SEARCH,
    "ScaleByZoomLinesearchState": _LINE_SEARCH,
    # Those of optax.contrib.
    "MuonState": {"count": Role.COUNTER, "mu": Role.MOMENT, "ns_coeffs": Role.OPTION},
    "ScaleByAdemamixState": {
        "count": Role.COUNTER,
        "count_m2": Role.COUNTER,
        "m1": Role.MOMENT,
        "m2": Role.MOMENT,
        "nu": Role.SECOND_MOMENT,
    },
    "ScaleBySimplifiedAdEMAMixState": {
        "t": Role.COUNTER,
        "m": Role.MOMENT,
        "n": Role.SECOND_MOMENT,
    },
    "DAdaptAdamWState": _D_ADAPT,
    "ProdigyState": {**_D_ADAPT, "params0": Role.WEIGHTS},
    "MomoState": _MOMO,
    "MomoAdamState": {**_MOMO, "exp_avg_sq": Role.SECOND_MOMENT},
    "MadgradState": {
        "count": Role.COUNTER,
        "s": Role.MOMENT,
        "grad_sum_sq": Role.SECOND_MOMENT,
        "x0": Role.WEIGHTS,
    },
    "DoGState": {
        "init_params": Role.WEIGHTS,
        **dict.fromkeys(["is_init_step", "max_dist", "sum_sq_norm_grads"], Role.SHARED),
    },
    "DoWGState": {
        "init_params": Role.WEIGHTS,
        "weighted_sq_norm_grads": Role.SHARED,
        "estim_sq_dist": Role.SHARED,
    },
    "ScheduleFreeState": {
        "step_count": Role.COUNTER,
        "z": Role.AVERAGE,  # The model's weights hold the average of `z`.
        "b1": Role.OPTION,
        "weight_sum": Role.SHARED,
        "max_lr": Role.SHARED,
        "base_optimizer_state": Role.INNER,
    },
    "MechanicState": {
        "count": Role.COUNTER,
        "x0": Role.WEIGHTS,
        "base_optimizer_state": Role.INNER,
        **dict.fromkeys(["r", "m", "v", "s"], Role.SHARED),
    },
    "SophiaState": {**_ADAM, "hessian_fn_state": Role.INNER},
    "HutchinsonState": {"key": Role.SHARED},
    "DifferentiallyPrivateAggregateState": {"rng_key": Role.SHARED},
    # SAM holds two optimizers, so neither is the INNER one, and their fields tell them apart.
    "SAMState": {"steps_since_sync": Role.SHARED, "cache": Role.WEIGHTS},
    "ReduceLROnPlateauState": dict.fromkeys(
        ["scale", "best_value", "plateau_count", "cooldown_count", "count", "avg_value"],
        Role.SHARED,
    ),
    # Schedules and wrappers.
    "ScaleByScheduleState": {"count": Role.SCHEDULE_COUNT},
    "WeightDecaySchedule": {"count": Role.SCHEDULE_COUNT},
    "AddNoiseState": {"count": Role.COUNTER, "rng_key": Role.SHARED},
    "InjectHyperparamsState": _INJECTED,
    "InjectStatefulHyperparamsState": {**_INJECTED, "hyperparams_states": Role.SCHEDULES},
    "ApplyEvery": {"count": Role.SHARED, "grad_acc": Role.SCRATCH},
    "MultiStepsState": {
        "gradient_step": Role.STEP,
        "mini_step": Role.SHARED,
        "skip_state": Role.SHARED,
        "acc_grads": Role.SCRATCH,
        "inner_opt_state": Role.INNER,
    },
    "ApplyIfFiniteState": {
        "inner_state": Role.INNER,
        **dict.fromkeys(["notfinite_count", "last_finite", "total_notfinite"], Role.SHARED),
    },
    "LookaheadState": {"steps_since_sync": Role.SHARED, "fast_state": Role.INNER},
    "PerElementMeanAndVarianceEMAState": {
        "count": Role.COUNTER,
        "ema_decay": Role.OPTION,
        "mean_grads_ema": Role.MOMENT,
        "variance_grads_ema": Role.MOMENT,
    },
}

# The roles for a class that has no row, by the names that Optax usually gives its fields.
_USUAL_ROLES = {
    "count": Role.COUNTER,
    "step": Role.COUNTER,
    "mu": Role.MOMENT,
    "trace": Role.MOMENT,
    "nu": Role.SECOND_MOMENT,
    "hyperparams": Role.OPTION,
    "hyperparams_states": Role.SCHEDULES,
    "skip_state": Role.SHARED,
    "inner_state": Role.INNER,
    "inner_states": Role.INNER,
    "inner_opt_state": Role.INNER,
    "base_optimizer_state": Role.INNER,
}

# The classes of one family are forms of one state, so `migrate` transfers values between them.
_FAMILIES = {
    "ScaleByAdamState": "Adam",
    "NAdamState": "Adam",
    "NAdamLeafState": "Adam",
    # Without schedules, `nnx.state` makes the same mapping of these two.
    "InjectHyperparamsState": "inject_hyperparams",
    "InjectStatefulHyperparamsState": "inject_hyperparams",
}

# How the class names start of the optimizers that evaluate a schedule at their own `count`.
SCHEDULE_READER_PREFIXES = ("NAdam", "DAdaptAdamW", "Prodigy", "Momo", "Madgrad")

# For each `Role.PER_LEAF_SCALAR` field, the field that holds one such value for all parameters.
SHARED_FIELD_OF = {"leaf_count": "count", "leaf_mu_product": "mu_product"}


@dataclasses.dataclass(frozen=True, eq=False)
class StateClass:
    """What is known of a NamedTuple class. There is one for each, so they compare by identity.

    Attributes:
        name: The name of the class.
        fields: The names of its fields.
        roles: The role of each field that has one.
        is_known: Whether the roles come from a row of the table, and are not guessed by name.
        is_library_state: Whether it is one of our states or of Optax's, with or without a row.
    """

    name: str
    fields: tuple[str, ...]
    roles: Mapping[str, Role]
    is_known: bool = False
    is_library_state: bool = False

    @property
    def family(self) -> str | None:
        """The name that it shares with other forms of the same state, such as "Adam", if any."""
        return _FAMILIES.get(self.name)

    def with_role(self, *roles: Role) -> list[str]:
        """Returns the fields that have one of these roles."""
        return [field for field in self.fields if self.roles.get(field) in roles]

    def is_per_parameter(self, field: str, name: Path, leaf: Leaf) -> bool:
        """Returns whether a leaf belongs to one parameter, and not to the state as a whole.

        Args:
            field: The field that holds the leaf, or "" if the leaf lies outside every state.
            name: The leaf's path within the field. It is empty if the field is the leaf itself.
            leaf: The leaf.
        """
        role = self.roles.get(field)
        is_in_a_tree = bool(name)
        if role in COUNTERS:
            return is_in_a_tree  # An unknown optimizer may keep a `count` for each parameter.
        if role in (None, Role.INNER):
            # The role does not tell, so only a field that is a lone scalar counts as shared.
            return is_in_a_tree or np.ndim(leaf) > 0 or not field
        return role in PER_PARAMETER

    def is_placeholder(self, leaf: Leaf) -> bool:
        """Returns whether a leaf is the one element that Adafactor keeps for an unused moment."""
        return np.shape(leaf) == (1,) and Role.FACTOR in self.roles.values()


@functools.cache
def state_class_of(cls: type) -> StateClass:
    """Returns what is known of a NamedTuple class. A subclass of a known class counts as that."""
    base = _base_in_table(cls)
    if base is not None and base is not cls:
        return state_class_of(base)

    is_known = base is not None
    row = ROLES_BY_CLASS[cls.__name__] if is_known else _USUAL_ROLES
    fields: tuple[str, ...] = cls._fields  # type: ignore[attr-defined]
    roles = {field: row[field] for field in fields if field in row}

    # The name matters because Optax also has NamedTuples of weights, such as LookaheadParams.
    package = cls.__module__.partition(".")[0]
    is_optax_state = package == "optax" and "State" in cls.__name__
    return StateClass(
        cls.__name__, fields, roles, is_known=is_known, is_library_state=is_known or is_optax_state
    )


def _base_in_table(cls: type) -> type | None:
    """Returns the class itself or its nearest base that has a row, or None if none has."""
    for base in cls.__mro__:
        # The prefix admits optax and optax_ema, but not a user's class of the same name.
        if base.__name__ in ROLES_BY_CLASS and base.__module__.startswith("optax"):
            return base
    return None

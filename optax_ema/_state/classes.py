"""What is known of each class of state, ours and Optax's: the role of each of its fields.

A class that is not in the table is read by the names that Optax usually gives its fields. A field
with no role belongs to the parameters if it holds more than a lone scalar.
"""

import dataclasses
import enum
import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np

from optax_ema._common.types import Leaf, OptState, Path


class LowMemoryState(NamedTuple):
    """The state of `low_memory`.

    Attributes:
        storage_count: The calls so far, from which the random bits come.
        inner_state: The state of the wrapped transformation, with its moments narrowed. A moment
            in 8 bits is a `NamedTuple` of two arrays, `codes` and `top`, which are not its
            numbers. To get those, `migrate` into a state of the plain transformation.
    """

    storage_count: jax.Array
    inner_state: OptState


LowMemoryState.__module__ = "optax_ema._low_memory"  # Which is where users' pickles look for it.


class Role(enum.Enum):
    # Trees with a leaf for each parameter.
    MOMENT = enum.auto()  # A running statistic of the gradients or the updates.
    SECOND_MOMENT = enum.auto()  # A moment that is never negative, and that a step is divided by.
    FACTOR = enum.auto()  # The same, reduced over an axis of the parameter.
    HISTORY = enum.auto()  # The last few values, along a leading axis of its own.
    SCRATCH = enum.auto()  # What is kept only until the optimizer's next step.
    WEIGHTS = enum.auto()  # A copy of the weights.
    AVERAGE = enum.auto()  # A copy of the weights that is averaged at a pace set by a counter.
    RESIDUAL = enum.auto()  # What rounding has left out of the average.
    # Numbers that belong to the state as a whole.
    COUNTER = enum.auto()  # The steps so far.
    SCHEDULE_COUNT = enum.auto()  # A counter that is there for a schedule to read.
    STEP = enum.auto()  # A wrapper's count of the run's steps, which does not set the rate.
    SCHEDULES = enum.auto()  # The states of injected schedules, by option. Each `count` is a clock.
    OPTION = enum.auto()  # An argument of the transformation, unless it has a schedule.
    PROFILE = enum.auto()  # Options that make it another average, if they change.
    DEBIAS_WEIGHT = enum.auto()  # The total weight of the updates in a debiased average.
    SHARED = enum.auto()  # Any other.
    # The rest.
    PER_LEAF_SCALAR = (
        enum.auto()
    )  # A shared number, kept once for each parameter. See `SHARED_FORM`.
    INNER = enum.auto()  # The state of the one transformation that this one wraps.


MOMENTS = frozenset({Role.MOMENT, Role.SECOND_MOMENT, Role.FACTOR, Role.HISTORY})
PER_PARAMETER = MOMENTS | {Role.SCRATCH, Role.WEIGHTS, Role.AVERAGE, Role.RESIDUAL}
COUNTERS = frozenset({Role.COUNTER, Role.SCHEDULE_COUNT})


def _row(**fields: str) -> dict[str, Role]:
    return {name: Role[role.upper()] for role, names in fields.items() for name in names.split()}


_ADAM = _row(counter="count", moment="mu", second_moment="nu")
_INJECTED = _row(step="count", option="hyperparams", inner="inner_state")
_LINE_SEARCH = _row(shared="learning_rate value info", scratch="grad")
# MoMo's `lb` may be an option or an estimate, and its state does not say which.
_MOMO = _row(counter="count", moment="exp_avg", shared="barf gamma lb")
_D_ADAPT = _row(
    counter="count",
    moment="exp_avg grad_sum",
    second_moment="exp_avg_sq",
    shared="estim_lr numerator_weighted",
)

# By name, since Optax does not export them all, and not every version has them all.
_TABLE = {
    # Ours.
    "NAdamState": _ADAM | _row(shared="mu_product"),
    "NAdamLeafState": _ADAM | _row(per_leaf_scalar="leaf_count leaf_mu_product"),
    "DecoupledWeightDecayState": _row(schedule_count="decay_count"),
    "StochasticRoundingState": _row(shared="rounding_count"),
    "LowMemoryState": _row(shared="storage_count", inner="inner_state"),
    "ParamsEmaState": _row(
        counter="ema_count",
        shared="ema_decay",
        average="ema_params",
        debias_weight="ema_weight",
        residual="ema_residual",
        profile="ema_profile",
    ),
    # Optax's optimizers.
    "ScaleByAdamState": _ADAM,
    "ScaleByBeliefState": _ADAM,
    "ScaleByNovogradState": _ADAM,
    "ScaleByRStdDevWithCountState": _ADAM,
    "ScaleByAmsgradState": _ADAM | _row(second_moment="nu_max"),
    "ScaleByRStdDevState": _row(moment="mu", second_moment="nu"),
    "ScaleByRmsState": _row(second_moment="nu"),
    "ScaleByRmsWithCountState": _row(counter="count", second_moment="nu"),
    "ScaleByRssState": _row(second_moment="sum_of_squares"),
    "ScaleByLionState": _row(counter="count", moment="mu"),
    "ScaleByAdaDeltaState": _row(moment="e_x", second_moment="e_g"),
    "ScaleByAdanState": _row(counter="t", moment="m v g", second_moment="n"),
    "ScaleByRpropState": _row(moment="step_sizes prev_updates"),
    "ScaleBySM3State": _row(factor="mu", moment="nu"),
    "TraceState": _row(moment="trace"),
    "EmaState": _row(counter="count", moment="ema"),
    "FactoredState": _row(counter="count", factor="v_row v_col", second_moment="v"),
    "ScaleByLBFGSState": _row(
        counter="count",
        weights="params",
        moment="updates",
        history="diff_params_memory diff_updates_memory",
        shared="weights_memory",
    ),
    "ScaleByBacktrackingLinesearchState": _LINE_SEARCH,
    "ScaleByZoomLinesearchState": _LINE_SEARCH,
    # Those of optax.contrib.
    "MuonState": _row(counter="count", moment="mu", option="ns_coeffs"),
    "ScaleByAdemamixState": _row(counter="count count_m2", moment="m1 m2", second_moment="nu"),
    "ScaleBySimplifiedAdEMAMixState": _row(counter="t", moment="m", second_moment="n"),
    "DAdaptAdamWState": _D_ADAPT,
    "ProdigyState": _D_ADAPT | _row(weights="params0"),
    "MomoState": _MOMO,
    "MomoAdamState": _MOMO | _row(second_moment="exp_avg_sq"),
    "MadgradState": _row(counter="count", moment="s", second_moment="grad_sum_sq", weights="x0"),
    "DoGState": _row(weights="init_params", shared="is_init_step max_dist sum_sq_norm_grads"),
    "DoWGState": _row(weights="init_params", shared="weighted_sq_norm_grads estim_sq_dist"),
    "ScheduleFreeState": _row(
        counter="step_count",
        average="z",  # The weights hold its average.
        option="b1",
        shared="weight_sum max_lr",
        inner="base_optimizer_state",
    ),
    "MechanicState": _row(
        counter="count", weights="x0", shared="r m v s", inner="base_optimizer_state"
    ),
    "SophiaState": _ADAM | _row(inner="hessian_fn_state"),
    "HutchinsonState": _row(shared="key"),
    "DifferentiallyPrivateAggregateState": _row(shared="rng_key"),
    "SAMState": _row(shared="steps_since_sync", weights="cache"),
    "ReduceLROnPlateauState": _row(
        shared="scale best_value plateau_count cooldown_count count avg_value"
    ),
    # Schedules and wrappers.
    "ScaleByScheduleState": _row(schedule_count="count"),
    "WeightDecaySchedule": _row(schedule_count="count"),
    "AddNoiseState": _row(counter="count", shared="rng_key"),
    "InjectHyperparamsState": _INJECTED,
    "InjectStatefulHyperparamsState": _INJECTED | _row(schedules="hyperparams_states"),
    "ApplyEvery": _row(shared="count", scratch="grad_acc"),
    "MultiStepsState": _row(
        step="gradient_step",
        shared="mini_step skip_state",
        scratch="acc_grads",
        inner="inner_opt_state",
    ),
    "ApplyIfFiniteState": _row(
        shared="notfinite_count last_finite total_notfinite", inner="inner_state"
    ),
    "LookaheadState": _row(shared="steps_since_sync", inner="fast_state"),
    "PerElementMeanAndVarianceEMAState": _row(
        counter="count", option="ema_decay", moment="mean_grads_ema variance_grads_ema"
    ),
}
_USUAL = _row(
    counter="count step",
    moment="mu trace",
    second_moment="nu",
    option="hyperparams",
    schedules="hyperparams_states",
    shared="skip_state",
    inner="inner_state inner_states inner_opt_state base_optimizer_state",
)
# Classes that are forms of one state. Without schedules, nnx.state makes the last two alike.
_FAMILIES = {
    "ScaleByAdamState": "Adam",
    "NAdamState": "Adam",
    "NAdamLeafState": "Adam",
    "InjectHyperparamsState": "inject_hyperparams",
    "InjectStatefulHyperparamsState": "inject_hyperparams",
}
# The optimizers that read a schedule at their own count, by how their classes' names start.
READ_SCHEDULES = ("NAdam", "DAdaptAdamW", "Prodigy", "Momo", "Madgrad")
SHARED_FORM = {"leaf_count": "count", "leaf_mu_product": "mu_product"}


@dataclasses.dataclass(frozen=True, eq=False)
class StateClass:
    name: str
    fields: tuple[str, ...]
    roles: Mapping[str, Role]
    is_known: bool = False  # Whether the table has its roles.
    is_state: bool = False  # Whether it is one of our states or of Optax's.

    @property
    def family(self) -> str | None:
        return _FAMILIES.get(self.name)

    def with_role(self, *roles: Role) -> list[str]:
        return [field for field in self.fields if self.roles.get(field) in roles]

    def is_per_parameter(self, field: str, name: Path, leaf: Leaf) -> bool:
        role = self.roles.get(field)
        if role in COUNTERS:  # A stranger's `count` may be a tree.
            return bool(name)
        if role in (None, Role.INNER):
            return bool(name or np.ndim(leaf)) or not field
        return role in PER_PARAMETER

    def is_placeholder(self, leaf: Leaf) -> bool:
        """Adafactor holds one element in place of whichever of its moments a leaf does not use."""
        return np.shape(leaf) == (1,) and Role.FACTOR in self.roles.values()


@functools.cache
def state_class_of(kind: type) -> StateClass:
    """What is known of a NamedTuple's class."""
    listed = (x for x in kind.__mro__ if x.__name__ in _TABLE and x.__module__.startswith("optax"))
    if (base := next(listed, None)) and base is not kind:
        return state_class_of(base)
    fields: tuple[str, ...] = kind._fields  # type: ignore[attr-defined]
    roles = _TABLE[kind.__name__] if base else _USUAL
    own_roles = {field: roles[field] for field in fields if field in roles}
    # Optax also has NamedTuples of weights, such as LookaheadParams.
    is_optax_state = kind.__module__.partition(".")[0] == "optax" and "State" in kind.__name__
    return StateClass(kind.__name__, fields, own_roles, bool(base), bool(base) or is_optax_state)

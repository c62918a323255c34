"""Checks that a state fits the options of the EMA that is given it, and that a wrapper got an EMA.

A run may be resumed with other options than it was saved with. If the state then lacks something
that the EMA needs, that is an error. If it only has something to spare, that is a warning.
"""

import jax
import jax.numpy as jnp
import optax

from optax_ema._common.dtypes import cast, is_float
from optax_ema._common.masks import known_mask_values
from optax_ema._common.messages import OPTAX_EMA_ADVICE, warn, with_migrate_advice
from optax_ema._common.trees import Leaves, describe_contents, is_array, is_masked, is_numeric
from optax_ema._common.types import Mask, Params, Path, Scalar, Unchecked
from optax_ema._ema import ParamsEmaState


def check_is_plain_ema(tx: Unchecked) -> None:
    """Raises an error unless `tx` has the state of an `ema`, as a wrapper of it needs."""
    remedy = "Pass ema(...) or a preset, and put the result last in the chain."
    if not isinstance(tx, optax.GradientTransformation):
        raise TypeError(f"tx is {tx!r}, which is not a transformation. {remedy}")
    state = jax.eval_shape(tx.init, ())
    if isinstance(state, optax.EmaState):
        raise TypeError(f"tx is no EMA of the weights. {OPTAX_EMA_ADVICE}")
    if not isinstance(state, ParamsEmaState):
        contents = describe_contents(state)
        raise TypeError(f"tx is not a bare EMA: its state holds {contents}. {remedy}")
    if state.ema_profile is not None:
        raise ValueError(
            "tx is a power-function EMA, which is there to record a run and not to change its "
            f"weights. {remedy}"
        )


def check_state_fits_options(
    state: ParamsEmaState, *, debias: bool, compensated: bool, is_power_ema: bool
) -> None:
    """Checks that the state has each optional field if, and only if, an option needs it."""
    _check_optional_field(state, "ema_weight", "debias=True", is_needed=debias)
    _check_optional_field(state, "ema_residual", "compensated=True", is_needed=compensated)
    _check_optional_field(state, "ema_profile", "power_ema", is_needed=is_power_ema)


def _check_optional_field(
    state: ParamsEmaState, field: str, option: str, *, is_needed: bool
) -> None:
    has_field = getattr(state, field) is not None
    # An EMA of the parameters `None` has a residual of None, even if it is compensated.
    if is_needed and not has_field and state.ema_params is not None:
        raise ValueError(with_migrate_advice(f"The state has no {field}, which {option} needs."))
    if has_field and not is_needed:
        warn(with_migrate_advice(f"The state was made with {option}, which this EMA lacks."))


def check_state_fits_mask(
    averages: Leaves, params: Params, updates: Leaves | None, mask: Mask
) -> list[Path]:
    """Checks that the state has the leaves that the mask selects, and returns the paths of others.

    Args:
        averages: The leaves of the state.
        params: The live parameters.
        updates: The leaves of the updates, or None under `update_ema`.
        mask: The EMA's mask. One that is a function cannot always be called inside a step. A leaf
            for which its answer is unknown passes the check.
    """
    weights = Leaves(params)
    not_in_state = _weights_not_in_state(averages, weights, updates)
    mask_values = known_mask_values(mask, params, asked=not_in_state)

    missing = [path for path in not_in_state if mask_values.get(path) is True]
    if missing:
        raise ValueError(
            with_migrate_advice(
                f"The parameter at {weights.quoted_name(missing[0])} has no place in the state to "
                "be averaged in, though mask does not leave it out."
            )
        )
    masked_out = [path for path in averages if mask_values.get(path) is False]
    if masked_out:
        warn(
            with_migrate_advice(
                f"The parameter at {weights.quoted_name(masked_out[0])} is in the state, though "
                "mask leaves it out, so a copy of it takes memory there."
            )
        )
    return masked_out


def _weights_not_in_state(averages: Leaves, weights: Leaves, updates: Leaves | None) -> list[Path]:
    """Returns the paths of the float weights that may be changing, and that the state lacks."""
    paths = []
    for path, weight in weights.items():
        if path in averages:
            continue
        if updates is not None:
            may_change = path in updates
        else:
            # An Equinox model has Python floats that are settings. Such a float is a weight only
            # if `init` saw it too, and left a `MaskedNode` in its place.
            may_change = is_array(weight) or is_masked(averages.absent.get(path))
        if may_change and is_numeric(weight) and is_float(weight):
            paths.append(path)
    return paths


def next_profile(
    state: ParamsEmaState, asked: dict[str, Scalar] | None
) -> dict[str, jax.Array] | None:
    """Returns the `ema_profile` to store after a call whose options ask for the profile `asked`.

    If those differ from the stored ones in mid-run, the EMA is a mixture of two profiles. That
    cannot be an error here, since the stored values are unknown while tracing. So `sigma_rel` is
    negated for good, and `optax_ema.posthoc` raises an error when it sees that.
    """
    stored = state.ema_profile
    if stored is None:
        return None
    if asked is None:  # A plain `ema` has been given the state of a `power_ema`.
        return stored | {"sigma_rel": -abs(stored["sigma_rel"])}

    sigma_rel = cast(asked["sigma_rel"], stored["sigma_rel"].dtype)
    update_every = cast(asked["update_every"], stored["update_every"].dtype)
    # They are compared in float32, which is what a checkpoint from outside 64-bit mode holds.
    has_same_length = jnp.float32(stored["sigma_rel"]) == jnp.float32(sigma_rel)
    has_same_stride = stored["update_every"] == update_every
    is_one_profile = (has_same_length & has_same_stride) | (state.ema_count == 0)
    return {
        "sigma_rel": jnp.where(is_one_profile, sigma_rel, -sigma_rel),
        "update_every": update_every,
    }

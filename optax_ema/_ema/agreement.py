"""Whether a state is one that this average could have made, or that a wrapper can take."""

import jax
import jax.numpy as jnp
import optax

from optax_ema._base import disagreement
from optax_ema._base.dtypes import cast, is_float
from optax_ema._base.masks import known_flags
from optax_ema._base.trees import Leaves, contents, is_array, is_masked, is_numeric
from optax_ema._base.types import Mask, Path, Scalar, Unchecked
from optax_ema._ema import ParamsEmaState


def check_is_classic_average(tx: Unchecked) -> None:
    """For the wrappers through which an average steers the parameters."""
    remedy = "Pass ema(...) or a preset, and put the result last in the chain."
    if not isinstance(tx, optax.GradientTransformation):
        raise TypeError(f"tx is {tx!r}, which is not a transformation. {remedy}")
    state = jax.eval_shape(tx.init, ())
    if not isinstance(state, ParamsEmaState):
        raise TypeError(f"tx is not a bare average: its state holds {contents(state)}. {remedy}")
    if state.ema_profile is not None:
        raise ValueError(
            "tx is a power average, which is there to record a run without steering it. " + remedy
        )


def check_options(state: ParamsEmaState, debias: bool, compensated: bool, power: bool) -> None:
    disagreement.check_class(state, ParamsEmaState._fields, "an average")
    for option, asked, field in (
        ("debias=True", debias, "ema_weight"),
        ("compensated=True", compensated, "ema_residual"),
        ("power_ema", power, "ema_profile"),
    ):
        has = getattr(state, field) is not None
        # An average of no leaves has no residual to show.
        if asked and not has and state.ema_params is not None:
            raise disagreement.error(f"The state has no {field}, which {option} needs.")
        if has and not asked:
            disagreement.warn(f"The state was made with {option}, which this average lacks.")


def check_leaves(averages: Leaves, live: Leaves, steps: Leaves | None, mask: Mask) -> None:
    """Compares the averaged leaves with the mask. `steps` is None under `update_ema`."""

    def needs_state(path: Path) -> bool:
        if steps is not None:
            return path in steps and is_numeric(live[path]) and is_float(live[path])
        # An Equinox model has Python floats that are settings, and that its state never saw.
        is_weight = is_array(live[path]) or is_masked(averages.absent.get(path))
        return is_weight and is_numeric(live[path]) and is_float(live[path])

    for path, wanted in known_flags(mask, live).items():
        if wanted and path not in averages and needs_state(path):
            fault = "is not in the state, so it is not averaged, though mask does not leave it out"
        elif path in averages and not wanted:
            fault = "is in the state, so it is still averaged, though mask leaves it out"
        else:
            continue
        disagreement.warn(f"The parameter at {live.show(path)} {fault}.")
        return


def next_profile(
    state: ParamsEmaState, asked: dict[str, Scalar] | None
) -> dict[str, jax.Array] | None:
    """The profile to store. Its `sigma_rel` is negative once the average mixes two profiles.

    Their values are unknown while tracing, so that is no error here. `posthoc` makes it one.
    """
    stored = state.ema_profile
    if stored is None:
        return None
    if asked is None:
        return stored | {"sigma_rel": -abs(stored["sigma_rel"])}
    width, every = (cast(asked[key], stored[key].dtype) for key in ("sigma_rel", "update_every"))
    # In float32, which is what a checkpoint from outside 64-bit mode holds.
    same = (jnp.float32(stored["sigma_rel"]) == jnp.float32(width)) & (
        stored["update_every"] == every
    )
    return {
        "sigma_rel": jnp.where(same | (state.ema_count == 0), width, -width),
        "update_every": every,
    }

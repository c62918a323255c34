"""Whether a state is one that this average could have made, or that a wrapper can take."""

import jax
import jax.numpy as jnp
import optax

from optax_ema._common.dtypes import cast, is_float
from optax_ema._common.masks import known_mask_values
from optax_ema._common.messages import OPTAX_EMA_ADVICE, warn, with_migrate_advice
from optax_ema._common.trees import Leaves, describe_contents, is_array, is_masked, is_numeric
from optax_ema._common.types import Mask, Params, Path, Scalar, Unchecked
from optax_ema._ema import ParamsEmaState


def check_is_classic_average(tx: Unchecked) -> None:
    """For the wrappers through which an average steers the parameters."""
    remedy = "Pass ema(...) or a preset, and put the result last in the chain."
    if not isinstance(tx, optax.GradientTransformation):
        raise TypeError(f"tx is {tx!r}, which is not a transformation. {remedy}")
    state = jax.eval_shape(tx.init, ())
    if isinstance(state, optax.EmaState):
        raise TypeError(f"tx is no EMA of the weights. {OPTAX_EMA_ADVICE}")
    if not isinstance(state, ParamsEmaState):
        raise TypeError(
            f"tx is not a bare average: its state holds {describe_contents(state)}. {remedy}"
        )
    if state.ema_profile is not None:
        raise ValueError(
            "tx is a power average, which is there to record a run without steering it. " + remedy
        )


def check_options(state: ParamsEmaState, debias: bool, compensated: bool, power: bool) -> None:
    for option, asked, field in (
        ("debias=True", debias, "ema_weight"),
        ("compensated=True", compensated, "ema_residual"),
        ("power_ema", power, "ema_profile"),
    ):
        has = getattr(state, field) is not None
        # An average of no leaves has no residual to show.
        if asked and not has and state.ema_params is not None:
            raise ValueError(
                with_migrate_advice(f"The state has no {field}, which {option} needs.")
            )
        if has and not asked:
            warn(
                with_migrate_advice(f"The state was made with {option}, which this average lacks.")
            )


def check_leaves(averages: Leaves, params: Params, steps: Leaves | None, mask: Mask) -> list[Path]:
    """The state's leaves that the mask leaves out. `steps` is None under `update_ema`."""
    live = Leaves(params)

    def needs_state(path: Path) -> bool:
        if steps is not None:
            return path in steps and is_numeric(live[path]) and is_float(live[path])
        # An Equinox model has Python floats that are settings, and that its state never saw.
        is_weight = is_array(live[path]) or is_masked(averages.absent.get(path))
        return is_weight and is_numeric(live[path]) and is_float(live[path])

    holes = [path for path in live if path not in averages and needs_state(path)]
    flags = known_mask_values(mask, params, asked=holes)
    if lacking := [path for path in holes if flags.get(path)]:
        fault = "has no place in the state to be averaged in, though mask does not leave it out"
        raise ValueError(
            with_migrate_advice(f"The parameter at {live.quoted_name(lacking[0])} {fault}.")
        )
    if unwanted := [path for path in averages if not flags.get(path, True)]:
        fault = "is in the state, though mask leaves it out, so a copy of it takes memory there"
        warn(with_migrate_advice(f"The parameter at {live.quoted_name(unwanted[0])} {fault}."))
    return unwanted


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

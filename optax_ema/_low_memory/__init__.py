"""Any optimizer in less memory. Users' pickles name this module for its two classes."""

from collections.abc import Mapping

import optax

from optax_ema._common.masks import check_mask
from optax_ema._common.storage import Coded, MomentFormat, with_state_on_device
from optax_ema._common.types import DType, Mask, Params, Updates
from optax_ema._low_memory import fresh, step
from optax_ema._low_memory.moments import Narrowing, checked_fields
from optax_ema._state.classes import LowMemoryState

__all__ = ["Coded", "LowMemoryState", "low_memory"]


def low_memory(
    tx: optax.GradientTransformation,
    state_dtype: DType = "bfloat16",
    *,
    mask: Mask = None,
    fields: Mapping[str, str] | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Runs any optimizer in float32, and holds its moments in 16 or 8 bits between the steps.

    `tx` sees parameters, gradients and moments in float32 at least, and gets the extra arguments.
    Its moments and its updates are then rounded without bias, so none stalls or is lost. That
    needs no key, and repeats after a resume and on any sharding. An average goes after it in the
    chain, and not inside. Half-precision weights need that, or `stochastic_rounding`, to train.

    It narrows the moments of Adam, NAdam, AdaBelief, Lion, RMSProp, momentum and Muon, and of the
    optimizers built on those, at any depth of `tx`. All else stays as `tx` makes it. It refuses
    AdaBelief in 8 bits, Schedule-Free on half-precision weights, and a `mu_dtype` inside `tx`.

    Args:
        tx: Any Optax transformation.
        state_dtype: `"bfloat16"`, `"int8"` or `"float32"`. In 8 bits, vectors and small matrices
            are bfloat16, and no derivative passes through the state. `"float32"` saves nothing,
            but keeps the moments of bfloat16 weights from stalling.
        mask: A tree of bools, a prefix of one, or a function of the parameters. Where it is False,
            the moments stay float32.
        fields: Further fields of `tx`'s states to narrow, each with its sign, as
            `{"m": "signed", "v": "nonnegative"}`. In 8 bits, a negative number in a
            `"nonnegative"` field becomes NaN.

    Examples:
        >>> params = {"kernel": jnp.ones((512, 512), jnp.bfloat16)}
        >>> tx = optax.chain(oe.low_memory(optax.adamw(1e-3), "int8"), oe.stochastic_rounding())
        >>> held = sum(leaf.nbytes for leaf in jax.tree.leaves((params, tx.init(params))))
        >>> print(f"{held / 512**2:.2f} bytes a parameter")
        4.01 bytes a parameter
    """
    if isinstance(tx, optax.MultiSteps):  # Its `update` takes extra arguments, but does not say so.
        tx = optax.GradientTransformationExtraArgs(tx.init, tx.update)
    if not all(callable(getattr(tx, name, None)) for name in ("init", "update")):
        raise TypeError(
            f"tx is {tx!r}, which is not a transformation. Pass one, as in "
            'low_memory(optax.adamw(1e-3), "int8").'
        )
    check_mask(mask)
    narrowing = Narrowing(MomentFormat(state_dtype), mask, checked_fields(fields))
    inner = optax.with_extra_args_support(tx)

    def init(params: Params) -> LowMemoryState:
        return fresh.init(inner, narrowing, params)

    def update(
        updates: Updates, state: LowMemoryState, params: Params = None, **extra_args: object
    ) -> tuple[Updates, LowMemoryState]:
        return step.update(inner, narrowing, updates, state, params, extra_args)

    return optax.GradientTransformationExtraArgs(init, with_state_on_device(update))

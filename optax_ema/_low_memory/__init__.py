"""`low_memory`, which wraps any Optax optimizer and stores its moments in 16 or 8 bits.

Each step upcasts the moments to float32, runs the inner optimizer, and rounds the new moments and
the updates stochastically. The inner optimizer never sees a low-precision array.

Terms:
    moment         A leaf of the inner state that `state_dtype` applies to, such as Adam's `mu` or
                   `nu` for one parameter. It is either signed or nonnegative.
    quantized      Stored in 8 bits, as a `Coded`: a NamedTuple of `codes`, one for each element,
                   and `top`, a scale for each row. Its `shape` is that of the moment.
    low-precision  Stored in bfloat16, or quantized.

Modules, in reading order:
    moments        The options, and which leaves of the inner state are moments.
    step           `update`.
    initial_state  `init`, which chooses the format of each moment. A step keeps that format.
    checks         The errors and warnings of both.

From elsewhere in the package:
    storage        Implements the formats. `read` upcasts a stored leaf. `write` and `write_moments`
                   round stochastically, with a `Noise` made from the step count and a leaf's path.
    Leaves         A dict from each leaf's `Path`, a tuple of strings, to the leaf. Its
                   `rebuild(values)` returns the tree with those leaves replaced. `StoredLeaves` is
                   the same, but counts a `Coded` as one leaf.
    Inventory      Lists the NamedTuple `states` in an optimizer's state, and their `leaves`. Its
                   `tree` is the `StoredLeaves` of the whole. A state's `kind` describes its class.
    StateLeaf      One of those leaves. For Adam's `mu` of the parameter "fc/kernel", `field` is
                   "mu", `role` is `Role.MOMENT`, `path` is the parameter's ("fc", "kernel"), and
                   `tree_path` is ("inner_state", "0", "mu", "fc", "kernel").

Users' pickles look for `Coded` and `LowMemoryState` in this module.
"""

from __future__ import annotations

from collections.abc import Mapping

import optax

from optax_ema._common.checks import transformation
from optax_ema._common.masks import check_mask
from optax_ema._common.storage import Coded, MomentFormat, with_state_on_device
from optax_ema._common.types import DType, Mask, Params, Updates
from optax_ema._low_memory import initial_state, step
from optax_ema._low_memory.moments import LowMemoryOptions, parse_fields
from optax_ema._state.classes import LowMemoryState

__all__ = ["Coded", "LowMemoryState", "low_memory"]


def low_memory(
    tx: optax.GradientTransformation,
    state_dtype: DType = "bfloat16",
    *,
    mask: Mask = None,
    fields: Mapping[str, str] | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Runs any optimizer in float32, and stores its moments in 16 or 8 bits between steps.

    `tx` sees parameters, gradients and moments in float32 or wider, and gets the extra arguments.
    Its moments and its updates are then rounded stochastically, so that no moment stalls and no
    update is lost. The rounding needs no PRNG key, and is the same after a resume and on any
    sharding. Put a weight average, such as `ema`, after `low_memory` in the chain, and not inside
    `tx`. To train half-precision weights, the chain must end in that or in `stochastic_rounding`.

    It stores the moments of Adam, NAdam, AdaBelief, Lion, RMSProp, momentum and Muon in low
    precision, and those of the optimizers built on them, at any depth of `tx`. The rest of the
    state stays as `tx` makes it. It raises an error for AdaBelief in 8 bits, for Schedule-Free on
    half-precision weights, and for a half-precision `mu_dtype` inside `tx`.

    Args:
        tx: Any Optax transformation.
        state_dtype: `"bfloat16"`, `"int8"` or `"float32"`. With `"int8"`, vectors and small
            matrices are stored in bfloat16, and no derivative passes through a quantized moment.
            `"float32"` saves no memory, but keeps the moments of bfloat16 weights from stalling.
        mask: A pytree of bools, a prefix of one, or a function of the parameters. Where it is
            False, the moments stay float32.
        fields: Further fields of `tx`'s states to store in low precision, each with its sign, as in
            `{"m": "signed", "v": "nonnegative"}`. In 8 bits, a negative number in a
            `"nonnegative"` field becomes NaN.

    Returns:
        A transformation whose state is a `LowMemoryState`.

    Examples:
        >>> params = {"kernel": jnp.ones((512, 512), jnp.bfloat16)}
        >>> tx = optax.chain(oe.low_memory(optax.adamw(1e-3), "int8"), oe.stochastic_rounding())
        >>> total = sum(leaf.nbytes for leaf in jax.tree.leaves((params, tx.init(params))))
        >>> print(f"{total / 512**2:.2f} bytes per parameter")
        4.01 bytes per parameter
    """
    inner = transformation("tx", tx)
    check_mask(mask)
    options = LowMemoryOptions(MomentFormat(state_dtype), mask, parse_fields(fields))

    def init(params: Params) -> LowMemoryState:
        return initial_state.init(inner, options, params)

    def update(
        updates: Updates, state: LowMemoryState, params: Params = None, **extra_args: object
    ) -> tuple[Updates, LowMemoryState]:
        return step.update(inner, options, updates, state, params, extra_args)

    return optax.GradientTransformationExtraArgs(init, with_state_on_device(update))

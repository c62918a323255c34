"""Exponential moving averages (EMAs) of the weights, as Optax transformations.

An EMA stands last in a chain. It sees the final updates, works out the weights `x` that they will
give, and moves its own copy `a` toward them: `a += (1 - decay) * (x - a)`. The factor `1 - decay`
is the *step size*, as in `optax.incremental_update`. With a *stride*, only some calls are *due* to
move the EMA.

The step, in reading order:

    formulas.py       the equations, on arrays
    exponential.py    `ema`, which decides whether a call is due, and with which decay
    step.py           the `init` and `update` of every EMA
    targets.py        what the EMA moves toward, which is normally `params + updates`
    leaf.py           the move of one leaf
    start.py          how a fresh EMA starts from the weights of its first update
    state_checks.py   whether a state fits the options of the EMA that is given it

Built on that step:

    power.py          `power_ema`, whose length grows with the run
    switch.py         `switch_ema`, which regularly sets the weights to the EMA
    primal.py         `primal_averaging`, which keeps the weights between the iterate and the EMA
    window.py         `ema_window`, which says how much each step counts in an EMA

For float32 arrays, the helpers from other folders do very little:

    Leaves(tree)            a dict from each leaf's path to the leaf; `rebuild` makes a tree again
    ByPath                  any dict with such paths as keys
    Decay                   a decay's `value` and its `complement`, both at full precision
    storage.update_leaves   calls a function on each leaf, or on none if the call is not due
    storage.read, write     nothing; in low precision they upcast, and round stochastically
    storage.run_if          a `lax.cond` that runs a function on the leaves, or returns them as is
    noise, seed, Stream     the random bits for that rounding
    rounded_updates         stochastically rounded updates, for half-precision weights alone
    sharded_like            nothing, except on a mesh with explicit axes

Read `NEGATIVE_ZERO` as 0, and `with_negative_zero(x)` as `x`. Their sign serves only XLA, which
would merge an array of +0.0 with the zeros that a scanned model's gradients start from, and then
keep those in memory.

An EMA that is *offloaded* lies in the host's memory, and is fetched one leaf at a time.

The state is defined here because users' pickles name this module.
"""

from typing import NamedTuple

import jax

from optax_ema._common.types import PyTree


class ParamsEmaState(NamedTuple):
    """The state of every EMA. Read it with `ema_params`.

    Attributes:
        ema_count: The number of calls so far, including those that a stride skipped.
        ema_decay: The last decay applied, which is 0 for a copy. `init` sets it to -1, which marks
            a state that is still to start from the weights of its first update. To log the decay,
            use `ema_metrics`.
        ema_params: The EMA, ready to use, with `optax.MaskedNode()` for masked-out leaves.
        ema_weight: With `debias`, the total weight of the updates so far. Otherwise None.
        ema_residual: With `compensated`, what rounding has left out of the EMA. Otherwise None.
        ema_profile: For `power_ema`, a dict of `sigma_rel` and `update_every`. Otherwise None.
            `sigma_rel` is negated if either has changed in mid-run.
    """

    ema_count: jax.Array
    ema_decay: jax.Array
    ema_params: PyTree
    ema_weight: jax.Array | None
    ema_residual: PyTree | None
    ema_profile: dict[str, jax.Array] | None

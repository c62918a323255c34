"""Prints the order of a set in this process, and then a digest of each lowered program."""

import functools
import hashlib

import jax
import numpy as np
import optax

import optax_ema as oe

params = {name: np.ones((2, size), np.float32) for size, name in enumerate("abcdefgh", 1)}
params["a"] = params["a"].astype("bfloat16")
mask = {name: name != "c" for name in params}
averages = optax.named_chain(
    ("plain", oe.switch_ema(oe.ema(compensated=True), every=2)),
    ("primal", oe.primal_averaging(oe.ema(mask=mask))),
    ("masked", oe.power_ema(update_every=2, mask=mask, state_dtype="bfloat16")),
)
tx = optax.chain(
    oe.nadamw(mask=mask, per_leaf_count=True),
    oe.add_decoupled_weight_decay(0.1, 0.1, mask=mask),
    oe.stochastic_rounding(),
    averages,
)

if __name__ == "__main__":
    print(set(params))
    state = jax.eval_shape(tx.init, params)
    for function, *arguments in (
        (tx.init, params),
        (tx.update, params, state, params),
        (functools.partial(oe.update_ema, averages), state[-1], params),
        (functools.partial(oe.ema_params, name="masked"), state, params),
        (functools.partial(oe.reset_ema, name="plain"), state, params),
        (functools.partial(oe.set_ema_params, name="plain"), state, params),
        (lambda new, old: oe.migrate(new, old).opt_state, state, state),
    ):
        print(hashlib.sha256(jax.jit(function).lower(*arguments).as_text().encode()).hexdigest())

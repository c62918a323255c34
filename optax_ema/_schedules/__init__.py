"""Schedules: functions from a step count to a learning rate, a weight decay or an EMA's decay.

In reading order:

    ramp.py             the line and the half cosine that several schedules are made of
    learning_rate.py    the public schedules for the learning rate and the weight decay
    decay_pair.py       `Decay`, which holds an EMA's decay `d` together with `1 - d`
    ema_decay.py        the public schedules for an EMA's decay

An argument may be a traced array, as under `optax.inject_hyperparams` or `jax.vmap`. The functions
of `checks` return a valid argument as a Python number, or as an array if it is traced.
"""

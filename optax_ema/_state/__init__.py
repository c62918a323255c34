"""Finding, reading and writing optimizer states from outside the optimizer's step.

Users hand over whatever they have: the state of a chain, a TrainState, an `nnx.Optimizer`, or a
checkpoint that was restored without a template. This folder finds the states in such a tree.
`ema_params`, `ema_metrics`, `reset_ema`, `set_ema_params` and `update_ema` are defined here, and
`migrate`, `low_memory` and the PyTorch loaders build on the rest.

Terms:

- A *state* belongs to one transformation, as `ScaleByAdamState(count, mu, nu)` does.
- It is *live* if it is still that NamedTuple, and *restored* if a checkpoint or `nnx.state` has
  made a mapping of it, such as `{"count": ..., "mu": ..., "nu": ...}`. The *live weights* are
  another thing: the model's current parameters, as opposed to their EMA.
- A *wrapper* is a state that holds the states of other transformations, as `MultiStepsState` does.
- A *holder* is a user's own NamedTuple around states, such as `Run(step, params, opt_state)`.
- A field's *role* says what it is for: a moment, a counter, an option, and so on.
- An *EMA* is any weight average of this library, since they all have a `ParamsEmaState`.
- Under `optax.partition` an EMA has one state for each label. These are its *parts*.

Modules, in reading order:

    classes.py      the role of each field, for each class of state that we know
    recognition.py  whether a node is a state or a piece of the model
    route.py        what each key on the way to a state means
    walk.py         lists the states in a tree, as `FoundState`s
    search.py       chooses one EMA among them, and joins its parts
    inventory.py    lists every leaf of a tree, with its state and its role
    flattened.py    splits and joins an EMA that `optax.flatten` has made one vector
    order.py        detects an EMA that is in the wrong place in its chain
    read.py         `ema_params`
    metrics.py      `ema_metrics`
    write.py        `reset_ema`, `set_ema_params` and `update_ema`

From `optax_ema._common`:

- A `Path` is a tuple of keys as text, such as `("layers", "0", "kernel")`. A live tree and its
  checkpoint therefore have the same paths.
- `Leaves(tree)` is a dict from path to leaf, whose `rebuild(values)` returns the tree with some
  leaves replaced. Its paths omit the trailing "value" of an NNX Variable, which
  `leaf_keys[path].full` keeps. `None` and `optax.MaskedNode()` are not leaves but *absent*. If it
  is `open_ended`, any path that it lacks counts as absent too.
- `StoredLeaves` is a `Leaves` in which a quantized moment, a pair of arrays, is one leaf.
- `read(leaf)` returns a stored leaf's numbers on the device, with floats in at least float32.
  `store_like(value, leaf)` copies a value into the format and the memory of a stored leaf.
"""

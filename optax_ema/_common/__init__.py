"""Helpers that the rest of the package stands on. Nothing here knows a particular optimizer.

Terms:
    leaf      An array or a Python number in a pytree.
    path      The keys that lead to a leaf, as strings: `("layers", "0", "kernel")`. Users write it
              as "layers/0/kernel". The package pairs the leaves of two pytrees by their paths.
              A trailing key "value" is no part of a path, so a Variable pairs with a bare array.
    absent    Said of a place where a pytree has `None` or an `optax.MaskedNode` instead of a leaf.
    wrapper   What Flax puts around an array: an NNX Variable, a Linen box or a `jax.Ref`.
    template  A `jax.ShapeDtypeStruct` that stands for an array, as `jax.eval_shape` returns.
    stack     One array that holds the same weight of several layers, for `scan` to run over.

Modules, in reading order:
    types       Type aliases.
    variables   Taking an array out of a wrapper, and putting one back.
    trees       Paths, and `Leaves`: a pytree as a dict from path to leaf.
    dtypes      Tests of a leaf's dtype, and casts that are safe in low precision.
    elementary  `exp`, `expm1` and `log1p` that stay accurate on a TPU.
    messages    `warn`, and the parts that several messages share.
    checks      Checks of a transformation's options, and of the arguments of its `update`.
    masks       The `mask` argument: which leaves it selects.
    names       The `rename` argument, which gives a model's weights other paths.
    stacks      The `stacked` argument, which relates numbered layers to one array of them all.
    sharding/   Placing arrays on devices, and moving their shards.
    storage/    How a state's leaf is stored: its format, its rounding noise and its memory.
"""

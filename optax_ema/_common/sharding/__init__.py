"""Placing arrays on devices, and moving their shards without gathering a whole array.

Terms:
    shard     The part of a `jax.Array` that one device holds.
    bounds    A rectangular region of an array: a `(start, stop)` pair for each axis.
    tile      Existing data with its bounds, such as a shard. It is a source to copy from.
    block     A new NumPy array for given bounds, which is filled from tiles.
    stack     One array that holds the same weight of several layers, for `scan` to run over.
    layer     One slice of a stack, given as `{axis: index}`. Nested stacks have several axes.
    template  A `jax.ShapeDtypeStruct` that stands for an array.

A `Leaf` is a JAX or NumPy array, a tracer, a Python number or a template.

Modules, in reading order:
    placing      New arrays on the same devices as a parameter, inside or outside `jit`.
    tiles        Assembling an array from the shards of others, on the host.
    gathering    Copying an array, or one layer of a stack, to the host.
    annotations  The shardings that Flax records in an NNX Variable or a Linen box.
"""

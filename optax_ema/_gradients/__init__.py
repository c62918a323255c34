"""What a training step does before the optimizer: accumulate the gradients, clip them, or skip.

Terms:
    micro-batch  A part of a large batch that is small enough to run at once.
    weight       How much a micro-batch counts, such as its number of tokens. In this folder it
                 never means a parameter of the model.
    share        A weight over the total of all weights.
    padding      A micro-batch of weight 0.
    stand-in     A real micro-batch, which runs in the place of padding with a share of 0.
    sum          The gradient of one parameter, added up over the micro-batches so far.
    state        The arrays besides the parameters that a loss reads and may change, such as an NNX
                 model's batch statistics. It is not an optimizer's state.
    varying      Under `shard_map`, an array's type lists the mesh axes along which it may differ
                 from device to device. It *varies* over those, and is *replicated* over the others.

Modules, in reading order:
    clipping      `clip_by_global_norm`.
    skipping      `apply_if_finite`.
    accumulation  `accumulated_value_and_grad`: what it takes from the user, and gives back.
    loop          The loop over the micro-batches, which NNX's version shares.
    shares        From the weights to each micro-batch's share.
    microbatches  Checking the micro-batches, and finding the stand-in.
    sums          Adding a gradient to the sums, without ever holding it as a second tree.
    without_refs  Finding the gradients for which JAX cannot do that.
    half_sums     Keeping a backward pass from adding to a half-precision sum too often.
    additions     Counting those additions.
    state         Finding the part of the state that the loop has to carry.
    devices       What varies over the devices of `shard_map` or `pmap`.

From elsewhere in the package: `Leaves(tree)` is a dict from each leaf's `Path`, a tuple of strings,
to the leaf, and its `rebuild(values)` returns the tree with those leaves replaced. A `ByPath` is a
plain dict with such keys. Read `NEGATIVE_ZERO` as 0. A *jaxpr* is JAX's record of a traced
function: a list of equations, some of which hold jaxprs of their own, as a `scan` does.
"""

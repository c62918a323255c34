"""Converts between PyTorch's named tensors and a pytree of parameters, in both directions.

To *load* is to go from torch to JAX, and to *export* is to go back. Either needs a `convert`
function, of which there are two kinds:

- A `by_name` works out from names and shapes where each tensor lies in each leaf. It records that
  in a `TensorPairing`, which serves both directions and handles one tensor at a time.
- A user's own function is opaque. It is run on made-up arrays to learn where it sends its inputs.

Terms:
    tensor: An array on torch's side, under a dotted name such as `h.0.fc.weight`.
    leaf: An array on JAX's side, at a `Path`: a tuple of keys such as `("h", "fc", "kernel")`.
    stack: A leaf that holds numbered layers along an axis, as a scanned model's leaves do.
    fused tensor: One tensor that holds several leaves, as `qkv.weight` holds `q`, `k` and `v`.
    struct: Anything with a shape and a dtype, such as a `jax.ShapeDtypeStruct`.
    tie: One weight that a state dict lists under several names.
    moments: An optimizer's running means of the gradient and of its square.

Modules, in reading order. The basics:
    tensors: Turns state dicts into NumPy arrays under clean names, and arrays into torch tensors.
    calling: Calls a `convert`, and defines the errors for a missing tensor and a wrong shape.
    casts: Checks that a cast between a tensor's dtype and a leaf's loses no more than rounding.
    ties: Recognizes tied weights.

A `by_name`:
    by_name: `ByName`, and the loading of a whole model.
    fitting: Builds a `TensorPairing` in six stages. Its docstring takes one model through them.
    specs: Stage 1 applies the options to each tensor.
    through: The option `through`, a user's pair of functions of a tensor.
    name_matching: Stage 2 finds each leaf's tensors by name.
    layouts: Stage 3 lists the ways in which those tensors fit the leaf's shape.
    orientation: Stage 4 decides whether a square kernel is transposed.
    pairing: The `TensorPairing`, which copies the values in both directions.
    faults, report: The errors of a pairing, and the text of `describe`.

A user's own function:
    probing: Finds which outputs each input reaches.
    numbering: Finds where each single element comes from, so that the function can be inverted.

Both kinds:
    inverse: The public function that derives the exporting `convert` from the loading one.
    states: Converts an optimizer's moments or an EMA, and checks that nothing is lost.

Types from `optax_ema._common`:
    Leaves: A pytree flattened to a dict from `Path` to leaf. `name(path)` gives the text
        `h/fc/kernel`, and `rebuild(values)` gives the pytree with some leaves replaced.
    Rename: The option `rename`. Called on a name, it returns a list of new paths. Its keys apply
        at the start of the name, and those passed as `inner` also further on.
    Stacks: The option `stacked`. It also groups paths that differ only in their layer numbers.
    LayerGroup: One such group. `keys` is the path without the numbers, `by_numbers` maps the
        numbers to the items, `layers` lists the items in order, and `counts` has the number of
        layers at each level of nesting.
    Layer: One layer of a stack, as a dict from each of the stack's axes to an index.
    Bounds: The `(start, stop)` of a block of an array along each axis.
    Tile: Some data with its `Bounds`. `tiles.paste(tile, block, bounds)` copies the overlap.
"""

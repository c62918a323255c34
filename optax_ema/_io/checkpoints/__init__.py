"""Finding, reading and writing checkpoints on disk, as Orbax or as safetensors.

To read a run, `listing.open_entry` opens its folder, `finding.find_series` lists its checkpoints,
`items.weights` gives the weights in one as a pytree of `LazyArray`s, and `stored.read` reads those.

Terms:

    entry    a file or a folder, as a `DiskEntry`
    series   the checkpoints of one run, whose names differ only in the step
    item     the path to a part of a checkpoint, as the user gives it: "state/params", "unet_ema".
             Orbax also calls each tree in a checkpoint an item, and keeps it in a subfolder.
    index    a file such as model.safetensors.index.json, which says which shard file holds each
             tensor. "Shard" always means such a file here, and not a part of a JAX array.
    module   a subfolder that is part of a sentence-transformers model, such as 2_Dense/
    bucket   remote storage, at a path such as gs://bucket/run

Modules, in reading order:

    paths.py        paths on local disks and in buckets
    stored.py       `LazyArray`, an array that is not read yet, and the `Store` that holds it
    listing.py      `DiskEntry`, which caches what the disk says of a file or a folder
    safetensors.py  the `Store` for a safetensors file, and writing one
    orbax.py        the `Store` for an Orbax tree, and writing one
    steps.py        the step in a checkpoint's name
    models.py       which files of a Hugging Face checkpoint hold the weights
    saves.py        the signs of an unfinished save that show in the save alone, without Orbax
    grouping.py     which entries of a folder form a series
    finding.py      a run's finished checkpoints in order. Its rule 5 has all signs of unfinished.
    items.py        the trees in one checkpoint, and choosing the weights among them
    output.py       writing a result atomically
    hosts.py        `Hosts`, the processes of a job, of which one writes

Only orbax.py and items.py always import Orbax, so Hugging Face models load and export without it.

`Leaves`, from `_common/trees.py`, is a dict of a pytree's leaves by `Path`, a tuple of strings.
Its `rebuild(values)` returns the pytree with some leaves replaced, and its `absent` holds the
paths of `None`s and masked-out leaves.
"""

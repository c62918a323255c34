"""Weighted means of pytrees on disk, in little more memory than the result takes.

Terms:
    source: One pytree on disk that enters the mean: a checkpoint's weights, or a snapshot.
    weights: As a name in this folder, the factors of a mean, and not a model's parameters: a
        matrix with a column for each source and a row for each mean. `sweep` computes
        several means in one pass, and every other caller has a single row.
    coefficients: The weights, with each row scaled to add up to 1.
    batch: The leaves that are read from a source at once.
    block: The elements of an array that are summed at once.
    live: Of the trained model, as opposed to the mean. It is usually the user's `params`.

Modules, in reading order:
    weighted_mean: `WeightedMean`, which plans a mean and computes it leaf by leaf.
    sources: `SourceTree`, and the checks that the sources agree where they must.
    batches: Reading a little at a time: some leaves, some rows, or this host's shards.
    arithmetic: The float64 sum of the arrays that have been read, and its rounding.
    loading: A mean as a pytree in memory, for the public functions.
    saving: A mean as files, for the `optax-ema` command.

Types from other folders:
    Leaves: A dict of a pytree's leaves by `Path`, which is a tuple of strings. `rebuild(values)`
        returns the pytree with those leaves replaced. `absent` has its `None`s and `MaskedNode`s.
        If it is `open_ended`, other leaves may be missing without such a mark. `name(path)` joins
        a path with slashes. `a.match(b, ...)` raises an error unless the paths and shapes agree.
    LazyArray: A `ShapeDtypeStruct` for an array on disk, which `stored.read` reads. Its `store` is
        the file or folder that holds it. `store.batch_bytes` is how much is best read at
        once, and `store.reads_rows` is whether a slice of rows can be read alone.
    Part: What to read of an array: this host's shards of a `Sharding`, a `slice` of rows, or None
        for all of it.
"""

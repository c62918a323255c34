"""Hugging Face model folders: loading one a tensor at a time, and exporting a shard at a time.

`load_weights` uses only the modules for reading. `save_like` calls `export.export_model`, which
writes JAX parameters as a new folder in the form of an existing one. `optax-ema merge` of Hugging
Face checkpoints calls `files.check_base` and `writer.write` itself, with its latest checkpoint as
`like`, and with a `base`.

Terms:

    like        the existing folder, whose tensor names, shapes, shards and configs are copied
    base        the model that a run started from, which has the files that its checkpoints lack
    tensor      an array in such a folder, with a PyTorch name such as "fc.weight"
    leaf        an array in the JAX parameters, at a `Path` such as ("fc", "kernel")
    clean name  a tensor's name without what wrappers add, such as "module." and "_orig_mod."
    shard       one safetensors file of a model. An index says which shard holds each tensor.
    module      a subfolder that is part of a sentence-transformers model, such as 2_Dense/
    tie         two names for one weight, such as the embedding and lm_head.weight

Modules, in reading order. For reading:

    model_folder.py  `ModelFolder`, the tensors of a model by name
    opening.py       from the user's path to a `ModelFolder`
    aliases.py       the names under which transformers has one weight twice
    lora.py          the scale of a LoRA adapter
    loading.py       the tensors that a `convert` gets, with a tied head and that scale

For exporting:

    export.py        checks the request, and pairs the leaves with the tensors
    ties.py          which tensors take another's value, and whether the head is untied
    stale.py         the check that no tensor keeps its old value by mistake
    sizes.py         the check that the config has the size of each changed shape
    values.py        computes the new tensors, a shard at a time
    rounding.py      the dtype of each tensor, and stochastic rounding to it
    configs.py       the entries that change in the configs and in the index
    files.py         which other files are copied, such as the tokenizer's
    custom_code.py   which Python files are copied
    writer.py        writes the folder atomically, from one host of many

Types from elsewhere:

    DiskEntry      a file or a folder. `entries` has its contents by name. (checkpoints/)
    ModelFiles     the safetensors files that make up one model (checkpoints/)
    LazyArray      an unread tensor: its shape, dtype and `key` in a file (checkpoints/)
    Leaves         a dict of a pytree's leaves by `Path`. `rebuild(values)` returns the pytree with
                   some leaves replaced, and None there removes a leaf. (_common/)
    ByName         the standard `convert`: rules that pair tensors with leaves by name (convert/)
    TensorPairing  the result of those rules. A tensor consists of one or more "pieces", each of
                   which is a leaf, or one layer of a stacked leaf. `used_shapes` has the tensors
                   that have a leaf. Of the rest, `ignored` has those that the user named, as in
                   `frozen`, and `unused` the others, except for buffers. (convert/)
"""

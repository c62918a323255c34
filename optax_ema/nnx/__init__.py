"""Models on the EMA of their weights, and gradient accumulation, for Flax NNX.

An EMA lives in one of two places. In the chain of an `nnx.Optimizer`, it is read by `ema_model`,
`teacher`, `copy_to` and `average_parameters`. In an `EMA` object, it is updated by a call of its
own and can cover batch statistics too. `teacher` reads that kind as well.

Terms:

- The *live* model is the one that is being trained. "EMA" stands for any weight average, SWA too.
- A *random stream* is a key and its count of draws, as an `nnx.Rngs` holds them.
- A *path* is the tuple of strings that leads to a leaf, such as `("norm", "mean")`.
- `Leaves(tree)` is a dict of a pytree's arrays by path. Its `rebuild(values)` returns the tree
  with those paths replaced. `strip_wrappers(tree)` replaces each Variable by its bare array.
- `find_ema` returns an EMA's state as a list of *parts*: one for each label of an
  `optax.partition`, and otherwise just one.
- An EMA that has had no update is *fresh*, and reads as the live weights. Its state has no field
  for that, so it is marked by an `ema_decay` of -1.
- A BatchNorm layer is *frozen* if none of its parameters is trained. Whether it also keeps its
  statistics depends on its mode. In `share_frozen`, the word means any weight that is not averaged.
- `Inventory(opt_state).states` lists the NamedTuple states in an optimizer's. Each has a `path`,
  the `labels` of `optax.partition` on that path, its class's `kind.fields`, and the leaves of its
  `moments`, each with the `path` of its parameter.
- `graph` is NNX's choice between graph mode and tree mode, as in `nnx.state`.

The modules, in reading order:

- `_random_streams`: gives a second model random streams of its own.
- `_ema`: the `EMA` object.
- `_recompute`: `recompute_batch_stats`.
- `_recompute_plan`: decides, from the `batch_stats` argument, which statistics are recomputed.
- `_ema_model`: `ema_model`, `teacher` and `copy_to`, which build a second model on the EMA.
- `_swap`: `average_parameters`, which puts the EMA into the live model for a `with` block.
- `_accumulation`: `accumulated_value_and_grad`, which needs none of the others.
"""

from optax_ema.nnx._accumulation import accumulated_value_and_grad
from optax_ema.nnx._ema import EMA
from optax_ema.nnx._ema_model import copy_to, ema_model, teacher
from optax_ema.nnx._recompute import recompute_batch_stats
from optax_ema.nnx._swap import average_parameters

__all__ = [
    "EMA",
    "accumulated_value_and_grad",
    "average_parameters",
    "copy_to",
    "ema_model",
    "recompute_batch_stats",
    "teacher",
]

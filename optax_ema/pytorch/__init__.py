"""Moves a running job between PyTorch and JAX: the optimizer's state, the EMA and the weights.

To *load* is to go from a torch state dict to JAX. To *export* is to fill a copy of a torch state
dict, the *template*, from JAX. Both raise an error rather than lose anything that was trained.

Terms:

- A *name* is torch's, such as `"fc.weight"`, cleaned of what wrappers add, such as `module.`.
  `Arrays` is a dict of NumPy arrays by name.
- A *path* leads to a leaf of a pytree, such as `("fc", "kernel")`. `Leaves(tree)` is a dict of a
  pytree's leaves by path. Its `is_left_out(path)` says whether a leaf is missing on purpose: it is
  masked out, or the tree is `open_ended`, as NNX's and a checkpoint's are, which mark no gaps.
- `convert` is the user's function from `Arrays` to a pytree for loading, or back for exporting.
  `by_name` and `inverse` make one. `states.load_trees` and `states.export_trees` call it, and also
  report which names go with which paths.
- A *tie* is one weight under two names, such as an embedding that is also the output layer.
  `tied_names(names, among, arrays)` maps each *alias* in `names` to its other name in `among`. It
  takes shared memory or equal values for a tie, so a caller that overwrites the alias checks more.
- The *live* weights are those being trained. "EMA" stands for any weight average, SWA too.
- An EMA that has had no update is *fresh*, and stands for the live weights. Its state marks that by
  an `ema_decay` of -1, which `clear_fresh_mark` turns into 0.
- A transformation's state is found as a list of *parts* (`FoundState`): one for each label of an
  `optax.partition`, and otherwise just one. `leaves_of(parts, field)` joins a field of them all. A
  part's `is_live` is another matter: it is False if a checkpoint has made plain dicts of it.

The modules, in reading order:

- `_by_name`: `by_name`.
- `_ema_state_dict`: recognizes the state dict of each torch library for EMAs.
- `_load_ema`: `load_ema`.
- `_export_ema`: `export_ema`.
- `_algorithms`: what the states of Adam and NAdam hold, under torch's names and Optax's.
- `_optimizer_state_dict`: reads and checks the state dict of a torch optimizer.
- `_load_optimizer`: `load_nadam` and `load_adam`.
- `_export_optimizer`: `export_nadam` and `export_adam`.
- `_weights`: `load_weights` and `save_like`, for the model itself.
"""

from optax_ema._io.convert.inverse import inverse
from optax_ema.pytorch._by_name import by_name
from optax_ema.pytorch._export_ema import export_ema
from optax_ema.pytorch._export_optimizer import export_adam, export_nadam
from optax_ema.pytorch._load_ema import load_ema
from optax_ema.pytorch._load_optimizer import load_adam, load_nadam
from optax_ema.pytorch._weights import load_weights, save_like

__all__ = [
    "by_name",
    "export_adam",
    "export_ema",
    "export_nadam",
    "inverse",
    "load_adam",
    "load_ema",
    "load_nadam",
    "load_weights",
    "save_like",
]

"""Writing a sum of trees on disk: as Orbax, as a safetensors file or as a Hugging Face folder."""

from collections.abc import Iterator

import jax

from optax_ema._base.dtypes import working_dtype
from optax_ema._base.trees import Leaves
from optax_ema._base.types import DType, Leaf, Params, Path
from optax_ema._checkpoints import output, safetensors, stored
from optax_ema._checkpoints.orbax import epath
from optax_ema._shipping import files
from optax_ema._shipping.weights import Shipment, ship
from optax_ema._state import flattened
from optax_ema.posthoc._mixing.loading import load
from optax_ema.posthoc._mixing.sums import Mix


def save(mix: Mix, out: epath.Path, params: Params = None, *, widened: bool = False) -> list[str]:
    """Returns what a user should know of the result. The last arguments are those of `load`."""
    (tree,) = load(mix, params, widened=widened)
    store = next((leaf.store for leaf in mix.latest.leaves.values()), None)
    source, notes = store if isinstance(store, safetensors.File) else None, []
    if left_out := output.write(out, tree, source.metadata if source else None):
        notes.append(f"Masked-out or empty leaves, written as None or not at all: {left_out}")
    if source and out.suffix != safetensors.SUFFIX:
        notes.append(
            "Safetensors went in, and the result is an Orbax checkpoint. For a folder that "
            "from_pretrained loads, pass --like with the folder of the model or of the run."
        )
    return notes


def save_like(mix: Mix, shipment: Shipment, params: Params = None) -> list[str]:
    """Takes each leaf's sum when it is written, so that the whole mean is never in memory.

    `params` fill the gaps. Their dtypes do not count, so a sum is rounded only once.
    """
    leaves = mix.latest.leaves
    live = Leaves(stored.outline(leaves) if params is None else params)

    def fetch(dtypes: dict[Path, DType]) -> Iterator[tuple[Path, Leaf]]:
        yield from ((path, live[path]) for path in dtypes if path not in leaves)
        widened = {p for p, dtype in dtypes.items() if p in leaves and leaves[p].dtype != dtype}
        for path, (total,) in mix.sums([path for path in dtypes if path in leaves], {}, widened):
            yield path, total

    if params is not None and flattened.is_flattened(leaves, live):
        wide = live.map(lambda x: jax.ShapeDtypeStruct(x.shape, working_dtype(x.dtype)))
        ship(shipment, *load(mix, wide))
    else:
        if params is not None:
            leaves.match(live, "item (--item)")
        ship(shipment, live.rebuild({}), fetch)
    left_out = files.left_out(shipment.like)
    return [f"Left out, since no model is loaded from them: {', '.join(left_out)}"] * bool(left_out)

"""Reading an average."""

from optax_ema._base.trees import Leaves, is_masked
from optax_ema._base.types import Leaf, Name, OptState, Params, Path
from optax_ema._state import flattened
from optax_ema._state.order import refuse_misplaced
from optax_ema._state.search import find_average, leaves_of, merged
from optax_ema._storage import copied, placed_like


def ema_params(opt_state: OptState, params: Params = None, *, name: Name = None) -> Params:
    """A copy of the averaged parameters, from anywhere in an optimizer's state.

    It looks through Optax's wrappers, NNX's, and the dicts of a checkpoint restored without a
    template, and merges the parts of `optax.partition`. It works under `jit`. It refuses an
    average that holds no leaf, or that is not at the end of its chain.

    Args:
        opt_state: Any tree that holds an average.
        params: The live parameters. The result takes their structure, dtypes and shardings, and
            their values where the average has none. Without them it is returned as stored.
        name: Chooses among several averages: any key on the way, such as of `optax.named_chain`.

    Examples:
        >>> tx = optax.named_chain(("fast", oe.ema(0.5)), ("slow", oe.ema(0.75)))
        >>> state = oe.update_ema(tx, tx.init({"w": 0.0}), {"w": 1.0})
        >>> oe.ema_params(state, name="slow")
        {'w': Array(0.25, dtype=float32)}
    """
    parts = find_average(opt_state, name)
    refuse_misplaced(opt_state, parts)
    stored = leaves_of(parts, "ema_params")
    if params is None:
        refuse_masked(stored)
        return copied(merged(parts, "ema_params"))
    return filled(live := Leaves(params), averaged_leaves(stored, live))


def filled(live: Leaves, values: dict[Path, Leaf]) -> Params:
    """The tree of `live` with `values` in it, and copies of its own leaves in the gaps."""
    return live.rebuild({p: values[p] if p in values else copied(x) for p, x in live.items()})


def averaged_leaves(stored: Leaves, live: Leaves) -> dict[Path, Leaf]:
    """Copies of the stored leaves, in the dtypes and shardings of the live ones."""
    if flattened.is_flattened(stored, live):
        values = flattened.split(stored[()], live)
    else:
        values = {path: stored[path] for path in stored.match(live, "params")}
    return {path: placed_like(value, live[path]) for path, value in values.items()}


def refuse_masked(stored: Leaves) -> None:
    for path, node in stored.absent.items():
        if is_masked(node):
            raise ValueError(
                f"The average has no value at {stored.show(path)}, which is masked out. "
                "Pass params, to fill it from the live parameters."
            )

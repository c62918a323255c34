"""The plain mean of batch statistics, from layers that only ever report a running one.

A layer gives `momentum * old + (1 - momentum) * statistic`. From an old value of 0, and with the
momentum known, that is the statistic. The momentum shows when the old value dwarfs the statistic.
"""

import itertools
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp

from optax_ema import presets
from optax_ema._common.checks import is_traced
from optax_ema._common.dtypes import compute_dtype
from optax_ema._common.storage import store_like
from optax_ema._common.trees import Leaves
from optax_ema._common.types import Path, PyTree
from optax_ema._state.read import ema_params
from optax_ema._state.write import update_ema

_HUGE = 2.0**60  # A power of two, so that the momentum comes back unrounded.


def is_running(path: Path) -> bool:
    """True for a running mean or variance. Spectral normalization has other statistics."""
    return bool(path) and path[-1].endswith(("mean", "var"))


def recompute(
    step: Callable[[PyTree, PyTree], PyTree], stats: PyTree, batches: Iterable[PyTree]
) -> PyTree:
    """`stats`, with each running mean and variance that `step(stats, batch)` moves recomputed."""
    batches = iter(batches)
    head = list(itertools.islice(batches, 1))
    if not head:
        raise ValueError("batches is empty. Pass at least one batch; an iterator may be used up.")
    old = Leaves(stats)
    running = list(filter(is_running, old))
    if not running:
        return stats

    def run(value: float, batch: PyTree) -> dict[Path, jax.Array]:
        start = {p: jnp.full_like(old[p], value, compute_dtype(old[p].dtype)) for p in running}
        new = old.match(Leaves(step(old.rebuild(start), batch)), "the returned batch_stats")
        if any(map(is_traced, new.values())):
            raise TypeError(
                "Batch statistics cannot be recomputed under jit, since that reads their values. "
                "Do it outside, and jit only the forward pass."
            )
        return {path: new[path] for path in running}

    # Frozen layers are found first: they feed the others, so they must see their true values.
    running = [path for path, new in run(_HUGE, head[0]).items() if jnp.any(new != _HUGE)]
    if not running:
        raise ValueError(
            "The forward pass updated no batch statistics. Make it run the normalization layers "
            "in training mode, with use_running_average=False."
        )
    shares = {path: 1 - new / _HUGE for path, new in run(_HUGE, head[0]).items()}

    mean = presets.swa()
    state = mean.init(shares)
    for batch in itertools.chain(head, batches):
        state = update_ema(mean, state, {p: new / shares[p] for p, new in run(0, batch).items()})
    return old.rebuild({path: store_like(x, old[path]) for path, x in ema_params(state).items()})

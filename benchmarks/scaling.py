"""How the time of `migrate` and of the PyTorch loaders grows, from 300 leaves to 3,000."""

import functools
from collections.abc import Callable

import jax
import numpy as np
import optax
from timing import seconds

import optax_ema as oe

Arrays = dict[str, np.ndarray]


def migrating(weights: Arrays) -> Callable[[], object]:
    params = jax.device_put(weights)
    old = oe.nadam().init(params)
    fresh = optax.chain(oe.nadam(per_leaf_count=True), oe.ema()).init(params)
    return lambda: oe.migrate(fresh, old)


def in_layers(weights: Arrays) -> tuple[Arrays, Arrays]:
    """The same arrays as 12 layers, and as one stack of them."""
    names = list(weights)[: len(weights) // 12]
    apart = {f"layers/{n}/{name}": weights[name] for n in range(12) for name in names}
    return apart, {f"layers/{name}": np.stack([weights[name]] * 12) for name in names}


def stacking(weights: Arrays, backward: bool = False) -> Callable[[], object]:
    tx = optax.chain(oe.nadam(), oe.ema())
    old, fresh = (tx.init(jax.device_put(x)) for x in in_layers(weights)[:: -1 if backward else 1])
    return lambda: oe.migrate(fresh, old, stacked={"layers": 0})


def converting_to_a_stack(weights: Arrays) -> Callable[[], object]:
    apart, stack = in_layers(weights)
    return lambda: oe.pytorch.by_name(stack, stacked={"layers": 0})(apart)


def loading_an_average(weights: Arrays) -> Callable[[], object]:
    """Half of the tensors are frozen: the checkpoint has them, and the state does not."""
    trained = dict(list(weights.items())[::2])
    saved = {f"ema_model.{name}": x for name, x in weights.items()}
    state = oe.ema().init(trained)
    convert = oe.pytorch.by_name(trained, rename=lambda name: name if name in trained else None)
    return lambda: oe.pytorch.load_ema(state, saved, convert=convert, weights=weights, step=1)


def loading_moments(weights: Arrays) -> Callable[[], object]:
    names = list(weights)[::2]
    entries = [{"step": 1, "exp_avg": weights[n], "exp_avg_sq": weights[n] ** 2} for n in names]
    groups = [{"params": list(range(len(names))), "param_names": names}]
    saved = {"state": dict(enumerate(entries)), "param_groups": groups}
    tx = optax.masked(optax.adam(1.0), {name: name in names for name in weights})
    state, convert = tx.init(weights), oe.pytorch.by_name(weights)
    return lambda: oe.pytorch.load_adam(state, saved, convert=convert, weights=weights)


def main() -> None:
    rng = np.random.default_rng(0)
    print("\n| Function | 300 leaves | 3,000 leaves | Ratio |\n|---|---|---|---|")
    for name, prepare in {
        "migrate": migrating,
        "migrate, into a stack": stacking,
        "migrate, out of a stack": functools.partial(stacking, backward=True),
        "by_name, into a stack": converting_to_a_stack,
        "load_ema": loading_an_average,
        "load_adam": loading_moments,
    }.items():
        runs = [
            prepare({f"layer{i}.bias": rng.random(64, np.float32) for i in range(n)})
            for n in (300, 3000)
        ]
        few, many = np.transpose([[seconds(run) for run in runs] for _ in range(8)][1:])
        times = f"{np.median(few):.3f} s | {np.median(many):.3f} s"
        print(f"| {name} | {times} | {np.median(many / few):.1f} |")


if __name__ == "__main__":
    main()

"""Today's names for what the oldest supported JAX and Optax call otherwise.

They are for the tests alone. `test_source.py` checks that the core uses none of them.
"""

import importlib
import types

import jax
import optax

OLD_JAX = jax.__version_info__ < (0, 10)


def add_missing_names():
    if OLD_JAX:
        jax.enable_x64 = importlib.import_module("jax.experimental").enable_x64
        jax.shard_map = importlib.import_module("jax.experimental.shard_map").shard_map
    if not hasattr(optax, "tree"):
        functions = {n.removeprefix("tree_"): f for n, f in vars(optax.tree_utils).items()}
        optax.tree = types.SimpleNamespace(**functions, norm=optax.global_norm)
        optax.partition = optax.multi_transform

import collections
import contextlib
import functools
import io
import json
import pickle
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import optax_ema as oe
from optax_ema import _cli

ROOT = Path(__file__).parents[1]
DATA = ROOT / "tests" / "data"
MODEL = "model.safetensors"
COLLECTIVE = re.compile("all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute")


def recorded(file, name):
    return json.loads((DATA / file).read_text())[name]


def step(tx, params, state, grads):
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def train(tx, params, grads, state=None, jit=False):
    """The parameters and the state after one step for each of `grads`."""
    state = tx.init(params) if state is None else state
    run = functools.partial(step, tx)
    run = jax.jit(run) if jit else run
    for grad in grads:
        params, state = run(params, state, grad)
    return params, state


def started(tx, values):
    """A state at a count of 0 whose EMA keeps `values`, whatever its first update sees."""
    return oe.reset_ema(tx.init(values), values)


def scan(tx, params, grads, record=lambda params, state, updates: params):
    """What `record` gives after each step, for gradients that are stacked along time."""

    def body(carry, grad):
        updates, state = tx.update(grad, carry[1], carry[0])
        params = optax.apply_updates(carry[0], updates)
        return (params, state), record(params, state, updates)

    return jax.lax.scan(body, (params, tx.init(params)), grads)[1]


def states(tx, start, targets):
    """An average's state after each of `targets`, stacked."""

    def body(state, target):
        state = oe.update_ema(tx, state, target)
        return state, state

    return jax.lax.scan(body, tx.init(start), targets)[1]


def averages(tx, start, targets):
    return states(tx, start, jnp.asarray(targets, jnp.asarray(start).dtype)).ema_params


def cpu_mesh(shape=(4,), names=("x",), explicit=False):
    """A mesh of simulated CPU devices, which a machine with one GPU has too."""
    devices = np.reshape(jax.devices("cpu")[: np.prod(shape)], shape)
    kinds = {"axis_types": (jax.sharding.AxisType.Explicit,) * len(names)} if explicit else {}
    return jax.sharding.Mesh(devices, names, **kinds)


def sgd_with_half():
    return optax.chain(optax.sgd(1.0), oe.ema(0.5))


def random_like(tree, seed):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: jnp.asarray(rng.normal(size=np.shape(x)), x.dtype), tree)


def gradients(tree, steps):
    return [random_like(tree, seed) for seed in range(1, steps + 1)]


def relative_error(actual, expected, axis=None):
    actual, expected = (np.asarray(x).astype(np.complex128) for x in (actual, expected))
    return np.linalg.norm(actual - expected, axis=axis) / np.linalg.norm(expected, axis=axis)


def assert_same_bits(actual, expected):
    def bits(leaf):
        is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return (
            leaf.dtype,
            leaf.shape,
            np.asarray(jax.random.key_data(leaf) if is_key else leaf).tobytes(),
        )

    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    assert [*map(bits, jax.tree.leaves(actual))] == [*map(bits, jax.tree.leaves(expected))]


@contextlib.contextmanager
def refused(message):
    """A short error, whose text matches."""
    with pytest.raises(ValueError, match=message) as caught:
        yield caught
    assert len(str(caught.value)) < 400


def is_coded(node):
    return getattr(node, "_fields", None) == ("codes", "top")


def decoded(leaf):
    """A moment in float64. In 8 bits, a code counts eighths of an octave down from `top`."""
    if not is_coded(leaf):
        return np.asarray(leaf).astype(np.float64)
    codes, top = (np.asarray(jax.tree.leaves(x)[0]) for x in leaf)
    last, spare = (127, -128) if codes.dtype == np.int8 else (254, 255)
    octave, eighths = np.divmod(np.abs(np.int64(codes)) + top - last, 8)
    return np.where(
        codes == spare, np.nan, np.sign(codes) * (1 + eighths / 8) * 2.0 ** (octave - 127)
    )


def numbers(tree):
    return [decoded(leaf) for leaf in jax.tree.leaves(tree, is_leaf=is_coded)]


def bytes_of(tree):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def field(state, name):
    return [value for _, value in optax.tree.get_all_with_path(state, name)]


def host_copies(monkeypatch):
    """A list that gets the shape of each sharded array that is put on the host whole."""
    # Every way for JAX to do that goes through this property.
    kind, shapes = type(jnp.zeros(1)), []
    whole = kind._value
    monkeypatch.setattr(kind, "_value", property(lambda x: shapes.append(x.shape) or whole.fget(x)))
    return shapes


def in_a_stack(layers, axis=0):
    return jax.tree.map(lambda *leaves: jnp.stack(leaves, axis), *layers)


def python(*arguments, cwd=ROOT):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=240)


# Every transformation, and every option of the state.
TRANSFORMATIONS = {
    "nadam": lambda: oe.nadam(0.1),
    "coupled": lambda: oe.nadam(0.1, weight_decay=0.1),
    "nadamw": lambda: oe.nadamw(
        oe.warmup_cosine_schedule(0.01, 0.1, 2, 10),
        weight_decay=oe.cosine_weight_decay_schedule(0.1, 0.4, 10),
        mask=oe.weight_decay_mask,
    ),
    "nadamw bfloat16": lambda: oe.nadamw(0.1, state_dtype="bfloat16"),
    "nadamw per leaf": lambda: oe.nadamw(0.1, per_leaf_count=True),
    "direction": oe.scale_by_nadam,
    "decay": lambda: oe.add_decoupled_weight_decay(0.1, 0.5),
    "rounding": oe.stochastic_rounding,
    "low_memory bfloat16": lambda: oe.low_memory(oe.nadamw(0.1)),
    "low_memory int8": lambda: oe.low_memory(oe.nadamw(0.1), "int8"),
    "low_memory int8 optax": lambda: oe.low_memory(optax.adamw(0.1, eps_root=1e-8), "int8"),
    "ema": oe.ema,
    "ema strided": lambda: oe.ema(0.9, update_after_step=1, update_every=2),
    "ema masked": lambda: oe.ema(0.9, mask=oe.weight_decay_mask),
    "ema bfloat16": lambda: oe.ema(0.9, update_every=2, state_dtype=jnp.bfloat16),
    "ema exact": lambda: oe.ema(0.9, update_every=2, debias=True, compensated=True),
    "power": lambda: oe.power_ema(0.1, update_every=2),
    "switch": lambda: oe.switch_ema(oe.ema(0.9), every=2, keep=0.25),
    "primal": lambda: oe.primal_averaging(oe.ema(0.9, update_every=2)),
    "preset": lambda: oe.presets.dalle2(update_after_step=0, update_every=1),
}


@contextlib.contextmanager
def background(*arguments):
    """A Python process that is killed, with SIGKILL, when the block ends."""
    with subprocess.Popen([sys.executable, *map(str, arguments)], cwd=ROOT) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for(path, process, seconds=120):
    deadline = time.monotonic() + seconds
    while not path.exists():
        assert process.poll() is None, f"The process ended before {path.name} appeared."
        assert time.monotonic() < deadline, f"{path.name} did not appear."
        time.sleep(0.01)


def restored(path):
    """An Orbax checkpoint as NumPy arrays, whichever devices wrote it."""
    with ocp.PyTreeCheckpointer() as checkpointer:
        metadata = checkpointer.metadata(path)
        tree = getattr(metadata, "item_metadata", metadata).tree  # The older Orbax has no items.
        as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), tree)
        return checkpointer.restore(path, restore_args=as_numpy)


def read_sample(library, name, template):
    if library == "orbax":
        with ocp.StandardCheckpointer() as checkpointer:
            return checkpointer.restore(DATA / name, template)
    if library == "pickle":
        return pickle.loads((DATA / f"{name}.pickle").read_bytes())
    return flax.serialization.from_bytes(template, (DATA / f"{name}.msgpack").read_bytes())


def manage(folder, save, steps, **options):
    with ocp.CheckpointManager(folder, options=ocp.CheckpointManagerOptions(**options)) as manager:
        for step in steps:
            manager.save(step, args=save(step))
    return folder


def files(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def lay_out(folder, values):
    """Files by their paths. A safetensors file holds its value as `w`, and any other is empty."""
    from safetensors.numpy import save_file  # The oldest versions are tested without it.

    for name, value in values.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".safetensors"):
            tensors = value if isinstance(value, dict) else {"w": np.float32([value])}
            save_file(tensors, folder / name, {"format": "pt"})
        else:
            (folder / name).write_text(json.dumps(value) if name.endswith(".json") else "")
    return folder


def modules(*paths):
    """For `lay_out`, the list of a sentence model's modules. Each one's type is its path."""
    return {"modules.json": [{"path": path, "type": f"models.{path}"} for path in ("", *paths)]}


def template_of(tree):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), tree)


def through_orbax(folder, tree, template=None):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "checkpoint", tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "checkpoint", template)


def through_flax(folder, tree, template=None):
    data = flax.serialization.to_bytes(tree)
    if template is None:
        return flax.serialization.msgpack_restore(data)
    return flax.serialization.from_bytes(template, data)


def with_plain_dicts(tree):
    """flax.serialization cannot write the OrderedDict of a named chain."""

    def is_ordered(node):
        return isinstance(node, collections.OrderedDict)

    def plain(node):
        return with_plain_dicts(dict(node)) if is_ordered(node) else node

    return jax.tree.map(plain, tree, is_leaf=is_ordered)


SAVED = {
    "live": lambda folder, tree: tree,
    "orbax": through_orbax,
    "flax": lambda folder, tree: through_flax(folder, with_plain_dicts(tree)),
}


def pages(torch):
    """The README and the pages of the manual that have Python in them, with or without torch."""
    texts = {
        path: path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    }
    chosen = [
        p for p, text in texts.items() if "```python" in text and ("import torch" in text) == torch
    ]
    assert chosen
    return pytest.mark.parametrize("page", chosen, ids=lambda path: path.name)


def run_snippets(page):
    """Runs a page's Python blocks and its `optax-ema` commands, and checks its printed output."""
    namespace = {}
    blocks = re.findall(r"^```(python|sh|output)\n(.*?)^```", page.read_text(), re.M | re.S)
    for language, block in blocks:
        if language == "python":
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                exec(compile(block, page.name, "exec"), namespace)
        if language == "output":
            assert printed.getvalue() == block, printed.getvalue()
        for command in re.findall(r"^optax-ema (.*)", block, re.M):
            _cli.main(shlex.split(command, comments=True))

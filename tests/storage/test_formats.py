"""A format of several arrays needs only its own three functions."""

import types
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from optax_ema import _storage as storage
from optax_ema._storage import formats


class Scaled(NamedTuple):
    codes: jax.Array
    unit: jax.Array


def encode(value, like, noise):
    codes = jnp.floor(value / like.unit + (noise >> 16).astype(float) / 2**16)
    return Scaled(codes.astype(jnp.int8), like.unit)


@pytest.mark.parametrize("offloaded", [False, pytest.param(True, marks=pytest.mark.extras)])
def test_a_new_format_is_read_written_and_moved(monkeypatch, offloaded):
    scaled = types.SimpleNamespace(
        holds=lambda held: isinstance(held, Scaled),
        decode=lambda held: held.codes.astype(float) * held.unit,
        encode=encode,
    )
    monkeypatch.setattr(formats, "FORMATS", [scaled, *formats.FORMATS])
    held = storage.Storage(None, offloaded).placed(
        Scaled(jnp.ones(4096, jnp.int8), jnp.full(1, 2.0))
    )

    def add(held, noise, term):
        return storage.write(storage.read(held) + term, held, noise, storage.Stream.AVERAGE)

    @jax.jit
    def step(held, seed):
        return storage.move_leaves(add, {("w",): held}, seed, {("w",): 0.5}, None)["w",]

    moved = step(held, storage.seed_for(jnp.int32(0)))
    assert storage.is_offloaded(moved) == offloaded
    assert set(storage.read(moved).tolist()) == {2, 4}
    assert np.mean(storage.read(moved)) == pytest.approx(2.5, abs=0.06)

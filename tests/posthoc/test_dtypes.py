"""`merge` on narrow, packed, quantized and mixed weights, and on leaves that it reads in parts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from optax_ema import posthoc
from optax_ema._io.checkpoints import safetensors
from tests.helpers import assert_same_bits, cpu_mesh, lay_out, refused

FLOAT8 = ["e4m3fn", "e5m2", "e8m0fnu", "e4m3fnuz", "e5m2fnuz"]


def run_of(folder, *trees):
    return lay_out(folder, {f"{step}.safetensors": tree for step, tree in enumerate(trees)})


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", *(f"float8_{kind}" for kind in FLOAT8)])
def test_every_pattern_of_bits_survives_where_all_are_equal(tmp_path, dtype):
    tree = {"w": np.arange(2**16, dtype=np.uint16).view(dtype)}
    tree["signalling"] = np.uint32([0x7F80_0001, 0xFFA0_0000]).view(np.float32)
    for count in (1, 2, 3):
        assert_same_bits(posthoc.merge(run_of(tmp_path, *[tree] * count)).params, tree)


@pytest.mark.parametrize("kind", FLOAT8[:2])
def test_every_pair_of_finite_float8_has_the_nearest_mean(tmp_path, kind):
    values = np.arange(256, dtype=np.uint8).view(f"float8_{kind}")
    # Further apart than this, the cast of the expected value may round twice.
    values = values[
        abs(values.astype(np.float64)) <= 2**20 * float(jnp.finfo(values.dtype).smallest_subnormal)
    ]
    first, second = (x.ravel() for x in np.meshgrid(values, values))

    def tree(x):
        return dict(zip("abc", np.split(x, [5, 20_001]), strict=True))

    run_of(tmp_path, tree(first), tree(second), tree(first))
    exact = 0.75 * first.astype(np.float64) + 0.25 * second.astype(np.float64)
    merged = posthoc.merge(tmp_path, coefficients=[1, 1, 2]).params
    for name, expected in tree(exact.astype(values.dtype)).items():
        assert merged[name].dtype == values.dtype
        np.testing.assert_array_equal(np.float32(merged[name]), np.float32(expected))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn", "float8_e5m2fnuz"])
def test_a_large_leaf_is_read_by_rows(tmp_path, monkeypatch, dtype):
    read, sizes = safetensors.File.read, []

    def noted(file, wanted):
        arrays = read(file, wanted)
        sizes.append(sum(array.nbytes for array in arrays.values()))
        return arrays

    def tree(offset):
        # Float8 matrices that differ have no mean.
        ramp = np.arange(77).reshape((77,) if "float8" in dtype else (11, 7)) % 5 + offset
        odd = {"scalar": np.array(offset), "empty": np.zeros((0, 3))}
        return {name: x.astype(dtype) for name, x in (odd | {"w": ramp}).items()} | {
            "scale": np.float32([offset])
        }

    monkeypatch.setattr(safetensors.File, "batch_bytes", 60)
    monkeypatch.setattr(safetensors.File, "read", noted)
    assert_same_bits(posthoc.merge(run_of(tmp_path, tree(0), tree(2))).params, tree(1))
    assert max(sizes) <= 60


def test_quantized_weights_that_differ_are_refused(tmp_path):
    def tree(code, step):
        counters = {"step": np.int32([step]), "keys": np.full((3, 2), step, np.uint32)}
        return {"w": np.full((2, 2), code, np.int8), "scale": np.float32([step]), **counters}

    assert posthoc.merge(run_of(tmp_path, tree(5, 1), tree(5, 3))).params["scale"] == 2
    with refused("int8 matrix 'w' in .*0.safetensors is not the latest's"):
        posthoc.merge(run_of(tmp_path, tree(7, 1), tree(5, 2), tree(5, 4)))
    assert_same_bits(
        posthoc.merge(tmp_path, last=2).params, tree(5, 4) | {"scale": np.float32([3])}
    )


def test_a_bare_vector_and_an_empty_integer_matrix(tmp_path):
    run_of(tmp_path, *({"w": np.float32([x]), "none": np.zeros((0, 2), np.int8)} for x in (1, 3)))
    assert posthoc.merge(tmp_path, item="w").params == 2
    assert posthoc.merge(tmp_path).params["none"].shape == (0, 2)


def test_mixed_dtypes_give_the_widest(tmp_path):
    run_of(tmp_path, {"w": np.float32([1 + 2**-20])}, {"w": np.array([3], jnp.bfloat16)})
    assert_same_bits(posthoc.merge(tmp_path).params, {"w": np.float32([2 + 2**-21])})


def neighbours(exact, dtype):
    """The values of a narrow dtype just below and above each magnitude, by a search among all."""
    largest = np.array(jnp.finfo(dtype).max).view(np.uint16)
    values = np.arange(largest + 1, dtype=np.uint16).view(dtype).astype(np.float64)
    below = values[np.searchsorted(values, abs(exact), side="right") - 1]
    return below, values[np.searchsorted(values, abs(exact))]


def merged_beside_exact(folder, dtype, weights):
    values = np.random.default_rng(0).standard_normal((len(weights), 50_000)).astype(dtype)
    values[-1, ::2] *= values.dtype.type(2**-14)
    merged = posthoc.merge(run_of(folder, *({"w": x} for x in values)), coefficients=weights)
    return merged.params["w"], np.average(values.astype(np.float64), 0, weights)


WEIGHTS = [[1, 1], [1, 1, 1], [1, 1, 1, 1], [1, 2, 7]]


@pytest.mark.parametrize("weights", WEIGHTS)
def test_a_mean_is_that_in_float64_rounded_once(tmp_path, weights):
    merged, exact = merged_beside_exact(tmp_path, "float32", weights)
    assert_same_bits(merged, np.float32(exact))


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_mean_in_half_precision_is_a_neighbour_with_the_right_odds(tmp_path, dtype, weights):
    merged, exact = merged_beside_exact(tmp_path, dtype, weights)
    assert merged.dtype == dtype
    below, above = neighbours(exact, dtype)
    magnitude = np.sign(exact) * merged.astype(np.float64)
    assert np.all((magnitude == below) | (magnitude == above))
    between = above > below
    odds = (abs(exact) - below)[between] / (above - below)[between]
    rose = (magnitude == above)[between]
    for half in (odds < 0.5, odds >= 0.5):
        assert rose[half].mean() == pytest.approx(odds[half].mean(), abs=0.015)


def fine_tunes(dtype, shape=(300, 400)):
    """A base, and three models that each have a tenth of their weights one unit further out."""
    rng = np.random.default_rng(0)
    base = rng.uniform(0.5, 0.9, shape).astype(dtype)
    moved = rng.random((3, *shape)) < 0.1
    return base, (base.view(np.uint16) + moved).astype(np.uint16).view(dtype)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_merge_of_fine_tunes_keeps_their_movement(tmp_path, dtype):
    base, tuned = fine_tunes(dtype)
    merged = posthoc.merge(run_of(tmp_path, *({"w": x, "tied": x} for x in tuned))).params
    movement = merged["w"].astype(np.float64) - base.astype(np.float64)
    expected = tuned.astype(np.float64).mean(0) - base.astype(np.float64)
    assert movement.sum() / expected.sum() == pytest.approx(1, abs=0.03)
    assert not movement[expected == 0].any()
    assert_same_bits(merged["tied"], merged["w"])


@pytest.mark.usefixtures("on_the_cpu")
def test_it_is_rounded_the_same_way_by_rows_and_on_any_sharding(tmp_path, monkeypatch):
    base, tuned = fine_tunes("bfloat16")
    run_of(tmp_path, *({"w": x} for x in tuned))
    expected = posthoc.merge(tmp_path).params
    for spec in (P("x"), P(None, "x")):
        params = {"w": jax.device_put(base, NamedSharding(cpu_mesh(), spec))}
        assert_same_bits(posthoc.merge(tmp_path, params=params).params, expected)
    monkeypatch.setattr(safetensors.File, "batch_bytes", 50_000)
    assert_same_bits(posthoc.merge(tmp_path).params, expected)


def test_a_wider_mean_keeps_its_movement_in_half_precision_params(tmp_path):
    run_of(tmp_path, *({"w": np.full(40_000, 1 + x, np.float32)} for x in (0, 2**-9)))
    merged = posthoc.merge(tmp_path, params={"w": jnp.ones(40_000, jnp.bfloat16)}).params["w"]
    assert np.asarray(merged, np.float64).mean() - 1 == pytest.approx(2**-10, rel=0.05)


def test_a_long_run_of_several_batches_is_as_exact(tmp_path):
    values = np.random.default_rng(0).standard_normal((6, 700_000), np.float32)
    weights = [2, 1, 4, 1, 2, 3]
    merged = posthoc.merge(run_of(tmp_path, *({"w": x} for x in values)), coefficients=weights)
    assert_same_bits(merged.params["w"], np.float32(np.average(np.float64(values), 0, weights)))


def test_a_mean_just_past_a_tie_is_not_rounded_to_it_first(tmp_path):
    values = (2.0**13, 2.0**12, 1.5 * 2.0**12, 2.0**-16)
    run_of(tmp_path, *({"w": np.array([x], jnp.float8_e5m2)} for x in values))
    merged = posthoc.merge(tmp_path).params["w"]
    assert np.float32(merged) == 1.25 * 2**12  # Float32 would give the tie 1.125 * 2**12.


def test_wider_params_get_the_mean_before_it_is_rounded(tmp_path):
    run_of(tmp_path, *({"w": np.array([x], jnp.bfloat16)} for x in (1, 1 + 2**-7)))
    assert posthoc.merge(tmp_path, params={"w": jnp.zeros(1)}).params["w"] == 1 + 2**-8


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64", "complex64"])
@pytest.mark.parametrize("step", [0, 1, 2])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_checkpoint_that_diverged_is_named(tmp_path, bad, step, dtype):
    trees = [{"a": np.ones(2, dtype), "w": np.array([-np.inf, i], dtype)} for i in range(3)]
    trees[step]["w"][1] = bad
    with refused(f"{step}.safetensors has NaN or an infinity in 'w'"):
        posthoc.merge(run_of(tmp_path, *trees))
    merged = posthoc.merge(tmp_path, coefficients=[int(i != step) for i in range(3)])
    assert merged.params["w"].tolist() == [-np.inf, (3 - step) / 2]


@pytest.mark.parametrize("tie", [lambda x: x, jnp.copy])
def test_a_leaf_that_no_checkpoint_has_must_be_a_tie(tmp_path, tie):
    run_of(tmp_path, {"w": np.float32([1, 2])}, {"w": np.float32([3, 6])})
    weight = jnp.float32([8, 9])
    merged = posthoc.merge(tmp_path, params={"w": weight, "head": tie(weight)}).params
    assert_same_bits(merged, dict.fromkeys(("w", "head"), jnp.float32([2, 4])))
    with refused("No checkpoint has 'head', nor is that tied"):
        posthoc.merge(tmp_path, params={"w": weight, "head": weight + 1})


def test_a_frozen_copy_in_params_does_not_get_the_mean_of_its_original(tmp_path):
    run_of(tmp_path, {"student": np.float32([1, 2])}, {"student": np.float32([3, 6])})
    weight = jnp.float32([8, 9])
    with refused("No checkpoint has 'teacher'.*Pass only the part"):
        posthoc.merge(tmp_path, params={"student": weight, "teacher": weight})
    shared = np.float32([8, 9])
    merged = posthoc.merge(tmp_path, params={"student": shared, "alias": shared[:]}).params
    assert merged["alias"].tolist() == [2, 4]


@pytest.mark.parametrize("other_dtype", ["float8_e4m3fn", "bfloat16"])
def test_float8_matrices_that_differ_are_refused(tmp_path, other_dtype):
    def tree(code, scale, dtype="float8_e4m3fn"):
        return {"w": np.array([[code, np.nan]], dtype), "scale": np.float32([scale])}

    with refused("matrix 'w' in .*0.safetensors is not the latest's.*16 bits"):
        posthoc.merge(run_of(tmp_path, tree(2, 1), tree(4, 3, other_dtype)))
    merged = posthoc.merge(run_of(tmp_path, tree(4, 1), tree(4, 3))).params
    assert (float(merged["w"][0, 0]), merged["scale"]) == (4, 2)


def test_real_and_complex_weights_are_not_one_model(tmp_path):
    with refused("it has floats of shape .*not complex numbers"):
        posthoc.merge(run_of(tmp_path, {"w": np.float32([1])}, {"w": np.complex64([1j])}))

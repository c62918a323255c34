"""Checks of the lowered program: the step as a TPU's compiler would be given it.

That program is not yet optimized, so nothing here shows the bytes moved, the kernels or the
temporary memory. Only `make check-tpu` does.
"""

import functools
import re

import jax
import jax.export
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import optax_ema as oe
from tests.helpers import COLLECTIVE, assert_same_bits, cpu_mesh, python, step

pytestmark = pytest.mark.usefixtures("on_the_cpu")

SHAPES = {"bias": (512,), "embedding": (1024, 512), "kernel": (512, 512)}
PARAMETERS = 512 + 1024 * 512 + 512 * 512
AVERAGES = {
    "float32": {},
    "stride": {"update_every": 10},
    "all bfloat16": {"state_dtype": "bfloat16"},
    "eight bits": {"state_dtype": "bfloat16"},
    "offload": {"offload": True},
    "offload, stride": {"offload": True, "update_every": 10},
}


@pytest.fixture(
    params=[pytest.param(n, marks=[pytest.mark.extras] * ("offload" in n)) for n in AVERAGES]
)
def setup(request):
    if request.param == "eight bits":  # Optax's Adam needs it.
        request.getfixturevalue("standard_promotion")
    return request.param


def start(setup, sharded=False):
    dtype = AVERAGES[setup].get("state_dtype")
    optimizer = oe.nadamw(
        oe.warmup_cosine_schedule(0.0, 1e-3, 10, 100),
        weight_decay=oe.cosine_weight_decay_schedule(0.04, 0.4, 100),
        mask=oe.weight_decay_mask,
        state_dtype=dtype,
    )
    if setup == "eight bits":
        optimizer = oe.low_memory(optax.adamw(1e-3, mask=oe.weight_decay_mask), "int8")
    tx = optax.chain(optimizer, oe.ema(**AVERAGES[setup]))
    params = {name: jnp.ones(shape, dtype or "float32") for name, shape in SHAPES.items()}
    if sharded:
        params = jax.device_put(params, NamedSharding(cpu_mesh(), P("x")))
    return tx, params, tx.init(params)


def lower(tx, params, state, platform="tpu"):
    jitted = jax.jit(functools.partial(step, tx), donate_argnums=(0, 1))
    return jitted.trace(params, state, params).lower(lowering_platforms=(platform,))


def operations(parent):
    for region in parent.regions:
        for operation in (each.operation for block in region for each in block):
            yield operation
            yield from operations(operation)


def is_choice_of_platform(branch):
    """JAX may write that as a branch on constants, which is gone before a step runs."""

    def is_constant(value):
        name = getattr(value.owner, "name", "an argument")
        made_of_others = name in ("stablehlo.constant", "stablehlo.clamp", "stablehlo.case")
        return made_of_others and all(map(is_constant, value.owner.operands))

    return branch.name == "stablehlo.case" and is_constant(branch.operands[0])


@pytest.mark.versions
def test_it_lowers_with_no_float64_and_no_callback(setup):
    text = lower(*start(setup)).as_text()
    assert "f64" not in text
    assert not re.findall(r"callback|stablehlo\.(?:send|recv|infeed|outfeed)", text)


def test_in_64_bit_mode_only_scalars_are_float64(setup):
    with jax.enable_x64(True):
        text = lower(*start(setup)).as_text()
    assert set(re.findall(r"tensor<(\w*)f64>", text)) == {""}


@pytest.mark.each_once
@pytest.mark.versions
@pytest.mark.parametrize("sharded", [False, True], ids=["one device", "four"])
def test_every_parameter_and_state_leaf_is_updated_in_place(setup, sharded):
    tx, params, state = start(setup, sharded)
    lowered = lower(tx, params, state)
    arguments = re.search(r"@main\((.*?)\) ->", lowered.as_text())[1].split("%arg")[1:]
    arguments = [each for each in arguments if "jax.const" not in each]  # From JAX 0.12.2 on.
    mark = "jax.buffer_donor" if sharded else "tf.aliasing_output"
    kept = jax.tree.leaves((params, state))
    assert [mark in each for each in arguments] == [True] * len(kept) + [False] * len(params)
    # On several devices an argument is only offered, and a result of another type cannot take it.
    results = jax.tree.leaves(lowered.out_info)
    assert [(x.shape, x.dtype) for x in results] == [(x.shape, x.dtype) for x in kept]


@pytest.mark.versions
def test_a_stride_skips_its_work_and_nothing_else_branches(setup):
    module = lower(*start(setup)).compiler_ir()
    branches = [
        operation
        for operation in operations(module.operation)
        if operation.name in ("stablehlo.case", "stablehlo.if", "stablehlo.while")
        and not is_choice_of_platform(operation)
    ]
    if "stride" not in setup:
        assert not branches
        return

    def skips(branch):
        sides = ({each.operation.name for each in side.blocks[0]} for side in branch.regions)
        return any(side <= {"stablehlo.return", "stablehlo.custom_call"} for side in sides)

    (branch,) = filter(skips, branches)
    assert [tuple(result.type.shape) for result in branch.results] == list(SHAPES.values())


# Bytes a parameter on the device and on the host, and further words: counts, a product, a decay.
HELD = {
    "float32": (12, 0, 4),
    "stride": (12, 0, 4),
    "all bfloat16": (6, 0, 4),
    "eight bits": (
        4,
        0,
        4 + (2 * 512 + 4 * (1024 + 512)) // 4,
    ),  # Also the bias, and each row's top.
    "offload": (8, 4, 4),
    "offload, stride": (8, 4, 4),
}


def test_the_bytes_of_the_state(setup):
    tx, params, state = start(setup)
    on_device, on_host, scalars = HELD[setup]
    held = {False: 0, True: 0}
    for leaf in jax.tree.leaves(state):
        held[leaf.sharding.memory_kind == "pinned_host"] += leaf.nbytes
    assert held == {False: on_device * PARAMETERS + 4 * scalars, True: on_host * PARAMETERS}
    results = re.search(r"@main\(.*?\) ->(.*)", lower(tx, params, state).as_text())[1]
    assert results.count("pinned_host") == (len(SHAPES) if on_host else 0)


def test_a_sharded_step_has_no_collective_for_the_cpus_compiler(setup):
    """The lowered program shows none of the collectives that partitioning adds."""
    assert not COLLECTIVE.findall(lower(*start(setup, sharded=True), "cpu").compile().as_text())


@pytest.mark.extras  # The oldest JAX leaves the other platforms' dead code in the text.
@pytest.mark.parametrize("setup", ["all bfloat16", "eight bits"], indirect=True)
def test_rounding_multiplies_no_matrix_of_integers(setup):
    tx, params, _ = start(setup)
    params["long"] = jnp.ones((2**17, 2), jnp.bfloat16)  # The other axes' products are constants.
    text = lower(tx, params, tx.init(params)).as_text()
    shapes = set(re.findall(r"stablehlo\.multiply.* tensor<(\w*?)u?i32>", text))
    assert shapes == {"", "131072x"}


@pytest.mark.versions
@pytest.mark.parametrize("setup", ["all bfloat16", "eight bits"], indirect=True)
def test_leaves_of_one_shape_compile_to_the_same_kernels(setup):
    """A kernel that holds a constant of its leaf's own has to be compiled again for each leaf."""

    def distinct_constants(leaves):
        tx, params = start(setup)[0], [jnp.ones((1, 16, 64), jnp.bfloat16)] * leaves
        program = lower(tx, params, tx.init(params), "cpu").compile().as_text()
        kernels = program[: program.index("\nENTRY")]
        return set(re.findall(r"[su]32\[.* constant\((.*?)\)", kernels))

    assert distinct_constants(4) == distinct_constants(1) != set()


@pytest.mark.versions
def test_a_narrow_state_exports_with_a_symbolic_number_of_layers():
    tx = oe.low_memory(oe.nadam(0.1), "int8")
    run = jax.jit(lambda params: step(tx, params, tx.init(params), params))
    symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4, 64"), jnp.bfloat16)
    params = jnp.arange(512, dtype=jnp.bfloat16).reshape(2, 4, 64)
    exported = jax.export.export(jax.jit(lambda x: jax.tree.leaves(run(x))))(symbolic)
    assert_same_bits(exported.call(params), jax.tree.leaves(run(params)))


def test_every_process_lowers_the_same_programs(monkeypatch):
    def digests(seed):
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        result = python("-m", "tests.programs")
        assert result.returncode == 0, result.stderr
        return result.stdout.splitlines()

    (order, *first), (other_order, *second) = digests("1"), digests("2")
    assert order != other_order
    assert len(first) == 7
    assert first == second


@pytest.mark.versions
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_step_exports_with_symbolic_shapes(dtype):
    tx = optax.chain(
        oe.nadamw(0.1, mask=oe.weight_decay_mask, state_dtype=dtype),
        oe.add_decoupled_weight_decay(0.1, 0.1),
        oe.stochastic_rounding(),
        oe.switch_ema(oe.ema(0.5, update_every=2, state_dtype=dtype), every=2),
        oe.primal_averaging(oe.ema(0.5, state_dtype=dtype)),
    )

    @jax.jit
    def run(params):
        params, state = step(tx, params, tx.init(params), params)
        return state, oe.ema_params(state, params, name=3), oe.reset_ema(state, params, name=3)

    symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape("4, n"), jnp.dtype(dtype))
    params = jnp.arange(12, dtype=dtype).reshape(4, 3)
    assert_same_bits(jax.export.export(run)(symbolic).call(params), run(params))

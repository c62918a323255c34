"""Settings for the tests and the doctests alike."""

import gc
import os

import flax.linen
import jax
import numpy as np
import optax
import pytest

import optax_ema as oe
from tests.lower_bounds import add_missing_names

pytest_plugins = ["tests.thinning"]

add_missing_names()
# The workers, and the programs that they start, may have to share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Given a folder that is missing, from_pretrained would look for it on the hub.
os.environ["HF_HUB_OFFLINE"] = "1"
jax.config.update("jax_num_cpu_devices", 4)
# A GPU's float32 products are coarser by default.
jax.config.update("jax_default_matmul_precision", "highest")
# Writing pytest's deep stack into each operation takes a tenth of the time.
jax.config.update("jax_traceback_in_locations_limit", 0)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")


@pytest.fixture(autouse=True)
def _names_for_doctests(request, doctest_namespace):
    if not isinstance(request.node, pytest.DoctestItem):
        return
    from flax import nnx  # The core's tests also run on a JAX that is too new for NNX.

    doctest_namespace.update(flax=flax, jax=jax, jnp=jax.numpy, nnx=nnx, np=np, oe=oe, optax=optax)


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    """Runs a test with 64-bit mode off and on."""
    with jax.enable_x64(request.param == "float64"):
        yield np.dtype(request.param)


@pytest.fixture
def on_the_cpu():
    """For tests of several devices, or of what XLA makes for a CPU, on a machine with a GPU."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def standard_promotion():
    """For code that is not ours and needs it, such as optax.MultiSteps and Flax's layers."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture(autouse=True)
def _optimized_only_if_long(request):
    if request.config.getoption("quick_code"):
        is_long = bool(request.node.get_closest_marker("long"))
        jax.config.update("jax_disable_most_optimizations", not is_long)
        os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(not is_long)  # For its processes.


def pytest_addoption(parser):
    parser.addoption("--quick-code", action="store_true", help="spend less time on compiling")


def pytest_configure(config):
    # The workers leave no core free, so splitting a program among threads only adds work.
    flags = [os.environ.get("XLA_FLAGS", ""), "--xla_cpu_parallel_codegen_split_count=1"]
    # XLA's older generator of code saves a quarter of the time. JAX 0.12 no longer has it.
    if config.getoption("quick_code") and jax.__version_info__[:2] == (0, 10):
        flags.append("--xla_cpu_use_fusion_emitters=false")
    os.environ["XLA_FLAGS"] = " ".join(flags).strip()
    gc.set_threshold(100_000)  # Tracing makes many objects, and few of them are in cycles.


def pytest_collection_finish():
    gc.freeze()  # What the imports have made is never garbage, and searching it takes time.


def pytest_terminal_summary(terminalreporter):
    errors = sorted(p for r in terminalreporter.getreports("passed") for p in r.user_properties)
    for name, worst in dict(errors).items():
        terminalreporter.write_line(f"largest error: {name}: {worst:.1e}")

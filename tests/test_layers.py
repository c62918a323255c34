"""A module imports only from its own layer and those before it."""

import ast
import re

import pytest

from tests.helpers import ROOT

LAYERS = [
    "_base",
    "_sharding _names",
    "_math",
    "_storage",
    "_schedules",
    "_nadam _weight_decay _rounding _ema",
    "_state _low_memory _migrate _convert",
    "_checkpoints _shipping presets _batch_stats nnx linen posthoc pytorch _command __init__",
]
LAYER_OF = {name: index for index, names in enumerate(LAYERS) for name in names.split()}
OPTIONAL = {"etils", "flax", "orbax", "safetensors", "torch", "tqdm"}
MODULES = sorted(path.relative_to(ROOT) for path in (ROOT / "optax_ema").rglob("*.py"))


def imports(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "A relative import hides its layer."
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def too_late(source, part):
    """The imports in `source` that a module in that part of the package may not make."""

    def layer(name):
        package, inner, *_ = [*name.split("."), "__init__"]
        if package == "optax_ema":
            return LAYER_OF.get(inner, len(LAYERS) - 1)
        return len(LAYERS) - 1 if package in OPTIONAL else 0

    return [name for name in imports(source) if layer(name) > LAYER_OF[part]]


@pytest.mark.parametrize("module", MODULES, ids=str)
def test_no_module_imports_from_a_later_layer(module):
    assert not too_late((ROOT / module).read_text(), module.parts[1].removesuffix(".py"))


@pytest.mark.parametrize(
    "line",
    [
        "from optax_ema._state.read import ema_params",
        "from optax_ema import _nadam",
        "import optax_ema",
        "def f():\n    import flax.nnx",
    ],
)
def test_the_check_sees_each_form_of_import(line):
    assert too_late(line, "_math")


def test_the_core_uses_no_name_that_the_tests_add_to_old_versions():
    added = {"jax.enable_x64", "jax.shard_map", "optax.tree", "optax.partition"}
    for module in MODULES:
        nodes = ast.walk(ast.parse((ROOT / module).read_text()))
        assert not added & {ast.unparse(n) for n in nodes if isinstance(n, ast.Attribute)}


def test_only_storage_knows_its_formats_its_noise_and_the_hosts_memory():
    hidden = re.compile(r"_storage\.\w|_math\.rounding|pinned_host|memory_kind|memory\.Space")
    knowing = {module.parts[1] for module in MODULES if hidden.search((ROOT / module).read_text())}
    assert knowing == {"_storage"}

"""A module imports from the rows above its own, and only public names from beside it."""

import ast
import re

import pytest

from tests.helpers import ROOT

ROWS = [
    "_base",
    "_sharding",
    "_names",
    "_math",
    "_storage",
    "_schedules",
    "_rounding",
    "_nadam _weight_decay _ema",
    "_state",
    "_low_memory _migrate",
    "_convert",
    "_checkpoints",
    "_shipping",
    "presets",
    "_batch_stats",
    "nnx linen posthoc pytorch",
    "_command __init__",
]
ROW_OF = {part: index for index, row in enumerate(ROWS) for part in row.split()}
ON_DISK = {"_checkpoints", "_shipping", "posthoc"}
# The packages that the core does without, and the parts that may import each.
OPTIONAL = dict.fromkeys(("etils", "orbax", "safetensors"), ON_DISK)
OPTIONAL |= {"flax": {"nnx", "linen"}, "torch": {"_convert"}, "tqdm": {"_shipping", "_command"}}
MODULES = sorted(path.relative_to(ROOT) for path in (ROOT / "optax_ema").rglob("*.py"))


def part_of(module):
    return module.parts[1].removesuffix(".py")


def imports(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "A relative import hides its row."
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def is_allowed(name, part):
    package, *keys = name.split(".")
    if package != "optax_ema":
        return part in OPTIONAL.get(package, {part})
    other = keys[0] if keys and keys[0] in ROW_OF else "__init__"
    if other != part and ROW_OF[other] == ROW_OF[part]:
        return not any(key.startswith("_") for key in keys)
    return ROW_OF[other] <= ROW_OF[part]


def test_each_part_of_the_package_has_a_row():
    assert set(map(part_of, MODULES)) == ROW_OF.keys()


def test_no_import_runs_upward_or_sideways():
    found = ((module, name) for module in MODULES for name in imports((ROOT / module).read_text()))
    assert not [
        f"{module}: {name}" for module, name in found if not is_allowed(name, part_of(module))
    ]


@pytest.mark.parametrize(
    ("part", "line"),
    [
        ("_math", "from optax_ema._state.read import ema_params"),
        ("_math", "from optax_ema import _nadam"),
        ("_math", "from optax_ema import ema"),
        ("_math", "import optax_ema"),
        ("_math", "def f():\n    import flax.nnx"),
        ("_base", "from optax_ema._sharding.placing import whole_along"),
        ("posthoc", "from optax_ema._command import verbs"),
        ("pytorch", "def f():\n    from optax_ema.posthoc._mixing import sums"),
        ("_low_memory", "from optax_ema._migrate import migrate"),
    ],
)
def test_the_check_sees_each_form_of_import(part, line):
    (name,) = imports(line)
    assert not is_allowed(name, part)


def test_the_core_uses_no_name_that_the_tests_add_to_old_versions():
    added = {"jax.enable_x64", "jax.shard_map", "optax.tree", "optax.partition"}
    for module in MODULES:
        nodes = ast.walk(ast.parse((ROOT / module).read_text()))
        assert not added & {ast.unparse(n) for n in nodes if isinstance(n, ast.Attribute)}


def test_only_storage_knows_its_formats_its_noise_and_the_hosts_memory():
    hidden = re.compile(r"_storage\.\w|_math\.rounding|pinned_host|memory_kind|memory\.Space")
    knowing = {module.parts[1] for module in MODULES if hidden.search((ROOT / module).read_text())}
    assert knowing == {"_storage"}

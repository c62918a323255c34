"""Rules for the source that neither ruff nor import-linter can check."""

import ast
import re

from tests.helpers import ROOT

PACKAGE = ROOT / "optax_ema"
SOURCES = {path.relative_to(PACKAGE): path.read_text() for path in PACKAGE.rglob("*.py")}


def test_the_core_uses_no_name_that_the_tests_add_to_old_versions():
    added = {"jax.enable_x64", "jax.shard_map", "optax.tree", "optax.partition"}
    for source in SOURCES.values():
        nodes = ast.walk(ast.parse(source))
        assert not added & {ast.unparse(n) for n in nodes if isinstance(n, ast.Attribute)}


def test_only_storage_knows_the_hosts_memory():
    hidden = re.compile(r"pinned_host|memory_kind|memory\.Space")
    knowing = {path.parent.as_posix() for path, source in SOURCES.items() if hidden.search(source)}
    assert knowing == {"_common/storage"}

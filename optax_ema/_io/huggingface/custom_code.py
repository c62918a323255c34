"""Finding the Python files that a model with custom code is loaded from.

A config names such code as in `"auto_map": {"AutoModel": "modeling.MyModel"}`. The model then needs
modeling.py, all that it imports from the folder, and the vocabularies that those files name. The
files are parsed, and never run. In this file, "module" means a Python module.
"""

import ast
import json
import re
from collections.abc import Iterable, Iterator

import jax

from optax_ema._io.checkpoints.listing import DiskEntry
from optax_ema._io.checkpoints.stored import reporting_read_errors

_DOTTED_NAME = re.compile(r"[\w-]+(\.[\w-]+)*")
_VOCABULARY_SUFFIXES = (".txt", ".json", ".model", ".vocab")


def files_named_by(configs: Iterable[DiskEntry], folder: DiskEntry) -> list[DiskEntry]:
    """Returns the code in `folder` that its configs name, and all that this code needs there."""
    collector = _CodeCollector(folder)
    for config in configs:
        for class_path in _class_paths(config):
            module_name = class_path.rpartition(".")[0]
            collector.add_module(folder, module_name)
    return list(collector.files)


def _class_paths(file: DiskEntry) -> list[str]:
    """Returns the classes that a config names, each as "module.Class"."""
    with reporting_read_errors(file.path):
        # This avoids the size limit of `file.json`, which a tokenizer's config may exceed.
        config = json.loads(file.path.read_bytes())
        if isinstance(config, list):  # The modules.json of sentence-transformers.
            mentions = [entry.get("type") for entry in config]
        else:
            pipelines = config.get("custom_pipelines") or {}
            mentions = [config.get("auto_map")]
            mentions += [pipeline.get("impl") for pipeline in pipelines.values()]
        # The names lie in dicts and lists, as in {"AutoTokenizer": ["tokens.Slow", None]}.
        names = jax.tree.leaves(mentions)
    return [name for name in names if isinstance(name, str)]


class _CodeCollector:
    """Follows imports within a model's folder.

    Attributes:
        files: The files found so far. It is a dict only to serve as an ordered set.
    """

    def __init__(self, top: DiskEntry) -> None:
        self._top = top
        self.files: dict[DiskEntry, None] = {}

    def add_module(self, package: DiskEntry, dotted_name: str) -> None:
        """Adds each file that importing a name from the folder `package` would run.

        For "kernels.fast.g", those are kernels/__init__.py and kernels/fast.py. A name that has no
        file, such as "torch" or the function "g", adds nothing.
        """
        is_in_another_repository = "--" in dotted_name  # As in "someone/model--modeling".
        if is_in_another_repository or not _DOTTED_NAME.fullmatch(dotted_name):
            return
        first, _, rest = dotted_name.partition(".")
        if f"{first}.py" in package.entries:
            self._add_source_file(package.entries[f"{first}.py"])
        if first in package.entries:
            subpackage = package.entries[first]
            if "__init__.py" in subpackage.entries:
                self._add_source_file(subpackage.entries["__init__.py"])
            self.add_module(subpackage, rest)  # An empty `rest` is no dotted name, and ends this.

    def _add_source_file(self, file: DiskEntry) -> None:
        """Adds a Python file, the modules that it imports, and the vocabularies that it names."""
        if file in self.files:
            return
        self.files[file] = None
        with reporting_read_errors(file.path):
            nodes = list(ast.walk(ast.parse(file.path.read_bytes())))

        for package, dotted_name in self._imports(file, nodes):
            self.add_module(package, dotted_name)

        # A tokenizer's code names its vocabulary in a string, as in {"vocab_file": "words.txt"}.
        constants = {node.value for node in nodes if isinstance(node, ast.Constant)}
        for name, entry in self._top.entries.items():
            if name.endswith(_VOCABULARY_SUFFIXES) and name in constants:
                self.files[entry] = None

    def _imports(self, file: DiskEntry, nodes: list[ast.AST]) -> Iterator[tuple[DiskEntry, str]]:
        """Yields each dotted name that a file imports, after the folder that it starts from."""
        for node in nodes:
            if isinstance(node, ast.Import):
                for alias in node.names:
                    yield self._top, alias.name
            elif isinstance(node, ast.ImportFrom):
                package = self._package_of_import(file, node.level)
                if package is not None:
                    for alias in node.names:
                        yield package, _imported_name(node.module, alias.name)

    def _package_of_import(self, file: DiskEntry, level: int) -> DiskEntry | None:
        """Returns the folder that a `from` with `level` leading dots in `file` starts from.

        It returns None if that lies above the model's folder.
        """
        if level == 0:
            return self._top
        parts = file.path.relative_to(self._top.path).parts
        if level > len(parts):
            return None
        return self._top.at("/".join(parts[:-level]))


def _imported_name(module: str | None, name: str) -> str:
    """Returns the dotted name of `from module import name`, where `name` may be a submodule.

    `from . import ops` has no module, and gives "ops". `from .layers import *` gives "layers".
    """
    if name == "*":
        return module or ""
    return f"{module}.{name}" if module else name

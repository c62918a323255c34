"""The `rename` argument, which gives a model's weights other paths.

`migrate` uses it between an old state and a new one, and `pytorch.by_name` between torch's tensors
and a pytree. Renaming comes first, and `stacks` then works on the renamed paths.

`rename` is a function of the whole name, or a dict of prefixes. A prefix matches whole keys.

    rule                        rename                      old path    new paths
    A prefix is replaced.       {"a": "x/y"}                a/w         x/y/w
    Other paths stay.           {"a": "x/y"}                ab/w        ab/w
    The longest prefix wins.    {"a": "x", "a/b": "y"}      a/b/w       y/w
    None drops the leaf.        {"a": None}                 a/w         none
    A tuple splits a tensor.    {"qkv": ("q", "k", "v")}    qkv/w       q/w, k/w, v/w
    An inner prefix also        {"h": "x", "mlp": "ffn"},   h/0/mlp/w   x/0/ffn/w
      matches further on.         of which "mlp" is inner

Only `by_name` uses the last two rules. It makes a prefix inner if no name starts with it.
"""

import itertools
from collections.abc import Callable, Collection, Container, Mapping

from optax_ema._common.trees import ancestors, is_under
from optax_ema._common.types import Path, Unchecked

_LINEN_COLLECTIONS = ("params", "batch_stats")


def split_path(name: str) -> Path:
    """Splits a name at its slashes, and drops empty keys: "a/b/" gives `("a", "b")`."""
    return tuple(key for key in name.split("/") if key)


def strip_collection(keys: Path) -> Path:
    """Returns the path without the leading `params` or `batch_stats` of Linen's collections."""
    while keys and keys[0] in _LINEN_COLLECTIONS:
        keys = keys[1:]
    return keys


def matching_prefixes(keys: Path, prefixes: Container[Path]) -> list[Path]:
    """Returns those of `prefixes` that the path `keys` starts with, the longest first."""
    return [prefix for prefix in reversed(ancestors(keys)) if prefix in prefixes]


class Rename:
    """The checked `rename` argument. Call it with an old name to get the new paths.

    Attributes:
        prefixes: Maps each old prefix to its new prefixes: none if it is dropped, and several if it
            is split. It is empty if `rename` is None or a function.

    Examples:
        >>> rename = Rename({"body": "backbone/encoder", "head": None})
        >>> rename("body/kernel"), rename("head/kernel")
        ([('backbone', 'encoder', 'kernel')], [])
    """

    def __init__(
        self, rename: Unchecked, split: Callable[[str], Path] = split_path, may_split: bool = False
    ) -> None:
        """Checks `rename`, and parses its prefixes.

        Args:
            rename: What the user passed: None, a dict of prefixes, or a function of the name.
            split: Turns a name into a path. For torch's names it splits at dots too.
            may_split: Whether an old name may be split into several new ones, as a fused tensor is.
        """
        self._split = split
        self._may_split = may_split
        self._function = rename if callable(rename) else None
        self.prefixes: dict[Path, list[Path]] = {}
        if rename is None or callable(rename):
            return

        if not (isinstance(rename, Mapping) and all(isinstance(old, str) for old in rename)):
            raise TypeError(
                f'rename is {rename!r}. Pass a dict of prefixes, as {{"old/path": "new/path"}}, '
                "or a function of the name."
            )
        for old, new in rename.items():
            self.prefixes[split(old)] = self._parse_new_names(old, new)

    def applies_to(self, name: str) -> bool:
        """Returns whether `rename` is a function, or has a prefix that `name` starts with."""
        return self._function is not None or is_under(self._split(name), self.prefixes)

    def __call__(self, name: str, inner: Collection[Path] = ()) -> list[Path]:
        """Returns the new paths of `name`: usually one, none if dropped, or several if split.

        Args:
            name: The old name.
            inner: Those keys of `self.prefixes` that also match in the middle of a name.
        """
        if self._function is not None:
            return self._parse_new_names(name, self._function(name))
        return self._replace_prefixes(self._split(name), self.prefixes, inner)

    def _replace_prefixes(
        self, keys: Path, at_start: Collection[Path], inner: Collection[Path]
    ) -> list[Path]:
        """Renames a path's head by the prefixes `at_start`, and its tail by those in `inner`."""
        if not keys or not at_start:
            return [keys]

        matching = matching_prefixes(keys, at_start)
        if matching:
            head = matching[0]
            new_heads = self.prefixes[head]
        else:  # The first key stays, and the search resumes at the next one.
            head = keys[:1]
            new_heads = [head]

        tail = keys[len(head) :]
        new_tails = self._replace_prefixes(tail, at_start=inner, inner=inner)
        pairs = itertools.product(new_heads, new_tails)
        return [new_head + new_tail for new_head, new_tail in pairs]

    def _parse_new_names(self, old: str, new: Unchecked) -> list[Path]:
        """Returns the paths in `new`, which is what the user's dict or function gave for `old`."""
        if new is None:
            return []
        is_split = self._may_split and isinstance(new, tuple | list)
        names = new if is_split else [new]
        if not all(isinstance(name, str) for name in names):
            raise TypeError(
                f"rename gave {new!r} for {old!r}. Give the new path as text, or None to leave "
                "it out."
            )
        return [self._split(name) for name in names]

"""Stage 2 of pairing: finds the tensors of each leaf, by their names alone.

There are three passes. Each sees only the leaves and the tensors that the earlier ones left over.

2a. A leaf takes a single tensor: `h/0/fc/kernel` takes `h.0.fc.weight`.
2b. A leaf takes the layers of a stack that `stacked` lists. With `stacked={"h": 0}`,
    `h/fc/kernel` takes `h.0.fc.weight`, `h.1.fc.weight` and so on.
2c. A leaf takes the layers of any other stack, where any number in a name may count layers.
    `h.0.mlp.0.weight` may be a layer of `h/mlp/0/kernel`, of `h/0/mlp/kernel` or of `h/mlp/kernel`.

Each pass compares the names exactly at first, and then in ever looser spellings, so the closest
spelling wins. A leaf `scale` takes a tensor `scale` before it would take `weight`. The looser
spellings are the combinations of these three rules:

2d. The last key may be a synonym. The leaf `norm/scale` matches `norm.weight`, and failing that
    `norm.gamma`.
2e. The leaf's path may lose its wrappers: `params/fc/bias` and `module/fc/bias` match `fc.bias`.
2f. A layer's number may be written in other ways: `a/layers/0/bias`, `a_0/bias` and
    `a/layers_0/bias` all match `a.0.bias`.

A spelling pairs a leaf only if exactly one leaf and one candidate are spelled that way. So with the
leaves `scale` and `embedding`, and only the tensor `weight`, neither leaf gets it.

2g. There is one exception, for a list of lists. The leaf `h/1/kernel` may stack `h.0.1.weight` and
    `h.1.1.weight`, or `h.1.0.weight` and `h.1.1.weight`. It takes the stack that fits its shape.
    If both do, `stacked` must say which is meant.
"""

import collections
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

from optax_ema._common.names import split_path, strip_collection
from optax_ema._common.stacks import LayerGroup, Stacks
from optax_ema._common.types import Path
from optax_ema._io.convert.specs import LeafSpec, TensorSpec, split_name
from optax_ema._io.convert.tensors import clean_name

# Rule 2d. Both tables lead from a last key to torch's usual name for it. A leaf that is
# to be transposed must also be a kernel to `layouts.leaf_kind`, and one that may be either a
# kernel or an embedding must be known to `orientation._evidence_from_fit`.
_LEAF_SYNONYMS = {
    "kernel": "weight",
    "scale": "weight",
    "embedding": "weight",
    "w": "weight",
    "b": "bias",
    "mean": "running_mean",
    "var": "running_var",
}
_TENSOR_SYNONYMS = {"gamma": "weight", "beta": "bias"}


class TensorPart(NamedTuple):
    """A whole tensor, or one of the parts into which `rename` splits a fused one.

    Attributes:
        name: The tensor's name.
        position: An index into its `target_paths`. It is 1 for the `k` of `qkv`, and 0 if the
            tensor is not fused.
    """

    name: str
    position: int


# The tensors of one leaf: the layers of a stack, or a single tensor, whose `counts` are `()`.
TensorGroup: TypeAlias = LayerGroup[TensorPart]


# Returns the one among several stacks that the leaf at a path takes, or None (rule 2g).
ChooseStack: TypeAlias = Callable[[Path, list[TensorGroup]], TensorGroup | None]


def match_names(
    leaves: Mapping[Path, LeafSpec],
    tensors: Mapping[str, TensorSpec],
    stacks: Stacks,
    choose_stack: ChooseStack,
) -> dict[Path, TensorGroup]:
    """Returns the tensors of each leaf that has any, in the order of `leaves`."""
    unmatched_leaves = {path: leaf.keys for path, leaf in leaves.items()}
    unmatched_parts: dict[TensorPart, Path] = {}
    for name, tensor in tensors.items():
        for position, keys in enumerate(tensor.target_paths):
            unmatched_parts[TensorPart(name, position)] = keys

    passes = (
        _single_tensors,  # Rule 2a.
        stacks.layer_groups,  # Rule 2b.
        functools.partial(stacks.layer_groups, unlisted=True),  # Rule 2c.
    )
    matched: dict[Path, TensorGroup] = {}
    for make_candidates in passes:
        if not unmatched_leaves:
            break
        candidates = make_candidates([(keys, part) for part, keys in unmatched_parts.items()])
        new_matches = _match_closest_spellings(unmatched_leaves, candidates, choose_stack)
        for path, group in new_matches.items():
            matched[path] = group
            del unmatched_leaves[path]
            for part in group.by_numbers.values():
                unmatched_parts.pop(part, None)  # Two groups of one pass may share a tensor.
    return {path: matched[path] for path in leaves if path in matched}


def _single_tensors(parts: list[tuple[Path, TensorPart]]) -> list[TensorGroup]:
    """Returns a group for each tensor by itself, which lies in no stack."""
    return [LayerGroup(keys, (), (), {(): part}) for keys, part in parts]


class _Spelling(NamedTuple):
    """One way to rewrite the names of both sides before they are compared."""

    leaf_synonyms: Mapping[str, str]  # Rule 2d.
    tensor_synonyms: Mapping[str, str]  # Rule 2d.
    strips_wrappers: bool  # Rule 2e.
    normalizes_numbers: bool  # Rule 2f.

    def of_leaf(self, keys: Path) -> Path:
        """Returns a leaf's keys in this spelling."""
        if self.strips_wrappers:
            keys = _strip_wrappers(keys)
        keys = _replace_last_key(keys, self.leaf_synonyms)
        return _normalize_numbers(keys) if self.normalizes_numbers else keys

    def of_tensor(self, keys: Path) -> Path:
        """Returns a tensor's keys in this spelling. Its wrappers were stripped as it was read."""
        keys = _replace_last_key(keys, self.tensor_synonyms)
        return _normalize_numbers(keys) if self.normalizes_numbers else keys


def _spellings() -> Iterator[_Spelling]:
    """Yields the twelve spellings, from the exact one to the loosest."""
    for normalizes_numbers in (False, True):
        for strips_wrappers in (False, True):
            yield _Spelling({}, {}, strips_wrappers, normalizes_numbers)
            yield _Spelling(_LEAF_SYNONYMS, {}, strips_wrappers, normalizes_numbers)
            yield _Spelling(_LEAF_SYNONYMS, _TENSOR_SYNONYMS, strips_wrappers, normalizes_numbers)


def _match_closest_spellings(
    leaf_keys: Mapping[Path, Path], candidates: list[TensorGroup], choose_stack: ChooseStack
) -> dict[Path, TensorGroup]:
    """Returns each leaf's candidate, by the first spelling in which the two match only each other.

    Args:
        leaf_keys: The `LeafSpec.keys` of each leaf, by its path.
        candidates: The groups of tensors to choose from. Each is chosen at most once.
        choose_stack: Decides among several stacks of one name.
    """
    unmatched_leaves = dict(leaf_keys)
    unmatched_candidates = dict(enumerate(candidates))
    matched = {}
    for spelling in _spellings():
        if not unmatched_leaves:
            break
        leaves_spelled = collections.defaultdict(list)
        for path, keys in unmatched_leaves.items():
            leaves_spelled[spelling.of_leaf(keys)].append(path)
        candidates_spelled = collections.defaultdict(list)
        for index, group in unmatched_candidates.items():
            candidates_spelled[spelling.of_tensor(group.keys)].append(index)

        for spelled_keys, paths in leaves_spelled.items():
            indices = candidates_spelled[spelled_keys]
            groups = [candidates[index] for index in indices]
            if len(paths) == 1 and len(groups) > 1 and all(group.stacks for group in groups):
                chosen = choose_stack(paths[0], groups)
                indices = [index for index in indices if candidates[index] is chosen]
            if len(paths) == 1 and len(indices) == 1:
                matched[paths[0]] = unmatched_candidates.pop(indices[0])
                del unmatched_leaves[paths[0]]
    return matched


def _replace_last_key(keys: Path, synonyms: Mapping[str, str]) -> Path:
    """Returns `keys` with the last one replaced, if it has a synonym."""
    if keys and keys[-1] in synonyms:
        return (*keys[:-1], synonyms[keys[-1]])
    return keys


def _strip_wrappers(keys: Path) -> Path:
    """Returns `keys` without Linen's `params` or `batch_stats`, and without torch's wrappers."""
    dotted_name = ".".join(strip_collection(keys))
    return split_name(clean_name(dotted_name))


def _normalize_numbers(keys: Path) -> Path:
    """Returns `keys` with `a/layers/0`, `a_0` and `a/layers_0` all written as `a/0`."""
    path = "/".join(keys)
    # Make each trailing number a key of its own: `a_0` becomes `a/0`, and `a_0_1` becomes `a/0/1`.
    path = re.sub(r"_(?=\d+(/|$|_\d))", "/", path)
    # Drop `layers` before a number: `a/layers/0` and `a/layers/layers/0` become `a/0`.
    path = re.sub(r"(^|/)(layers/)+(?=\d+(/|$))", "/", path)
    return split_path(path)

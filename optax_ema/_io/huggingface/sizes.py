"""The check that an export's config describes its tensors, so that the new folder loads.

The config does not say which entry gives which axis, so the sizes are compared. A tensor that grows
from 16 to 19 rows needs an entry that goes from 16 to 19. An entry may also give a part of the
size: `intermediate_size` is half the rows of a fused `gate_up_proj`, and OPT has two rows beyond
its `max_position_embeddings`.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from optax_ema._common.types import Shape
from optax_ema._io.checkpoints import models
from optax_ema._io.huggingface import aliases
from optax_ema._io.huggingface.model_folder import ModelFolder

_VOCABULARY_BIAS = re.compile(r"(lm_head|predictions)(\.decoder)?\.bias|final_logits_bias")
_CLASSIFIER = re.compile(r"(^|\.)(classifier(\.\d+|\.out_proj)?|score|fc|head)\.(weight|bias)$")
_LAYER_COUNT = re.compile(r"n_layers?|(num_)?(hidden|encoder|decoder)_layers|num_layers")
_LABEL_COUNTS = ("num_labels", "id2label", "num_classes")


class _SizeChange(NamedTuple):
    """An entry that the user has set to a whole number. `old` is None if the config lacked it."""

    entry: str
    old: int | None
    new: int

    def explains(self, old_size: int, new_size: int) -> bool:
        """Returns whether this change takes an axis from one size to the other."""
        if self.new == new_size:
            return self.old != self.new
        if not self.old:
            return False
        if "position" in self.entry and new_size - self.new == old_size - self.old:
            return True
        return old_size * self.new == new_size * self.old


def check_sizes(
    like: ModelFolder, new_shapes: Mapping[str, Shape], entries: Mapping[str, Any]
) -> None:
    """Raises an error unless the user's entries for the config and the changed shapes agree.

    Args:
        like: The existing folder.
        new_shapes: The shape of each tensor whose shape changes.
        entries: The user's entries.
    """
    config = like.config
    if models.ADAPTER_CONFIG in like.folder.entries and new_shapes and not config:
        name = next(iter(new_shapes))
        raise ValueError(
            f"{name!r} would have the shape {new_shapes[name]}, which the adapter's config does "
            "not describe. Let PEFT save an untrained adapter of the new size, and pass it as like."
        )
    if not config:  # Nothing states the sizes.
        return

    is_timm_model = "architecture" in config and "num_classes" in config
    sets_labels = "num_labels" in entries or "id2label" in entries
    if is_timm_model and sets_labels and "num_classes" not in entries:
        raise ValueError(
            "like is a timm model, which reads neither num_labels nor id2label. Pass config with "
            "num_classes, and perhaps label_names."
        )
    if "transformers_version" in config:
        # transformers saves all of a model's own entries, so it would not read a new one.
        known = {*config, *_LABEL_COUNTS}
        entries = {entry: value for entry, value in entries.items() if entry in known}
    changes = list(_size_changes(config, entries))
    for name, shape in new_shapes.items():
        _check_is_explained(name, like.lazy_tensors[name].shape, shape, changes)
    for change in changes:
        _check_tensors_follow(change, like, new_shapes)


def _size_changes(config: Mapping[str, Any], entries: Mapping[str, Any]) -> Iterator[_SizeChange]:
    """Yields the sizes among `entries`, also in inner configs and in lists."""
    for entry, new in entries.items():
        old = config.get(entry)
        if entry in ("num_labels", "id2label"):
            old_count = _label_count(config)
            new_count = len(new) if entry == "id2label" else int(new)
            yield _SizeChange(entry, old_count, new_count)
        elif isinstance(new, Mapping):
            yield from _size_changes(old if isinstance(old, Mapping) else {}, new)
        elif not entry.endswith(("_id", "_index", "_step")):  # Such as eos_token_id.
            old_numbers = _whole_numbers(old)
            for index, number in enumerate(_whole_numbers(new)):
                old_number = old_numbers[index] if index < len(old_numbers) else None
                yield _SizeChange(entry, old_number, number)


def _label_count(config: Mapping[str, Any]) -> int | None:
    """Returns the number of labels. A config of transformers leaves them out if there are two."""
    if config.get("id2label"):
        return len(config["id2label"])
    return config.get("num_labels", 2 if "model_type" in config else None)


def _whole_numbers(value: Any) -> list[int]:
    """Returns an integer or a list of them as a list, and any other value as an empty one."""
    items = value if isinstance(value, list | tuple) else [value]
    numbers = []
    for item in items:
        if not isinstance(item, list | tuple) and np.asarray(item).dtype.kind in "iu":
            numbers += np.ravel(item).tolist()
    return numbers


def _check_is_explained(
    name: str, old_shape: Shape, new_shape: Shape, changes: list[_SizeChange]
) -> None:
    """Raises an error unless an entry has the new size of each axis that changes."""
    for old_size, new_size in zip(old_shape, new_shape, strict=True):
        if old_size == new_size or any(change.explains(old_size, new_size) for change in changes):
            continue
        raise ValueError(
            f"{name!r} would have the shape {new_shape} for {old_shape}, but no entry of config "
            f"has the new size, so the folder would not load. Pass config with the entry of "
            f"config.json that gives it, such as vocab_size or num_labels, set to {new_size}."
        )


def _check_tensors_follow(
    change: _SizeChange, like: ModelFolder, new_shapes: Mapping[str, Shape]
) -> None:
    """Raises an error if the vocabulary, the labels or the depth change without their tensors."""
    if change.old == change.new:
        return
    if change.old and change.new > change.old and _LAYER_COUNT.fullmatch(change.entry):
        raise ValueError(
            f"config raises {change.entry} from {change.old} to {change.new}, but like has no "
            "tensors for the new layers. Let transformers save a model of the new size, and pass "
            "it as like."
        )
    for name, tensor in like.lazy_tensors.items():
        if name in new_shapes or not _depends_on(name, change.entry):
            continue
        rows = tensor.shape[-1:] if name.endswith("bias") else tensor.shape[:1]
        if rows == (change.old,):
            raise ValueError(
                f"config changes {change.entry} from {change.old} to {change.new}, but {name!r} "
                f"would keep the shape {tensor.shape}, so the folder would not load. Pass that "
                "tensor in params, in the new size."
            )


def _depends_on(name: str, entry: str) -> bool:
    """Returns whether a tensor is named like one that has a row for each token, or each label."""
    if entry == "vocab_size":
        is_weight = aliases.is_embedding(name) or aliases.is_certain_head(name)
        return is_weight or bool(_VOCABULARY_BIAS.search(name))
    return entry in _LABEL_COUNTS and bool(_CLASSIFIER.search(name))

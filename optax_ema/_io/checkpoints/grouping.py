"""Telling the checkpoints in a folder from the other entries that have numbers in their names.

The entries are grouped by the pattern of their names (see steps.py). The rules:

1. A group with a trainer's checkpoint or an Orbax checkpoint is a series, and then no other group
   is. So `mean2.safetensors` and `mean3.safetensors` are ignored beside `checkpoint-500/`.
2. Otherwise, a group with a readable model is a series, as `gpt2-500.safetensors` and
   `gpt2-900.safetensors` are. There are two exceptions:

   a. Some numbers count the parts of one checkpoint: the shard `layers-0.safetensors` that an index
      lists, `2_Dense/` of sentence-transformers, `model_1.safetensors` of accelerate, and
      `text_encoder_2/` of a diffusers pipeline.
   b. Single entries, such as `mean2.safetensors` or `t5/`, do not turn a model's folder into a run.
"""

import collections
import re

from optax_ema._io.checkpoints import models, safetensors, steps
from optax_ema._io.checkpoints.listing import DiskEntry


def candidate_series(folder: DiskEntry) -> list[list[DiskEntry]]:
    """Returns each group of entries that could be a run's checkpoints.

    A run's folder has one, and a model's folder has none. More than one is ambiguous.
    """
    groups = _group_by_pattern(folder)
    known_series = [group for group in groups if any(map(_is_known_checkpoint, group))]
    if known_series:
        return known_series

    part_names = _names_of_own_parts(folder)
    series = []
    for group in groups:
        members = [entry for entry in group if entry.name not in part_names]
        if any(models.is_model(entry) for entry in members):
            series.append(members)
    if _are_strays_beside_a_model(folder, series):
        return []
    return series


def _group_by_pattern(folder: DiskEntry) -> list[list[DiskEntry]]:
    """Groups the entries that have a number in their name by the pattern of that name."""
    groups = collections.defaultdict(list)
    for entry in folder.entries.values():
        if steps.numbers_in(entry.name):
            groups[steps.pattern_of(entry.name)].append(entry)
    return list(groups.values())


def _is_known_checkpoint(entry: DiskEntry) -> bool:
    """Returns whether an entry is a trainer's checkpoint or an Orbax checkpoint (rule 1)."""
    # A file counts only if it is safetensors, since `step_5.pt` is often an optimizer's state.
    # A broken link counts, so that it is reported and not silently skipped.
    may_be_weights = (
        entry.is_folder or safetensors.names_whole_model(entry.name) or not entry.path.exists()
    )
    if may_be_weights and steps.is_trainer_name(entry.name):
        return True
    return entry.is_orbax


def _names_of_own_parts(folder: DiskEntry) -> set[str]:
    """Returns the names of the entries that are parts of the folder's own model (rule 2a)."""
    weight_files = models.weight_files(folder)
    names = {module.name for module in models.modules(folder)}
    if weight_files:
        preferred = weight_files[0]
        names.add(preferred.name)
        names.update(safetensors.weight_map(preferred).values())

    # These files show one save of accelerate, one of the Trainer, or a diffusers pipeline. Each
    # numbers its further models: model_1.safetensors beside model.safetensors, or text_encoder_2.
    if folder.has_name_starting_with("random_states_", "trainer_state.json", "model_index.json"):
        for name in folder.entries:
            unnumbered_name = re.sub(r"_\d+\b", "", name)
            if unnumbered_name in folder.entries:
                names.add(name)
    return names


def _are_strays_beside_a_model(folder: DiskEntry, groups: list[list[DiskEntry]]) -> bool:
    """Returns whether each group is a single entry, and the folder has another model (rule 2b)."""
    if not groups or any(len(group) > 1 for group in groups):
        return False
    if models.has_weights(folder):
        return True
    stray_names = {group[0].name for group in groups}
    return any(name not in stray_names for name in models.subfolders(folder))

"""The check that no tensor keeps its old value in an export, unless the user has said it may."""

import json
from collections.abc import Collection, Mapping

from optax_ema._common.messages import short_list
from optax_ema._io.convert import tensors
from optax_ema._io.convert.pairing import TensorPairing
from optax_ema._io.convert.ties import are_equal, tied_names
from optax_ema._io.huggingface import aliases
from optax_ema._io.huggingface.model_folder import ModelFolder

_MAX_TIED_LENGTH = 80  # In characters, so that an error message stays short.


def check_no_stale_tensors(
    pairing: TensorPairing, like: ModelFolder, following: Collection[str]
) -> None:
    """Raises an error for a tensor that has no leaf, follows no other, and is not frozen.

    Args:
        pairing: Its `unused` has the tensors without a leaf, less the buffers and the frozen ones.
        like: The existing folder.
        following: The tensors that take the value of another.
    """
    stale = [name for name in pairing.unused if name not in following]
    if not stale:
        return

    statistics = [name for name in stale if name.endswith(tensors.STATISTICS)]
    if statistics:
        raise ValueError(
            f"These tensors of like would keep their old values: {short_list(statistics)}. "
            "Training changes batch statistics, so pass the model's whole state, which --item "
            "names in a checkpoint. Only if their layers never ran in training mode, name them as "
            "frozen."
        )

    patterns = tensors.patterns_for(stale, list(following))
    twins = tied_names(stale, pairing.used_shapes, like)
    twins |= aliases.usual_sources(like, stale, among=pairing.used_shapes)
    if twins:
        raise ValueError(
            f"Tensors of like have no leaf, and {next(iter(twins))!r} may be tied to one that has. "
            f"If they are frozen, pass frozen={patterns} (--frozen). For one weight under two "
            f"names, pass tied={_tied_argument(twins, stale, like)} (--tied)."
        )
    raise ValueError(
        "These tensors of like have no leaf, and would keep their old values: "
        f"{short_list(stale)}. Pass all that has changed, which --item names in a checkpoint. If "
        f"they have not changed, pass frozen={patterns} (--frozen)."
    )


def _tied_argument(twins: Mapping[str, str], stale: list[str], like: ModelFolder) -> str:
    """Returns a `tied` for the first few twins, as text that a user can paste."""
    entries: dict[str, str] = {}
    for alias, source in twins.items():
        if any(alias.startswith(f"{module}.") for module in entries):
            continue
        module, source_module = _widest_twin_modules(alias, source, set(stale), like)
        longer = entries | {module: source_module}
        if entries and len(json.dumps(longer)) > _MAX_TIED_LENGTH:
            break  # The next error shows the rest.
        entries = longer
    return json.dumps(entries, ensure_ascii=False)


def _widest_twin_modules(
    alias: str, source: str, stale: Collection[str], like: ModelFolder
) -> tuple[str, str]:
    """Returns the outermost modules around two equal tensors, of which one is a stale copy.

    For `teacher.fc.weight` and `student.fc.weight`, those may be `teacher` and `student`.
    """
    module, _, key = alias.rpartition(".")
    source_module, _, source_key = source.rpartition(".")
    if not module or not source_module or key != source_key:
        return alias, source
    inside = [name for name in like if name.startswith(f"{module}.")]
    for name in inside:
        twin = source_module + name.removeprefix(module)
        if name not in stale or twin not in like or not are_equal(like[name], like[twin]):
            return alias, source
    return _widest_twin_modules(module, source_module, stale, like)

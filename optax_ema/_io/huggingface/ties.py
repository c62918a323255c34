"""Decides which tensors of an export take another's new value, and whether a tie must be undone.

Equal values alone are no tie, since a frozen copy of a layer has them too. The ties are those that
`aliases.py` finds in `like`, and those that the user names in `tied`. The rules for an alias and
its source are these:

1. An alias without a leaf follows its source, even if a wildcard in `frozen` matches it. If
   `frozen` has its exact name, it keeps its old value.
2. A source without a leaf follows an alias that has one, unless it is frozen. But an embedding
   never follows its head, since it may be frozen beside a head that was trained.
3. An alias with a value of its own follows its source if the two are still equal, so that they get
   the same rounding.
4. If they differ, the folder must not tie them when it is loaded. A decoder-only model is untied in
   its config. For any other model that its config ties, it is an error.

Two tensors that are made from the very same array get the same rounding too.
"""

import json
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from optax_ema._common.messages import short_list
from optax_ema._common.types import Leaf, Path, Unchecked
from optax_ema._io.convert.pairing import TensorPairing
from optax_ema._io.convert.tensors import clean_name
from optax_ema._io.convert.ties import are_equal
from optax_ema._io.huggingface import aliases
from optax_ema._io.huggingface.aliases import LM_HEAD, TIE_ENTRY
from optax_ema._io.huggingface.model_folder import ModelFolder


class Ties(NamedTuple):
    """What the ties mean for an export.

    Attributes:
        sources: For each tensor that takes another's value, that other one, which follows none.
        is_untied: Whether the new config must say that the head is no longer tied.
    """

    sources: dict[str, str]
    is_untied: bool


def named_ties(tied: Unchecked, like: ModelFolder) -> dict[str, str]:
    """Returns the source of each tensor that `tied` names, by itself or by one of its modules."""
    entries = {} if tied is None else tied
    if not _maps_text_to_text(entries):
        raise TypeError(
            f"tied is {tied!r}. Pass a dict from each alias to the name that it is tied to, as "
            '{"head.weight": "embed.weight"}.'
        )
    sources = {}
    unstored_heads = aliases.unstored_heads(like) if entries else {}
    for given_alias, given_source in entries.items():
        alias = clean_name(given_alias)
        if alias not in like and unstored_heads.keys() & {alias, f"{alias}.weight"}:
            continue  # It is tied already.
        names = [name for name in like if name == alias or name.startswith(f"{alias}.")]
        if not names:
            raise ValueError(
                f"tied (--tied) has {given_alias!r}, which is no tensor or module of like. Pass "
                f"names from its files, such as {short_list(like)}."
            )
        for name in names:
            source = clean_name(given_source) + name.removeprefix(alias)
            if source not in like or like[source].shape != like[name].shape:
                raise ValueError(
                    f"tied (--tied) ties {name!r} to {source!r}, but like has no such tensor of "
                    "the same shape. Pass the name of the tensor whose new value it is to get."
                )
            sources[name] = source
    return sources


def with_possible_heads(
    like: ModelFolder, pairing: TensorPairing, frozen: Collection[str], entries: Mapping[str, Any]
) -> ModelFolder:
    """Returns a tied folder with the head that it does not store, if the export may need one.

    It may if the head has a leaf, if `frozen` has its exact name, or if `entries` end the tie.
    """
    wanted = {clean_name(pattern) for pattern in frozen}
    if _asks_to_untie(entries):
        wanted.add(LM_HEAD)
    heads = {}
    for head, embedding in aliases.unstored_heads(like).items():
        if head in wanted or head in pairing.used_shapes:
            heads[head] = embedding
    return like.with_aliases(heads) if heads else like


def find_ties(
    pairing: TensorPairing,
    like: ModelFolder,
    *,
    named: Mapping[str, str],
    frozen: Collection[str],
    entries: Mapping[str, Any],
    new_value: Callable[[str], np.ndarray],
) -> Ties:
    """Applies the rules in this module's docstring.

    Args:
        pairing: Says which tensors have leaves.
        like: The existing folder, with any head that it may have to gain.
        named: The result of `named_ties`.
        frozen: The user's glob patterns.
        entries: The user's entries for the config.
        new_value: Returns a tensor as its leaves give it, or its old value if it has none.
    """
    with_leaves = pairing.used_shapes.keys()
    pairs = aliases.stored_aliases(like, preferred=with_leaves) | like.added
    pairs = {alias: source for alias, source in pairs.items() if named.get(source) != alias}
    pairs = _with_leafless_sources_following(pairs | dict(named), pairing, named)
    exactly_frozen = {clean_name(pattern) for pattern in frozen} - named.keys()

    own = [alias for alias in pairs if alias in with_leaves or alias in exactly_frozen]
    sources = {alias: source for alias, source in pairs.items() if alias not in own}  # Rule 1.
    is_untied = False
    for alias in own:
        source = _end_of_chain(pairs[alias], sources)
        if source in pairing.unused:
            continue  # It is not known to be frozen, which `check_no_stale_tensors` reports.
        if are_equal(new_value(alias), new_value(source)):
            if source != alias:
                sources[alias] = source  # Rule 3.
        elif alias in named:
            raise ValueError(
                f"tied (--tied) ties {alias!r} to {source!r}, but params has other values for it. "
                "Leave it out of tied to export both, or out of params to export only the second."
            )
        else:
            is_untied |= _must_untie(like, alias, source, entries)  # Rule 4.

    if _asks_to_untie(entries):
        for head, embedding in like.added.items():
            is_untied |= _must_untie(like, head, embedding, entries)
    return Ties({alias: _end_of_chain(alias, sources) for alias in sources}, is_untied)


def with_ties_by_identity(
    sources: Mapping[str, str], pairing: TensorPairing, leaves: Mapping[Path, Leaf]
) -> dict[str, str]:
    """Returns `sources`, in which a tensor also follows an earlier one that is the same array."""
    first_names: dict[Hashable, str] = {}
    extended = dict(sources)
    for name, (piece, *other_pieces) in pairing.pieces_by_tensor.items():
        is_whole_leaf = not other_pieces and not piece.layer and name not in pairing.transforms
        if not is_whole_leaf or name in sources or piece.path not in leaves:
            continue
        identity = (_identity_of(leaves[piece.path]), piece.layout)
        first_name = first_names.setdefault(identity, name)
        if first_name != name:
            extended[name] = first_name
    return {alias: _end_of_chain(alias, extended) for alias in extended}


def _with_leafless_sources_following(
    pairs: dict[str, str], pairing: TensorPairing, named: Collection[str]
) -> dict[str, str]:
    """Returns `pairs`, with a tie turned around where only its alias has a leaf (rule 2)."""
    pairs = dict(pairs)
    for alias, source in list(pairs.items()):
        if alias in named or aliases.is_head(alias):
            continue
        if alias in pairing.used_shapes and source in pairing.unused and source not in pairs:
            del pairs[alias]
            pairs[source] = alias
    return pairs


def _end_of_chain(name: str, sources: Mapping[str, str]) -> str:
    """Returns the tensor that this one follows, directly or through others, or else itself."""
    seen = set()
    while name in sources:
        if name in seen:
            raise ValueError(
                f"tied (--tied) ties {name!r} to itself, perhaps through others. Tie each alias "
                "to a tensor that has a leaf."
            )
        seen.add(name)
        name = sources[name]
    return name


def _must_untie(like: ModelFolder, alias: str, source: str, entries: Mapping[str, Any]) -> bool:
    """Returns whether the config must change for an alias to differ from its source (rule 4)."""
    if not aliases.is_transformers_model(like) or not aliases.may_tie_head(like):
        return False
    # transformers 5 writes this entry for T5, whose config is then always tied. It tells an untied
    # T5 by a stored head with other values.
    is_stored_head = aliases.is_head(alias) and alias not in like.added
    if is_stored_head and "scale_decoder_outputs" in like.config:
        return False
    if not aliases.is_head(alias):
        remedy = f"If your model has only the first, pass tied={json.dumps({source: alias})}."
    elif not aliases.can_untie(like, alias, source):
        remedy = (
            f"For this kind of model, {TIE_ENTRY} may change more than the head. Export like a "
            "folder of it that is not tied, and stores a head of its own."
        )
    elif entries.get(TIE_ENTRY):
        remedy = f"Leave {TIE_ENTRY} out of config."
    else:
        return True
    raise ValueError(
        f"{alias!r} is to be apart from {source!r}, but the config ties the two. {remedy}"
    )


def _asks_to_untie(entries: Mapping[str, Any]) -> bool:
    return TIE_ENTRY in entries and not entries[TIE_ENTRY]


def _identity_of(leaf: Leaf) -> Hashable:
    """Returns what is the same for one array under two names, as for tied torch tensors."""
    if isinstance(leaf, np.ndarray):
        return leaf.ctypes.data, leaf.shape, leaf.strides, leaf.dtype
    return id(leaf)


def _maps_text_to_text(entries: Unchecked) -> bool:
    if not isinstance(entries, Mapping):
        return False
    return all(isinstance(text, str) for text in (*entries, *entries.values()))

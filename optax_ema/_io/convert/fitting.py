"""Making a `Pairing`: names choose each leaf's tensors, and shapes show how they lie in it."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from optax_ema._common.messages import short_list
from optax_ema._common.names import LayerGroup, Rename, Stacks, check_stack_axes
from optax_ema._common.trees import format_path
from optax_ema._common.types import Leaf, Path, Shape
from optax_ema._io.convert import layouts, spelling, tensors
from optax_ema._io.convert.calling import MissingTensorError, ShapeMismatchError
from optax_ema._io.convert.layouts import Layout
from optax_ema._io.convert.pairing import Piece, TensorPairing
from optax_ema._io.convert.spelling import Part
from optax_ema._io.convert.tensors import matches
from optax_ema._io.convert.through import Through

_BUFFERS = ("inv_freq", "masked_bias", tensors.EXTRA_STATE)


class Rules(NamedTuple):
    """The options of `by_name`."""

    rename: Rename
    in_out: tuple[str, ...]
    stacks: Stacks
    ignore: tuple[str, ...]
    through: Through


class Slot(NamedTuple):
    """A leaf, by its name. One that is not wanted only shows how the others are laid out."""

    name: str
    form: Leaf
    is_wanted: bool = True

    @property
    def keys(self) -> Path:
        return spelling.keys_of(self.name)


class Fitting:
    """`forms` has the tensors' shapes and dtypes. In `slack` axes, a leaf may differ from them."""

    def __init__(
        self, rules: Rules, slots: Mapping[Path, Slot], forms: Mapping[str, Leaf], slack: int
    ) -> None:
        self._rules, self._slots, self._forms, self._slack = rules, slots, forms, slack
        self._spelled = spelling.renamed(forms, rules.rename)
        self._excused = {n for n in forms if not self._spelled[n] or matches(n, rules.ignore)}
        passed = {name: rules.through.passages(name, x.shape) for name, x in forms.items()}
        self._passages = {name: passages for name, (passages, _) in passed.items() if passages}
        self._shapes = {name: shape for name, (_, shape) in passed.items()}

    def pairing(self, remedy: str) -> TensorPairing:
        """`remedy` is for a leaf without a tensor."""
        keys = {path: slot.keys for path, slot in self._slots.items()}
        runs = spelling.runs_of(keys, self._spelled, self._rules.stacks)
        wanted = dict.fromkeys(path for path, slot in self._slots.items() if slot.is_wanted)
        if lacking := [self._slots[path].name for path in wanted if path not in runs]:
            spare = self._spare({name for run in runs.values() for name, _ in run.layers})
            raise MissingTensorError(
                f"Leaves without a tensor: {short_list(lacking)}. Tensors without a leaf: {short_list(spare)}. "
                f"{remedy}"
            )
        options = {}
        for path in runs:
            try:
                runs[path], options[path] = self._fitted(path, runs[path])
            except ValueError:
                if path in wanted:
                    raise
        parts = self._parts(runs, self._oriented(runs, options))
        sent = {name: {piece.path for piece in own.values()} for name, own in parts.items()}
        joined = {
            n: self._joined(n, parts[n]) for n in self._forms if sent.get(n, set()) & wanted.keys()
        }
        return TensorPairing(
            {path: slot.form for path, slot in self._slots.items()},
            {name: shape for name, (_, shape) in joined.items()},
            [piece for pieces, _ in joined.values() for piece in pieces],
            {name: each for name, each in self._passages.items() if name in joined},
            sent,
            self._spare(joined),
            self._excused - joined.keys(),
            [name for name, (pieces, _) in joined.items() if self._is_guess(pieces[0])],
        )

    def _spare(self, used: Iterable[str]) -> list[str]:
        left = self._forms.keys() - self._excused.union(used)
        return [name for name, x in self._forms.items() if name in left and not is_buffer(name, x)]

    def _is_guess(self, piece: Piece) -> bool:
        name, is_oblong = piece.name, len(set(self._shapes[piece.name])) == 2
        is_known = layouts.shown_by_bias(name, self._shapes) or matches(name, self._rules.in_out)
        return piece.layout.is_in_out and is_oblong and not is_known

    def _fitted(self, path: Path, run: LayerGroup[Part]) -> tuple[LayerGroup[Part], list[Layout]]:
        """A stack that is too short for all its tensors does without the excused ones."""
        try:
            return run, self._options(path, run)
        except ValueError:
            kept = {n: part for n, part in run.by_numbers.items() if part[0] not in self._excused}
            if not kept:
                raise
        return run._replace(by_numbers=kept), self._options(path, run._replace(by_numbers=kept))

    def _options(self, path: Path, run: LayerGroup[Part]) -> list[Layout]:
        keys, shape = self._slots[path].keys, self._slots[path].form.shape
        names, last = [name for name, _ in run.layers], "".join(keys[-1:])
        name, tensor = names[0], self._shapes[names[0]]
        if (odd := [n for n in names if self._shapes[n] != tensor]) or run.is_ragged:
            fault = f"{odd[0]!r} has {self._shapes[odd[0]]}" if odd else "some are missing"
            raise ShapeMismatchError(
                f"The layers of {format_path(keys)} make no stack: {name!r} has the shape {tensor}, and "
                f"{fault}. Use rename= to move the odd ones to leaves of their own."
            )
        # A tensor that has the leaf's own name has its layout too.
        is_kernel = last in ("kernel", "w") and spelling.keys_of(name)[-1:] != (last,)
        kind = "kernel" if is_kernel else "bias" * (last in ("bias", "b"))
        given, is_part = self._rules.stacks.axes_in(run, len(shape)), len(self._spelled[name]) > 1
        check_stack_axes(
            keys, shape, given, run.counts, "Name further layers in ignore= or frozen=."
        )
        found = layouts.fitting(shape, tensor, kind, run.counts, given, is_part, self._slack)
        if is_kernel and len(tensor) == 2 and matches(name, self._rules.in_out):
            found = [layout for layout in found if layout.is_in_out]
        elif False in layouts.shown_by_bias(name, self._shapes):
            found = [layout for layout in found if not layout.is_in_out]
        if (ways := len({layout.axes for layout in found})) != 1 and None in given:
            raise ShapeMismatchError(
                f"{format_path(keys)} has the shape {shape}, in which {len(names)} tensors like {name!r}, "
                f"of {tensor}, can be stacked in {ways or 'no'} ways. Pass by_name the axis in "
                "stacked=. Name further layers in ignore= or frozen=."
            )
        if not found:
            raise self._misfit(name, f"{format_path(keys)}, of {shape}")
        return found

    def _misfit(self, name: str, leaves: str) -> ShapeMismatchError:
        return ShapeMismatchError(
            f"{name!r} has the shape {self._shapes[name]}, which does not fit {leaves}. For a new "
            "head or a grown vocabulary, load without that leaf, and pass save_like a config=. For "
            "another layout, pass by_name a through=."
        )

    def _oriented(
        self, runs: Mapping[Path, LayerGroup[Part]], options: Mapping[Path, list[Layout]]
    ) -> dict[Path, Layout]:
        """A kernel that fits both transposed and not is as the others of its module are."""
        known = {name: layouts.shown_by_bias(name, self._shapes) for name in self._shapes}
        ways = {
            path: {layout.is_in_out: layout for layout in each} for path, each in options.items()
        }
        for path, (first, *_) in options.items():
            is_matrix = first.is_in_out or first.order == (1, 0)
            if is_matrix and len(ways[path]) == 1 and len(set(first.shape)) == 2:
                # A `w` may be an embedding, which says nothing for certain about the kernels.
                shown = {first.is_in_out, first.is_in_out and self._slots[path].keys[-1] != "w"}
                known |= {name: known[name] or shown for name, _ in runs[path].layers}
        modules = layouts.Modules(known, bool(self._rules.in_out))

        def chosen(path: Path) -> Layout:
            if len(ways[path]) == 1 or not self._slots[path].is_wanted:
                return options[path][0]
            name, _ = runs[path].layers[0]
            return ways[path][modules.is_in_out(name)]

        return {path: chosen(path) for path in options}

    def _parts(
        self, runs: Mapping[Path, LayerGroup[Part]], chosen: Mapping[Path, Layout]
    ) -> dict[str, dict[int, Piece]]:
        parts: dict[str, dict[int, Piece]] = {}
        for path, layout in chosen.items():
            numbered = zip(runs[path].layers, np.ndindex(runs[path].counts), strict=True)
            for (name, index), numbers in numbered:
                layer = dict(zip(layout.axes, numbers, strict=True))
                parts.setdefault(name, {})[index] = Piece(name, path, layer, layout, 0)
        return parts

    def _joined(self, name: str, parts: Mapping[int, Piece]) -> tuple[list[Piece], Shape]:
        """The pieces of a tensor, one after another along its output axis, and its shape."""
        if len(paths := self._spelled[name]) == 1:
            return [parts[0]], parts[0].layout.shape
        if lacking := [keys for index, keys in enumerate(paths) if index not in parts]:
            raise MissingTensorError(
                f"rename splits {name!r} by the sizes of its leaves, but there is none for "
                f"{format_path(lacking[0])}. Make by_name from all the parameters."
            )
        pieces, axis = [parts[index] for index in sorted(parts)], int(parts[0].layout.is_in_out)
        *starts, size = np.cumsum([0, *(piece.layout.shape[axis] for piece in pieces)]).tolist()
        shapes = {(*s[:axis], size, *s[axis + 1 :]) for s in (p.layout.shape for p in pieces)}
        if len(shapes) > 1 or layouts.differing(min(shapes), self._shapes[name]) > self._slack:
            raise self._misfit(name, f"its parts, which add up to {min(shapes)}")
        return [p._replace(start=at) for p, at in zip(pieces, starts, strict=True)], shapes.pop()


def is_buffer(name: str, form: Leaf) -> bool:
    """Whether it is one of the constants that torch models save, and that no training changes."""
    is_mask = f".{name}".endswith(".attn.bias") and len(form.shape) == 4
    return is_mask or name.endswith(_BUFFERS) or not jnp.issubdtype(form.dtype, jnp.inexact)

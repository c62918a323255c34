"""The option `through` of `by_name`: a user's pairs of functions that transform a tensor.

In `{"*norm.weight": (lambda x: x + 1, lambda x: x - 1)}`, the first function is applied when a
matching tensor is loaded, and the second undoes it when the tensor is exported. Both work in
torch's layout: on a whole tensor, which is not yet split, transposed or stacked.
"""

import enum
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np

from optax_ema._common.dtypes import compute_dtype
from optax_ema._common.types import Shape, Unchecked
from optax_ema._io.convert.tensors import matches_any_glob

ArrayFunction: TypeAlias = Callable[[np.ndarray], np.ndarray]

# How far a round trip may move a value: relative above a magnitude of 1, and absolute below it.
_TOLERANCE = 1e-6
_BLOCK_ELEMENTS = 2**18  # The elements that are compared at once.


class Effect(enum.Enum):
    """What a transform does to values, which decides how it treats an optimizer's moments."""

    REARRANGES = enum.auto()  # It moves them or pads them with zeros. Moments move with them.
    ADDS_CONSTANT = enum.auto()  # That does not change a gradient, so moments skip it.
    COMPUTES = enum.auto()  # Anything else, such as scaling. It is an error for moments.


class TensorTransform(NamedTuple):
    """One entry of `through`, for the tensors of one shape.

    Attributes:
        pattern: The entry's glob pattern.
        load_function: Transforms a tensor that is loaded.
        export_function: Undoes `load_function` for a tensor that is exported.
        input_shape: The shape that `load_function` is given.
    """

    pattern: str
    load_function: ArrayFunction
    export_function: ArrayFunction
    input_shape: Shape

    def load(self, name: str, tensor: np.ndarray) -> np.ndarray:
        """Returns the transformed tensor, or raises an error if an export would not restore it."""
        result = _call_on_copy(self.load_function, tensor)
        restored = _call_on_copy(self.export_function, result)
        if not _is_restored(restored, tensor):
            raise ValueError(
                f"through[{self.pattern!r}] does not undo itself: {name!r} comes back with another "
                "shape or other values. Pass a second function that reverses the first."
            )
        return result

    def export(self, array: np.ndarray) -> np.ndarray:
        """Returns `array` with the transform undone."""
        return _call_on_copy(self.export_function, array)

    def effect(self) -> Effect:
        """Returns what `load_function` does, as one run on zeros and one on whole numbers show."""
        # None of the numbers is zero, so any zero in the output can be taken for padding.
        numbers = np.random.default_rng(0).integers(1, 256, self.input_shape).astype(np.float32)
        with np.errstate(all="ignore"):
            offset = _call_on_copy(self.load_function, np.zeros_like(numbers))
            without_offset = _call_on_copy(self.load_function, numbers) - offset

        if offset.any():
            has_same_shape = without_offset.shape == numbers.shape
            if has_same_shape and np.allclose(without_offset, numbers, rtol=1e-5):
                return Effect.ADDS_CONSTANT
            return Effect.COMPUTES

        sorted_outputs = np.sort(without_offset[without_offset != 0])
        if np.array_equal(sorted_outputs, np.sort(numbers, axis=None)):
            return Effect.REARRANGES
        return Effect.COMPUTES


class Through:
    """The option `through`, after validation."""

    def __init__(self, through: Unchecked) -> None:
        entries = {} if through is None else through
        if not isinstance(entries, Mapping) or not all(map(_is_valid_entry, entries.items())):
            raise TypeError(
                f"through is {through!r}. Pass a dict from glob patterns to pairs of functions, "
                'as {"*norm.weight": (lambda x: x + 1, lambda x: x - 1)}.'
            )
        self._entries = entries
        self._output_shapes: dict[TensorTransform, Shape] = {}

    def transforms_for(self, name: str, shape: Shape) -> tuple[list[TensorTransform], Shape]:
        """Returns the transforms that match a tensor, in their order, and its shape after them."""
        transforms = []
        for pattern, (load_function, export_function) in self._entries.items():
            if matches_any_glob(name, [pattern]):
                transform = TensorTransform(pattern, load_function, export_function, shape)
                transforms.append(transform)
                shape = self._output_shape(transform)
        return transforms, shape

    def _output_shape(self, transform: TensorTransform) -> Shape:
        """Returns the shape that a transform gives, which a single run on zeros finds out."""
        if transform not in self._output_shapes:
            zeros = np.zeros(transform.input_shape, np.float32)
            with np.errstate(all="ignore"):
                self._output_shapes[transform] = _call_on_copy(transform.load_function, zeros).shape
        return self._output_shapes[transform]


def transforms_for_moments(
    name: str, effects: Mapping[TensorTransform, Effect], *, is_trained: bool
) -> list[TensorTransform]:
    """Returns the transforms that apply to a tensor's moments: all but those that add a constant.

    Args:
        name: The tensor's name.
        effects: The tensor's transforms in order, each with its effect.
        is_trained: Whether it has real moments. A frozen tensor has only zeros in their place, so
            a transform that computes is no error for it.
    """
    kept = []
    for transform, effect in effects.items():
        if effect is Effect.COMPUTES and is_trained:
            raise ValueError(
                f"through[{transform.pattern!r}] scales {name!r}, or does more than one thing to "
                "it. Moments do not transform as weights do. Let each pair either rearrange or add "
                "a constant, and scale in your model instead."
            )
        if effect is not Effect.ADDS_CONSTANT:
            kept.append(transform)
    return kept


def widened(dtype: np.dtype) -> np.dtype:
    """Returns the dtype in which a tensor reaches a transform: float32 or wider for a float."""
    return compute_dtype(dtype) if jnp.issubdtype(dtype, jnp.inexact) else dtype


def _call_on_copy(function: ArrayFunction, array: np.ndarray) -> np.ndarray:
    """Calls a user's function on a widened copy of `array`, which it may change in place."""
    return np.asarray(function(array.astype(widened(array.dtype))))


def _is_restored(restored: np.ndarray, original: np.ndarray) -> bool:
    """Returns whether a round trip has kept a tensor's shape, and its values within tolerance."""
    if restored.shape != original.shape:
        return False
    # The comparison is in 64 bits, so blocks keep its temporary arrays small.
    block_count = original.size // _BLOCK_ELEMENTS + 1
    restored_blocks = np.array_split(restored.reshape(-1), block_count)
    original_blocks = np.array_split(original.reshape(-1), block_count)
    return all(map(_is_close, restored_blocks, original_blocks))


@np.errstate(invalid="ignore")
def _is_close(restored: np.ndarray, original: np.ndarray) -> bool:
    """Returns whether all values are close. An infinity must be equal, and a NaN is skipped."""
    original = original.astype(np.complex128 if np.iscomplexobj(original) else np.float64)
    allowed_error = _TOLERANCE * np.maximum(1, abs(original))
    is_near = np.isfinite(original) & (abs(restored - original) <= allowed_error)
    return bool(np.all(is_near | (restored == original) | np.isnan(original)))


def _is_valid_entry(entry: tuple[Unchecked, Unchecked]) -> bool:
    """Returns whether an item of `through` is a pattern with a pair of functions."""
    pattern, pair = entry
    is_pair = isinstance(pair, Sequence) and len(pair) == 2 and all(map(callable, pair))
    return isinstance(pattern, str) and is_pair

"""The argument `through`: a user's functions of a tensor, for the way in and for the way out."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np

from optax_ema._common.dtypes import compute_dtype
from optax_ema._common.types import Leaf, Shape, Unchecked
from optax_ema._io.convert.tensors import matches

Function: TypeAlias = Callable[[np.ndarray], np.ndarray]
_TOLERANCE = 1e-6
_BLOCK = 2**18  # The elements that are compared at once.


class TensorTransform(NamedTuple):
    """One pair of functions, for the tensors of one shape."""

    pattern: str
    way_in: Function
    way_out: Function
    shape: Shape

    def inward(self, name: str, tensor: np.ndarray) -> np.ndarray:
        result = _call(self.way_in, tensor)
        back, count = _call(self.way_out, result), tensor.size // _BLOCK + 1
        blocks = (np.array_split(x.reshape(-1), count) for x in (back, tensor))
        if back.shape != tensor.shape or not all(map(_is_close, *blocks)):
            raise ValueError(
                f"through[{self.pattern!r}] does not undo itself: {name!r} comes back with another "
                "shape or other values. Pass a second function that reverses the first."
            )
        return result

    def outward(self, array: np.ndarray) -> np.ndarray:
        return _call(self.way_out, array)

    def effect(self) -> str:
        """What it does, as a run on zeros and one on whole numbers show."""
        numbers = np.random.default_rng(0).integers(1, 256, self.shape).astype(np.float32)
        with np.errstate(all="ignore"):
            offset = _call(self.way_in, np.zeros_like(numbers))
            moved = _call(self.way_in, numbers) - offset
        if not offset.any() and np.array_equal(np.sort(moved[moved != 0]), np.sort(numbers, None)):
            return "rearranges"
        is_shift = moved.shape == numbers.shape and np.allclose(moved, numbers, rtol=1e-5)
        return "adds" if is_shift and offset.any() else "computes"


class Through:
    def __init__(self, through: Unchecked) -> None:
        self._pairs = {} if through is None else through
        if not (isinstance(self._pairs, Mapping) and all(map(_is_entry, self._pairs.items()))):
            raise TypeError(
                f"through is {through!r}. Pass a dict from shell patterns to pairs of functions, "
                'as {"*norm.weight": (lambda x: x + 1, lambda x: x - 1)}.'
            )
        self._shapes: dict[TensorTransform, Shape] = {}

    def passages(self, name: str, shape: Shape) -> tuple[list[TensorTransform], Shape]:
        """All that match the tensor, in their order, and its shape after them."""
        found = []
        for pattern, (way_in, way_out) in self._pairs.items():
            if matches(name, [pattern]):
                found.append(passage := TensorTransform(pattern, way_in, way_out, shape))
                if passage not in self._shapes:
                    with np.errstate(all="ignore"):
                        self._shapes[passage] = _call(way_in, np.zeros(shape, np.float32)).shape
                shape = self._shapes[passage]
        return found, shape


def for_moments(
    name: str, effects: Mapping[TensorTransform, str], is_trained: bool
) -> list[TensorTransform]:
    """The passages that a tensor's moments take. An offset does not change a gradient."""
    if is_trained and (odd := [p.pattern for p, effect in effects.items() if effect == "computes"]):
        raise ValueError(
            f"through[{odd[0]!r}] scales {name!r}, or does more than one thing to it. Moments do "
            "not transform as weights do. Let each pair either rearrange or add a constant, and "
            "scale in your model instead."
        )
    return [passage for passage, effect in effects.items() if effect != "adds"]


@np.errstate(invalid="ignore")
def _is_close(back: Leaf, tensor: Leaf) -> bool:
    x = tensor.astype(np.complex128 if np.iscomplexobj(tensor) else np.float64)
    is_near = np.isfinite(x) & (abs(back - x) <= _TOLERANCE * np.maximum(1, abs(x)))
    return bool(np.all(is_near | (back == x) | np.isnan(x)))


def widened(dtype: np.dtype) -> np.dtype:
    return compute_dtype(dtype) if jnp.issubdtype(dtype, jnp.inexact) else dtype


def _call(function: Function, x: np.ndarray) -> np.ndarray:
    return np.asarray(function(x.astype(widened(x.dtype))))  # A copy, which it may change.


def _is_entry(entry: tuple[Unchecked, Unchecked]) -> bool:
    pattern, pair = entry
    is_pair = isinstance(pair, Sequence) and len(pair) == 2 and all(map(callable, pair))
    return isinstance(pattern, str) and is_pair

"""Finds where each element of a user's `convert`'s result comes from, so that it can be inverted.

Take `convert = lambda x: {"bias": x["b"], "kernel": x["w"].T}`, with `b` of (2,) and `w` of (2, 2).

1. Every element of the state dict gets a number, one tensor after another. `b` is `[0, 1]`, and `w`
   is `[[2, 3], [4, 5]]`.
2. `convert` is run on those numbers. `kernel` comes out as `[[2, 4], [3, 5]]`, which shows where
   each of its elements comes from. These numbers, flattened, are the leaf's *origins*.
3. `convert` is run on the real weights, to check that it only moves them. Each output must have the
   value at its origin, and a tensor that is used at all must have each element used exactly once.

To export, `inverse.py` then writes each element of a leaf back to its origin.

A large number would not survive step 2 if `convert` casts to half precision. So the numbers are
split into digits in base 1,024, and `convert` is run once for each digit. The number 2,051 is
2 * 1,024 + 3, so it is sent as the digit 3 in the first run, and as 2 in the second. Each digit is
encoded as a float that bfloat16 and float16 both hold exactly: 0 as 128, 1 as 129, and so on. An
output that is not one of those floats shows that `convert` pads or does arithmetic.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from optax_ema._common.dtypes import BFLOAT16
from optax_ema._common.trees import format_path
from optax_ema._common.types import Path, Shape
from optax_ema._io.convert import calling
from optax_ema._io.convert.calling import Convert
from optax_ema._io.convert.probing import run_quietly
from optax_ema._io.convert.tensors import Arrays

_DIGIT_BITS = 10
_BASE = 2**_DIGIT_BITS
# The digit d is encoded as the d-th bfloat16 from 128 up. Those are whole numbers below 2**15,
# which float16 holds too. A bfloat16 is the top 16 bits of a float32, so adding 2**16 to the bits
# of a float32 gives the next one.
_FLOAT32_BITS_OF_128 = 0x4300_0000
_BFLOAT16_SPACING = 2**16
_ENCODED_DIGIT_BITS = _FLOAT32_BITS_OF_128 + _BFLOAT16_SPACING * np.arange(_BASE, dtype=np.uint32)
_ENCODED_DIGITS = _ENCODED_DIGIT_BITS.view(np.float32).astype(np.float16)

_CHUNK = 2**20  # The elements that are worked on at once, which bounds the temporary memory.


class Segment(NamedTuple):
    """Some elements of a leaf that all come from one tensor.

    Attributes:
        name: The tensor's name.
        in_tensor: Their positions in the flattened tensor.
        in_leaf: Their positions in the flattened leaf, in the same order.
    """

    name: str
    in_tensor: np.ndarray
    in_leaf: slice | np.ndarray


class ElementNumbering:
    """A number for every element of a state dict, one tensor after another (step 1).

    Attributes:
        names: The tensors' names, in order.
        shapes: The shape of each tensor.
        total: The number of elements in all the tensors.
    """

    def __init__(self, arrays: Arrays) -> None:
        self.names = list(arrays)
        self.shapes = {name: array.shape for name, array in arrays.items()}
        sizes = [array.size for array in arrays.values()]
        self._starts = np.cumsum([0, *sizes])  # The number of each tensor's first element.
        self.total = int(self._starts[-1])

    def encoded_digits(self, shift: int) -> Arrays:
        """Returns a state dict in which each element is its number's digit at the bit `shift`."""
        arrays = {name: np.empty(shape, np.float16) for name, shape in self.shapes.items()}
        for start, array in zip(self._starts, arrays.values(), strict=False):
            for chunk in _chunks(array.size):
                numbers = np.arange(start + chunk.start, start + chunk.stop)
                array.reshape(-1)[chunk] = _ENCODED_DIGITS[(numbers >> shift) % _BASE]
        return arrays

    def segments(self, origins: np.ndarray) -> Iterator[Segment]:
        """Splits a leaf's origins by the tensor that they lie in, a chunk at a time."""
        for chunk in _chunks(origins.size):
            numbers = origins[chunk]
            first, last = self._tensor_indices(np.array([numbers.min(), numbers.max()]))
            if first == last:  # The whole chunk comes from one tensor, so it needs no sorting.
                yield Segment(self.names[first], numbers - self._starts[first], chunk)
            else:
                yield from self._split_mixed_chunk(numbers, chunk.start)

    def _split_mixed_chunk(self, numbers: np.ndarray, chunk_start: int) -> Iterator[Segment]:
        """Yields a segment for each of the tensors from which one chunk of a leaf comes."""
        tensor_indices = self._tensor_indices(numbers)
        # Sort the chunk's positions by their tensor, and cut wherever the tensor changes.
        sorted_positions = np.argsort(tensor_indices, kind="stable")
        cuts = np.flatnonzero(np.diff(tensor_indices[sorted_positions])) + 1
        for positions in np.split(sorted_positions, cuts):
            index = tensor_indices[positions[0]]
            yield Segment(
                name=self.names[index],
                in_tensor=numbers[positions] - self._starts[index],
                in_leaf=chunk_start + positions,
            )

    def _tensor_indices(self, numbers: np.ndarray) -> np.ndarray:
        """Returns the index in `names` of the tensor that each number belongs to."""
        return np.searchsorted(self._starts, numbers, "right") - 1


def trace_origins(
    convert: Convert, numbering: ElementNumbering
) -> tuple[dict[Path, np.ndarray], dict[Path, Shape]]:
    """Returns the origins and the shape of each leaf that `convert` makes (step 2)."""
    fits_three_digits = numbering.total < 2 ** (3 * _DIGIT_BITS)
    dtype = np.uint32 if fits_three_digits else np.int64
    bit_count = max(numbering.total.bit_length(), 1)
    origins: dict[Path, np.ndarray] = {}
    shapes: dict[Path, Shape] = {}
    for shift in range(0, bit_count, _DIGIT_BITS):
        outputs = _run(convert, numbering.encoded_digits(shift))
        while outputs:
            path, output = outputs.popitem()  # Each output is freed as soon as it is decoded.
            shapes[path] = output.shape
            output = output.reshape(-1)
            if path not in origins:
                origins[path] = np.zeros(output.size, dtype)
            _add_digits(origins[path], output, shift, numbering.total, path)
    return origins, shapes


def _add_digits(
    origins: np.ndarray, encoded: np.ndarray, shift: int, total: int, path: Path
) -> None:
    """Decodes one digit for each element of a leaf, and writes it into `origins` at bit `shift`.

    It raises an error if a value is no encoded digit, or makes an origin of `total` or more.
    """
    for chunk in _chunks(encoded.size):
        bits = encoded[chunk].real.astype(np.float32).view(np.uint32)
        # The subtraction is unsigned, so a value below 128 wraps around to a digit that is too big.
        digits, remainders = np.divmod(bits - _FLOAT32_BITS_OF_128, _BFLOAT16_SPACING)
        origins[chunk] |= digits.astype(origins.dtype) << shift
        if remainders.any() or digits.max() >= _BASE or origins[chunk].max() >= total:
            raise _no_inverse(f"it pads {format_path(path)}, or does arithmetic on it")


def verify_origins(
    convert: Convert, arrays: Arrays, numbering: ElementNumbering, origins: dict[Path, np.ndarray]
) -> dict[Path, set[str]]:
    """Checks that `convert` only moves the real weights, and returns each leaf's tensors (step 3).

    The digits alone would not show an `abs`, or a change so small that half precision hides it.
    """
    outputs = _run(convert, arrays)
    is_element_used: dict[str, np.ndarray] = {}
    use_counts = dict.fromkeys(arrays, 0)
    tensors_of_leaf: dict[Path, set[str]] = {path: set() for path in origins}
    for path, leaf_origins in origins.items():
        output = outputs.pop(path).reshape(-1)  # Each output is freed as soon as it is checked.
        for name, in_tensor, in_leaf in numbering.segments(leaf_origins):
            if not _is_cast_of(output[in_leaf], arrays[name].flat[in_tensor]):
                raise _no_inverse(
                    f"it changes the values of {name!r} on their way to {format_path(path)}"
                )
            if name not in is_element_used:
                is_element_used[name] = np.zeros(arrays[name].size, bool)
            is_element_used[name][in_tensor] = True
            use_counts[name] += len(in_tensor)
            tensors_of_leaf[path].add(name)

    for name, is_used in is_element_used.items():
        if not is_used.all():
            raise _no_inverse(f"it leaves a part of {name!r} out")
        if use_counts[name] > is_used.size:
            raise _no_inverse(f"it uses {name!r} twice")
    return tensors_of_leaf


def _is_cast_of(result: np.ndarray, source: np.ndarray) -> bool:
    """Returns whether `result` is a cast of `source`, directly or by way of another float dtype."""
    intermediate_dtypes = [source.dtype]
    if not np.iscomplexobj(source):
        intermediate_dtypes += [np.dtype("float32"), BFLOAT16, np.dtype("float16")]
    for dtype in intermediate_dtypes:
        with np.errstate(all="ignore"):
            cast = source.astype(dtype).astype(result.dtype)
            are_both_nan = (cast != cast) & (result != result)
            if np.all((cast == result) | are_both_nan):
                return True
    return False


def _run(convert: Convert, arrays: Arrays) -> dict[Path, np.ndarray]:
    """Returns the weights that `convert` makes of `arrays`, with its warnings silenced."""

    def converted_weights(inputs: Arrays) -> dict[Path, np.ndarray]:
        return calling.weights_in(calling.to_tree(convert, inputs))

    return run_quietly(converted_weights, arrays)


def _no_inverse(fault: str) -> ValueError:
    """Returns the error for a `convert` that does more than move its inputs."""
    return ValueError(
        f"convert has no inverse: {fault}. It may only rename, transpose, reshape, split, join, "
        "stack, permute or cast between floats. Otherwise write the inverse by hand."
    )


def _chunks(size: int) -> Iterator[slice]:
    """Yields slices of at most `_CHUNK` elements that cover `range(size)`."""
    for start in range(0, size, _CHUNK):
        yield slice(start, min(start + _CHUNK, size))

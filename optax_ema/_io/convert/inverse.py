"""Deriving the exporters' `convert` from the loaders'.

A `by_name` has a record of both directions. For a user's own function, every element of the weights
gets a number, and it is run on the digits of those. That shows where each element comes from.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from optax_ema._common.dtypes import BFLOAT16
from optax_ema._common.trees import Leaves, format_path
from optax_ema._common.types import Params, Path, Shape
from optax_ema._io.convert import calling, tensors
from optax_ema._io.convert.by_name import ByName, check_no_unused_tensors
from optax_ema._io.convert.calling import Convert
from optax_ema._io.convert.pairing import TensorPairing
from optax_ema._io.convert.probing import quietly
from optax_ema._io.convert.tensors import Arrays, StateDict

# A digit is one of the 1,024 whole numbers from 128 up that bfloat16 and float16 both hold.
_DIGIT_BITS = 10
_FLOAT32_OF_128 = 0x4300_0000
_DIGITS = (
    (_FLOAT32_OF_128 + (np.arange(2**_DIGIT_BITS, dtype=np.uint32) << 16))
    .view(np.float32)
    .astype(np.float16)
)
_CHUNK = 2**20  # The elements that are worked on at once, which bounds the temporary memory.


class _Numbering:
    """Numbers all the elements of a state dict, one tensor after another."""

    def __init__(self, arrays: Arrays) -> None:
        self.shapes = {name: array.shape for name, array in arrays.items()}
        self.names = list(arrays)
        self.starts = np.cumsum([0, *(array.size for array in arrays.values())])

    def digits(self, shift: int) -> Arrays:
        """The state dict with each element replaced by one digit of its number."""
        arrays = {name: np.empty(shape, np.float16) for name, shape in self.shapes.items()}
        for start, array in zip(self.starts, arrays.values(), strict=False):
            for chunk in _chunks(array.size):
                numbers = np.arange(start + chunk.start, start + chunk.stop)
                array.reshape(-1)[chunk] = _DIGITS[(numbers >> shift) % len(_DIGITS)]
        return arrays

    def pieces(self, numbers: np.ndarray) -> Iterator["_Piece"]:
        for chunk in _chunks(numbers.size):
            part = numbers[chunk]
            first, last = np.searchsorted(self.starts, [part.min(), part.max()], "right") - 1
            if first == last:
                yield _Piece(self.names[first], part - self.starts[first], chunk)
                continue
            owners = np.searchsorted(self.starts, part, "right") - 1
            order = np.argsort(owners, kind="stable")
            for places in np.split(order, np.flatnonzero(np.diff(owners[order])) + 1):
                index = owners[places[0]]
                yield _Piece(
                    self.names[index], part[places] - self.starts[index], chunk.start + places
                )


class _Piece(NamedTuple):
    """Some elements of a leaf that come from one tensor, by their flat positions in both."""

    name: str
    in_tensor: np.ndarray
    in_leaf: slice | np.ndarray


def inverse(convert: Convert, weights: StateDict) -> Callable[[Params], Arrays]:
    """The `convert` for the exporters, worked out from the one for the loaders.

    Any `by_name` has one. A function of your own may rename, transpose, reshape, split, join,
    stack, permute and cast between floats. Arithmetic, slicing, padding and a tensor used twice
    are refused. The result maps a tree of parameters to `{torch name: NumPy array}`, without the
    names that `convert` ignores or whose leaves the tree lacks.

    Args:
        convert: Maps `{torch name: NumPy array}` to the parameter tree, as `by_name` gives it.
        weights: The torch model's `state_dict()`, on which the result is checked.

    Examples:
        >>> weights = {"fc.weight": np.float32([[1, 2]])}
        >>> back = oe.pytorch.inverse(lambda arrays: {"kernel": arrays["fc.weight"].T}, weights)
        >>> back({"kernel": np.float32([[3], [4]])})
        {'fc.weight': array([[3., 4.]], dtype=float32)}
    """
    with calling.readable_arrays("weights", weights) as arrays:
        if isinstance(convert, ByName):
            pairing = convert.pair(arrays)
            check_no_unused_tensors(pairing.unused, pairing.shapes, arrays)
            pairing.check_transforms(arrays)
            return Inverse(pairing)
        numbering = _Numbering(arrays)
        origins, shapes = _trace(convert, numbering)
    sources = _check(convert, arrays, numbering, origins)

    def to_torch(params: Params) -> Arrays:
        leaves = Leaves(params)
        given = _given(leaves, shapes)
        made: Arrays = {}
        for path in given:
            values = tensors.to_numpy(leaves[path]).reshape(-1)
            for name, in_tensor, in_leaf in numbering.pieces(origins[path]):
                if name not in made:
                    made[name] = np.empty(numbering.shapes[name], values.dtype)
                made[name].reshape(-1)[in_tensor] = values[in_leaf]
        for path in origins.keys() - leaves.keys():
            if partial := sorted(sources[path] & made.keys()):
                raise ValueError(
                    f"The tree lacks {format_path(path)}, a part of {partial}. Pass params=."
                )
        return {name: made[name] for name in numbering.names if name in made}

    return to_torch


@dataclasses.dataclass(frozen=True)
class Inverse:
    """That of a `by_name`."""

    pairing: TensorPairing

    def __call__(self, params: Params) -> Arrays:
        leaves, pairing = Leaves(params), self.pairing
        given = set(_given(leaves, {path: form.shape for path, form in pairing.leaves.items()}))
        names = (name for name in pairing.shapes if pairing.sent[name] & given)
        return {name: np.array(pairing.tensor(name, leaves), order="C") for name in names}


def _given(leaves: Leaves, shapes: dict[Path, Shape]) -> list[Path]:
    """The leaves of a tree that `convert` makes, which must have the shapes that it gives them."""
    given = [path for path in shapes if path in leaves]
    if shapes and not given:
        raise ValueError(
            f"The tree has none of the leaves that convert makes, such as "
            f"{format_path(next(iter(shapes)))}. Derive the inverse from a convert for this tree."
        )
    for path in given:
        calling.check_shape(
            leaves.quoted_name(path), np.broadcast_to(0, shapes[path]), leaves[path]
        )
    return given


def _refusal(fault: str) -> ValueError:
    return ValueError(
        f"convert has no inverse: {fault}. It may only rename, transpose, reshape, split, join, "
        "stack, permute or cast between floats. Otherwise write the inverse by hand."
    )


def _run(convert: Convert, arrays: Arrays) -> dict[Path, np.ndarray]:
    return quietly(lambda arrays: calling.weights_in(calling.to_tree(convert, arrays)), arrays)


def _trace(
    convert: Convert, numbering: _Numbering
) -> tuple[dict[Path, np.ndarray], dict[Path, Shape]]:
    """For each leaf, the number of each of its elements, and its shape."""
    total = int(numbering.starts[-1])
    origins, shapes = dict[Path, np.ndarray](), {}
    for shift in range(0, max(total.bit_length(), 1), _DIGIT_BITS):
        outputs = _run(convert, numbering.digits(shift))
        while outputs:
            path, output = outputs.popitem()
            shapes[path], output = output.shape, output.reshape(-1)
            numbers = origins.setdefault(
                path, np.zeros(output.size, np.uint32 if total < 2**30 else np.int64)
            )
            for chunk in _chunks(output.size):
                digit, rest = np.divmod(
                    output[chunk].real.astype(np.float32).view(np.uint32) - _FLOAT32_OF_128, 2**16
                )
                numbers[chunk] |= digit.astype(numbers.dtype) << shift
                if rest.any() or digit.max() >= len(_DIGITS) or numbers[chunk].max() >= total:
                    raise _refusal(f"it pads {format_path(path)}, or does arithmetic on it")
    return origins, shapes


def _check(
    convert: Convert, arrays: Arrays, numbering: _Numbering, origins: dict[Path, np.ndarray]
) -> dict[Path, set[str]]:
    """Each element must be used once and keep its value. Returns the tensors of each leaf."""
    outputs = _run(convert, arrays)
    seen, uses = dict[str, np.ndarray](), dict.fromkeys(arrays, 0)
    sources: dict[Path, set[str]] = {path: set() for path in origins}
    for path, numbers in origins.items():
        output = outputs.pop(path).reshape(-1)
        for name, in_tensor, in_leaf in numbering.pieces(numbers):
            if not _is_cast_of(output[in_leaf], arrays[name].flat[in_tensor]):
                raise _refusal(
                    f"it changes the values of {name!r} on their way to {format_path(path)}"
                )
            seen.setdefault(name, np.zeros(arrays[name].size, bool))[in_tensor] = True
            uses[name] += len(in_tensor)
            sources[path].add(name)
    for name, flags in seen.items():
        if not flags.all():
            raise _refusal(f"it leaves a part of {name!r} out")
        if uses[name] > flags.size:
            raise _refusal(f"it uses {name!r} twice")
    return sources


def _is_cast_of(result: np.ndarray, source: np.ndarray) -> bool:
    def is_cast_through(dtype: np.dtype) -> bool:
        with np.errstate(all="ignore"):
            cast = source.astype(dtype).astype(result.dtype)
            return bool(np.all((cast == result) | ((cast != cast) & (result != result))))

    narrower = (
        [] if np.iscomplexobj(source) else [np.dtype("float32"), BFLOAT16, np.dtype("float16")]
    )
    return any(map(is_cast_through, [source.dtype, *narrower]))


def _chunks(size: int) -> Iterator[slice]:
    return (slice(start, min(start + _CHUNK, size)) for start in range(0, size, _CHUNK))

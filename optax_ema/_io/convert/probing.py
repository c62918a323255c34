"""Finding out where a `convert` sends each of its inputs, by running it on marked ones."""

import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TypeVar

import numpy as np

from optax_ema._common.dtypes import is_key
from optax_ema._common.trees import is_numeric
from optax_ema._common.types import Leaf

_In = TypeVar("_In", bound=Hashable)
_Out = TypeVar("_Out", bound=Hashable)


def quietly(
    run: Callable[[dict[_In, Leaf]], Mapping[_Out, Leaf]], inputs: dict[_In, Leaf]
) -> dict[_Out, np.ndarray]:
    """A run on made-up inputs. Whatever `convert` warns of, it has said on the real ones."""
    with warnings.catch_warnings(action="ignore"):
        outputs = run(inputs)
    return {key: np.asarray(x) for key, x in outputs.items() if is_numeric(x) and not is_key(x)}


def destinations(
    run: Callable[[dict[_In, Leaf]], Mapping[_Out, Leaf]],
    inputs: Mapping[_In, Leaf],
    traced: Iterable[_In],
) -> tuple[dict[_In, set[_Out]], list[_In]]:
    """The outputs that each traced input ends up in, and the inputs that change on the way."""

    def probe(values: Mapping[_In, float]) -> dict[_Out, np.ndarray]:
        filled = {
            k: np.broadcast_to(np.float32(values.get(k, 0)), np.shape(x)) for k, x in inputs.items()
        }
        return quietly(run, filled)

    def reached_by(sources: list[_In]) -> set[_Out]:
        outputs = probe(dict.fromkeys(sources, np.nan)) if sources else {}
        return {key for key, output in outputs.items() if np.any(output != output)}

    # One run with each input filled with a number of its own shows all that is merely rearranged.
    # Only the top 16 bits differ, as far as they go, so that a cast to half precision keeps them.
    found: dict[_In, set[_Out]] = {key: set() for key in traced}
    step = 2**16 if len(found) < 2**14 else 1
    marks = (0x3890_0000 + step * np.arange(len(found), dtype=np.uint32)).view(np.float32).tolist()
    owner = dict(zip(marks, found, strict=True))
    for key, output in probe(dict(zip(found, marks, strict=True))).items():
        uniform = output.size and np.all(output == output.flat[0])
        for mark in (output.flat[:1] if uniform else np.unique(output)).tolist():
            if mark in owner:
                found[owner[mark]].add(key)

    # What does not show was dropped or computed with. NaN tells the two apart: for each bit of
    # these inputs' numbers, one run has it in those with a 0 there, and one in those with a 1.
    unseen = [source for source, outputs in found.items() if not outputs]
    if reached := reached_by(unseen):
        bits = range((len(unseen) - 1).bit_length())
        halves = [
            [
                reached_by([s for i, s in enumerate(unseen) if i >> bit & 1 == side])
                for side in (0, 1)
            ]
            for bit in bits
        ]
        for index, source in enumerate(unseen):
            found[source] = reached.intersection(*(halves[bit][index >> bit & 1] for bit in bits))
    return found, [source for source in unseen if found[source]]

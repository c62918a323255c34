"""Finds which outputs of a user's `convert` each input reaches, by running it on made-up arrays.

Take four inputs, of which two are rearranged, one is computed with, and one is dropped:

    >>> def run(x):
    ...     return {"ab": np.concatenate([x["a"], x["b"]]), "c1": x["c"] + 1}
    >>> inputs = dict.fromkeys("abcd", np.zeros(2))
    >>> destinations(run, inputs, "abcd")
    ({'a': {'ab'}, 'b': {'ab'}, 'c': {'c1'}, 'd': set()}, ['c'])

1. One run fills each input with a marker, a number of its own. `ab` then holds the markers of `a`
   and `b`, so they reach it unchanged. The markers of `c` and `d` appear nowhere.
2. A NaN survives arithmetic, so a second run fills `c` and `d` with NaN, and the others with zeros.
   `c1` has a NaN, so one of them is computed with. No NaN would mean that both are dropped.
3. To tell which, those inputs are numbered in binary: `c` is 0 and `d` is 1. For each bit, one run
   has NaN in the inputs with a 0 there, and another in those with a 1. An input reaches the outputs
   that have a NaN in all its runs. That is `c1` for `c`, and none for `d`. So n inputs need about
   2 log2(n) runs, and not n.
4. Step 3 never misses an output, but may report too many. If inputs 0 and 3 of four are added,
   every run has a NaN there, so 1 and 2 seem to reach it too. So the inputs that seem to share an
   output are run again, each without the others.
"""

import collections
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TypeAlias, TypeVar

import numpy as np

from optax_ema._common.dtypes import is_key
from optax_ema._common.trees import is_numeric
from optax_ema._common.types import Leaf

# The keys of the inputs and the outputs: names and paths for loading, the reverse for exporting.
_In = TypeVar("_In", bound=Hashable)
_Out = TypeVar("_Out", bound=Hashable)
_Run: TypeAlias = Callable[[dict[_In, Leaf]], Mapping[_Out, Leaf]]

# The float32 bits of the first marker, 6.9e-5, which is just above float16's least normal number.
_FIRST_MARKER_BITS = 0x3890_0000


def destinations(
    run: _Run[_In, _Out], inputs: Mapping[_In, Leaf], traced: Iterable[_In]
) -> tuple[dict[_In, set[_Out]], list[_In]]:
    """Returns the outputs that each traced input reaches, and the inputs that are computed with.

    Args:
        run: Calls `convert` on a dict of arrays, and returns a mapping of arrays.
        inputs: Real inputs, of which only the keys and the shapes are used.
        traced: The keys of the inputs to follow. The other inputs are filled with zeros.
    """
    reached = _trace_markers(run, inputs, traced)
    unseen = [source for source, outputs in reached.items() if not outputs]
    reached.update(_trace_nans(run, inputs, unseen))
    computed_with = [source for source in unseen if reached[source]]
    return reached, computed_with


def run_quietly(run: _Run[_In, _Out], inputs: dict[_In, Leaf]) -> dict[_Out, np.ndarray]:
    """Returns the numeric outputs of a run as NumPy arrays, with its warnings silenced.

    Whatever `convert` has to warn of, it does so when it is called on the real inputs.
    """
    with warnings.catch_warnings(action="ignore"):
        outputs = run(inputs)
    return {key: np.asarray(x) for key, x in outputs.items() if is_numeric(x) and not is_key(x)}


def _trace_markers(
    run: _Run[_In, _Out], inputs: Mapping[_In, Leaf], traced: Iterable[_In]
) -> dict[_In, set[_Out]]:
    """Returns the outputs that each traced input reaches with its values unchanged (step 1)."""
    reached: dict[_In, set[_Out]] = {source: set() for source in traced}
    markers = _make_markers(len(reached))
    marker_of_source = dict(zip(reached, markers, strict=True))
    source_of_marker = dict(zip(markers, reached, strict=True))
    for key, output in _run_on_constants(run, inputs, marker_of_source).items():
        for value in _distinct_values(output):
            if value in source_of_marker:
                reached[source_of_marker[value]].add(key)
    return reached


def _trace_nans(
    run: _Run[_In, _Out], inputs: Mapping[_In, Leaf], sources: list[_In]
) -> dict[_In, set[_Out]]:
    """Returns the outputs that each of `sources` reaches through arithmetic (steps 2 to 4)."""
    reached_by_any = _outputs_with_nan(run, inputs, sources)
    if not reached_by_any:
        return {source: set() for source in sources}

    # For each source, the outputs with a NaN in each of the runs in which it was NaN.
    results: dict[_In, list[set[_Out]]] = {source: [] for source in sources}
    bit_count = (len(sources) - 1).bit_length()
    for bit in range(bit_count):
        for bit_value in (0, 1):
            half = [source for i, source in enumerate(sources) if (i >> bit) & 1 == bit_value]
            reached_by_half = _outputs_with_nan(run, inputs, half)
            for source in half:
                results[source].append(reached_by_half)
    suspected = {source: reached_by_any.intersection(*results[source]) for source in sources}
    return _confirm_shared_outputs(run, inputs, suspected)


def _confirm_shared_outputs(
    run: _Run[_In, _Out], inputs: Mapping[_In, Leaf], suspected: dict[_In, set[_Out]]
) -> dict[_In, set[_Out]]:
    """Returns those of its `suspected` outputs that each source does reach (step 4)."""
    source_counts: collections.Counter[_Out] = collections.Counter()
    for outputs in suspected.values():
        source_counts.update(outputs)
    pending = []
    for source, outputs in suspected.items():
        if any(source_counts[output] > 1 for output in outputs):
            pending.append(source)

    confirmed = dict(suspected)
    while pending:
        # One run serves many sources, if no two of them are suspected of the same output.
        together = []
        later = []
        covered: set[_Out] = set()
        for source in pending:
            if covered.isdisjoint(suspected[source]):
                together.append(source)
                covered |= suspected[source]
            else:
                later.append(source)
        reached = _outputs_with_nan(run, inputs, together)
        for source in together:
            confirmed[source] = suspected[source] & reached
        pending = later
    return confirmed


def _outputs_with_nan(
    run: _Run[_In, _Out], inputs: Mapping[_In, Leaf], sources: list[_In]
) -> set[_Out]:
    """Returns the outputs that hold a NaN when `sources` are filled with NaN."""
    if not sources:
        return set()
    outputs = _run_on_constants(run, inputs, dict.fromkeys(sources, np.nan))
    # Only a NaN differs from itself.
    return {key for key, output in outputs.items() if np.any(output != output)}


def _run_on_constants(
    run: _Run[_In, _Out], inputs: Mapping[_In, Leaf], constants: Mapping[_In, float]
) -> dict[_Out, np.ndarray]:
    """Returns the outputs when each input is filled with its constant, or else with zeros."""
    filled = {}
    for key, array in inputs.items():
        constant = np.float32(constants.get(key, 0))
        filled[key] = np.broadcast_to(constant, np.shape(array))  # It takes no memory.
    return run_quietly(run, filled)


def _make_markers(count: int) -> list[float]:
    """Returns `count` distinct float32 numbers.

    They differ only in their top 16 bits, so that a cast to bfloat16 keeps them, and one to float16
    keeps the first 3,800. If there are too many, they are consecutive float32 numbers instead.
    """
    spacing = 2**16 if count < 2**14 else 1
    bits = _FIRST_MARKER_BITS + spacing * np.arange(count, dtype=np.uint32)
    return bits.view(np.float32).tolist()


def _distinct_values(array: np.ndarray) -> list[float]:
    """Returns the distinct values of an array. A constant one, as most are, needs no sorting."""
    if array.size and np.all(array == array.flat[0]):
        return array.flat[:1].tolist()
    return np.unique(array).tolist()

"""Warnings for a migrated state in which something new goes on beside something old."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from optax_ema._base.checks import is_traced
from optax_ema._base.dtypes import is_float
from optax_ema._base.trees import show
from optax_ema._ema import ParamsEmaState
from optax_ema._migrate.arguments import is_flattened
from optax_ema._migrate.matching import Matching, Sources
from optax_ema._migrate.pairing import Pairing, are_nested, under
from optax_ema._state.classes import COUNTERS, PER_PARAMETER, Role
from optax_ema._state.inventory import ListedState, StateLeaf

# An average's state does not show its stride, so only its age can tell that it is slow to move.
_OLD_COUNT = 100


def cautions(pairing: Pairing, matching: Matching, sources: Sources) -> Iterator[str]:
    for state in pairing.new:
        yield from _overshoot(state, sources)
        yield from _stale_average(state, sources)
        yield from _crossed_names(state, pairing, sources)
        yield from _followed_clock(state, pairing, sources)
        yield from _restarted_clocks(state, pairing, matching, sources)
    yield from _reordered(matching, sources)


def _reordered(matching: Matching, sources: Sources) -> Iterator[str]:
    vectors = [leaf for leaf in sources if leaf.is_per_parameter and is_flattened(leaf)]
    is_renamed = any(path != leaf.name for leaf, path in matching.renamed.items())
    if vectors and (is_renamed or any(source.axes for source in sources.values())):
        yield (
            f"The state at {show(vectors[0].place)} is one vector, as optax.flatten makes, and "
            "keeps the old order of the leaves. If rename or stacked changes that order, it no "
            "longer fits them: leave it out of old_state."
        )


def _largest(leaves: Iterable[StateLeaf]) -> float:
    """Under `jit` it is infinite, so that every doubt is warned of."""
    values = (np.inf if is_traced(x.value) else np.max(np.asarray(x.value)) for x in leaves)
    return float(max(values, default=0))


def _steps(state: ListedState, sources: Sources) -> float:
    leaf = state.beside(Role.COUNTER)
    return _largest(sources[leaf].leaves[:1]) if leaf in sources else 0


def _count(steps: float) -> str:
    return f"a count of {int(steps)}" if steps < np.inf else "a count that is carried over"


def _overshoot(state: ListedState, sources: Sources) -> Iterator[str]:
    squares = state.with_role(Role.SQUARES, Role.FACTOR)
    fresh = [leaf for leaf in squares if leaf not in sources and is_float(leaf.value)]
    if not fresh or state.kind.with_role(Role.LEAFWISE):
        return
    if steps := _steps(state, sources):
        yield (
            f"The moments of {show(fresh[0].name)} start at zero under {_count(steps)}, which "
            "corrects no bias, so their first steps overshoot. Use "
            f"{'optax_ema.nadam with ' * (state.kind.family != 'NAdam')}per_leaf_count=True, or "
            "give the new parameters a label of their own in optax.partition."
        )


def _stale_average(state: ListedState, sources: Sources) -> Iterator[str]:
    averaged = (leaf for leaf in state.with_role(Role.AVERAGE) if is_float(leaf.value))
    if not (fresh := [x for x in averaged if x not in sources or sources[x].has_grown]):
        return
    if (steps := _steps(state, sources)) > _OLD_COUNT:
        restart = ", or start all of it again with reset_ema" * state.is_a(ParamsEmaState)
        yield (
            f"What is new of {show(fresh[0].name)} joins an average under {_count(steps)}, so it "
            "may stay near its initial value for long. Give new parameters an average of their "
            f"own, under a label of optax.partition{restart}."
        )


def _crossed_names(state: ListedState, pairing: Pairing, sources: Sources) -> Iterator[str]:
    old = next((sources[leaf].leaves[0].state for leaf in state.moments if leaf in sources), None)
    if old and pairing.crossings(state, old):
        yield (
            f"The state at {show(state.path)} gets the moments of {show(old.path)}, though their "
            "names suggest two optimizers. If they are two, migrate each by itself."
        )


def _followed_clock(state: ListedState, pairing: Pairing, sources: Sources) -> Iterator[str]:
    origin = pairing.followed.get(state.labels)
    if not origin or not state.kind.is_state or _is_for_parameters(state):
        return
    if any(leaf in sources for leaf in state.with_role(*COUNTERS)):
        yield (
            f"The schedules of the label {show(state.labels)} go on from those of {show(origin)}, "
            "where its leaves come from. To start them again, shift them back by the steps so far."
        )


def _restarted_clocks(
    state: ListedState, pairing: Pairing, matching: Matching, sources: Sources
) -> Iterator[str]:
    """For a counter that does not start with moments of its own, such as a schedule's."""
    fresh = [leaf for leaf in state.with_role(*COUNTERS) if leaf not in sources]
    is_all_new = _is_for_parameters(state) and sources.keys().isdisjoint(state.per_parameter)
    if not fresh or is_all_new or not state.kind.is_state:
        return
    counters = [leaf for old in pairing.old for leaf in old.with_role(*COUNTERS)]
    if counters and not _largest(counters):
        return  # The old run has taken no step.
    if _is_beside_old_moments(state, pairing, sources):
        fault = "beside moments that are carried over"
    elif _may_have_old_parameters(state, pairing, matching):
        fault = "and may serve parameters that have trained"
    else:
        return
    label = f", under the label {show(state.labels)}," if state.labels else ""
    for leaf in fresh:
        yield (
            f"The count at {show(leaf.place)}{label} starts at 0, {fault}. A schedule that reads "
            "it starts again. To let it go on, shift it by the steps so far: "
            "lambda n: schedule(n + steps)."
        )


def _is_for_parameters(state: ListedState) -> bool:
    """Whether it keeps something for each parameter, even if its label has none."""
    return bool(state.per_parameter or state.kind.with_role(*PER_PARAMETER))


def _is_beside_old_moments(state: ListedState, pairing: Pairing, sources: Sources) -> bool:
    """Of several optimizers in one tree, a counter belongs to the one nearest by name."""

    def nearness(other: ListedState) -> int:
        same = (a == b for a, b in zip(state.names, other.names, strict=False))
        return sum(itertools.takewhile(bool, same))

    others = [s for s in pairing.new if s.moments and are_nested(s.labels, state.labels)]
    nearest = max(map(nearness, others), default=0)
    return any(leaf in sources for s in others if nearness(s) == nearest for leaf in s.moments)


def _may_have_old_parameters(state: ListedState, pairing: Pairing, matching: Matching) -> bool:
    """Whether its label is new, and not known to be for parameters that are new too."""
    if state.labels in pairing.old_labels:
        return False
    states = under(state.labels, pairing.new)
    if not any(map(_is_for_parameters, states)):
        return True
    trained = {matching.keys.get(leaf) for old in pairing.old for leaf in old.moments}
    return any(matching.keys[leaf] in trained for s in states for leaf in s.per_parameter)

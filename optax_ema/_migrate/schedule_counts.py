"""Which old count each schedule goes on from: the one that its parameters were trained under."""

from collections.abc import Iterable

import numpy as np

from optax_ema._common.trees import format_path
from optax_ema._migrate.matching import Matching, Source, Sources
from optax_ema._migrate.numbers import count_of
from optax_ema._migrate.pairing import Pairing, Parts, are_nested, under
from optax_ema._state.classes import MOMENTS, Role
from optax_ema._state.inventory import ListedState, StateLeaf
from optax_ema._state.walk import are_in_one_chain, common_prefix_length


class Clocks:
    def __init__(self, pairing: Pairing, matching: Matching, sources: Sources) -> None:
        self._pairing, self._matching, self._sources = pairing, matching, sources
        self._served = {s: _served(s, pairing.old) for s in pairing.old if s.schedule_counts}
        self._paired = [x for x in sources if x.is_schedule_count and not x.state.is_for_parameters]

    def sources(self) -> Sources:
        """All the sources, with those that the clocks should have."""
        found = dict(self._sources)
        for state in self._pairing.new:
            for leaf in state.schedule_counts + state.with_role(Role.STEP):
                partners = found.pop(leaf).leaves if leaf in found else []
                if olds := self._olds(leaf, partners):
                    found[leaf] = Source(olds)
        return found

    def _olds(self, leaf: StateLeaf, partners: list[StateLeaf]) -> list[StateLeaf]:
        """The first gives its count. `partners` are those of the same kind of state."""
        state, served = leaf.state, _served(leaf.state, self._pairing.new)
        if (served and not _leaves(served)) or (partners and leaf.role is Role.STEP):
            return partners
        clocks = [
            x
            for old in self._earlier(state, served, leaf.is_schedule_count)
            for x in old.schedule_counts
        ]
        if leaf.role is Role.STEP:
            return sorted(clocks, key=count_of)[-1:] if clocks[1:] else clocks
        if state.is_for_parameters:  # It may have taken over a schedule that had its own count.
            beside = (x for x in self._paired if are_nested(x.state.labels, state.labels))
            taken = {old for x in beside for old in self._sources[x].leaves}
            spare = [x for x in clocks if not (x.state.is_for_parameters or x in taken)]
            is_free = bool(state.kind.with_role(Role.PER_LEAF_SCALAR))
            timers = [x for x in partners if x.is_schedule_count or not is_free] + spare
            return _agreeing(leaf, timers, partners)
        labels = [x.state.labels for x in partners if x in clocks or not state.labels]
        if labels and all(any(are_nested(x.state.labels, own) for own in labels) for x in clocks):
            return partners
        shared = {x: len(set(x.state.names) & set(state.names)) for x in clocks}
        return _agreeing(leaf, [x for x in clocks if shared[x] == max(shared.values())])

    def _earlier(self, state: ListedState, served: Parts, must_know: bool) -> Parts:
        """The old states whose clocks have timed the parameters that this one serves."""
        sources, parameters = self._sources, self._matching.parameters
        apart, leaves = self._pairing.are_apart, _leaves(served)
        olds = {
            old: its
            for old, its in self._served.items()
            if not (apart(state, old) and apart([*served, state][0], [*its, old][0]))
        }
        donors = {old.state for x in leaves if x in sources for old in sources[x].leaves}
        own = parameters(leaves)
        found = [old for old, its in self._served.items() if not donors.isdisjoint(its)]
        found = found or [old for old, its in olds.items() if own & parameters(_leaves(its))]

        # An optimizer without moments, such as SGD, does not show which parameters it has.
        doubtful = [old for old, its in olds.items() if _hides(old, its)]
        if _hides(state, served):
            others = [s for s in self._pairing.new if not are_nested(s.labels, state.labels)]
            elsewhere = parameters(_leaves(others))
            doubtful += [old for old, its in olds.items() if parameters(_leaves(its)) - elsewhere]
        found += [old for old in doubtful if are_nested(old.labels, state.labels)]
        if found or served or state.labels in self._pairing.old_labels:
            return found
        around = (s for s in self._pairing.new if are_nested(s.labels, state.labels))
        if any(x in sources for s in around for x in s.moments):
            return doubtful
        if must_know and any(count_of(x) for old in doubtful for x in old.schedule_counts):
            raise ValueError(
                f"The new label {format_path(state.labels)} has a schedule but no moments, so it is not "
                "clear whether its parameters have trained. Put a state under that label in "
                "old_state's inner_states: that of the label they come from, or the fresh one."
            )
        return []


def _served(state: ListedState, states: Parts) -> Parts:
    """The states that show a clock's parameters: the nearest in its chain and within its label."""
    if state.is_for_parameters:
        return [state]
    near = [s for s in under(state.labels, states) if s.is_optimizer and s.is_for_parameters]
    near = [s for s in near if are_in_one_chain(s, state)]
    near = [s for s in near if s.kind.with_role(*MOMENTS)] or near
    depths = {s: common_prefix_length(s.path, state.path) for s in near}
    return [s for s in near if depths[s] == max(depths.values())]


def _leaves(states: Parts) -> list[StateLeaf]:
    return [leaf for state in states if state.is_optimizer for leaf in state.per_parameter]


def _hides(state: ListedState, served: Parts) -> bool:
    """Whether a clock may have more parameters than those states show."""
    return all(other.labels != state.labels for other in served)


def _agreeing(
    new: StateLeaf, olds: list[StateLeaf], others: Iterable[StateLeaf] = ()
) -> list[StateLeaf]:
    """`olds`, and then `others`. If they differ, only a count that the user has set can tell."""
    olds = [old for old in dict.fromkeys(olds) if np.shape(old.value) == np.shape(new.value)]
    if olds[1:] and len(counts := {count_of(old): old for old in olds}) > 1:
        if count_of(new):
            return []
        listed = " and ".join(
            f"{n} at {format_path(x.tree_path)}" for n, x in list(counts.items())[:2]
        )
        raise ValueError(
            f"The count at {format_path(new.tree_path)} could go on from several old ones: {listed}. Keep a "
            "label for each, or first set this count in opt_state to the step that you mean."
        )
    return [*olds, *others]

"""After any migration that does not raise, each carried leaf's next rate is the unbroken run's.

Every schedule here notes the count that it is read at, under the label that it serves.
"""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ema as oe
from tests.helpers import SAVED, train

pytestmark = pytest.mark.extras

# Each with the kind of moments that it holds.
OPTIMIZERS = [
    ("adam", optax.adam),
    ("adam", optax.adamw),
    ("adam", oe.nadamw),
    ("adam", functools.partial(oe.nadam, per_leaf_count=True)),
    ("adam", lambda r: optax.chain(oe.scale_by_nadam(), optax.scale_by_learning_rate(r))),
    ("adam", lambda r: optax.chain(optax.adam(r), oe.add_decoupled_weight_decay(0.1, r))),
    ("adam", lambda r: optax.named_chain(("m", optax.scale_by_adam()), ("r", optax.sgd(r)))),
    ("trace", functools.partial(optax.sgd, momentum=0.9)),
    ("trace", lambda r: optax.chain(optax.sgd(r, 0.9), oe.add_decoupled_weight_decay(0.1, r))),
]
WRAPPERS = [
    lambda make, rate: make(rate),
    lambda make, rate: optax.inject_hyperparams(lambda rate: make(rate))(rate),
    lambda make, rate: optax.MultiSteps(make(rate), 1),
    lambda make, rate: optax.apply_if_finite(make(rate), 2),
    lambda make, rate: optax.chain(optax.clip(1.0), make(rate), oe.ema()),
    lambda make, rate: oe.low_memory(make(rate), "float32"),
]
# The labels of `a`, `b` and `c`. With None there is no partition.
OLD_LABELS = [None, "xxx", "xxy", "xyy", "xzy"]
NEW_LABELS = [*OLD_LABELS, "yyx", "xzz", "zzw"]
EARLY, LATE = 2, 1


class Chain:
    def __init__(self, rng, labels, kind):
        self.labels, self.read_at = dict(zip("abc", labels or "...", strict=True)), None
        self._is_split, self._inner = labels is not None, {}
        makers = [make for own, make in OPTIMIZERS if own == kind]
        for label in sorted(set(self.labels.values())):
            make, wrap = (each[rng.integers(len(each))] for each in (makers, WRAPPERS))
            self._inner[label] = wrap(make, functools.partial(self._rate, label))

    def _rate(self, label, count):
        if self.read_at is not None:
            self.read_at[label].add(int(count))
        return 0.1

    def tx(self, frozen=None):
        inner = self._inner | ({frozen: optax.set_to_zero()} if frozen else {})
        return optax.partition(inner, self.labels) if self._is_split else inner["."]

    def next_counts(self, state, params):
        self.read_at = collections.defaultdict(set)
        with jax.disable_jit():
            self.tx().update(params, state, params)
        return {leaf: self.read_at[label] for leaf, label in self.labels.items()}


QUICK = {*range(8), 64, 81, 154}  # The last few reuse a name or a clock under another label.


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.full] * (n not in QUICK)) for n in range(200)]
)
def test_no_schedule_starts_again_beside_old_moments(seed, tmp_path):
    rng, params = np.random.default_rng(seed), dict.fromkeys("abc", jnp.ones(2))

    def pick(choices):
        return choices[rng.integers(len(choices))]

    kind = pick(OPTIMIZERS)[0]
    before, later = Chain(rng, pick(OLD_LABELS), kind), Chain(rng, pick(NEW_LABELS), kind)
    late = pick([None, "y"]) if "y" in before.labels.values() else None
    old = train(before.tx(frozen=late), params, [params] * EARLY)[1]
    old = oe.migrate(before.tx().init(params), old).opt_state
    old = train(before.tx(), params, [params] * LATE, old)[1]
    ages = {leaf: LATE + EARLY * (label != late) for leaf, label in before.labels.items()}
    assert before.next_counts(old, params) == {leaf: {age} for leaf, age in ages.items()}

    beside = {x: {ages[y] for y in params if later.labels[y] == later.labels[x]} for x in params}
    saved = pick(list(SAVED.values()))(tmp_path, {pick(["opt_state", "optimizer"]): old})
    if any(len(each) > 1 for each in beside.values()):
        with pytest.raises(ValueError, match="several"):
            oe.migrate(later.tx().init(params), saved)
        return
    state = oe.migrate(later.tx().init(params), saved).opt_state
    assert later.next_counts(state, params) == beside

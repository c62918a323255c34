"""The average of a whole model, kept apart from its optimizer."""

from typing import TypeVar

import jax
import optax
from flax import nnx

from optax_ema._common import checks
from optax_ema._common.messages import warn
from optax_ema._common.sharding.placing import sharded_like
from optax_ema._common.storage import is_offloaded, to_device
from optax_ema._common.trees import Leaves, is_array, is_numeric
from optax_ema._common.types import Name, OptState, PyTree, Scalar, Schedule
from optax_ema._common.variables import strip_wrappers
from optax_ema._ema import ParamsEmaState
from optax_ema._ema.exponential import ema
from optax_ema._ema.targets import map_ema_states
from optax_ema._state.read import check_readable
from optax_ema._state.search import find_all_emas, find_ema, merge_parts
from optax_ema._state.write import as_stored, clear_fresh_mark, update_ema, with_ema_values
from optax_ema.nnx._streams import forked

_Model = TypeVar("_Model", bound=nnx.Module)


class EMA(nnx.Pytree):
    """An average of a model's Variables, batch statistics included, used as `flax.nnx.EMA` is.

    It starts from the values that it is made from, so make it after you load the weights.
    Unlike Flax's, it takes schedules and presets, holds at least float32, and copies integers.
    Random streams are never averaged: it has its own, so its dropout is independent of the live
    model's. Save `nnx.state(ema)`, whose layout differs from Flax's. `ema_params`, `migrate`,
    `SnapshotWriter` and the PyTorch functions take either that or the object itself.

    Args:
        params: A model, or its state.
        decay: A float, a schedule, or any average of this library, such as `presets.dalle2()`.
            None is `ema_warmup_schedule()`.
        only: An NNX filter of the Variables to average. The default is all of them.
        graph: As in `nnx.state`.

    Examples:
        >>> model = nnx.BatchNorm(1, momentum=0.0, rngs=nnx.Rngs(0))
        >>> ema = oe.nnx.EMA(model, 0.5)
        >>> averaged = ema.apply_to(model)
        >>> _ = model(jnp.full((2, 1), 4.0))
        >>> ema.update(model)
        >>> print(model.mean[...], averaged.mean[...])
        [4.] [2.]
    """

    def __init__(
        self,
        params: PyTree,
        decay: Scalar | Schedule | optax.GradientTransformation | None = None,
        *,
        only: nnx.filterlib.Filter = ...,
        graph: bool | None = None,
    ) -> None:
        is_decay = is_numeric(params) or isinstance(params, optax.GradientTransformation)
        if is_decay or (callable(params) and not isinstance(params, nnx.Pytree)):
            raise TypeError(
                f"params is a {type(params).__name__}, which looks like a decay. Pass the model "
                "first, as in EMA(model, 0.99)."
            )
        self.graph, self.filter = graph, only
        if is_array(decay):  # NNX allows no array in a static attribute.
            decay = checks.fraction("decay", decay)
        self._decay = decay
        self._tx = decay if isinstance(decay, optax.GradientTransformation) else ema(decay)
        variables = self._tracked(params)
        for path, node in nnx.to_flat_state(variables):
            if not isinstance(node, nnx.Variable):
                raise TypeError(
                    f"params holds a {type(node).__name__} at {'/'.join(map(str, path))!r}, which "
                    "is no Variable. Leave it out, as with only=nnx.Variable."
                )
        self.average = nnx.data(_in_variables(self._tx.init(variables)))
        self.streams = nnx.data(forked(nnx.state(params, nnx.RngState, graph=graph)))

    @property
    def decay(self) -> Scalar | Schedule | optax.GradientTransformation | None:
        """What was passed as `decay`. It cannot be set: make a new `EMA`, and `migrate` to it."""
        return self._decay

    @property
    def params(self) -> nnx.State:
        """The average's own Variables."""
        return self._variables(None)

    def __setattr__(self, name: str, value: PyTree) -> None:
        if name == "params":  # NNX would take a property's setter for a new attribute.
            parts = find_ema(self.average)
            self._assign(with_ema_values(self.average, parts, as_stored(parts, value, "values")))
        else:
            super().__setattr__(name, value)

    def update(self, updates: PyTree) -> None:
        """Moves the average toward `updates`, which is the model or its state."""
        target = strip_wrappers(self._tracked(updates))
        self._assign(update_ema(self._tx, strip_wrappers(self.average), target))

    def apply_to(self, model: _Model, *, name: Name = None) -> _Model:
        """A model like `model` that shares the average's Variables, and so follows its updates.

        It has the average's dtypes. Its BatchNorms use their running averages, so that running it
        changes no average. Dropout keeps its mode, and never draws from the random streams of
        `model`. For an independent copy of the weights in the model's dtypes, use
        `ema_params(ema, params)`. `name` is as in `ema_params`.
        """
        if nnx.state(model, nnx.Param, graph=self.graph):
            check_readable(self.average, find_ema(self.average, name))
        variables = self._variables(name)
        structure, state = nnx.split(model, graph=self.graph)
        leaves = Leaves(variables)
        if is_offloaded(list(leaves.values())):
            warn(
                "The average is on the host, so this model gets a copy that does not follow later "
                "updates. Call apply_to again after them, or use ema_params(ema, params)."
            )
            live = Leaves(state)  # An offloaded average has the optimizer's sharding, if any.
            copies = {p: sharded_like(to_device(x), live.get(p, x)) for p, x in leaves.items()}
            variables = leaves.rebuild(copies)
        # An average that was made from the weights alone has seen no streams.
        streams = nnx.merge_state(forked(nnx.filter_state(state, nnx.RngState)), self.streams)
        averaged = nnx.merge(structure, nnx.merge_state(state, streams, variables))
        for _, module in nnx.iter_modules(averaged, graph=self.graph):
            if hasattr(module, "use_running_average"):  # The switch that `eval` sets.
                module.use_running_average = True
        return averaged

    def _tracked(self, model: PyTree) -> nnx.State:
        return nnx.state(model, nnx.All(self.filter, nnx.Not(nnx.RngState)), graph=self.graph)

    def _variables(self, name: Name) -> nnx.State:
        pairs = nnx.to_flat_state(merge_parts(find_ema(self.average, name), "ema_params"))
        return nnx.from_flat_state([(path, node) for path, node in pairs if jax.tree.leaves(node)])

    def _assign(self, state: OptState) -> None:
        nnx.update(self.average, nnx.state(state, graph=self.graph))


def _in_variables(state: OptState) -> OptState:
    """The averages keep the model's Variable types, and all else becomes optimizer state."""

    def wrapped(node: PyTree) -> nnx.Variable:
        return node if isinstance(node, nnx.Variable) else nnx.OptState(node)

    def prepared(average: ParamsEmaState) -> ParamsEmaState:
        # It never sees the weights before a step, so it starts from those that it was made from.
        decay = clear_fresh_mark(average.ema_decay)
        return average._replace(ema_decay=decay, ema_residual=strip_wrappers(average.ema_residual))

    find_all_emas(state)  # For its error.
    state = map_ema_states(prepared, state)
    return jax.tree.map(wrapped, state, is_leaf=lambda node: isinstance(node, nnx.Variable))

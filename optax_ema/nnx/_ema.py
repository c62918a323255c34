"""The EMA of a whole model, kept apart from its optimizer.

Checkpoints hold this module's path and the names of `EMA`'s attributes, so those must not change.
"""

from __future__ import annotations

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
from optax_ema._state.write import clear_fresh_mark, leaves_to_store, update_ema, with_ema_values
from optax_ema.nnx._random_streams import fork_streams

_Model = TypeVar("_Model", bound=nnx.Module)


class EMA(nnx.Pytree):
    """An EMA of a model's Variables, batch statistics included, used as `flax.nnx.EMA` is.

    It starts from the values that it is made from, so make it after you load the weights.
    Unlike Flax's, it takes schedules and presets, stores at least float32, and copies integers.
    Random streams are never averaged: it has its own, so its dropout is independent of the live
    model's. Save `nnx.state(ema)`, whose layout differs from Flax's. `ema_params`, `migrate`,
    `SnapshotWriter` and the PyTorch functions take either that or the object itself.

    Args:
        params: A model, or its state.
        decay: A float, a schedule, or any weight average of this library, such as
            `presets.dalle2()`. None is `ema_warmup_schedule()`.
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
        _check_is_not_a_decay(params)
        self.graph = graph
        self.filter = only

        if is_array(decay):
            # NNX allows no array in a static attribute, so this makes a Python float of it.
            decay = checks.fraction("decay", decay)
        self._decay = decay
        self._tx = decay if isinstance(decay, optax.GradientTransformation) else ema(decay)

        tracked = self._tracked_state(params)
        _check_all_are_variables(tracked)
        # `average` is the Optax state of `_tx`: the averaged values, the step count and so on.
        self.average = nnx.data(_initial_state(self._tx, tracked))
        # The models from `apply_to` draw from `streams`.
        live_streams = nnx.state(params, nnx.RngState, graph=graph)
        self.streams = nnx.data(fork_streams(live_streams))

    @property
    def decay(self) -> Scalar | Schedule | optax.GradientTransformation | None:
        """What was passed as `decay`. To change it, make a new `EMA` and `migrate` to that."""
        return self._decay

    @property
    def params(self) -> nnx.State:
        """The EMA's own Variables. Assigning a state to it overwrites their values."""
        return self._averaged_variables(name=None)

    def __setattr__(self, name: str, value: PyTree) -> None:
        """Acts as the setter of `params`: NNX would take a real setter for a new attribute."""
        if name != "params":
            super().__setattr__(name, value)
            return
        parts = find_ema(self.average)
        new_values = leaves_to_store(parts, value, "values")
        self._write_state(with_ema_values(self.average, parts, new_values))

    def update(self, updates: PyTree) -> None:
        """Moves the EMA toward `updates`, which is the model or its state."""
        live_values = strip_wrappers(self._tracked_state(updates))
        new_state = update_ema(self._tx, strip_wrappers(self.average), live_values)
        self._write_state(new_state)

    def apply_to(self, model: _Model, *, name: Name = None) -> _Model:
        """Returns a model like `model` that shares the EMA's Variables, and so follows its updates.

        It has the EMA's dtypes. Its BatchNorms use their running averages, so that running it does
        not change the EMA. Dropout keeps its mode, and never draws from the random streams of
        `model`. For an independent copy of the weights in the model's dtypes, use
        `ema_params(ema, params)`.

        An offloaded EMA cannot be shared. The model then gets a copy of it, with a warning.

        Args:
            model: The live model, which is left as it is.
            name: As in `ema_params`.
        """
        has_parameters = bool(nnx.state(model, nnx.Param, graph=self.graph))
        if has_parameters:  # Otherwise an EMA that holds no leaf is no mistake.
            check_readable(self.average, find_ema(self.average, name))

        averaged_variables = self._averaged_variables(name)
        graphdef, live_state = nnx.split(model, graph=self.graph)
        averaged_variables = _copy_to_device_if_offloaded(averaged_variables, live_state)

        # In `merge_state`, later arguments win. So the new forks are used only for streams that
        # the EMA has never seen, as when it was made from `nnx.state(model, nnx.Param)`.
        new_forks = fork_streams(nnx.filter_state(live_state, nnx.RngState))
        streams = nnx.merge_state(new_forks, self.streams)
        averaged_state = nnx.merge_state(live_state, streams, averaged_variables)
        averaged_model = nnx.merge(graphdef, averaged_state)

        for _, module in nnx.iter_modules(averaged_model, graph=self.graph):
            if hasattr(module, "use_running_average"):  # The flag that `eval()` sets.
                module.use_running_average = True
        return averaged_model

    def _tracked_state(self, model: PyTree) -> nnx.State:
        """Returns the live Variables that `only` selects, without the random streams."""
        is_tracked = nnx.All(self.filter, nnx.Not(nnx.RngState))
        return nnx.state(model, is_tracked, graph=self.graph)

    def _averaged_variables(self, name: Name) -> nnx.State:
        """Returns the EMA's Variables themselves, not copies, under their paths in the model."""
        tree = merge_parts(find_ema(self.average, name), "ema_params")
        # Where `ema(mask=...)` leaves a weight out, there is a placeholder that holds no array.
        unmasked = [(path, node) for path, node in nnx.to_flat_state(tree) if jax.tree.leaves(node)]
        return nnx.from_flat_state(unmasked)

    def _write_state(self, new_state: OptState) -> None:
        """Writes an Optax state into the existing Variables, which `apply_to`'s models share."""
        nnx.update(self.average, nnx.state(new_state, graph=self.graph))


def _check_is_not_a_decay(params: PyTree) -> None:
    """Raises an error if the first argument of `EMA` is a decay, as in `EMA(0.99)`."""
    is_schedule = callable(params) and not isinstance(params, nnx.Pytree)  # Models are callable.
    if is_numeric(params) or is_schedule or isinstance(params, optax.GradientTransformation):
        raise TypeError(
            f"params is a {type(params).__name__}, which looks like a decay. Pass the model "
            "first, as in EMA(model, 0.99)."
        )


def _check_all_are_variables(tracked: nnx.State) -> None:
    """Raises an error for a bare array, as in `EMA({"w": jnp.ones(2)})`."""
    for path, node in nnx.to_flat_state(tracked):
        if not isinstance(node, nnx.Variable):
            joined_path = "/".join(map(str, path))
            raise TypeError(
                f"params holds a {type(node).__name__} at {joined_path!r}, which is no Variable. "
                "Leave it out, as with only=nnx.Variable."
            )


def _initial_state(tx: optax.GradientTransformation, tracked: nnx.State) -> OptState:
    """Returns `tx.init(tracked)`, with every array in a Variable.

    The averaged values keep the model's Variable types, such as `nnx.Param`, so that a model can be
    built on them. Every other array becomes an `nnx.OptState`.
    """

    def prepare(ema_state: ParamsEmaState) -> ParamsEmaState:
        # `init` marks a state as fresh, so that in a chain it restarts from the weights before the
        # first step. An `EMA` never sees those, so it must keep the values that it was made from.
        decay = clear_fresh_mark(ema_state.ema_decay)
        # The residual of Kahan summation has the weights' Variable types, but is optimizer state.
        bare_residual = strip_wrappers(ema_state.ema_residual)
        return ema_state._replace(ema_decay=decay, ema_residual=bare_residual)

    def to_variable(node: PyTree) -> nnx.Variable:
        return node if isinstance(node, nnx.Variable) else nnx.OptState(node)

    state = tx.init(tracked)
    find_all_emas(state)  # Raises an error if `tx` has no EMA in it.
    state = map_ema_states(prepare, state)
    return jax.tree.map(to_variable, state, is_leaf=lambda node: isinstance(node, nnx.Variable))


def _copy_to_device_if_offloaded(variables: nnx.State, live_state: nnx.State) -> nnx.State:
    """Returns the EMA's `variables`, or copies on the device if it is in the host's memory."""
    leaves = Leaves(variables)
    if not is_offloaded(list(leaves.values())):
        return variables
    warn(
        "The EMA is on the host, so this model gets a copy that does not follow later updates. "
        "Call apply_to again after them, or use ema_params(ema, params)."
    )
    live_leaves = Leaves(live_state)
    copies = {}
    for path, leaf in leaves.items():
        # An offloaded EMA has the `optimizer_sharding` of a Variable that names one, but the
        # model's code relies on the sharding of the live weight.
        live_leaf = live_leaves.get(path, leaf)
        copies[path] = sharded_like(to_device(leaf), live_leaf)
    return leaves.rebuild(copies)

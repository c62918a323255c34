"""`ByName`, a ready-made `convert` for a Flax model whose names mirror the torch model's."""

import math
from collections.abc import Collection, Iterable, Mapping

import jax
import numpy as np

from optax_ema._common.dtypes import dtype_of
from optax_ema._common.messages import short_list
from optax_ema._common.sharding.placing import committed_sharding, concrete_sharding
from optax_ema._common.sharding.tiles import distribute_blocks, local_bounds
from optax_ema._common.stacks import Stacks
from optax_ema._common.storage import is_offloaded, store_like
from optax_ema._common.trees import Leaves, format_path
from optax_ema._common.types import Leaf, Params, Path, Unchecked
from optax_ema._io.convert import calling, tensors
from optax_ema._io.convert.calling import Convert
from optax_ema._io.convert.faults import Faults
from optax_ema._io.convert.fitting import build_pairing
from optax_ema._io.convert.pairing import TensorPairing, Tensors
from optax_ema._io.convert.report import PairingReport
from optax_ema._io.convert.specs import ByNameOptions, LeafSpec, describe_tensors
from optax_ema._io.convert.tensors import StateDict
from optax_ema._io.convert.ties import tied_names

_LOAD_ADVICE = (
    "by_name(params).describe(source) lists them all. Pair them with by_name's rename=, and leave "
    "a new leaf out of params."
)


def convert_or_default(convert: Unchecked) -> Convert:
    """Returns a user's `convert`, or for None a `by_name` with no options and no model."""
    if convert is None:
        return ByName()
    if not callable(convert):
        raise TypeError(f"convert is {convert!r}. Pass a function, such as by_name(params, ...).")
    return convert


class ByName:
    """The options of `by_name`, and the shapes of the model that it was made for, if any."""

    def __init__(self, params: Params = None, options: ByNameOptions | None = None) -> None:
        leaves = Leaves(params)
        self._options = options or ByNameOptions.from_arguments()
        self._model_specs = _describe_leaves(leaves)
        self._model_leaves = _without_values(params, leaves, self._model_specs)
        _check_stacks_have_leaves(self._options.stacks, self._model_specs.values())

    def __call__(self, state_dict: StateDict) -> Params:
        """Returns the model's pytree, filled from `state_dict`."""
        return self.load_state_dict(state_dict, self._model_leaves)

    def pair(
        self,
        tensor_structs: Mapping[str, Leaf],
        leaves: Leaves | None = None,
        *,
        ignore: tuple[str, ...] = (),
        may_resize: bool = False,
        remedy: str = _LOAD_ADVICE,
        faults: Faults | None = None,
    ) -> TensorPairing:
        """Returns the record of where each tensor lies in each leaf. It reads no values.

        Args:
            tensor_structs: The shape and dtype of each tensor, by its name.
            leaves: The leaves to pair, which are the model's by default. They may be a part of the
                model, or another pytree altogether.
            ignore: Glob patterns to add to the option `ignore`.
            may_resize: Whether a leaf may differ from its tensor in the size of one axis.
            remedy: The advice that ends the error for a leaf without a tensor.
            faults: Keeps the errors, which are otherwise raised.
        """
        return build_pairing(
            self._model_specs if leaves is None else self._specs_with_rest_of_model(leaves),
            tensor_structs,
            self._options._replace(ignore=self._options.ignore + ignore),
            max_resized_axes=1 if may_resize else 0,
            remedy=remedy,
            faults=faults or Faults(are_raised=True),
        )

    def load_state_dict(
        self, state_dict: StateDict, leaves: Leaves, ignore: tuple[str, ...] = ()
    ) -> Params:
        """Returns the pytree of `leaves`, filled from a state dict of torch tensors or arrays.

        A value that NumPy cannot hold is an error, unless `ignore` names it or `rename` drops it.
        """
        with calling.readable_arrays("state_dict", state_dict) as arrays:
            unreadable = set(tensors.clean_names(state_dict)) - arrays.keys()
            may_be_lost = (*self._options.ignore, *ignore, f"*{tensors.EXTRA_STATE}")
            not_dropped = [name for name in unreadable if self._options.rename(name)]
            lost = [name for name in not_dropped if not tensors.matches_any_glob(name, may_be_lost)]
            if lost:
                # `readable_arrays` adds why the value cannot be read.
                raise calling.MissingTensorError(
                    f"{min(lost)!r} would be lost, unless ignore= names it."
                )
            return self.load(arrays, arrays, leaves, ignore)

    def load(
        self,
        arrays: Tensors,
        tensor_structs: Mapping[str, Leaf],
        leaves: Leaves,
        ignore: tuple[str, ...],
    ) -> Params:
        """Returns the pytree of `leaves`, with their dtypes and shardings and the tensors' values.

        Args:
            arrays: The tensors by name, which may be read from a file on each access.
            tensor_structs: Their shapes and dtypes, which need no reading.
            leaves: The leaves to fill.
            ignore: Glob patterns to add to the option `ignore`.
        """
        pairing = self.pair(tensor_structs, leaves, ignore=ignore)
        paths = [path for path in leaves if path in pairing.pieces_by_leaf]
        if calling.IS_INSIDE_USER_CONVERT.get():
            # The values keep the tensors' dtypes, and unused tensors are left to the outer caller.
            values = {path: _to_device(pairing.load_leaf(path, arrays)) for path in paths}
            return leaves.rebuild(values)

        check_no_unused_tensors(pairing.unused, pairing.used_shapes, arrays)
        # The largest leaves come first, while the result still takes little memory.
        paths.sort(key=lambda path: -math.prod(pairing.leaf_structs[path].shape))
        return leaves.rebuild({path: _load_like_leaf(pairing, path, arrays) for path in paths})

    def report(
        self, arrays: Tensors, tensor_structs: Mapping[str, Leaf], notes: Mapping[str, str]
    ) -> str:
        """Returns a line for each tensor, and for each leaf of the model that has none.

        Args:
            arrays: The tensors by name, which are read only to recognize ties.
            tensor_structs: Their shapes and dtypes.
            notes: Further steps to list for some of the tensors, by name.
        """
        faults = Faults(are_raised=False)
        pairing = self.pair(tensor_structs, faults=faults)
        tensor_specs = describe_tensors(tensor_structs, self._options)
        pairing_report = PairingReport(pairing, faults.messages, self._model_specs, tensor_specs)
        return pairing_report.text(arrays, tensor_structs, notes)

    def _specs_with_rest_of_model(self, leaves: Leaves) -> dict[Path, LeafSpec]:
        """Describes `leaves`. If they overlap the model, its other leaves are added, unrequested.

        A `q/kernel` alone could not be cut out of `qkv.weight` without the sizes of `k` and `v`.
        """
        requested = _describe_leaves(leaves)
        if requested.keys().isdisjoint(self._model_specs):
            return requested
        model = {p: spec._replace(is_requested=False) for p, spec in self._model_specs.items()}
        return model | requested


def check_no_unused_tensors(unused: list[str], used: Collection[str], arrays: Tensors) -> None:
    """Raises an error if loading would lose a tensor in `unused`.

    A tensor is not lost if it is tied to one in `used`, whose leaf then has its values.
    """
    ties = tied_names(unused, used, arrays)
    lost = [name for name in unused if name not in ties]
    statistics = [name for name in lost if name.endswith(tensors.STATISTICS)]
    if statistics:
        raise ValueError(
            f"These batch statistics have no leaf, and would be lost: {short_list(statistics)}. "
            "Pass all of nnx.state(model), or of Linen's variables. If you load them apart, pass "
            'ignore=["*running_mean", "*running_var"].'
        )
    if lost:
        raise ValueError(
            f"These tensors have no leaf, and would be lost: {short_list(lost)}. Add them to the "
            f"model. If it does without them, pass ignore={tensors.patterns_for(lost)}."
        )


def _describe_leaves(leaves: Leaves) -> dict[Path, LeafSpec]:
    """Returns the `LeafSpec` of each leaf that needs a tensor. A Python int needs none."""
    specs = {}
    optional = calling.plain_attributes(leaves)
    for path, leaf in calling.weights_in(leaves).items():
        if isinstance(leaf, int):
            continue
        # A NumPy array keeps a 64-bit dtype, which JAX would reduce to 32 bits.
        dtype = leaf.dtype if isinstance(leaf, np.ndarray) else dtype_of(leaf)
        struct = jax.ShapeDtypeStruct(np.shape(leaf), dtype, sharding=committed_sharding(leaf))
        specs[path] = LeafSpec(leaves.name(path), struct, is_optional=path in optional)
    return specs


def _without_values(params: Params, leaves: Leaves, specs: Mapping[Path, LeafSpec]) -> Leaves:
    """Returns `leaves` with structs for arrays, so that the initial weights can be freed.

    An array that `Leaves` has taken out of a wrapper that JAX sees as a leaf, such as a `jax.Ref`,
    is left alone. That wrapper cannot hold a struct, and loading needs it to wrap the new value.
    """
    plain_leaf_ids = {id(leaf) for leaf in jax.tree.leaves(params)}
    structs = {p: spec.struct for p, spec in specs.items() if id(leaves[p]) in plain_leaf_ids}
    return Leaves(leaves.rebuild(structs))


def _check_stacks_have_leaves(stacks: Stacks, specs: Iterable[LeafSpec]) -> None:
    """Raises an error if `stacked` has a path under which the model has no leaf."""
    if not stacks.axes:
        return
    leaf_keys = [spec.keys for spec in specs]
    empty_stacks = set(stacks.axes)
    for keys in leaf_keys:
        empty_stacks.difference_update(stacks.containing(keys))
    if empty_stacks:
        leaf_names = short_list("/".join(keys) for keys in leaf_keys)
        raise ValueError(
            f"stacked has {format_path(min(empty_stacks))}, under which params has no leaf. Pass "
            f"the path of a stack. Those of params include {leaf_names}."
        )


def _load_like_leaf(pairing: TensorPairing, path: Path, arrays: Tensors) -> Leaf:
    """Returns a leaf's new value, with the dtype, the sharding and the memory of the old one."""
    struct = pairing.leaf_structs[path]
    if is_offloaded(struct):
        return store_like(pairing.load_leaf(path, arrays), struct)
    sharding = concrete_sharding(struct.sharding)
    blocks = pairing.load_blocks(path, arrays, local_bounds(struct.shape, sharding), struct.dtype)
    if sharding is None:
        (whole,) = blocks.values()
        return _to_device(whole)
    return distribute_blocks(blocks, struct.shape, sharding)


def _to_device(array: np.ndarray) -> Leaf:
    """Returns `array` as a JAX array, unless that would lose a 64-bit dtype outside 64-bit mode."""
    if dtype_of(array) != array.dtype:
        return array
    return jax.device_put(array).block_until_ready()

"""A ready `convert`, for a Flax model whose names mirror the torch model's."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import jax
import numpy as np

from optax_ema._common import checks
from optax_ema._common.dtypes import dtype_of
from optax_ema._common.messages import short_list
from optax_ema._common.names import Rename, Stacks
from optax_ema._common.sharding.placing import committed_sharding, concrete_sharding
from optax_ema._common.sharding.tiles import distribute_blocks, local_bounds
from optax_ema._common.storage import is_offloaded, store_like
from optax_ema._common.trees import Leaves, format_path
from optax_ema._common.types import Leaf, Params, Path, Unchecked
from optax_ema._io.convert import calling, tensors
from optax_ema._io.convert.calling import Convert
from optax_ema._io.convert.fitting import Fitting, Rules, Slot
from optax_ema._io.convert.pairing import TensorPairing, Tensors
from optax_ema._io.convert.spelling import keys_of
from optax_ema._io.convert.tensors import StateDict, matches
from optax_ema._io.convert.through import Function, Through
from optax_ema._io.convert.ties import tied_names

_Paths = str | Sequence[str] | None
RENAME_ADVICE = (
    "Pair them with by_name's rename= (--rename), which also splits a fused tensor. Leave a new or "
    "a tied leaf out of params."
)


def by_name(
    params: Params,
    *,
    rename: Mapping[str, _Paths] | Callable[[str], _Paths] | None = None,
    in_out: str | Iterable[str] = (),
    stacked: Mapping[str, int] | None = None,
    ignore: str | Iterable[str] = (),
    through: Mapping[str, tuple[Function, Function]] | None = None,
) -> "ByName":
    """A `convert` that pairs torch's tensors with the leaves of `params`, in both directions.

    Called on a state dict, it gives copies in a tree with the dtypes and shardings of `params`.

    `a.0.b.weight` pairs with the leaf `kernel`, `w`, `scale`, `embedding` or `weight` under
    `a/0/b`, `a/layers/0/b`, `a_0/b` or `a/layers_0/b`, also below Linen's `params` and
    `batch_stats`. `bias` pairs with `b`, `running_mean` and `running_var` with `mean` and `var`,
    and any name with itself. A tensor's `gamma` and `beta` are a weight and a bias. A kernel goes
    from `(out, in, *window)` to `(*window, in, out)`. A `Linear` also fits the kernels
    `(in, heads, dim)` and `(heads, dim, out)` of attention, and its bias `(heads, dim)`.

    A leaf without a tensor is an error. So is a tensor without a leaf, unless it is a tied weight,
    a buffer, or a batch statistic beside parameters alone. It sees only names and shapes, so
    compare the two models' outputs once.

    Args:
        params: The Flax parameters or variables, which may be `ShapeDtypeStruct`s.
        rename: Maps prefixes of torch names to prefixes of paths. A key with which no name starts
            applies anywhere inside the names. Or it is a function of the torch name. A tuple of
            paths splits a fused tensor along its output axis, and None leaves a tensor out.
        in_out: Shell patterns for the torch names of matrices that are already `(in, out)`. Without
            it, a kernel that fits only so is, and a square one is as the others of its module are.
        stacked: Maps the path of a stack of layers to its axis in the leaves, as
            `{"model/layers": 0, "model/layers/experts": 1}`. It applies after `rename`, and is
            needed only if several axes have the length of the stack.
        ignore: Shell patterns for the torch names of tensors that may have no leaf.
        through: Maps a shell pattern to two functions of a NumPy tensor in torch's layout, one for
            the way in and one that undoes it for the way out. Floats reach them as float32 or
            wider. An optimizer's moments skip a pair that adds a constant.

    Examples:
        >>> params = {"head": {"kernel": jnp.zeros((2, 1))}}
        >>> convert = oe.pytorch.by_name(params, rename={"fc": "head"})
        >>> print(convert({"fc.weight": np.float32([[1, 2]])})["head"]["kernel"].T)
        [[1. 2.]]
    """
    in_out, ignore = checks.glob_patterns("in_out", in_out), checks.glob_patterns("ignore", ignore)
    renamed = Rename(rename, keys_of, may_fuse=True)
    return ByName(params, Rules(renamed, in_out, Stacks(stacked), ignore, Through(through)))


def convert_or_default(convert: Unchecked) -> Convert:
    if not (convert is None or callable(convert)):
        raise TypeError(f"convert is {convert!r}. Pass a function, such as by_name(params, ...).")
    return by_name(None) if convert is None else convert


class ByName:
    """The rules of a `by_name`, and the shapes of the model that it was made for."""

    def __init__(self, params: Params, rules: Rules) -> None:
        leaves, plain = Leaves(params), set(map(id, jax.tree.leaves(params)))
        self.rules, self._slots = rules, _slots(leaves)
        # It would otherwise keep the model's first weights in memory.
        forms = {p: slot.form for p, slot in self._slots.items() if id(leaves[p]) in plain}
        self._leaves = Leaves(leaves.rebuild(forms))
        paths = [slot.keys for slot in self._slots.values()] if rules.stacks.axes else []
        if unused := set(rules.stacks.axes).difference(*map(rules.stacks.containing, paths)):
            raise ValueError(
                f"stacked has {format_path(min(unused))}, under which params has no leaf. Pass the path "
                f"of a stack. Those of params include {short_list(map('/'.join, paths))}."
            )

    def __call__(self, state_dict: StateDict) -> Params:
        return self.load_state_dict(state_dict, self._leaves)

    def pair(
        self,
        forms: Mapping[str, Leaf],
        leaves: Leaves | None = None,
        *,
        ignore: tuple[str, ...] = (),
        may_resize: bool = False,
        remedy: str = RENAME_ADVICE,
    ) -> TensorPairing:
        """With the tensors that `forms` describes. `leaves` may be others than the model's."""
        slots = self._slots if leaves is None else _slots(leaves)
        if not slots.keys().isdisjoint(self._slots):
            slots = {p: slot._replace(is_wanted=False) for p, slot in self._slots.items()} | slots
        rules = self.rules._replace(ignore=self.rules.ignore + ignore)
        return Fitting(rules, slots, forms, int(may_resize)).pairing(remedy)

    def load_state_dict(
        self, state_dict: StateDict, leaves: Leaves, ignore: tuple[str, ...] = ()
    ) -> Params:
        with calling.readable_arrays("state_dict", state_dict) as arrays:
            unread = set(tensors.clean_names(state_dict)) - arrays.keys()
            patterns = (*self.rules.ignore, *ignore, f"*{tensors.EXTRA_STATE}")
            if lost := [n for n in unread if self.rules.rename(n) and not matches(n, patterns)]:
                raise calling.MissingTensorError(
                    f"{min(lost)!r} would be lost, unless ignore= names it."
                )
            return self.load(arrays, arrays, leaves, ignore)

    def load(
        self, arrays: Tensors, forms: Mapping[str, Leaf], leaves: Leaves, ignore: tuple[str, ...]
    ) -> Params:
        pairing = self.pair(forms, leaves, ignore=ignore)
        paths = [path for path in leaves if path in pairing.pieces_of]
        if calling.IS_NESTED.get():
            return leaves.rebuild({path: _placed(pairing.leaf(path, arrays)) for path in paths})
        check_no_unused_tensors(pairing.unused, pairing.shapes, arrays)
        # The largest come first, while the result still takes little room.
        paths.sort(key=lambda path: -math.prod(pairing.leaves[path].shape))
        return leaves.rebuild({path: _loaded(pairing, path, arrays) for path in paths})


def check_no_unused_tensors(spare: list[str], used: Collection[str], arrays: Tensors) -> None:
    """A tensor may be spare if it is tied, or if it is a statistic and the tree has none."""
    if not any(name.endswith(tensors.STATISTICS) for name in used):
        spare = [name for name in spare if not name.endswith(tensors.STATISTICS)]
    ties = tied_names(spare, used, arrays)
    if lost := [name for name in spare if name not in ties]:
        raise ValueError(
            f"These tensors have no leaf, and would be lost: {short_list(lost)}. Add them to the model. "
            f"If it does without them, pass ignore={tensors.patterns_for(lost)}."
        )


def _slots(leaves: Leaves) -> dict[Path, Slot]:
    def form(leaf: Leaf) -> jax.ShapeDtypeStruct:
        # A NumPy array keeps a 64-bit dtype, which JAX would narrow.
        dtype = leaf.dtype if isinstance(leaf, np.ndarray) else dtype_of(leaf)
        return jax.ShapeDtypeStruct(np.shape(leaf), dtype, sharding=committed_sharding(leaf))

    weights = calling.weights_in(leaves).items()
    return {p: Slot(leaves.name(p), form(x)) for p, x in weights if not isinstance(x, int)}


def _loaded(pairing: TensorPairing, path: Path, arrays: Tensors) -> Leaf:
    form = pairing.leaves[path]
    if is_offloaded(form):
        return store_like(pairing.leaf(path, arrays), form)
    sharding = concrete_sharding(form.sharding)
    blocks = pairing.blocks(path, arrays, local_bounds(form.shape, sharding), form.dtype)
    if sharding is None:
        return _placed(*blocks.values())
    return distribute_blocks(blocks, form.shape, sharding)


def _placed(array: np.ndarray) -> Leaf:
    # Outside 64-bit mode, a JAX array would not keep a 64-bit dtype.
    return jax.device_put(array).block_until_ready() if dtype_of(array) == array.dtype else array

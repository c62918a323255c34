"""`by_name`, the public face of `ByName`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence

from optax_ema._common.types import Params
from optax_ema._io.convert import tensors
from optax_ema._io.convert.by_name import ByName
from optax_ema._io.convert.specs import ByNameOptions
from optax_ema._io.convert.tensors import StateDict
from optax_ema._io.convert.through import ArrayFunction
from optax_ema._io.huggingface import loading

# What `rename` may give: one path, several for a fused tensor, or None to leave the tensor out.
_Paths = str | Sequence[str] | None


def by_name(
    params: Params,
    *,
    rename: Mapping[str, _Paths] | Callable[[str], _Paths] | None = None,
    in_out: str | Iterable[str] = (),
    stacked: Mapping[str, int] | None = None,
    ignore: str | Iterable[str] = (),
    through: Mapping[str, tuple[ArrayFunction, ArrayFunction]] | None = None,
) -> DescribedByName:
    """Returns a `convert` that pairs torch's tensors with the leaves of `params` by their names.

    Called on a state dict, it returns copies of the tensors, in a pytree with the dtypes and
    shardings of `params`. The same pairing serves for exporting. Its method `describe(source)`
    returns a line of text for each tensor of a folder or a state dict, with its leaf and what is
    done to it, or why it does not fit.

    `a.0.b.weight` pairs with the leaf `kernel`, `w`, `scale`, `embedding` or `weight` under
    `a/0/b`, `a/layers/0/b`, `a_0/b` or `a/layers_0/b`, also below Linen's `params` and
    `batch_stats`. `bias` pairs with `b`, `running_mean` and `running_var` with `mean` and `var`,
    and any name with itself. A tensor's `gamma` and `beta` are a weight and a bias. A kernel goes
    from `(out, in, *window)` to `(*window, in, out)`. A `Linear` also fits the kernels
    `(in, heads, dim)` and `(heads, dim, out)` of attention, and its bias `(heads, dim)`.

    A leaf without a tensor is an error. So is a tensor without a leaf, unless it is a tied weight
    or a buffer. An array in an NNX state that is no Variable, such as a RoPE table, needs no
    tensor. The pairing sees only names and shapes, so compare the two models' outputs once.

    Args:
        params: The Flax parameters or variables, which may be `ShapeDtypeStruct` objects.
        rename: Maps prefixes of torch names to prefixes of paths. A key with which no name starts
            applies anywhere inside the names. It may also be a function of the torch name. A tuple
            of paths splits a fused tensor along its output axis, and None leaves a tensor out.
        in_out: Glob patterns for the torch names of tensors that are not transposed, such as
            matrices that are already `(in, out)`. By default the layout is inferred from the shape.
            A square kernel follows the other kernels of its module.
        stacked: Maps the path of a stack of layers to its axis in the leaves, as
            `{"model/layers": 0, "model/layers/experts": 1}`. A path may be a glob pattern. It
            applies after `rename`, and is needed only if several axes have the length of the stack.
        ignore: Glob patterns for the torch names of tensors that may have no leaf.
        through: Maps a glob pattern to two functions of a NumPy tensor in torch's layout. The first
            is applied on loading, and the second undoes it on exporting. Floats reach them as
            float32 or wider. A result of three or more axes that has the shape of its leaf is taken
            as it is, unless the leaf is a convolution's. An optimizer's moments skip a pair that
            adds a constant.

    Returns:
        A function from a state dict to a pytree like `params`, with the method `describe`.

    Examples:
        >>> params = {"head": {"kernel": jnp.zeros((2, 1))}}
        >>> convert = oe.pytorch.by_name(params, rename={"fc": "head"})
        >>> print(convert({"fc.weight": np.float32([[1, 2]])})["head"]["kernel"].T)
        [[1. 2.]]
        >>> print(convert.describe({"fc.weight": np.ones((1, 2)), "fc.bias": np.ones(1)}))
        fc.weight (1, 2) -> head/kernel (2, 1): transposed
        fc.bias (1,) has no leaf. Its path is head/bias.
    """
    options = ByNameOptions.from_arguments(
        rename=rename, in_out=in_out, stacked=stacked, ignore=ignore, through=through
    )
    return DescribedByName(params, options)


class DescribedByName(ByName):
    """What `by_name` returns: a `convert` that can also say what it does."""

    def describe(self, source: str | os.PathLike[str] | StateDict) -> str:
        """Returns a line for each tensor of `source`, with its leaf and what is done to it.

        A tensor that does not fit gets the reason in its line, and raises no error. The leaves that
        have no tensor come last.

        Args:
            source: As in `load_weights`.
        """
        if not isinstance(source, str | os.PathLike):
            arrays, _ = tensors.arrays_and_faults("source", source)
            return self.report(arrays, arrays, notes={})
        return loading.describe(self, source)

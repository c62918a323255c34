"""The manual's recipe that folds LoRA into its base. tests/parity runs the rest of its page."""

import re

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict

from tests.helpers import ROOT

BF16 = jnp.bfloat16


def recipe():
    code = re.search(
        r"^def fold_lora.*?^    return .*?$", (ROOT / "docs/lora.md").read_text(), re.M | re.S
    )
    names = {"nnx": nnx, "jnp": jnp, "flatten_dict": flatten_dict, "unflatten_dict": unflatten_dict}
    exec(code[0], names)
    return names["fold_lora"]


def test_a_small_fine_tune_of_scanned_bfloat16_layers_survives(export):
    def layer(key):
        options = {"param_dtype": BF16, "lora_param_dtype": BF16, "use_bias": False}
        return nnx.LoRALinear(200, 300, lora_rank=2, rngs=nnx.Rngs(key), **options)

    layers = nnx.vmap(layer)(jax.random.split(jax.random.key(0), 3))
    for variable, value in [
        (layers.kernel, 1),
        (layers.lora.lora_a, 2**-6),
        (layers.lora.lora_b, 2**-6),
    ]:
        variable[...] = jnp.full_like(variable[...], value)
    like = {f"h.{n}.weight": np.ones((300, 200), BF16) for n in range(3)}
    result, _ = export(recipe()(nnx.state(nnx.Dict(h=layers)), lora_scale=2), like)

    # The product adds 2 * 2 * 2**-12, an eighth of bfloat16's step, which the nearest value loses.
    steps = (np.float64(list(result.values())) - 1) / 2**-7
    assert np.unique(steps).tolist() == [0, 1]
    assert abs(steps.mean() - 1 / 8) < 0.004  # Five standard errors.

"""A scanned residual network of convolutions, which learns to reconstruct patches of its input."""

import jax
import jax.numpy as jnp

PATCH = 4


def shapes(width: int, layers: int) -> dict[str, tuple[int, ...]]:
    """Each leaf's shape. The blocks share their leaves, as they do under `scan`."""
    return {
        "stem_kernel": (PATCH, PATCH, 3, width),
        "first_kernel": (layers, 3, 3, width, width),
        "second_kernel": (layers, 3, 3, width, width),
        "norm_scale": (layers, width),
        "head_kernel": (width, 3),
    }


def loss(params: dict[str, jax.Array], images: jax.Array) -> jax.Array:
    """The squared error of one pixel in each patch, computed in the dtype of the parameters."""
    blocks = dict(params)
    stem = blocks.pop("stem_kernel")
    head = blocks.pop("head_kernel")

    @jax.checkpoint
    def run_block(x: jax.Array, block: dict[str, jax.Array]) -> tuple[jax.Array, None]:
        normalized = jax.nn.standardize(x) * block["norm_scale"]
        hidden = jax.nn.relu(_convolve(normalized, block["first_kernel"]))
        return x + _convolve(hidden, block["second_kernel"]), None

    patches = _convolve(images.astype(stem.dtype), stem, stride=PATCH)
    features, _ = jax.lax.scan(run_block, patches, blocks)
    predicted = (features @ head).astype(jnp.float32)
    return jnp.mean((predicted - images[:, ::PATCH, ::PATCH]) ** 2)


def _convolve(x: jax.Array, kernel: jax.Array, stride: int = 1) -> jax.Array:
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, kernel, (stride, stride), "SAME", None, None, layout)

"""The power profiles of Karras et al., arXiv 2312.02696.

In an average with the exponent `g` at time `T`, the weights of time `s` count
(g+1) * s**g / T**(g+1).
"""

from types import ModuleType

import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_ema._base.checks import is_traced
from optax_ema._base.types import Leaf, Scalar
from optax_ema._math.elementary import log1p


def exponent(sigma_rel: Leaf) -> Leaf:
    """The g >= 0 for which sigma_rel**2 = (g + 1) / ((g + 2)**2 * (g + 3))."""
    xp: ModuleType = jnp if is_traced(sigma_rel) else np
    # With z = g + 7/3 this is the cubic z**3 - 3*r**2*z + q = 0, of which g is the largest root.
    inverse = 1 / sigma_rel**2
    r, q = xp.sqrt(inverse / 3 + 1 / 9), 4 * inverse / 3 + 2 / 27
    return xp.maximum(2 * r * xp.cos(xp.arccos(-q / r**2 / (2 * r)) / 3) - 7 / 3, 0)


def log_decay(g: Scalar, share: Array) -> Array:
    """The logarithm of d = (1 - share)**(g+1), for an update that spans that share of the run."""
    return (g + 1) * log1p(-share)


def weight_up_to(s: Leaf, g: Leaf, time: Leaf) -> np.ndarray:
    """(s / T)**(g+1): how much the weights up to time `s` count together."""
    return np.minimum(s / time, 1) ** (g + 1)


def overlap(ga: np.ndarray, ta: np.ndarray, gb: np.ndarray, tb: np.ndarray) -> np.ndarray:
    """(ga+1) * (gb+1) * (Ta/Tb)**gb / ((ga+gb+1) * Tb) for Ta <= Tb: two profiles' product."""
    early, late, g_late = np.minimum(ta, tb), np.maximum(ta, tb), np.where(ta <= tb, gb, ga)
    return (ga + 1) * (gb + 1) * (early / late) ** g_late / ((ga + gb + 1) * late)

"""Checks that LoRA adapters come from one run.

A merge averages the two factors of an adapter separately. The product of those means is close to
the mean of the products only if all adapters started from the same random factor.
"""

import itertools
import re

import numpy as np

from optax_ema._common.types import Leaf, Path
from optax_ema._io.checkpoints import models, stored
from optax_ema._io.checkpoints.listing import DiskEntry
from optax_ema.posthoc._mean.sources import SourceTree

_SETTINGS = ("r", "lora_alpha", "target_modules", "rank_pattern", "alpha_pattern", "use_rslora")
# The factor that is initialized at random, as PEFT, NNX and older versions of diffusers name it.
_RANDOM_FACTOR = re.compile(r"\blora(_A|_a|[._]down)\b")
_MIN_COSINE = 0.5
_REMEDY = "To combine the adapters of different runs, use PEFT's add_weighted_adapter."


def check_same_config(folders: list[DiskEntry]) -> None:
    """Raises an error if the folders' PEFT configs differ in their rank, scale or targets."""
    configs = {}
    for folder in folders:
        config = models.config(folder, models.ADAPTER_CONFIG)
        if config:
            configs[folder] = config

    for folder, next_folder in itertools.pairwise(configs):
        for key in _SETTINGS:
            if _normalize(configs[folder].get(key)) != _normalize(configs[next_folder].get(key)):
                raise ValueError(
                    f"The adapter in {folder.path} has another {key} than the next one, so they "
                    f"are not of one run. {_REMEDY}"
                )


def _normalize(setting: object) -> object:
    """Returns a setting in a form that is equal wherever its meaning is."""
    if not setting:  # An older PEFT leaves out keys for which a newer one writes {} or False.
        return None
    if isinstance(setting, list):  # PEFT writes its set of targets in any order.
        return {str(element) for element in setting}
    return setting


def check_same_initialization(sources: list[SourceTree]) -> None:
    """Raises an error if the `lora_A` factors of consecutive sources point in different directions.

    Two random initializations are nearly orthogonal, and training moves them little.
    """
    leaves = sources[-1].leaves
    paths = [path for path in leaves if _RANDOM_FACTOR.search(leaves.name(path))]
    if not paths:
        return

    def read_factors(source: SourceTree) -> dict[Path, Leaf]:
        return stored.read({path: source.leaves[path] for path in paths})

    factors = read_factors(sources[0])
    for source, next_source in itertools.pairwise(sources):
        next_factors = read_factors(next_source)
        cosine = _cosine_similarity(factors, next_factors)
        if cosine <= _MIN_COSINE:
            raise ValueError(
                f"The lora_A factors in {source.location} have a cosine of {cosine:.2f} with the "
                f"next one's, so they are not of one run. {_REMEDY}"
            )
        factors = next_factors


def _cosine_similarity(a: dict[Path, Leaf], b: dict[Path, Leaf]) -> float:
    """Returns <a, b> / sqrt(<a, a> * <b, b>), with all arrays of each side taken as one vector."""
    with np.errstate(all="ignore"):  # A NaN or an infinity gets its own error, from the mean.
        gram_matrices = []
        for path in a:
            rows = np.array([a[path].ravel(), b[path].ravel()], float)
            gram_matrices.append(rows @ rows.T)
        gram = np.sum(gram_matrices, axis=0)
        return gram[0, 1] / np.sqrt(gram[0, 0] * gram[1, 1])

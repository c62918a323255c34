"""Whether LoRA adapters are of one run. Only then is the mean of their factors any good."""

import itertools
import re

import numpy as np

from optax_ema._io.checkpoints import models
from optax_ema._io.checkpoints.listing import DiskEntry
from optax_ema._io.checkpoints.stored import read
from optax_ema.posthoc._mixing.sums import SourceTree

_SETTINGS = ("r", "lora_alpha", "target_modules", "rank_pattern", "alpha_pattern", "use_rslora")
# The factor that starts at random: in PEFT, in NNX, and in diffusers' older names.
_FIRST_FACTOR = re.compile(r"\blora(_A|_a|[._]down)\b")
_LEAST_COSINE = 0.5
_REMEDY = "To combine the adapters of different runs, use PEFT's add_weighted_adapter."


def check_configs(folders: list[DiskEntry]) -> None:
    configs = {x: config for x in folders if (config := models.config(x, "adapter_config.json"))}
    for (folder, config), (_, following) in itertools.pairwise(configs.items()):
        for key in _SETTINGS:
            if _comparable(config.get(key)) != _comparable(following.get(key)):
                raise ValueError(
                    f"The adapter in {folder.path} has another {key} than the next one, so they "
                    f"are not of one run. {_REMEDY}"
                )


def _comparable(setting: object) -> object:
    """PEFT writes its set of targets in any order, and an older release leaves some keys out."""
    return (set(map(str, setting)) if isinstance(setting, list) else setting) or None


def check_factors(sources: list[SourceTree]) -> None:
    """Two random starts are nearly orthogonal, and training moves them little."""
    leaves = sources[-1].leaves
    paths = [path for path in leaves if _FIRST_FACTOR.search(leaves.name(path))]
    factors = (read({path: source.leaves[path] for path in paths}) for source in sources)
    for source, pair in zip(sources, itertools.pairwise(factors) if paths else (), strict=False):
        with np.errstate(all="ignore"):  # What is not finite gets an error of its own.
            rows = (np.array([each[path].ravel() for each in pair], float) for path in paths)
            products = np.sum([x @ x.T for x in rows], 0)
            cosine = products[0, 1] / np.sqrt(products[0, 0] * products[1, 1])
        if cosine <= _LEAST_COSINE:
            raise ValueError(
                f"The lora_A factors in {source.location} have a cosine of {cosine:.2f} with the "
                f"next one's, so they are not of one run. {_REMEDY}"
            )

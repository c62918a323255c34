"""The scale of a LoRA adapter.

PEFT adds `scale * B @ A` to a weight, where `scale` is `lora_alpha / r`, or `lora_alpha / sqrt(r)`
with rsLoRA. A JAX model adds `lora_scale * a @ b`. So the two add the same matrix if

    b = transpose(B) * scale / lora_scale
"""

import json
import math
import re
from typing import Any

from optax_ema._common import checks
from optax_ema._common.types import Unchecked
from optax_ema._io.checkpoints import models
from optax_ema._io.checkpoints.stored import reporting_read_errors
from optax_ema._io.huggingface.model_folder import ModelFolder

# The second factor, as PEFT and diffusers name it. PEFT scales its bias too.
_SECOND_FACTOR = re.compile(
    r"(base_model\.model\.)?(?P<layer>.+?)\."
    r"(lora_B\.(weight|bias)|lora_embedding_B|lora(_linear_layer)?\.up\.weight)"
)
_DIFFUSERS_METADATA = "lora_adapter_metadata"
_DEFAULT_RANK_AND_ALPHA = 8  # Those of PEFT's LoraConfig.


def load_factors(folder: ModelFolder, lora_scale: Unchecked) -> dict[str, float]:
    """Returns the number by which each tensor is multiplied on loading, unless that is 1.

    Exporting divides by the same numbers.
    """
    scales = adapter_scales(folder)
    if lora_scale is None:
        _check_all_are_one(scales)
        return {}
    wanted = "the positive number by which your JAX model multiplies a @ b"
    model_scale = float(
        checks.in_range("lora_scale", lora_scale, lambda x: 0 < x < math.inf, wanted)
    )
    if not scales:
        raise ValueError(
            "lora_scale (--lora-scale) is given, but there is no LoRA adapter with a config, which "
            "has its own scale. Pass the adapter's folder, or leave lora_scale out."
        )
    return {name: scale / model_scale for name, scale in scales.items() if scale != model_scale}


def adapter_scales(folder: ModelFolder) -> dict[str, float]:
    """Returns the adapter's scale for each second factor, or {} for a folder of another kind."""
    config = _adapter_config(folder)
    if not config:
        return {}
    has_patterns = config.get("rank_pattern") or config.get("alpha_pattern")
    if has_patterns and config.get("target_parameters"):
        raise ValueError(
            "The adapter has both target_parameters and a rank_pattern or an alpha_pattern, so its "
            "tensors' names do not show their scales. Use an adapter without the patterns."
        )
    scales = {}
    with reporting_read_errors(folder.folder.path):
        for name in folder:
            match = _SECOND_FACTOR.fullmatch(name)
            if match:
                scales[name] = _layer_scale(*_component_config(config, match["layer"]))
    return scales


def _adapter_config(folder: ModelFolder) -> dict[str, Any]:
    """Returns the config of a LoRA adapter, which diffusers keeps in the weights' own file."""
    for shard in folder.shards:
        metadata = shard.metadata or {}
        if _DIFFUSERS_METADATA in metadata:
            with reporting_read_errors(shard.path):
                return dict(json.loads(metadata[_DIFFUSERS_METADATA]))
    config = models.config(folder.folder, models.ADAPTER_CONFIG)
    return config if config.get("peft_type", "LORA") == "LORA" else {}


def _component_config(config: dict[str, Any], layer: str) -> tuple[dict[str, Any], str]:
    """Returns the config that holds for a layer, and the layer's name as that config knows it.

    A pipeline of diffusers has one for each component, with entries such as "unet.lora_alpha".
    """
    component, _, inner_name = layer.partition(".")
    own = {}
    for key, value in config.items():
        if key.startswith(f"{component}."):
            own[key.removeprefix(f"{component}.")] = value
    return (own, inner_name) if own else (config, layer)


def _layer_scale(config: dict[str, Any], layer: str) -> float:
    """Returns the number by which PEFT multiplies a layer's `B @ A`."""
    rank = _setting(config, "r", "rank_pattern", layer)
    alpha = _setting(config, "lora_alpha", "alpha_pattern", layer)
    return alpha / math.sqrt(rank) if config.get("use_rslora") else alpha / rank


def _setting(config: dict[str, Any], entry: str, patterns_entry: str, layer: str) -> float:
    """Returns the value for the first pattern that ends a layer's name, or else the general one."""
    patterns = config.get(patterns_entry) or {}
    for pattern, value in patterns.items():
        if re.match(rf"(.*\.)?({pattern})$", layer):
            return value
    return config.get(entry, _DEFAULT_RANK_AND_ALPHA)


def _check_all_are_one(scales: dict[str, float]) -> None:
    """Raises an error if the adapter scales its product, since the JAX model may or may not."""
    for name, scale in scales.items():
        if scale != 1:
            raise ValueError(
                f"The adapter scales {name!r} by {scale:g}. Pass lora_scale (--lora-scale), the "
                "number by which your JAX model multiplies a @ b. For nnx.LoRA, that is 1."
            )

"""What the package offers, and what it loads."""

import re

import pytest

import optax_ema as oe
from tests.helpers import ROOT, python

# Programs are written against these, so removing one needs an upgrade step in the changelog.
PUBLIC = {
    "": """
        DecoupledWeightDecayState EmaWindow LowMemoryState Migration NAdamLeafState NAdamState
        ParamsEmaState StochasticRoundingState
        accumulated_value_and_grad add_decoupled_weight_decay apply_if_finite clip_by_global_norm
        cosine_weight_decay_schedule ema ema_cosine_schedule
        ema_half_life_schedule ema_linear_schedule ema_metrics ema_num_updates_schedule ema_params
        ema_warmup_schedule ema_window half_life_decay low_memory migrate nadam nadamw power_ema
        presets primal_averaging reset_ema scale_by_nadam set_ema_params stochastic_rounding
        switch_ema update_ema warmup_cosine_schedule weight_decay_mask
    """,
    "presets": "dalle2 diffusers ema_pytorch ijepa swa timm torch_ema",
    "nnx": """
        EMA accumulated_value_and_grad average_parameters copy_to ema_model recompute_batch_stats
        teacher
    """,
    "linen": "recompute_batch_stats",
    "posthoc": "Merged Reconstruction SnapshotWriter merge read_average reconstruct sweep",
    "pytorch": """
        by_name export_adam export_ema export_nadam inverse load_adam load_ema load_nadam
        load_weights save_like
    """,
}


@pytest.mark.parametrize("name", PUBLIC)
def test_public_names(name):
    module = getattr(oe, name) if name else oe
    assert module.__all__ == PUBLIC[name].split()
    assert all(getattr(module, public).__doc__ for public in module.__all__)


def test_the_version_is_the_latest_in_the_changelog():
    versions = re.findall(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)
    assert oe.__version__ == versions[0]


def test_dir_lists_the_lazy_modules_without_importing_them():
    result = python(
        "-c",
        """
import sys, optax_ema as oe
lazy = ["linen", "nnx", "posthoc", "pytorch"]
print([name for name in dir(oe) if not name.startswith("_") and name not in oe.__all__] == lazy)
print([name for name in lazy if f"optax_ema.{name}" in sys.modules])
""",
    )
    assert result.stdout == "True\n[]\n"


def test_it_works_without_torch_flax_and_orbax_and_says_how_to_get_orbax():
    result = python(
        "-c",
        """
import sys
sys.modules.update(dict.fromkeys(["torch", "flax", "orbax"]))
import jax, numpy as np, optax_ema as oe

oe.switch_ema(oe.presets.dalle2(), 2), oe.power_ema()
oe.nadamw(oe.warmup_cosine_schedule(0, 1, 1, 2))
jax.config.update("jax_num_cpu_devices", 2)  # This fails if anything above has started a device.
saved = {"ema_model.w": np.array(2.0), "step": np.array(7)}
print(oe.ema_params(oe.pytorch.load_ema(oe.ema().init({"w": 0.0}), saved, convert=dict))["w"])
oe.posthoc
""",
    )
    assert result.stdout == "2.0\n"
    assert result.stderr.endswith("needs Orbax. Run: pip install orbax-checkpoint\n")

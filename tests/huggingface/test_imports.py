"""What `load_weights` imports for each kind of path, and what it says of a missing package."""

import json

import numpy as np
import pytest

from optax_ema.pytorch import load_weights
from tests.helpers import MODEL, lay_out, python, refused

WRITER = {
    "optax_ema._io.checkpoints.output",
    "optax_ema._io.huggingface.export",
    "optax_ema._io.huggingface.files",
    "optax_ema._io.huggingface.writer",
}
SEARCH = {
    "optax_ema._io.checkpoints.finding",
    "optax_ema._io.huggingface.run_folder",
    "orbax.checkpoint",
}
LOAD_EACH = """
import json, sys
import numpy as np, optax_ema as oe

for path in sys.argv[1:]:
    value = oe.pytorch.load_weights({"w": np.float32([0])}, path)["w"].item()
    print(json.dumps([value, list(sys.modules)]))
"""


def test_only_a_run_needs_the_search_and_nothing_needs_the_writer(tmp_path):
    values = {
        f"model/{MODEL}": 1,
        "one.safetensors": 2,
        f"run/checkpoint-3/{MODEL}": 3,
        f"run/checkpoint-4/{MODEL}": 4,
    }
    lay_out(tmp_path, values)
    paths = ["model", "one.safetensors", "run/checkpoint-3", f"run/checkpoint-3/{MODEL}", "run"]
    result = python("-c", LOAD_EACH, *(tmp_path / path for path in paths))
    assert result.returncode == 0, result.stderr

    loads = [json.loads(line) for line in result.stdout.splitlines()]
    seen = [(value, (WRITER | SEARCH).intersection(modules)) for value, modules in loads]
    assert seen == [(1, set()), (2, set()), (3, set()), (3, set()), (4, SEARCH)]


@pytest.mark.parametrize(
    ("file", "others"),
    [
        (f"checkpoint-4/{MODEL}", ["checkpoint-4/checkpoint-is-incomplete.txt"]),
        (f"tmp-checkpoint-4/unet/{MODEL}", []),
        ("tmp-checkpoint-4.safetensors", []),
    ],
)
def test_a_file_in_an_unfinished_save_is_an_error(tmp_path, file, others):
    lay_out(tmp_path, dict.fromkeys([file, *others], 1))
    with refused("an unfinished save"):
        load_weights({"w": np.float32([0])}, tmp_path / file)


def test_without_etils_the_error_says_to_install_orbax(tmp_path):
    program = f"import sys; sys.modules.update(orbax=None, etils=None)\n{LOAD_EACH}"
    result = python("-c", program, lay_out(tmp_path, {MODEL: 1}))
    assert result.stderr.endswith("needs Orbax. Run: pip install orbax-checkpoint\n")

"""What `load_weights` imports for each kind of path."""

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
ORBAX = {"orbax.checkpoint"}
LOAD_EACH = """
import json, sys
import numpy as np, optax_ema as oe

for path in sys.argv[1:]:
    value = oe.pytorch.load_weights({"w": np.float32([0])}, path)["w"].item()
    print(json.dumps([value, list(sys.modules)]))
"""


def test_loading_needs_neither_orbax_nor_the_writer(tmp_path):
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
    seen = [(value, (WRITER | ORBAX).intersection(modules)) for value, modules in loads]
    assert seen == [(1, set()), (2, set()), (3, set()), (3, set()), (4, set())]


@pytest.mark.parametrize(
    ("file", "others"),
    [
        (f"checkpoint-4/{MODEL}", ["checkpoint-4/checkpoint-is-incomplete.txt"]),
        (f"tmp-checkpoint-4/unet/{MODEL}", []),
        ("tmp-checkpoint-4.safetensors", []),
    ],
)
def test_a_file_or_a_folder_in_an_unfinished_save_is_an_error(tmp_path, file, others):
    lay_out(tmp_path, dict.fromkeys([file, *others], 1))
    paths = [tmp_path / file]
    if "/" in file:
        paths.append(paths[0].parent)
    for path in paths:
        with refused("an unfinished save"):
            load_weights({"w": np.float32([0])}, path)


def test_a_run_loads_and_exports_without_orbax_and_etils(tmp_path):
    program = """
import sys
sys.modules.update(orbax=None, etils=None)
import numpy as np, optax_ema as oe

params = oe.pytorch.load_weights({"w": np.float32([0])}, "run")
oe.pytorch.save_like("out", {"w": params["w"] + 1}, like="run")
print(oe.pytorch.load_weights(params, "out")["w"])
"""
    lay_out(tmp_path, {f"run/checkpoint-1/{MODEL}": 1, f"run/checkpoint-2/{MODEL}": 5})
    result = python("-c", program, cwd=tmp_path)
    assert (result.stdout, result.stderr) == ("[6.]\n", "")

"""The `optax-ema` command. Most of these call its `main`, which saves starting Python."""

import logging
import signal
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from optax_ema import _command
from tests.helpers import DATA, files, manage, python, restored


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Runs it in a folder of its own, and gives its output or, if it fails, its one line."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "unraisablehook", sys.unraisablehook)
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)

    def call(*arguments):
        try:
            _command.main(list(map(str, arguments)))
        except SystemExit as exit:
            if exit.code:
                (line,) = (capsys.readouterr().err or exit.code).splitlines()
                return line
        return capsys.readouterr().out

    yield call
    logging.disable(logging.NOTSET)


@pytest.mark.parametrize("verb", ["show", "merge", "extract", "rebuild"])
def test_help_has_an_example_for_each_verb(command, verb):
    assert f"  optax-ema {verb} checkpoints" in command("--help")
    assert f"  optax-ema {verb} checkpoints" in command(verb, "--help")


def test_show(command, trainer_run):
    listing = command("show", trainer_run)
    assert "4 checkpoints: steps 10, 20, 30, 40" in listing
    assert "item params: 5 parameters in 2 arrays" in listing
    assert "average at opt_state/1/half (count=4): 4 parameters" in listing
    assert "(count=4, sigma_rel=0.28867513, update_every=1)" in listing
    assert "steps 1, 2, 3" in command("show", DATA / "snapshots_v1")


def test_merge_extract_and_rebuild(command, trainer_run, tmp_path):
    before = files(trainer_run)
    assert "0.7500" in command(
        "merge", trainer_run, "--item=params", "--last=2", "--coefficients=1,3", "--out=a/mean"
    )
    assert restored(tmp_path / "a/mean")["b"] == 6.75
    command(
        "extract",
        trainer_run,
        "--name=half",
        "--step=20",
        "--item=params",
        "--out=half.safetensors",
    )
    assert jax.tree.map(np.mean, load_file("half.safetensors")) == {"w": 1.25, "b": 2}
    with pytest.warns(UserWarning, match=r"no value for \['b'\]. Pass --item"):
        command("extract", trainer_run, "--name=half", "--out=holes.safetensors")
    assert list(load_file("holes.safetensors")) == ["w"]
    said = command("rebuild", trainer_run, "--sigma-rel", 12**-0.5, "--out=best.safetensors")
    assert "average at step 40 " in said
    assert load_file("best.safetensors")["b"] == pytest.approx(4)
    assert files(trainer_run) == before
    assert sorted(path.name[0] for path in tmp_path.iterdir()) == ["a", "b", "h", "h"]


def test_names_in_a_safetensors_file(command, tmp_path):
    kernel = np.arange(6, dtype=np.float32).reshape(2, 3).T
    state = nnx.State({"attn": {"value": nnx.Param(kernel), "key": nnx.RngKey(jax.random.key(3))}})
    manage(tmp_path / "run", lambda step: ocp.args.PyTreeSave(state), [1, 2])
    command("merge", "run", "--out=nnx.safetensors")
    assert jax.tree.map(np.ndarray.tolist, load_file("nnx.safetensors")) == {
        "attn/value": kernel.tolist(),
        "attn/key": [0, 3],
    }

    for step in (1, 3):
        save_file(
            {"a.b/value": np.array(step, jnp.bfloat16)}, f"{step}.safetensors", {"format": "pt"}
        )
    command("merge", "1.safetensors", "3.safetensors", "--out=flat.safetensors")
    with safe_open("flat.safetensors", "numpy") as file:
        assert (file.metadata(), file.get_tensor("a.b/value").tolist()) == ({"format": "pt"}, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("merge RUN --out=new", "--item"),
        ("merge RUN --item=params --out=file", "file already exists"),
        ("merge RUN --item=params --out=file/x", "file is a file"),
        ("merge RUN --item=params --out=new[1]", "could not read it back"),
        ("merge RUN --item=params --out=new --coefficients=1;2", "coefficients is '1;2'"),
        ("merge RUN --out=new --decay=0.9 --sigma-rel=0.1", "not allowed with"),
        ("merge missing --out=new", "missing does not exist"),
        ("extract RUN --out=new", "more than one average"),
        ("rebuild RUN --out=new --sigma-rel=1e-200", "sigma_rel=1e-200 is out of range"),
        ("rebuild RUN --out=new --sigma-rel=0.1 --step=3", "no checkpoint of step 3"),
        ("rebuild RUN --out=new", "--sigma-rel is required"),
        ("show file", "no finished checkpoint"),
    ],
)
def test_a_bad_input_is_one_line(command, trainer_run, tmp_path, arguments, message):
    (tmp_path / "file").write_text("mine")
    line = command(*(trainer_run if word == "RUN" else word for word in arguments.split()))
    assert line.startswith("error: ")
    assert message in line
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("file", "mine")]


MAIN = """
import os, resource, signal, sys
from optax_ema import _command
from optax_ema.posthoc._formats import orbax
from optax_ema.posthoc._formats import safetensors
{}
_command.main(sys.argv[1:])
"""
# No file may pass 1,000 bytes, which is what a full disk looks like to a writer.
FULL = "resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))"
KILL = """
def fatal(write):
    return lambda *arguments: (write(*arguments), os.kill(os.getpid(), signal.SIGKILL))
orbax.ocp.PyTreeCheckpointer.save = fatal(orbax.ocp.PyTreeCheckpointer.save)
safetensors.write = fatal(safetensors.write)
"""


@pytest.mark.parametrize("out", ["out", "out.safetensors"])
def test_a_full_disk_or_a_kill_leaves_no_out(tmp_path, out):
    save_file({"w": np.random.default_rng(0).random(1000)}, tmp_path / "1.safetensors")
    arguments = ["merge", tmp_path / "1.safetensors", "--out", tmp_path / out]
    (line,) = python("-B", "-c", MAIN.format(FULL), *arguments).stderr.splitlines()
    assert f"{out} was not written" in line
    assert len(list(tmp_path.iterdir())) == 1
    assert python("-c", MAIN.format(KILL), *arguments).returncode == -signal.SIGKILL
    assert not (tmp_path / out).exists()


def test_a_terminal_gets_a_progress_bar(trainer_run, command, capsys, monkeypatch):
    shown = []
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(sys.stderr, "write", shown.append)
    command("merge", trainer_run, "--item=params", "--out=mean")
    assert "reading" in "".join(shown)

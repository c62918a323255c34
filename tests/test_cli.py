"""The `optax-ema` command. Most of these call its `main`, which saves starting Python."""

import importlib.metadata
import os
import re
import shutil
import signal
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from optax_ema._cli import verbs
from tests.helpers import DATA, MODEL, files, lay_out, manage, python, restored


@pytest.mark.parametrize("verb", ["show", "merge", "extract", "rebuild"])
def test_help_has_an_example_for_each_verb(command, verb):
    assert f"  optax-ema {verb} checkpoints" in command("--help")
    assert f"  optax-ema {verb} checkpoints" in command(verb, "--help")


def test_version_is_that_of_the_installed_package(command):
    assert command("--version") == f"optax-ema {importlib.metadata.version('optax_ema')}\n"


def test_show(command, trainer_run):
    listing = command("show", trainer_run)
    assert "4 checkpoints: steps 10, 20, 30, 40" in listing
    assert "item params: 5 parameters in 2 arrays" in listing
    assert "EMA at opt_state/1/half (count=4): 4 parameters" in listing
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
    said = command("extract", trainer_run, "--name=half", "--out=holes.safetensors")
    assert "no value for b. --item adds" in said
    assert list(load_file("holes.safetensors")) == ["w"]
    said = command("rebuild", trainer_run, "--sigma-rel", 12**-0.5, "--out=best.safetensors")
    assert "EMA at step 40 " in said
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
        ("extract RUN --out=new", "more than one EMA"),
        ("rebuild RUN --out=new --sigma-rel=1e-200", "sigma_rel=1e-200 is out of range"),
        ("rebuild RUN --out=new --sigma-rel=0.1 --step=3", "no checkpoint of step 3"),
        ("rebuild RUN --out=new", "--sigma-rel is required"),
        ("show file", "holds no weights"),
    ],
)
def test_a_bad_input_is_one_line(command, trainer_run, tmp_path, arguments, message):
    (tmp_path / "file").write_text("mine")
    line = command(*(trainer_run if word == "RUN" else word for word in arguments.split()))
    assert line.startswith("error: ")
    assert message in line
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("file", "mine")]


def test_show_tells_what_merge_would_take_and_pass_over(command, tmp_path):
    lay_out(tmp_path / "run", {f"checkpoint-{n}/{MODEL}": n for n in (500, 1000)})
    others = [MODEL, "mean2.safetensors", "checkpoint-9/pytorch_model.bin", "notes.txt"]
    others += [f"tmp-checkpoint-1500/{MODEL}", "checkpoint-1000/model_1.safetensors"]
    lay_out(tmp_path / "run", dict.fromkeys(others, 0))
    assert command("show", "run").splitlines() == [
        "3 checkpoints: steps 9, 500, 1000",
        "merge would take checkpoint-9, checkpoint-500, checkpoint-1000",
        "skipped, as an unfinished save: tmp-checkpoint-1500",
        "cannot be read, so merge would fail on it: checkpoint-9",
        "skipped, as no part of the series: mean2.safetensors",
        "skipped, as no part of the series: model.safetensors",
        "checkpoint-1000 holds 1 parameters in 1 arrays, 0.0 MB",
        "merge would read model.safetensors",
        "skipped, as another model: model_1.safetensors",
    ]
    lay_out(tmp_path / "pipe", {f"checkpoint-1/{part}/{MODEL}": 1 for part in ("unet", "unet_ema")})
    assert "needs --item\nitem unet: 1 parameters in 1 arrays, 0.0 MB\nitem unet_ema: " in command(
        "show", "pipe"
    )


def test_safetensors_that_come_out_as_orbax_name_the_remedy(command, trainer_run, tmp_path):
    lay_out(tmp_path, {MODEL: 1})
    assert "--like" in command("merge", MODEL, "--out=orbax")
    assert "--like" not in command("merge", MODEL, "--out=flat.safetensors")
    assert "--like" not in command("merge", trainer_run, "--item=params", "--out=mean")


def test_two_dots_after_a_link_mean_what_they_mean_to_the_system(command, tmp_path):
    lay_out(tmp_path, {f"far/run/{MODEL}": 1, f"run/{MODEL}": 2, "far/inner/notes.txt": 0})
    (tmp_path / "link").symlink_to("far/inner")
    command("merge", "link/../run", "--like=link/../run", "--out=link/../best")
    assert load_file(tmp_path / "far/best" / MODEL)["w"] == 1
    (tmp_path / "dangling.safetensors").symlink_to("nowhere")
    assert "already exists" in command("merge", "run", "--out=dangling.safetensors")


TROUBLED = """
import os, resource, signal, sys, time
from optax_ema import _cli
from optax_ema._io.checkpoints import orbax, safetensors

def fatal(write, number):
    return lambda *arguments: (write(*arguments), os.kill(os.getpid(), number), time.sleep(60))

trouble, *arguments = sys.argv[1:]
if trouble == "full":  # No file may pass 1,000 bytes, which is what a full disk looks like.
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
else:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    number = getattr(signal, trouble)
    orbax.ocp.PyTreeCheckpointer.save = fatal(orbax.ocp.PyTreeCheckpointer.save, number)
    safetensors.write = fatal(safetensors.write, number)
_cli.main(arguments)
"""


@pytest.mark.each_once
@pytest.mark.parametrize("out", ["out", "out.safetensors", "out --like=run"])
@pytest.mark.parametrize(
    ("trouble", "code", "cause"),
    [
        ("full", 1, "was not written.*File too large"),
        ("SIGINT", 130, "Ctrl-C"),
        ("SIGKILL", -signal.SIGKILL, None),
    ],
)
def test_a_full_disk_ctrl_c_or_a_kill_leaves_no_out(tmp_path, out, trouble, code, cause):
    (tmp_path / "run").mkdir()
    noise = np.random.default_rng(0).random((40, 1000))
    save_file({f"w{index}": row for index, row in enumerate(noise)}, tmp_path / "run" / MODEL)
    before, arguments = files(tmp_path), ["merge", f"run/{MODEL}", *f"--out=new/{out}".split()]
    result = python("-B", "-c", TROUBLED, trouble, *arguments, cwd=tmp_path)
    assert (result.returncode, (tmp_path / "new").exists()) == (code, False)
    if cause:
        (line,) = result.stderr.splitlines()
        assert re.match(f"error: .*{cause}", line)
        assert (os.listdir(tmp_path), files(tmp_path)) == (["run"], before)


def test_what_orbax_still_writes_after_a_failure_is_removed(command, tmp_path, monkeypatch):
    remove, late = shutil.rmtree, []

    def fail(checkpointer, path, tree):
        late.extend([path / "first", path / "second"])
        where, spec = f"Error writing {path} " * 9, '{"driver":"zarr"},' * 30
        raise ValueError(f"{where}: No space left on device [tensorstore_spec='{spec}']")

    def remove_and_write_on(*arguments, **options):
        remove(*arguments, **options)
        if late:
            late.pop().mkdir(parents=True)

    monkeypatch.setattr(ocp.PyTreeCheckpointer, "save", fail)
    monkeypatch.setattr(shutil, "rmtree", remove_and_write_on)
    assert "No space left" in command("merge", lay_out(tmp_path, {MODEL: 1}) / MODEL, "--out=out")
    assert (late, os.listdir(tmp_path)) == ([], [MODEL])


def test_ctrl_c_in_a_finalizer_is_not_lost(command, monkeypatch):
    class Interrupted:
        def __del__(self):
            raise KeyboardInterrupt

    def show(path):
        Interrupted()
        for _ in range(1000):
            time.sleep(0.01)

    monkeypatch.setattr(verbs, "show", show)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert command("show", ".") == "error: interrupted by Ctrl-C"
    finally:
        signal.signal(signal.SIGINT, handler)


def test_a_terminal_gets_a_progress_bar(trainer_run, command, capsys, monkeypatch):
    shown = []
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(sys.stderr, "write", shown.append)
    command("merge", trainer_run, "--item=params", "--out=mean")
    assert "reading" in "".join(shown)

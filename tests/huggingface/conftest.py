import json
import os
import re

import pytest
from safetensors.numpy import load_file

from optax_ema.pytorch import save_like
from tests.helpers import MODEL, lay_out, refused


@pytest.fixture
def export(tmp_path):
    """Exports like a folder of these tensors and this config, and returns the new ones."""

    def call(params, tensors, entries=None, **options):
        out = tmp_path / f"out{len(os.listdir(tmp_path))}"
        like = lay_out(tmp_path / "like", {MODEL: tensors, "config.json": entries or {}})
        save_like(out, params, like=like, **options)
        return load_file(out / MODEL), json.loads((out / "config.json").read_text())

    return call


@pytest.fixture
def advice(export, tmp_path):
    """Expects an export to fail and to leave nothing. Returns the arguments in its error."""

    def call(message, *arguments, **options):
        before = {*os.listdir(tmp_path), "like"}
        with refused(message) as caught:
            export(*arguments, **options)
        assert set(os.listdir(tmp_path)) == before
        shown = re.findall(r"(frozen|tied)=(\[.*?\]|\{.*?\})", str(caught.value))
        return {name: json.loads(text) for name, text in shown}

    return call

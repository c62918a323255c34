"""The pinned versions install from any index, on any machine."""

import re

import pytest

from tests.helpers import ROOT

FILES = {path.name: path.read_text().splitlines() for path in (ROOT / "constraints").iterdir()}


@pytest.mark.parametrize("name", sorted(FILES))
def test_a_file_names_versions_only(name):
    assert [line for line in FILES[name] if not re.fullmatch(r"[\w.-]+==[\w.]+", line)] == []


def test_torch_is_pinned_for_python_3_11_only():
    pins = [(name, line) for name in FILES for line in FILES[name] if line.startswith("torch==")]
    assert pins == [("3.11.txt", "torch==2.13.0")]

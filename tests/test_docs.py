import re

import pytest

import optax_ema as oe
from tests.helpers import ROOT, pages, run_snippets


@pages(torch=False)
@pytest.mark.usefixtures("standard_promotion")
def test_every_snippet_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_snippets(page)


def test_the_api_reference_lists_each_public_name_once():
    public = [name for name in oe.__all__ if name != "presets"]
    for module in ("presets", "nnx", "linen", "posthoc", "pytorch"):
        public += [f"{module}.{name}" for name in getattr(oe, module).__all__]
    listed = re.findall(r"^   ([\w.]+)$", (ROOT / "docs/api.md").read_text(), re.M)
    assert sorted(listed) == sorted(public)


def test_the_table_of_mean_ages():
    page = (ROOT / "docs/averages.md").read_text()
    rows = re.findall(r"^\| `(.*)`.*\| ([\d,]+) \| ([\d,]+) \| [\d,]+ \|$", page, re.M)
    assert rows
    for call, *ages in rows:
        ema = eval(call, vars(oe).copy())
        assert [f"{oe.ema_window(ema, steps).mean_age:,.0f}" for steps in (10_000, 200_000)] == ages

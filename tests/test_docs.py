import runpy

import pytest

from tests.helpers import ROOT, pages, run_snippets


@pages(torch=False)
@pytest.mark.usefixtures("standard_promotion")
def test_every_snippet_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_snippets(page)


def test_the_api_reference_is_current():
    render = runpy.run_path(ROOT / "docs/write_api.py")["render"]
    assert (ROOT / "docs/api.md").read_text() == render(), "Run `make docs`."

import pytest

from tests.helpers import pages, run_snippets


@pages(torch=False)
@pytest.mark.usefixtures("standard_promotion")
def test_every_snippet_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_snippets(page)

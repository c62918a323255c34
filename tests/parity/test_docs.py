import re

import numpy as np
import optax
import pytest
import torch
import transformers.optimization

import optax_ema as oe
from tests.helpers import ROOT, pages, run_snippets

pytestmark = pytest.mark.usefixtures("standard_promotion")


@pages(torch=True)
def test_every_snippet_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_snippets(page)


def test_each_schedule_in_the_manuals_table_equals_its_scheduler():
    page = (ROOT / "docs/schedules.md").read_text()
    rows = re.findall(r"^\| `(.*)` \| `(.*)` \|$", page, re.M)
    assert rows
    for theirs, ours in rows:
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=1e-3)
        names = vars(torch.optim.lr_scheduler) | vars(transformers.optimization)
        scheduler = eval(theirs, names | {"optimizer": optimizer})
        expected = []
        for _ in range(100):
            expected.append(scheduler.get_last_lr()[0])
            optimizer.step()
            scheduler.step()

        schedule = eval(ours, {"oe": oe, "optax": optax, "lr": 1e-3})
        np.testing.assert_allclose(schedule(np.arange(100)), expected, rtol=1e-5, err_msg=ours)

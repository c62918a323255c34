import itertools

import pytest

from tests.helpers import SAVED


@pytest.fixture(params=SAVED)
def saved(request, tmp_path):
    """A tree as it is, or as it comes back from a checkpoint without a template."""
    folders = (tmp_path / str(n) for n in itertools.count())
    return lambda tree: SAVED[request.param](next(folders), tree)


@pytest.fixture(autouse=True)
def _standard_promotion(standard_promotion):
    """Optax's wrappers need it."""

import itertools
import math

import pytest

from tests.thinning import covering


@pytest.mark.parametrize(
    ("sizes", "strength", "most"),
    [
        ((), 2, 1),
        ((5,), 2, 5),
        ((3, 2), 2, 6),
        ((3, 2), 1, 3),
        ((2, 2, 2), 2, 6),
        ((5, 2, 2, 2), 2, 10),
    ],
)
def test_a_few_cases_cover_each_combination(sizes, strength, most):
    cases = list(itertools.product(*map(range, sizes)))
    kept = [cases[index] for index in covering(cases, strength)]
    assert len(kept) <= most
    for axes in itertools.combinations(range(len(sizes)), strength):
        assert len({tuple(case[a] for a in axes) for case in kept}) == math.prod(
            sizes[a] for a in axes
        )

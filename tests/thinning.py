"""Thins the cross products of parameters. `--cover` says what the cases that are left must cover.

    pairs   each pair of values, or each value in a test that is marked `each_once`
    values  each value
    all     each case, also those that are marked `full`

One `parametrize` or one fixture is one axis, so a table of cases is never thinned.
"""

import collections
import itertools

import pytest


def pytest_addoption(parser):
    parser.addoption("--cover", choices=["pairs", "values", "all"], default="pairs")


@pytest.hookimpl(trylast=True)  # After `-m` and `-k`, so that what they leave is covered.
def pytest_collection_modifyitems(config, items):
    cover = config.getoption("cover")
    if cover == "all" or any("[" in argument for argument in config.args):
        return
    tests = collections.defaultdict(list)
    for item in (item for item in items if not item.get_closest_marker("full")):
        tests[item.nodeid.partition("[")[0]].append(item)
    kept = set()
    for cases in tests.values():
        strength = 1 if cover == "values" or cases[0].get_closest_marker("each_once") else 2
        kept.update(cases[index] for index in covering(list(map(axes_of, cases)), strength))
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def axes_of(item):
    """A case's value on each axis, known by its identity."""
    values = dict(item.callspec.params) if hasattr(item, "callspec") else {}
    axes = []
    for marker in item.iter_markers("parametrize"):
        names = [marker.args[0]] if isinstance(marker.args[0], str) else marker.args[0]
        axes.append(tuple(id(values.pop(name)) for name in names))
    return (*axes, *map(id, values.values()))


def covering(cases, strength):
    """The indices of a few cases, which have all the combinations of that many values."""
    wanted = [set(itertools.combinations(enumerate(x), min(strength, len(x)))) for x in cases]
    uses, chosen = collections.Counter(), []

    def gain(index):  # Among equals, the values that have run least are taken.
        return len(wanted[index]), -sum(uses[value] for value in enumerate(cases[index]))

    while wanted[best := max(range(len(cases)), key=gain)]:
        chosen.append(best)
        uses.update(enumerate(cases[best]))
        wanted = [combinations - wanted[best] for combinations in wanted]
    return chosen

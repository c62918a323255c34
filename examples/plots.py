"""The look, the progress bar and the short form that the notebooks share."""

import os
from collections.abc import Iterator
from typing import Any

import matplotlib.pyplot as plt
from IPython.display import Pretty, display

LIVE, AVERAGED, OTHER, FOURTH = "tab:gray", "tab:blue", "tab:orange", "tab:green"


def panels(columns: int, rows: int = 1, height: float = 3.4, **options: Any) -> Any:
    plt.rcParams.update({"axes.grid": True, "grid.alpha": 0.25, "legend.frameon": False})
    plt.rcParams.update({"axes.spines.top": False, "axes.spines.right": False})
    size = (4.8 * columns, height * rows)
    return plt.subplots(rows, columns, figsize=size, layout="constrained", **options)[1]


def progress(steps: int, label: str) -> Iterator[int]:
    """`range(steps)`, with one line of output that is updated in place."""
    line = display(Pretty(label), display_id=True)
    for step in range(steps):
        yield step
        if (step + 1) % max(steps // 50, 1) == 0 or step + 1 == steps:
            line.update(Pretty(f"{label}: {step + 1}/{steps}"))


def unless_short(full: Any, short: Any) -> Any:
    """A notebook's sizes. With SHORT=1 it only shows that it runs."""
    if not os.environ.get("SHORT"):
        return full
    print("This is the shortened form, whose figures mean nothing.")
    return short

"""Schedules that show their arguments when they are printed."""

import dataclasses

from optax_ema._base.types import Count, Scalar, Schedule


@dataclasses.dataclass(frozen=True)
class DescribedSchedule:
    """A schedule whose `repr` is the call that made it."""

    function: Schedule
    description: str

    def __call__(self, count: Count) -> Scalar:
        return self.function(count)

    def __repr__(self) -> str:
        return self.description


def describe(name: str, **arguments: object) -> str:
    """Returns the text of a call, such as `ema_num_updates_schedule(max_decay=0.99)`."""
    listed = ", ".join(f"{key}={value}" for key, value in arguments.items())
    return f"{name}({listed})"

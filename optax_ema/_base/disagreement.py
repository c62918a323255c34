"""Noticing, while a step is traced, that its state was made by another transformation."""

import warnings

from optax_ema._base.trees import MIGRATE, contents
from optax_ema._base.types import OptState

_REMEDY = f"If the run has changed, {MIGRATE}."


def error(fault: str) -> ValueError:
    return ValueError(f"{fault} {_REMEDY}")


def warn(fault: str) -> None:
    warnings.warn(f"{fault} {_REMEDY}", stacklevel=3)


def check_class(state: OptState, fields: tuple[str, ...], needed_by: str) -> None:
    if not all(hasattr(state, field) for field in fields):
        raise error(f"The state is not one of {needed_by}: it holds {contents(state)}.")

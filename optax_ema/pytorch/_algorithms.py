"""What the states of Adam and NAdam hold, under torch's names and Optax's.

Torch keeps a step, and for NAdam a `mu_product`, for each parameter. Optax's `ScaleByAdamState` and
our `NAdamState` keep one of each for all their parameters. `NAdamLeafState`, which is the state of
`nadam(per_leaf_count=True)`, keeps them for each leaf, and has a shared `count` only for schedules.
"""

from typing import NamedTuple

import optax

from optax_ema._common.trees import format_path
from optax_ema._common.types import OptState
from optax_ema._nadam import NAdamLeafState, NAdamState
from optax_ema._state.search import choose_one, find_all, leaves_of
from optax_ema._state.walk import FoundState

# Torch's key for each field of the Optax states.
TORCH_MOMENT_KEYS = {"mu": "exp_avg", "nu": "exp_avg_sq"}
TORCH_SCALAR_KEYS = {
    "count": "step",
    "leaf_count": "step",
    "mu_product": "mu_product",
    "leaf_mu_product": "mu_product",
}


class Algorithm(NamedTuple):
    """An optimizer whose state can be loaded and exported.

    Attributes:
        name: Its name, for error messages.
        torch_classes: The torch classes that implement it, for error messages.
        optax_states: The classes that its state may have here.
        scalar_keys: What torch stores for each parameter beside the two moments.
        identifying_option: A key of its `param_groups` that no other optimizer of torch has.
    """

    name: str
    torch_classes: str
    optax_states: tuple[type, ...]
    scalar_keys: tuple[str, ...]
    identifying_option: str


ADAM = Algorithm(
    name="Adam",
    torch_classes="torch.optim.Adam or AdamW",
    optax_states=(optax.ScaleByAdamState,),
    scalar_keys=("step",),
    identifying_option="amsgrad",
)
NADAM = Algorithm(
    name="NAdam",
    torch_classes="torch.optim.NAdam",
    optax_states=(NAdamState, NAdamLeafState),
    scalar_keys=("step", "mu_product"),
    identifying_option="momentum_decay",
)


def find_optimizer(algorithm: Algorithm, opt_state: OptState) -> list[FoundState]:
    """Returns the parts of the algorithm's state, or raises an error unless there is just one."""
    candidates = find_all(opt_state, *algorithm.optax_states)
    parts = choose_one(candidates, opt_state, algorithm.name)
    if algorithm is ADAM:
        _check_no_complex_weights(parts)
    return parts


def _check_no_complex_weights(adam_parts: list[FoundState]) -> None:
    """Raises an error for a complex weight, whose second moments differ between the two Adams."""
    for path, moment in leaves_of(adam_parts, "mu").items():
        if moment.dtype.kind == "c":
            raise ValueError(
                f"The weight at {format_path(path)} is complex, for which Optax's Adam has one "
                "second moment and torch's has two. Store its real and imaginary parts as two "
                "weights, or use NAdam."
            )


def is_count_for_schedules_only(state: FoundState, field: str) -> bool:
    """Returns whether a field is the `count` of `NAdamLeafState`, which is no parameter's step."""
    return field == "count" and state.is_a(NAdamLeafState)

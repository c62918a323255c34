"""The table of state classes, against the classes themselves, and the walk that reads it."""

import inspect

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_ema as oe
from optax_ema._state import classes
from optax_ema._state.inventory import Inventory
from tests.helpers import through_flax

PARAMS = {"w": jnp.ones((2, 2))}


@pytest.mark.extras
def test_each_row_names_a_class_and_its_fields():
    found = {
        x.__name__: x._fields
        for x in tuple.__subclasses__()
        if x.__module__.startswith("optax") and hasattr(x, "_fields")
    }
    for name, roles in classes.ROLES_BY_CLASS.items():
        # The states of SAM's two optimizers have no role, which makes their fields names.
        assert set(roles) == set(found[name]) - {"opt_state", "adv_state"}, name


def optimizers():
    for module in (optax, optax.contrib):
        for name, make in vars(module).items():
            if inspect.isfunction(make):
                first, *rest = inspect.signature(make).parameters.values() or [None]
                is_optimizer = first and first.name == "learning_rate" and name[:5] != "scale"
                if is_optimizer and all(x.default is not x.empty for x in rest):
                    yield pytest.param(make, id=name)


@pytest.mark.extras
@pytest.mark.filterwarnings("ignore")  # Optax's, of its own defaults.
@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize("make", list(optimizers()))
def test_a_leaf_counts_as_a_parameters_if_it_has_its_path(make):
    keyed = {"key": 0} if "key" in inspect.signature(make).parameters else {}
    for leaf in Inventory(jax.eval_shape(make(0.1, **keyed).init, PARAMS)).leaves:
        assert leaf.is_per_parameter == (leaf.name[:1] == ("w",)), str(leaf)


def test_an_average_is_found_in_a_dict_that_has_another_states_keys():
    tree = {"count": 3, "ema": oe.ema().init(PARAMS)}
    beside = {"step": 3, **tree["ema"]._asdict()}
    for each in (tree, through_flax(None, tree), {"trace": [tree]}, beside):
        assert oe.ema_params(each).keys() == {"w"}

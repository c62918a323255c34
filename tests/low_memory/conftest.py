import pytest


@pytest.fixture(autouse=True)
def _for_optax(standard_promotion):
    """Its Adam raises a float to the power of an integer."""

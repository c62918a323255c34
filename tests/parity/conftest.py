"""Live comparisons with PyTorch. Without it they fail; they never skip."""

import os

import pytest
import torch

# Otherwise a folder that is missing is taken for the name of a model on the hub.
os.environ["HF_HUB_OFFLINE"] = "1"


@pytest.fixture
def dtype(dtype):
    """Torch keeps NAdam's scalars in its default dtype, so that follows JAX's."""
    torch.set_default_dtype(getattr(torch, dtype.name))
    yield dtype
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def within(dtype, record_property):
    """Asserts that an error is within its tolerance, and notes it for the summary."""

    def check(name, error, tolerances):
        record_property(f"{name}, {dtype}", float(error))
        assert error < tolerances[dtype.name]

    return check

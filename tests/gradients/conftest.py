import jax
import pytest


@pytest.fixture
def as_on_an_accelerator(monkeypatch):
    """Runs, on any device, the code that is chosen for a GPU or a TPU."""

    def choose_default(*arguments, default, **by_platform):
        return default(*arguments)

    jax.clear_caches()
    monkeypatch.setattr(jax.lax, "platform_dependent", choose_default)
    yield
    jax.clear_caches()


@pytest.fixture(params=["this device", "accelerator"])
def each_platform(request):
    if request.param == "accelerator":
        request.getfixturevalue("as_on_an_accelerator")

# Each target installs what it needs into a virtual environment of its own, the first time.
PYTHON ?= python3
NEWEST_PYTHON ?= python3.13

NEEDS_demo = -e '.[examples]'
NEEDS_test = -e '.[test,oracles]'
NEEDS_tools = -e '.[lint,notebooks,docs]'
NEEDS_newest = -e '.[test]'
NEEDS_oldest = -e '.[test]' jax==0.10.0 jaxlib==0.10.0 numpy==2.0.0 optax==0.2.8 flax==0.12.8 \
	orbax-checkpoint==0.12.0
NEEDS_tpu = -e '.[examples]' 'jax[tpu]'
NEEDS_gpu = -e . 'jax[cuda12]'
NEEDS_real-size = -e '.[real-size]'

PYTEST = -m pytest -q -n auto --maxprocesses 4 --dist worksteal

.PHONY: demo test test-newest test-oldest lint notebooks docs bench check-tpu check-gpu real-size

demo: .venv/demo/ready
	.venv/demo/bin/python examples/train_mnist.py

test: .venv/test/ready
	.venv/test/bin/python $(PYTEST)

test-newest test-oldest: test-%: .venv/%/ready
	.venv/$*/bin/python $(PYTEST) --ignore tests/parity

lint: .venv/tools/ready
	.venv/tools/bin/ruff check .
	.venv/tools/bin/ruff format --check .
	.venv/tools/bin/mypy

notebooks: .venv/tools/ready
	PATH="$(CURDIR)/.venv/tools/bin:$$PATH" jupyter nbconvert --execute --inplace --coalesce-streams \
		--ExecutePreprocessor.record_timing=False notebooks/*.ipynb

docs: .venv/tools/ready
	.venv/tools/bin/mkdocs build --strict

bench: .venv/test/ready
	.venv/test/bin/python benchmarks/step.py --trees 23M 231M 1000-leaves --peers all
	.venv/test/bin/python benchmarks/posthoc.py

# TPU_SKIP_MDS_QUERY keeps libtpu from asking a cloud's metadata service which TPU this is.
check-tpu: .venv/tpu/ready
	TPU_SKIP_MDS_QUERY=1 JAX_PLATFORMS=cpu TPU_ACCELERATOR_TYPE=v5litepod-4 \
		TPU_WORKER_HOSTNAMES=localhost TPU_LOG_DIR=disabled \
		.venv/tpu/bin/python benchmarks/compiled.py tpu

check-gpu: .venv/gpu/ready
	JAX_PLATFORMS=cpu JAX_SKIP_CUDA_CONSTRAINTS_CHECK=1 .venv/gpu/bin/python benchmarks/compiled.py gpu

real-size: .venv/real-size/ready
	.venv/real-size/bin/python examples/move_distilgpt2.py

.venv/newest/ready: override PYTHON = $(NEWEST_PYTHON)
.venv/%/ready: pyproject.toml
	$(PYTHON) -m venv .venv/$*
	.venv/$*/bin/python -m pip install --quiet $(NEEDS_$*)
	touch $@

# Each target installs what it needs into a virtual environment under .venv, the first time.
PYTHON ?= python3
NEWEST_PYTHON ?= python3.13
VENV = .venv
# With SHARED=all, the targets that can share an environment do.
DEMO = $(VENV)/$(or $(SHARED),demo)
TEST = $(VENV)/$(or $(SHARED),test)
TOOLS = $(VENV)/$(or $(SHARED),tools)
TREES ?= 23M 124M 1000-leaves
# Arguments for pytest in `make test`, such as a folder.
TESTS =
# With COVER=all, no cross product of a test's parameters is thinned, and XLA optimizes as usual.
COVER =
# What `make parity` installs. Any other than the default gets an environment of its own, unpinned.
JAX = jax
BACK_END := $(if $(filter-out jax,$(JAX)),parity-$(shell printf %s '$(JAX)' | tr -c '[:alnum:].' -))
PARITY = $(VENV)/$(or $(BACK_END),$(SHARED),parity)

NEEDS_demo = -e '.[examples]'
NEEDS_test = -e '.[test,oracles]'
NEEDS_tools = -e '.[lint,notebooks,docs]'
NEEDS_all = -e '.[test,oracles,lint,notebooks,docs]'
# The core is tested on the newest JAX, and NNX on the newest that the `flax` extra allows.
NEEDS_newest = -e '.[posthoc]' flax chex equinox pytest pytest-xdist
NEEDS_newest-nnx = -e '.[flax,posthoc]' pytest
# The lower bounds, with the Flax and Orbax of their time, through which some tests save a state.
NEEDS_oldest = -e . jax==0.5.3 jaxlib==0.5.3 numpy==1.26.4 optax==0.2.4 flax==0.10.2 \
	orbax-checkpoint==0.11.13 chex equinox pytest pytest-xdist
# Without the bound, a pip that cannot get libtpu tries every older JAX before it gives up.
NEEDS_tpu = -e '.[examples]' 'jax[tpu]>=0.10'
NEEDS_gpu = -e '.[flax]' 'jax[cuda12]'
NEEDS_gpu-newest = $(NEEDS_gpu)
NEEDS_parity = -e .
NEEDS_$(BACK_END) = -e . '$(JAX)'
NEEDS_real-size = -e '.[real-size]'
# transformers 5 has no Flax models.
NEEDS_other-models = -e '.[flax,posthoc]' torch==2.13.0 google-tunix==0.1.7 'transformers>=4.57.3,<5'
NEEDS_peers = -e '.[oracles]' matplotlib torchao==0.18.0 bitsandbytes==0.51.0

# An environment's versions are in constraints/<Python><suffix>.txt, if that file exists.
PINNED = demo parity test tools all newest newest-nnx oldest
SUFFIX_newest = -newest
SUFFIX_oldest = -oldest
INTERPRETER = $(if $(findstring newest,$*),$(NEWEST_PYTHON),$(PYTHON))
VERSION = $(shell $(INTERPRETER) -c 'import sys; print(*sys.version_info[:2], sep=".")')
FILE = constraints/$(VERSION)$(SUFFIX_$*).txt
# Unlike -c, these also reach the build backend: the first in an older pip, the second in a newer.
CONSTRAINED = $(if $(and $(filter $*,$(PINNED)),$(wildcard $(FILE))), \
	PIP_CONSTRAINT=$(FILE) PIP_BUILD_CONSTRAINT=$(FILE))
# The environments of CI. Each file lists one of them, with the build backend.
ENVIRONMENTS = all oldest newest-nnx newest
# A suffix such as torch's +cpu names a build that only some indexes have.
FREEZE = -m pip freeze --exclude-editable --exclude pip $(1) | sed 's/+.*//'
UNPINNED = PINNED= SHARED=all VENV=.venv/unpinned

# The workers and the programs that they start share what they compile.
CACHED = JAX_COMPILATION_CACHE_DIR="$(CURDIR)/.jax_cache" JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0
# Each worker has a core, so threads of torch or NumPy would only fight over them.
test notebooks: export OMP_NUM_THREADS = 1
PYTEST = -m pytest -q
WORKERS = $(CACHED) $(TEST)/bin/python $(PYTEST) -n auto --maxprocesses 4 --dist worksteal \
	--cover=$(or $(COVER),pairs)
WARNINGS_AS_ERRORS = --IPKernelApp.code_to_run=import warnings; warnings.simplefilter('error'); \
	warnings.filterwarnings('ignore', module='ipykernel')
# These tests hang on the last bits of a result, so they get the code that XLA makes by default.
EXACT = $(addprefix tests/, test_precision.py test_rounding.py ema/test_ema.py ema/test_power.py \
	low_memory/test_int8.py sharding/test_sharding.py parity/test_nadam.py parity/test_averages.py)
QUICK = $(if $(filter all,$(COVER)),,--quick-code)
# The tests of the core that run on the other versions of JAX too. `ONLY=` runs all of them.
ONLY = versions
ELSEWHERE = $(PYTEST) $(QUICK) --cover=$(or $(COVER),values)
CORE = $(addprefix tests/, common sharding schedules ema state low_memory gradients migrate convert \
	pytorch test_lowered.py test_nadam.py test_narrow_updates.py test_precision.py test_rounding.py \
	test_rules.py test_weight_decay.py)

.PHONY: demo test test-newest test-oldest lint notebooks docs bench check-tpu check-gpu real-size
.PHONY: format check-types bench-accumulation other-models
.PHONY: bench-memory bench-smollm2 real-memory parity wheel constraints check-constraints upstream

demo: $(DEMO)/ready
	$(DEMO)/bin/python examples/train_mnist.py

test: $(TEST)/ready
	$(WORKERS) $(or $(TESTS),$(EXACT))
	$(if $(TESTS),,$(WORKERS) $(QUICK) $(addprefix --ignore=,$(EXACT)))

# Brackets, as in jax[cuda12], ask for an accelerator.
parity: $(PARITY)/ready
	$(PARITY)/bin/python parity/check.py $(if $(findstring [,$(subst [cpu],,$(JAX))),--accelerator)

test-newest: $(VENV)/newest/ready $(VENV)/newest-nnx/ready
	$(CACHED) $(VENV)/newest/bin/python $(ELSEWHERE) $(CORE) -m "$(ONLY)"
	$(CACHED) $(VENV)/newest-nnx/bin/python $(ELSEWHERE) tests/nnx -m "$(ONLY)"

test-oldest: $(VENV)/oldest/ready
	$(CACHED) $(VENV)/oldest/bin/python $(ELSEWHERE) $(CORE) \
		-m "not extras$(if $(ONLY), and $(ONLY))"

format: $(TOOLS)/ready
	$(TOOLS)/bin/ruff check --fix --exit-zero --silent .
	$(TOOLS)/bin/ruff format .

lint: $(TOOLS)/ready
	$(TOOLS)/bin/ruff check .
	$(TOOLS)/bin/ruff format --check .
	$(TOOLS)/bin/mypy
	$(TOOLS)/bin/lint-imports --no-cache --no-logo

check-types: $(TOOLS)/ready
	$(TOOLS)/bin/mypy tests/typed_program.py

notebooks: $(TOOLS)/ready
	ls notebooks/*.ipynb | PATH="$(CURDIR)/$(TOOLS)/bin:$$PATH" xargs -n 1 -P 2 jupyter nbconvert \
		--execute --inplace --coalesce-streams --ExecutePreprocessor.record_timing=False \
		--ExecutePreprocessor.extra_arguments="$(WARNINGS_AS_ERRORS)"
	$(if $(SHORT),,$(TOOLS)/bin/python docs/copy_images.py)

wheel:
	bash .ci/wheel

docs: $(TOOLS)/ready
	rm -rf site docs/api
	$(TOOLS)/bin/sphinx-build --quiet --fail-on-warning --conf-dir docs . site/html

bench: $(TEST)/ready
	$(TEST)/bin/python benchmarks/training.py
	$(TEST)/bin/python benchmarks/compiling.py
	$(TEST)/bin/python benchmarks/scaling.py
	$(TEST)/bin/python benchmarks/merge.py
	$(TEST)/bin/python benchmarks/weights.py
	$(TEST)/bin/python benchmarks/posthoc.py
	$(TEST)/bin/python benchmarks/step.py --trees $(TREES) --peers all

bench-accumulation: $(TEST)/ready $(VENV)/gpu-newest/ready
	$(TEST)/bin/python benchmarks/accumulation.py time
	JAX_PLATFORMS=cpu JAX_SKIP_CUDA_CONSTRAINTS_CHECK=1 \
		$(VENV)/gpu-newest/bin/python benchmarks/accumulation.py peak

bench-memory: $(VENV)/peers/ready
	$(VENV)/peers/bin/python benchmarks/fresh_state.py
	$(VENV)/peers/bin/python benchmarks/eight_bits.py --plot docs/images/low_memory.png

# TPU_SKIP_MDS_QUERY keeps libtpu from asking a cloud's metadata service which TPU this is.
check-tpu: $(VENV)/tpu/ready
	TPU_SKIP_MDS_QUERY=1 JAX_PLATFORMS=cpu TPU_ACCELERATOR_TYPE=v5litepod-4 \
		TPU_WORKER_HOSTNAMES=localhost TPU_LOG_DIR=disabled \
		$(VENV)/tpu/bin/python benchmarks/compiled.py tpu

check-gpu: $(VENV)/gpu/ready $(VENV)/gpu-newest/ready
	for env in gpu gpu-newest; do JAX_PLATFORMS=cpu JAX_SKIP_CUDA_CONSTRAINTS_CHECK=1 \
		$(VENV)/$$env/bin/python benchmarks/compiled.py gpu || exit; done
	for env in gpu gpu-newest; do JAX_PLATFORMS=cpu JAX_SKIP_CUDA_CONSTRAINTS_CHECK=1 \
		$(VENV)/$$env/bin/python benchmarks/whole_step.py || exit; done
	for env in gpu gpu-newest; do JAX_PLATFORMS=cpu JAX_SKIP_CUDA_CONSTRAINTS_CHECK=1 \
		$(VENV)/$$env/bin/python benchmarks/accumulation.py peak --limits-only || exit; done
	for env in gpu gpu-newest; do JAX_PLATFORMS=cpu JAX_SKIP_CUDA_CONSTRAINTS_CHECK=1 \
		$(VENV)/$$env/bin/python benchmarks/compiling.py gpu || exit; done

upstream:
	rm -rf .venv/unpinned
	$(MAKE) $(UNPINNED) --keep-going ONLY= COVER=all test test-newest

constraints:
	rm -rf .venv/unpinned
	$(MAKE) $(UNPINNED) PYTHON=python3.11 $(addprefix renew-,$(ENVIRONMENTS))

renew-%: $(VENV)/%/ready
	$(VENV)/$*/bin/python -m pip install --quiet hatchling editables
	$(VENV)/$*/bin/python $(call FREEZE,--all) >$(FILE)

check-constraints: $(addprefix check-constraints-,$(ENVIRONMENTS))
check-constraints-%: $(VENV)/%/ready
	@if $(VENV)/$*/bin/python $(FREEZE) | grep -vxFf $(FILE); then \
		echo "$(FILE) lacks these. Run: make constraints"; exit 1; fi

other-models: $(VENV)/other-models/ready
	$(VENV)/other-models/bin/python parity/other_models.py

real-size: $(VENV)/real-size/ready
	$(VENV)/real-size/bin/python examples/move_distilgpt2.py

# A run that is stopped and resumed must write the same weights as an unbroken one.
real-memory: FINE_TUNE = $(VENV)/real-size/bin/python examples/fine_tune_smollm2.py
real-memory: $(VENV)/real-size/ready
	folder=$$(mktemp -d) && trap 'rm -rf "$$folder"' EXIT && \
		$(FINE_TUNE) --folder "$$folder/resumed" --stop-at 10 && \
		$(FINE_TUNE) --folder "$$folder/resumed" && \
		$(FINE_TUNE) --folder "$$folder/unbroken" && \
		cmp "$$folder"/*/average/model.safetensors && \
		$(VENV)/real-size/bin/python examples/check_smollm2.py --folder "$$folder/resumed"

bench-smollm2: $(VENV)/real-size/ready
	$(VENV)/real-size/bin/python benchmarks/smollm2.py exporting
	$(VENV)/real-size/bin/python benchmarks/smollm2.py recipes

.PRECIOUS: $(VENV)/%/ready
$(VENV)/%/ready: pyproject.toml $(if $(PINNED),$(wildcard constraints/*.txt))
	$(INTERPRETER) -m venv --clear $(VENV)/$*
	$(CONSTRAINED) $(VENV)/$*/bin/python -m pip install --quiet $(NEEDS_$*)
	touch $@

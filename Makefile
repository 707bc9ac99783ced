# Any Python 3. It only installs uv, which finds or fetches the release in .python-version.
PYTHON ?= python3
PYTHON_VERSION := $(shell cat .python-version)
UV := .uv/bin/uv
BIN := .venv/bin

.PHONY: install demo bench faults test lint compile lock images cluster-test install-test

install: .venv/.installed-$(PYTHON_VERSION)

demo: install
	$(BIN)/otoflow demo

# Three workers suit two cores, because many tests wait for a server.
test: install
	$(BIN)/pytest --numprocesses 3 --dist loadfile $(ARGS)

# otoflow beside its peers, which get environments of their own inside .venv. See docs/speed.md.
bench: install
	$(BIN)/python benchmarks/bench.py $(ARGS)

# Every step of both pipelines, and many more moments than `make test` tries. Another SEED picks others.
SEED ?= 1
faults: install
	OTOFLOW_FAULT_SEED=$(SEED) $(BIN)/pytest tests/faults $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# The YAML of the pipelines and components, and the command reference. A test fails when one is stale.
compile: install
	$(BIN)/python -m otoflow_pipelines.compile .
	$(BIN)/python -m otoflow_cli.reference > docs/commands.md

# From a wheel and from a git URL, and each extra alone: outside the checkout, at the newest versions that resolve.
install-test: install
	$(BIN)/pytest tests/install/check_installation.py $(ARGS)

# ARGS=--upgrade takes the newest releases.
lock: | $(UV)
	$(UV) pip compile --quiet pyproject.toml --all-extras --universal --python $(PYTHON_VERSION) \
		--no-header --no-annotate --output-file requirements.lock $(ARGS)

# Run from the root directory, because pyenv's python3 fails here if it lacks the release in .python-version.
$(UV):
	cd / && $(PYTHON) -m venv --clear "$(CURDIR)/.uv"
	.uv/bin/python -m pip install --quiet --constraint requirements.lock uv

.venv/.installed-$(PYTHON_VERSION): pyproject.toml requirements.lock | $(UV)
	$(BIN)/python --version 2>/dev/null | grep -qF "Python $(PYTHON_VERSION)." \
		|| $(UV) venv --quiet --clear --python $(PYTHON_VERSION) .venv
	$(UV) pip install --quiet --python $(BIN)/python --compile-bytecode \
		--constraints requirements.lock --editable ".[dev]"
	@touch $@

DOCKER ?= docker
IMAGES ?= otoflow
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' pyproject.toml)

# With CUDA=1, the two images for NVIDIA GPUs as well.
images:
	$(DOCKER) build -t $(IMAGES)/components:$(VERSION) -f components/Dockerfile --target components .
	$(DOCKER) build -t $(IMAGES)/site:$(VERSION) -f components/Dockerfile --target site .
	$(DOCKER) build -t $(IMAGES)/server:$(VERSION) -f serving/Dockerfile --target server .
	$(DOCKER) build -t $(IMAGES)/mlflow:$(VERSION) -f serving/Dockerfile --target mlflow --build-arg EXTRAS=tracking .
	$(DOCKER) build -t $(IMAGES)/object-store:$(VERSION) -f serving/object-store.Dockerfile --build-arg SERVER_IMAGE=$(IMAGES)/server:$(VERSION) .
ifdef CUDA
	$(DOCKER) build -t $(IMAGES)/components:$(VERSION)-cuda -f components/Dockerfile --target components --build-arg EXTRAS=federate,cuda .
	$(DOCKER) build -t $(IMAGES)/site:$(VERSION)-cuda -f components/Dockerfile --target site --build-arg EXTRAS=federate,cuda .
endif

# Never the environment's cluster: the kubeconfig counts only when it is on make's command line.
cluster-test: install
	$(if $(filter command line,$(origin KUBECONFIG)),,$(error Name a throwaway cluster: make cluster-test KUBECONFIG=FILE))
	$(BIN)/python -m tests.cluster.end_to_end --kubeconfig "$(KUBECONFIG)" $(ARGS)

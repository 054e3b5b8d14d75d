DEMO_CELL := torch2.14.1-cu130-py311
export PATH := $(CURDIR)/.venv/bin:$(CURDIR)/.tools/env/bin:$(CURDIR)/.tools/cluster/bin:$(PATH):/usr/sbin

.PHONY: demo test lint test-quick test-gpu test-cluster test-stack reference benchmark setup

# Build, test and publish one real cell, without a GPU or a registry.
demo:
	@scripts/setup.sh demo
	@PATH="$(subst $(CURDIR)/.venv/bin:,,$(PATH))" .venv/bin/build-images release --cpu --only $(DEMO_CELL)

test: lint
	pytest -m "not (cluster or stack)" --numprocesses 2 --dist loadgroup

lint: setup
	ruff check
	ruff format --check
	mypy
	lint-imports

# Nothing that needs Docker or the real wheels.
test-quick: setup
	pytest -m "not (engine or real or cluster or stack or gpu)"

test-gpu: setup
	nvidia-smi --list-gpus
	pytest -m gpu

# The real torch image on a local Slurm cluster and a local Kubernetes node.
test-cluster: setup
	pytest -m cluster

# transformers and friends, a second Debian release, a compiled CUDA extension, and whatever else takes a minute.
test-stack: setup
	pytest -m stack

# The pages of the manual that come from the code.
reference: setup
	python scripts/write_reference.py

benchmark: setup
	python -m benchmarks.build

setup:
	@scripts/setup.sh test

BIN := .venv/bin
QUICK_TESTS := tests/config tests/data/formats tests/models/test_pretrained.py tests/runtime/test_run_state.py \
	tests/evaluation/test_metrics_and_views.py tests/test_release_second.py tests/test_structure.py \
	$(patsubst %,tests/training/test_%.py,best hooks loss_parameters own_parts recipes resume shipped_parts)

.PHONY: setup lint test-quick test test-ci test-slow test-mpi5 chaos image-test

setup:
	./run setup

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/shellcheck --external-sources run .ci/run benchmarks/*.sh docker/*.sh slurm/*.sh

test-quick:
	./run test $(QUICK_TESTS)

test:
	./run test

test-ci:
	./run test -m 'ci and not slow'

test-slow:
	./run test -m slow --deselect tests/runtime/test_chaos.py

test-mpi5:
	./run test -m slow tests/runtime/test_open_mpi_5.py

chaos:
	./run test -m slow -n 0 -s tests/runtime/test_chaos.py

image-test:
	docker/test-image.sh

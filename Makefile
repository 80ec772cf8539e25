PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
LOWEST ?= .venv-lowest

.PHONY: demo test lint bench lowest gpu kills

demo: .venv/.base
	$(BIN)/hookline run --out demo

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.bench
	$(BIN)/python -m benchmarks $(ONLY)

# Kills collection and training at 1,000 random moments, or at KILLS.
kills: .venv/.dev
	$(BIN)/python -m scripts.random_kills $(KILLS)

# The tests on the oldest release of every dependency. That PyTorch is a CUDA build of several GB.
lowest: $(LOWEST)/.installed
	OMP_NUM_THREADS=1 $(LOWEST)/bin/python -m pytest -q $(or $(ONLY),-n 2 --dist loadfile)

# GPU machines often have no network, so this installs nothing and uses the Python that is there.
gpu: export PYTHONPATH := $(CURDIR)/src$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu:
	@$(PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("PyTorch finds no GPU.")'
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -q -m gpu -n 8 $$(grep -rl --include='test_*.py' 'mark\.gpu' tests)
	$(PYTHON) -m benchmarks gpu

.venv/.base: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/.dev .venv/.bench: .venv/.%: .venv/.base
	$(INSTALL) --editable '.[$*]'
	$(INSTALL) --no-deps pytorch-probing==0.1.1
	$(INSTALL) --no-deps 'triton; sys_platform == "linux"'
	touch $@

$(LOWEST)/.installed: pyproject.toml
	$(PYTHON) -m venv $(LOWEST)
	sed -n '/^dependencies/,/^]/s/ *"\(.*\)>=\([^,"]*\).*/\1==\2/p' $< > $(LOWEST)/constraints.txt
	$(LOWEST)/bin/python -m pip install --quiet --constraint $(LOWEST)/constraints.txt --editable '.[dev]'
	$(LOWEST)/bin/python -m pip install --quiet --no-deps pytorch-probing==0.1.1
	touch $@

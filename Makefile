# Each target makes the environment it needs. An existing one is kept, and only gains what it lacks.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The checks compile only the modules that they import, which is far quicker than pip compiling them all,
# so long as Python may keep the result.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-gpu bench-gpu lint docs

demo: $(VENV)/.installed
	$(BIN)/python -m layerkeep demo

# With glibc, the variables keep freed memory, which the tests would otherwise fault in again and again.
test: $(VENV)/.installed-dev
	MALLOC_MMAP_THRESHOLD_=1000000000 MALLOC_TRIM_THRESHOLD_=1000000000 \
		$(BIN)/python -m pytest --numprocesses 2 --dist loadfile

test-gpu: $(VENV)/.installed-dev
	$(BIN)/python tests/on_accelerator.py

# SIZE=tiny and SIZE=8B have random weights, and download nothing. DATA is the answers benchmark's folder.
SIZE ?= 135M
ANSWERS := $(BIN)/python benchmarks/answers
DEVICE = $(shell $(ANSWERS)/models.py)
RECORDS = runs/benchmarks/answers/$(DEVICE).jsonl

bench-gpu: $(VENV)/.installed-dev
	$(ANSWERS)/costs.py time memory --model $(SIZE)
	$(BIN)/python benchmarks/repair/memory.py --model "$$($(ANSWERS)/models.py $(SIZE))" --device $(DEVICE) --routes command
	$(BIN)/python benchmarks/profile_speed.py $(if $(filter tiny,$(SIZE)),tiny,resnet18 --samples 16 --pixels 64) --device $(DEVICE)
	$(ANSWERS)/run.py --model $(SIZE) --records $(RECORDS) --jobs facts decline \
		$(if $(DATA),style skill facts+style facts+style+decline --seeds 0 1 2 --data $(DATA))
	$(ANSWERS)/report.py --records $(RECORDS)

lint: $(VENV)/.installed-dev
	$(BIN)/python -m ruff check .
	$(BIN)/python -m ruff format --check .
	$(BIN)/python -m mypy --num-workers 2
	$(BIN)/lint-imports

docs: $(VENV)/.installed-dev
	$(BIN)/python -m mkdocs build --strict

# The target is pip, not python: a failed `venv` leaves an interpreter behind.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("layerkeep needs Python 3.11 or newer. Name one, as in: make demo PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --no-compile --editable '.[dev]'
	touch $@ $(VENV)/.installed

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 8
PYTHONS ?= 3.11 3.12 3.15
UV := build/uv/bin/uv

.PHONY: demo test test-slow test-models test-versions test-oldest test-newest test-gpu coverage
.PHONY: test-libraries bench-libraries test-pythons fuzz fuzz-python fuzz-ptx
.PHONY: generated-code
.PHONY: bench bench-kernels gpu-check gpu-check-page gpu-tune bench-memory bench-compile lint format

demo: $(READY)  ## Train a character model. TEXT=file chooses the text.
	$(BIN)/python examples/char_model.py $(if $(TEXT),"$(TEXT)")

test: $(READY)
	$(PYTEST) -m "not slow and not models"

test-slow: $(READY)  ## What `make test` leaves out. HALF=0 or 1 halves its cases in C and Triton.
	$(PYTEST) -m slow $(if $(HALF),--half $(HALF))

test-models: $(READY)  ## Pretrained models, which it downloads.
	$(BIN)/python -m pip install -e ".[models]"
	$(BIN)/python -m pytest -q -m models tests/end_to_end/test_transformers.py tests/end_to_end/test_examples.py

# The libraries get an environment of their own, since some install top-level folders of any name.
WILD := PYTHONPATH=benchmarks build/libraries/bin/python -m wild

test-libraries: build/libraries/.libraries  ## Other people's loops: against eager, and as kernels.
	$(WILD).outcomes libraries --kernels 19 --loops 25
	$(WILD).outcomes habits --kernels 16 --loops 18
	$(WILD).outcomes blockers --kernels 25 --loops 29

bench-libraries: build/libraries/.libraries  ## The table in docs/libraries.md.
	$(WILD).speed

build/libraries/.libraries: benchmarks/wild/requirements.txt pyproject.toml
	$(PYTHON) -m venv build/libraries
	build/libraries/bin/python -m pip install -e ".[models]" scipy pandas tqdm ninja $(PINS)
	build/libraries/bin/python -m pip install --no-deps -r $<
	touch $@

test-versions: test-oldest test-newest

test-oldest:  ## The tests on the oldest torch and Triton that are supported.
	$(MAKE) test test-slow VENV=build/oldest PINS="'torch==2.11.*' 'triton==3.6.*'"

test-newest:  ## The tests on the newest that pip finds.
	rm -rf build/newest
	$(MAKE) test test-slow VENV=build/newest

test-pythons: $(PYTHONS:%=test-python-%)  ## The frontend's tests on each of the PYTHONS.

# uv takes that Python from the PATH, or else downloads it.
test-python-%: $(UV)
	$(UV) venv --allow-existing --python $* build/python$*
	$(UV) pip install --python build/python$* -e ".[dev]" $(PINS)
	build/python$*/bin/python -m pytest -q -n auto --maxprocesses 8 $(PYTEST_FLAGS) \
		tests/compat tests/frontend tests/driver tests/api -k "not triton and not cpu"

$(UV):
	$(PYTHON) -m venv build/uv
	build/uv/bin/python -m pip install uv

test-gpu:  ## The tests that need a GPU, with the torch, triton and pytest that are installed.
	$(PYTHON) -m pytest -q -k cuda $(PYTEST_FLAGS)

fuzz: $(READY)  ## Random programs against eager, for hours. FUZZ="--help" gives the options.
	$(BIN)/python tests/fuzz_long.py $(FUZZ)

fuzz-python: $(READY)  ## Random Python, trained against eager. FUZZ="--help" gives the options.
	$(BIN)/python tests/fuzz_python.py $(FUZZ)

fuzz-ptx: $(READY)  ## Random loops as executed PTX. FUZZ="--help" gives the options.
	$(BIN)/python tests/fuzz_ptx.py $(FUZZ)

coverage: $(READY)  ## Run torch's operator samples, and write docs/operators.md.
	$(BIN)/python tests/operator_coverage.py --jobs 8 --page docs/operators.md

generated-code: $(READY)  ## The IR and kernels of every benchmark program, into OUT=folder.
	$(BIN)/python benchmarks/generated_code.py "$(or $(OUT),build/generated)"

bench: $(READY)  ## The CPU target beside its peers: the tables and the chart of docs/cpu.md.
	$(BIN)/python -m pip install -e ".[bench]"
	$(BIN)/python benchmarks/cpu_speed.py

bench-kernels: $(READY)  ## The tables of docs/gpu-speed.md. It needs no GPU. TABLES=--page writes them there.
	$(BIN)/python benchmarks/kernel_table.py $(TABLES)

gpu-check:  ## On a GPU, with the torch and triton that are installed. OUT=folder takes the results.
	$(PYTHON) benchmarks/gpu_check.py $(CHECK) $(if $(OUT),--output "$(OUT)")

gpu-check-page:  ## Put RESULTS=folder/gpu-check.json into docs/gpu-check.md. It needs no GPU.
	$(PYTHON) benchmarks/gpu_page.py $(if $(RESULTS),"$(RESULTS)")

gpu-tune:  ## Time the tuning record's other values on a GPU. OUT=folder takes the results.
	$(PYTHON) benchmarks/gpu_tune.py $(TUNE) $(if $(OUT),--output "$(OUT)")

bench-memory: $(READY)  ## The figures in docs/memory.md.
	$(BIN)/python benchmarks/checkpoint_memory.py
	$(BIN)/python benchmarks/bytes_moved.py

bench-compile: $(READY)  ## The figures in docs/failures.md.
	$(BIN)/python benchmarks/compile_time.py
	$(BIN)/python benchmarks/compile_time.py --target triton

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python tests/compat/private_api.py
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

format: $(READY)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -e ".[dev]" $(PINS)
	touch $@

# Each target does its own set-up. It needs Python 3.11 or later, make and a C++ compiler.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
# The tests start hundreds of processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

NATIVE := setup.py pyproject.toml $(wildcard cmake/*.* cmake/src/* rlens_tvm/native/*.[ch] rlens_tvm/native/*/*.*)

.PHONY: tune test test-all lint wheel classify notebooks install lock clean

tune: install
	"$(BIN)/python" -m rlens_tvm.tune $(ARGS)

PYTEST = "$(BIN)/python" -m pytest -n 3 --dist loadfile --no-loadscope-reorder $(ARGS)

test: install
	$(PYTEST) -m "not long"

# Adds the long runs, the notebooks, the browser and the wheel.
test-all: install
	$(PYTEST) & tests=$$!; $(MAKE) wheel; wheel=$$?; wait $$tests && exit $$wheel

lint: $(VENV)/locked
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports" --no-cache

# Builds dist/*.whl, and tries it in a new virtual environment outside the checkout.
wheel: install
	rm -rf dist
	"$(BIN)/python" -m pip wheel --quiet --no-build-isolation --no-deps --wheel-dir dist .
	PYTHON="$(PYTHON)" .ci/check-wheel dist/*.whl

# Exports pretrained ResNet-50, and prints its top five labels for PICTURE.
PICTURE ?= docs/models/cat.bmp
EXAMPLE := rlens-out/resnet50
classify: install $(EXAMPLE)/resnet50.pt2
	"$(BIN)/python" -m rlens_tvm.export $(EXAMPLE)/resnet50.pt2 --cpp-class demo::ResNet50 --out $(EXAMPLE) $(ARGS)
	$(CXX) -std=c++17 -O2 docs/models/classify.cc -I$(EXAMPLE) $(EXAMPLE)/libResNet50.a -pthread -o $(EXAMPLE)/classify
	$(EXAMPLE)/classify "$(PICTURE)" $(EXAMPLE)/labels.txt

$(EXAMPLE)/resnet50.pt2: | install
	"$(BIN)/python" -m pip install --quiet --constraint requirements.lock onnxscript "transformers>=5"
	"$(BIN)/python" docs/models/save.py resnet50 $(EXAMPLE)

# Runs the notebooks at their full budget, and saves the outputs in them.
notebooks: install
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE "$(BIN)/jupyter" execute --inplace notebooks/*.ipynb

install: $(VENV)/built

$(VENV)/locked: requirements.lock
	$(PYTHON) -m venv "$(VENV)"
	"$(BIN)/python" -m pip install --quiet --no-compile -r requirements.lock
	touch "$@"

$(VENV)/built: $(VENV)/locked $(NATIVE)
	"$(BIN)/python" -m pip install --quiet --no-build-isolation --no-deps --editable .
	touch "$@"

# Rewrites the lock file from the virtual environment. "+cpu" names a build, not a version.
lock:
	"$(BIN)/python" -m pip freeze --all --exclude-editable --exclude pip | sed 's/+cpu$$//' > requirements.lock

clean:
	rm -rf "$(VENV)" build *.egg-info rlens_tvm/rlens-* rlens_tvm/*.so

# docs/install.md describes each target.

PYTHON ?= python3
VENV ?= .venv
BUILD ?= build
JOBS ?= $(shell nproc)
# Each architecture is another compilation, so development takes this machine's GPU, or the Orin's.
CUDA_ARCHITECTURES ?= $(or $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader \
	2>/dev/null | sed -n '1s/^\([0-9]*\)\.\([0-9]\)$$/\1\2/p'),87)

export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)
MAKEFLAGS += --no-print-directory
.DELETE_ON_ERROR:

BIN := $(VENV)/bin
PIP_INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# Folders are listed too, so that removing a file rebuilds.
LIBRARY_SOURCES := CMakeLists.txt pyproject.toml \
	$(shell find native -path native/tests -prune -o -path native/app -prune -o -print)
C_FILES = $(shell find native examples -regextype egrep -regex '.*\.(c|h|cpp|hpp|cu|cuh)')

.PHONY: demo install develop bench test test-python test-slow test-native test-sanitize \
	test-install test-threads test-tensorrt test-tutorial test-compatibility app test-app lint \
	format clean

demo: install
	$(BIN)/fastbev demo -o demo

bench: develop
	$(BIN)/fastbev bench $(ARGS)

# ---- The virtual environment ---------------------------------------------------------------------

install: $(VENV)/.installed
develop: $(VENV)/.installed $(VENV)/.developing

# Without isolation the build folder stays valid, and a rebuild compiles only what changed.
INSTALL_EDITABLE = SKBUILD_BUILD_DIR=$(BUILD)/editable \
	CMAKE_ARGS="-DCMAKE_CUDA_ARCHITECTURES=$(CUDA_ARCHITECTURES) $(CMAKE_ARGS)" \
	$(PIP_INSTALL) --no-build-isolation --editable

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(LIBRARY_SOURCES) constraints.txt | $(BIN)/python
	$(PIP_INSTALL) scikit-build-core nanobind
	$(INSTALL_EDITABLE) .
	touch $@

$(VENV)/.developing: pyproject.toml constraints.txt | $(VENV)/.installed
	$(INSTALL_EDITABLE) '.[dev,train,label,bags,rerun]'
	$(PIP_INSTALL) --no-deps nuscenes-devkit==1.2.0
	touch $@

# ---- fastbev_app ---------------------------------------------------------------------------------

CONDA_ONNXRUNTIME := $(abspath $(BUILD))/onnxruntime
APP_ONNXRUNTIME := $(or $(filter none,$(ONNXRUNTIME_ROOT)),$\
	$(abspath $(or $(ONNXRUNTIME_ROOT),$(CONDA_ONNXRUNTIME))))
export FASTBEV_APP := $(abspath $(BUILD))/app/fastbev_app

# With conda-forge's build, the program is for the CPU alone. `none` leaves only the native engine.
app: $(if $(ONNXRUNTIME_ROOT),,$(CONDA_ONNXRUNTIME)/.installed)
	cmake -S . -B $(BUILD)/app -DFASTBEV_APP=ON -DONNXRUNTIME_ROOT=$(APP_ONNXRUNTIME) \
		-DFASTBEV_CUDA=$(if $(ONNXRUNTIME_ROOT),AUTO,OFF) \
		-DCMAKE_CUDA_ARCHITECTURES=$(CUDA_ARCHITECTURES) $(CMAKE_ARGS)
	cmake --build $(BUILD)/app

$(CONDA_ONNXRUNTIME)/.installed:
	@command -v micromamba >/dev/null || { echo "micromamba is needed to fetch ONNX Runtime:" \
		"install it as https://mamba.readthedocs.io describes, or set ONNXRUNTIME_ROOT to" \
		"your own ONNX Runtime" >&2; exit 1; }
	rm -rf $(@D)
	micromamba create --quiet --yes --prefix $(@D) --override-channels --channel conda-forge \
		'onnxruntime-cpp=1.24.*=*cpu'
	touch $@

# ---- Checks that need no GPU ---------------------------------------------------------------------

# $(call native_tests,FOLDER,OPTIONS)
configure_tests = cmake -S . -B $(BUILD)/$1 -DFASTBEV_CUDA=OFF -DFASTBEV_TESTS=ON \
	-DFASTBEV_WERROR=ON $2
define native_tests
$(configure_tests)
cmake --build $(BUILD)/$1
cd $(BUILD)/$1 && ctest --output-on-failure --no-tests=error --parallel $(JOBS)
endef

test: test-native test-python

test-python: MARKED := not slow
test-slow: MARKED := slow
test-python test-slow: develop
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n $(JOBS) --dist loadfile -m '$(MARKED)' $(ARGS)

test-native:
	$(call native_tests,native,-DCMAKE_BUILD_TYPE=Release)

test-sanitize: export UBSAN_OPTIONS := halt_on_error=1:print_stacktrace=1
test-sanitize: SANITIZERS := address,undefined
test-sanitize:
	$(call native_tests,sanitize,-DCMAKE_BUILD_TYPE=Debug -DCMAKE_CXX_FLAGS=-O1 \
		-DFASTBEV_SANITIZE=$(SANITIZERS))

# Under ThreadSanitizer, GCC takes a vector that is filled lane by lane for uninitialised.
test-threads:
	$(call configure_tests,threads,-DCMAKE_BUILD_TYPE=Release -DFASTBEV_SANITIZE=thread \
		-DCMAKE_CXX_FLAGS_RELEASE="-O1 -g1 -Wno-maybe-uninitialized")
	cmake --build $(BUILD)/threads --target fastbev_tests
	TSAN_OPTIONS=halt_on_error=1 FASTBEV_THREADS=3 \
		$(BUILD)/threads/native/tests/fastbev_tests --only threads

test-app: develop app
	FASTBEV_TEST_APP=1 $(BIN)/python -m pytest tests/app $(ARGS)

test-tensorrt: develop
	$(PIP_INSTALL) tensorrt-rtx-cu13 polygraphy
	FASTBEV_TEST_TENSORRT=1 $(BIN)/python -m pytest tests/export/test_tensorrt.py $(ARGS)

test-tutorial: develop
	FASTBEV_TEST_TUTORIAL=1 $(BIN)/python -m pytest tests/test_tutorial.py $(ARGS)

test-compatibility: develop
	FASTBEV_TEST_COMPATIBILITY=1 OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 \
		tests/test_compatibility.py $(ARGS)

test-install: develop
	FASTBEV_TEST_INSTALL=1 $(BIN)/python -m pytest tests/test_install.py $(ARGS)

lint: develop
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	@$(BIN)/clang-format --dry-run --Werror $(C_FILES)

format: develop
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(C_FILES)

clean:
	rm -rf $(BUILD) demo

include $(sort $(wildcard make/*.mk))

# Checks on a GPU, with $(PYTHON) as it is and no network.

GPU := $(abspath $(BUILD))/gpu
GPU_TESTS := $(GPU)/cmake/native/tests/fastbev_tests --device 0
GPU_ENGINE_TESTS := $(GPU)/cmake/native/tests/fastbev_engine_tests --device 0
GPU_STATIC_TESTS := $(GPU)/cmake/native/tests/fastbev_static_tests --device 0
GPU_PYTHON := PYTHONPATH=$(GPU)/site$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON)
GPU_SANITIZERS := gpu-memcheck gpu-racecheck gpu-initcheck
GPU_WORKERS ?= 6

.PHONY: test-gpu gpu-build gpu-native gpu-shapes gpu-memory gpu-pytest gpu-bench gpu-report \
	$(GPU_SANITIZERS)

# Processes take turns on a GPU, so the runs that wait for it most often go one at a time.
test-gpu: gpu-build
	$(MAKE) --jobs=1 --keep-going gpu-native gpu-shapes gpu-memory gpu-report \
		gpu-memcheck gpu-initcheck; status=$$?; \
	$(MAKE) --jobs --keep-going --output-sync gpu-pytest gpu-racecheck && exit $$status

gpu-build: $(GPU)/.built

# One build gives the package, the native tests and fastbev_app.
$(GPU)/.built: $(LIBRARY_SOURCES) \
		$(shell find native/tests native/app examples src -type f -not -name '*.pyc')
	SKBUILD_BUILD_DIR=$(GPU)/cmake CUDAFLAGS=-lineinfo CMAKE_ARGS="-DFASTBEV_CUDA=ON \
		-DFASTBEV_TESTS=ON -DFASTBEV_APP=ON -DCMAKE_CUDA_ARCHITECTURES=$(CUDA_ARCHITECTURES) \
		$(CMAKE_ARGS)" \
		$(PYTHON) -m pip install --quiet --no-index --no-build-isolation --no-deps --no-compile \
		--upgrade --target $(GPU)/site .
	touch $@

# Tests named alone_* need the device to themselves.
gpu-native: gpu-build
	$(GPU_TESTS) --except alone_
	$(GPU_ENGINE_TESTS)
	$(GPU_STATIC_TESTS) --only test_elementwise.cpp
	$(GPU_STATIC_TESTS) --only test_stem_input.cpp
	$(GPU)/cmake/examples/example_surround_view 0

# The kernels whose launches depend on the device, as an Orin NX, an AGX Orin and an A100 run them.
SHAPED_TESTS := $(foreach each,project live splat deform pool preprocess,test_$(each).cpp)
gpu-shapes: $(addprefix gpu-shapes-,8 16 108)
gpu-shapes-%: gpu-build
	for file in $(SHAPED_TESTS); do \
		FASTBEV_MULTIPROCESSORS=$* $(GPU_TESTS) --only $$file --except alone_ || exit; done

gpu-memory: gpu-build
	$(GPU_TESTS) --only alone_
	$(GPU_STATIC_TESTS) --only test_device_allocations.cpp

# Too few frames must be all that is wrong with it, and the limit leaves room for a shared GPU.
gpu-report: gpu-build
	for networks in '--engine native' '--provider replay'; do \
		$(GPU)/cmake/fastbev_app report src/fastbev/demo/model.bev $$networks --device 0 --frames 50 \
			--bev-ms 1000 --frame-ms 1000 -o $(GPU)/report; test $$? = 3 || exit; \
		! grep 'In the condition' $(GPU)/report.md || exit; done

gpu-pytest: gpu-build
	OMP_NUM_THREADS=2 $(GPU_PYTHON) -m pytest --gpu -m gpu -q -n $(GPU_WORKERS) $(ARGS)

# The tests provoke CUDA API errors on purpose, and check the status of every call.
SANITIZE = FASTBEV_SEARCH=0 compute-sanitizer --error-exitcode 1 --report-api-errors no --tool

gpu-memcheck gpu-initcheck: gpu-%: gpu-build
	$(SANITIZE) $* $(GPU_TESTS) --except alone_ --except lengthy_
	$(SANITIZE) $* $(GPU_ENGINE_TESTS)
	$(SANITIZE) $* $(GPU_STATIC_TESTS) --only test_elementwise.cpp

# racecheck takes seconds for a frame, so it gets only the drives that reach kernels which no
# operator launches. It also loses track of launches that host threads make at once.
RACED_DRIVES := reuse_composes reuse_runs_the_full_graph native_engine_computes \
	native_engine_reuses on_the_host_is_used_again_at_once
gpu-racecheck: $(addprefix gpu-racecheck-,0 1 2 3 4 5 drives engine)
gpu-racecheck-engine: gpu-build
	$(SANITIZE) racecheck $(GPU_ENGINE_TESTS)
gpu-racecheck-drives: gpu-build
	$(SANITIZE) racecheck $(GPU_TESTS) $(addprefix --only ,$(RACED_DRIVES)) --duration
gpu-racecheck-%: gpu-build
	$(SANITIZE) racecheck $(GPU_TESTS) --except alone_ --except threads --except lengthy_ \
		--except larger_than_one_launch --except 'test_pipeline_*.cpp' --except test_verify.cpp \
		--except test_tracker.cpp --part $*/6 --duration

gpu-bench: gpu-build
	$(GPU_PYTHON) -m fastbev bench --device cuda $(ARGS)

# The presets' builds, the release archives, and the checks of both.

HOST_PRESET := $(if $(filter aarch64,$(shell uname -m)),orin,x86)
TOOLKITS := $(abspath $(BUILD))/toolkits
DIST ?= dist

.PHONY: cuda cuda-12.6 cuda-11.8 cuda-cross release test-release test-arm

# $(call configure_sm87,FOLDER,PRESET,OPTIONS)
configure_sm87 = cmake --preset $2 -B $(BUILD)/$1 -DFASTBEV_CUDA=ON -DFASTBEV_WERROR=ON \
	-DCMAKE_CUDA_ARCHITECTURES=87 $3 $(CMAKE_ARGS)

# The last line shows that the C++ headers can be included from a .cu file.
cuda:
	$(call configure_sm87,cuda,$(HOST_PRESET))
	cmake --build $(BUILD)/cuda
	nvcc -std=c++17 -arch=sm_87 -Werror all-warnings -I native/include -x cu \
		-include fastbev_pipeline.hpp -c examples/surround_view.cpp -o $(BUILD)/cuda/surround_view.o

# ---- Archives ------------------------------------------------------------------------------------

release: export SOURCE_DATE_EPOCH ?= $(or $(shell git log -1 --format=%ct 2>/dev/null),$(shell date +%s))
release: RELEASE_BUILD := $(BUILD)/$(or $(PRESET),cuda)
release: $(if $(PRESET),,cuda)
	$(if $(PRESET),cmake --preset $(PRESET) -B $(RELEASE_BUILD) $(CMAKE_ARGS))
	cmake --build $(RELEASE_BUILD) --target fastbev_release
	mkdir -p $(DIST)
	cp $(RELEASE_BUILD)/archives/* $(DIST)

test-release: develop release
	FASTBEV_TEST_RELEASE=$(abspath $(BUILD))/cuda $(BIN)/python -m pytest tests/test_release.py $(ARGS)

# ---- Other compilers -----------------------------------------------------------------------------

test-arm:
	cmake --preset aarch64-cross -B $(BUILD)/neon -DFASTBEV_TESTS=ON -DFASTBEV_WERROR=ON \
		-DFASTBEV_SYMBOLS=OFF $(CMAKE_ARGS)
	cmake --build $(BUILD)/neon
	cd $(BUILD)/neon && ctest --output-on-failure --no-tests=error --parallel $(JOBS)

# Only these objects depend on the toolkit.
cuda-12.6 cuda-11.8: cuda-%: $(TOOLKITS)/%/.installed
	$(call configure_sm87,$@,x86,-DFASTBEV_SYMBOLS=OFF -DCMAKE_CUDA_COMPILER=$(<D)/bin/nvcc)
	cmake --build $(BUILD)/$@ --target fastbev_cuda

cuda-11.8: export CUDAHOSTCXX := $(TOOLKITS)/11.8/root/usr/bin/g++-11
# It takes variables for unused that a lambda in a template uses only between braces.
cuda-11.8: export CUDAFLAGS := -diag-suppress=177

cuda-cross: $(TOOLKITS)/cross/.installed
	$(call configure_sm87,$@,orin-cross,-DCMAKE_CUDA_COMPILER=$(<D)/host/nvidia/cu13/bin/nvcc)
	cmake --build $(BUILD)/$@
	aarch64-linux-gnu-gcc examples/project.c -I native/include -L $(BUILD)/$@ -lfastbev \
		-Wl,-rpath,'$$ORIGIN' -o $(BUILD)/$@/project
	qemu-aarch64 -L /usr/aarch64-linux-gnu $(BUILD)/$@/project

$(TOOLKITS)/12.6/.installed:
	rm -rf $(@D)
	micromamba create --quiet --yes --prefix $(@D) --override-channels --channel conda-forge \
		cuda-nvcc-impl=12.6 cuda-nvcc-tools=12.6
	touch $@

$(TOOLKITS)/11.8/.installed: make/toolkits/cuda-11.8.sh
	bash $< $(@D)
	touch $@

$(TOOLKITS)/cross/.installed: make/toolkits/cuda-cross.sh
	bash $< $(PYTHON) $(@D)
	touch $@

# Each target sets up what it needs, in .env and build. CMake alone works too: see docs/install.md.
RUN := scripts/env
CXX_FILES = $(shell find bench examples include src tests -name '*.h' -o -name '*.cpp' -o -name '*.cu')
CORES := $(shell nproc)
DEMO := build/demo
FUZZER := $(RUN) build/fuzz/bin/turnout_fuzzer
FUZZ_READERS ?= $$($(FUZZER))
FUZZ_SECONDS ?= 60
# The CUDA back end is built for this machine's GPUs, if it has nvcc. `make CUDA_ARCHITECTURES=90`
# builds it for others, and so do later builds, until `make clean`.
EVERY_GPU := 80;90;100
FOR_GPUS := $(if $(CUDA_ARCHITECTURES),-DTURNOUT_CUDA=ON -DTURNOUT_CUDA_ARCHITECTURES='$(CUDA_ARCHITECTURES)')
# `make dev` compiles each file alone, so that an edit is quick to build. ON compiles each folder
# as one unit, which is quicker from nothing.
TURNOUT_UNITY ?= OFF

# Tests run side by side, so a thread that waits must give up its core.
SHARING := OMP_WAIT_POLICY=passive
# A test starts up to four ranks, so two workers never have more than eight.
PYTEST := $(SHARING) $(RUN) pytest -q --numprocesses 2 --dist loadfile
# Runs a GoogleTest program on every core. With more shards than cores, they end at about one time.
SHARDS := $(shell echo $$((4 * $(CORES))))
in_shards = seq 0 $$(($(SHARDS) - 1)) | $(SHARING) GTEST_TOTAL_SHARDS=$(SHARDS) \
	xargs -P $(CORES) -I {} env GTEST_SHARD_INDEX={} $(RUN) $(1) --gtest_brief=1
# `make check` leaves out the tests named Slow, whole runs and kernel cases on the emulated GPU, and
# the cases for processors older than this one. tests/conftest.py chooses its Python tests.
NOT_QUICK := *.Slow*:GpuRuns.*:*/gpu_*:*/baseline_*:*_emulated_pairs

.PHONY: all demo dev check test test-slow test-arm wheel test-wheel cuda test-cuda gpu-bundle bench
.PHONY: mpi format lint sanitize-build sanitize races fuzz clean
.NOTPARALLEL:

all:
	@scripts/setup
	@$(RUN) cmake --preset release -DTURNOUT_BUILD_PYTHON=ON $(FOR_GPUS) --log-level=WARNING
	@$(RUN) cmake --build --preset release --target turnout_cli _core

demo: all
	@rm -rf $(DEMO)
	$(RUN) turnout train --data README.md docs/*.md include src tests/*/*.cpp --out $(DEMO) --steps 1200
	$(RUN) turnout generate $(DEMO) --prompt '  const Index ' --tokens 400 --temperature 0.6

dev:
	@scripts/setup dev
	@$(RUN) cmake --preset release -DTURNOUT_BUILD_TESTS=ON -DTURNOUT_BUILD_BENCHMARKS=ON \
		-DTURNOUT_BUILD_PYTHON=ON -DTURNOUT_WARNINGS_AS_ERRORS=ON -DTURNOUT_UNITY=$(TURNOUT_UNITY) \
		$(FOR_GPUS) --log-level=WARNING
	@$(RUN) cmake --build --preset release

check: dev
	@$(call in_shards,turnout_tests --gtest_filter='-$(NOT_QUICK)')
	$(PYTEST) -m quick

test: dev
	@$(call in_shards,turnout_tests)
	$(PYTEST)

# The emulator is not instrumented, so TSan cannot see that its statics are initialised safely.
test-slow: dev races wheel
	$(RUN) pytest -q tests/slow
	@$(RUN) cmake --build --preset races --target turnout_tests
	TSAN_OPTIONS=ignore_noninstrumented_modules=1 $(RUN) build/races/bin/turnout_tests \
		--gtest_brief=1 --gtest_filter='Ranks.*:Waits.*'

# Builds only libturnout_mpi.so, for the MPI of that mpicxx. It takes the cluster's tools, not .env.
MPICXX ?= mpicxx
MPI_BUILD ?= build/mpi
mpi:
	cmake --fresh -S src/comm/mpi -B '$(MPI_BUILD)' -DMPI_CXX_COMPILER='$(MPICXX)'
	cmake --build '$(MPI_BUILD)'

test-arm:
	@scripts/setup dev
	scripts/test-arm

# Its flags are those of `make dev TURNOUT_UNITY=ON`, whose objects it then takes from ccache.
wheel:
	@scripts/setup dev
	@rm -rf build/unrepaired dist
	$(RUN) python -m pip wheel . --quiet --no-deps --wheel-dir build/unrepaired \
		-C build-dir=build/wheel -C cmake.define.TURNOUT_MPI=OFF -C cmake.define.TURNOUT_CUDA=OFF \
		-C cmake.define.TURNOUT_WARNINGS_AS_ERRORS=ON
	$(RUN) auditwheel repair --wheel-dir dist build/unrepaired/*.whl

test-wheel: wheel
	$(RUN) pytest -q tests/wheel

# As `make dev`, with the CUDA back end for every GPU, though this machine may have none.
cuda:
	@$(MAKE) --no-print-directory dev CUDA_ARCHITECTURES='$(EVERY_GPU)'

# Configures a build of libturnout_cuda.so for every GPU, apart from the release build.
define configure_cuda
	@scripts/setup dev
	@$(RUN) cmake --preset release -B $(1) -DTURNOUT_CUDA=ON -DTURNOUT_MPI=OFF $(2) \
		-DTURNOUT_CUDA_ARCHITECTURES='$(EVERY_GPU)' -DTURNOUT_WARNINGS_AS_ERRORS=ON --log-level=WARNING
endef

# It needs nvcc, but no GPU. Of gemm/instances.h it builds each architecture's f32 weight gradient;
# CUDA_INSTANCES="$(seq -s ';' 0 15)" tests them all.
CUDA_INSTANCES ?= 5;11;15
test-cuda: dev
	$(call configure_cuda,build/cuda-tests,-DTURNOUT_BUILD_TESTS=ON \
		-DTURNOUT_CUDA_INSTANCES='$(CUDA_INSTANCES)')
	@$(RUN) cmake --build build/cuda-tests --parallel $(CORES) --target turnout_cuda_tests
	$(RUN) pytest -q tests/cuda_build

# The emulator, for rehearsing, must load beside the other machine's C++ library.
OWN_RUNTIME := -static-libstdc++ -static-libgcc -Wl,--exclude-libs,ALL
gpu-bundle: wheel
	$(call configure_cuda,build/cuda,-DTURNOUT_BUILD_TESTS=ON \
		-DCMAKE_SHARED_LINKER_FLAGS='$(OWN_RUNTIME)')
	@$(RUN) cmake --build build/cuda --parallel $(CORES) --target turnout_cuda turnout_emulator
	$(RUN) python scripts/gpu_bundle.py

bench: dev
	$(RUN) turnout bench
	$(RUN) grouped_gemm_bench
	$(RUN) python bench/experts.py
	$(RUN) python bench/routing.py
	$(RUN) python bench/training.py
	$(RUN) python bench/scaling.py

format:
	@scripts/setup dev
	$(RUN) clang-format -i $(CXX_FILES)
	$(RUN) ruff format

lint: dev
	@$(RUN) clang-format --dry-run --Werror $(CXX_FILES)
	$(RUN) ruff format --check
	$(RUN) ruff check
	$(RUN) mypy
	$(RUN) python scripts/tidy.py build/release

sanitize-build:
	@scripts/setup dev
	@$(RUN) cmake --preset sanitize --log-level=WARNING
	@$(RUN) cmake --build --preset sanitize

sanitize: sanitize-build
	@$(call in_shards,build/sanitize/bin/turnout_tests)

races:
	@scripts/setup dev
	@$(RUN) cmake --preset races --log-level=WARNING
	@$(RUN) cmake --build --preset races
	$(RUN) build/races/bin/turnout_comm_tests --gtest_brief=1

# An input that does harm is left as build/fuzz/READER-crash-*. Keep it in tests/fuzz/findings.
fuzz:
	@scripts/setup dev
	@$(RUN) cmake --preset fuzz --log-level=WARNING
	@$(RUN) cmake --build --preset fuzz
	for reader in $(FUZZ_READERS); do \
		$(FUZZER) build/fuzz/corpus/$$reader -artifact_prefix=build/fuzz/$$reader- \
			-max_total_time=$(FUZZ_SECONDS) -max_len=8192 -timeout=10 -rss_limit_mb=1024 \
			-malloc_limit_mb=256 -print_funcs=0 -print_final_stats=1 || exit; \
	done
	OMP_WAIT_POLICY=passive $(RUN) build/fuzz/bin/turnout_tests --gtest_brief=1

clean:
	rm -rf build dist python/turnout/*.so

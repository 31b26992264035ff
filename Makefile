# Every target does its own set-up, in .venv and build/.
PYTHON ?= python3
VENV := .venv
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)

BUILD_TOOLS := "scikit-build-core>=1.2" "cmake>=4.4" ninja "torch>=2.11" "nvidia-cutlass>=4.2,<5"
# Such as CMAKE_OPTIONS=-DQUANTERN_CUDA=OFF
CMAKE_OPTIONS ?=
EXTRAS = charts
WHEEL_BUILD ?= build/release

VLLM_VERSION ?= 0.36.0
VLLM_VENV := build/vllm-$(VLLM_VERSION)

.PHONY: install demo test test-vllm bench lint wheel

$(VENV)/.build-tools: Makefile
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet $(BUILD_TOOLS)
	touch $@

install: $(VENV)/.build-tools
	@echo "Building Quantern; the first time takes a few minutes."
	CMAKE_ARGS="$(CMAKE_OPTIONS)" $(VENV)/bin/pip install --quiet --no-build-isolation \
	  --config-settings=build-dir=build --editable ".[$(EXTRAS)]"

demo: EXTRAS = models
demo: install
	$(VENV)/bin/quantern demo

bench: install
	$(VENV)/bin/quantern bench --csv bench/results/h100.csv
	$(VENV)/bin/python bench/update_docs.py

# With kernels for every supported card.
wheel: $(VENV)/.build-tools
	CMAKE_ARGS="-DQUANTERN_CUDA=ON -DQUANTERN_ARCHITECTURES=release $(CMAKE_OPTIONS)" \
	  $(VENV)/bin/pip wheel --quiet --no-build-isolation --no-deps --wheel-dir dist \
	  --config-settings=build-dir=$(WHEEL_BUILD) .

# The tests use only their packers, so they need neither their dependencies nor a place in .venv.
# AutoGPTQ has no wheel for a Python after 3.11; its tests then say that they are skipped.
build/packers: $(VENV)/.build-tools
	$(VENV)/bin/pip install --quiet --no-deps --upgrade --target $@ autoawq==0.2.9
	-$(VENV)/bin/pip install --quiet --no-deps --upgrade --only-binary :all: --target $@ auto-gptq==0.7.1
	touch $@

test: EXTRAS = test
test: override CMAKE_OPTIONS += -DQUANTERN_TESTS=ON
test: install build/packers
	$(VENV)/bin/ctest --test-dir build --output-on-failure
	$(VENV)/bin/pytest

# vLLM pins its torch, so it has an environment of its own.
$(VLLM_VENV)/.installed:
	$(PYTHON) -m venv $(VLLM_VENV)
	$(VLLM_VENV)/bin/pip install --quiet --no-compile vllm==$(VLLM_VERSION) pytest rich
	touch $@

# After `make test` or `make install`. That build serves any torch, so its files are copied.
test-vllm: $(VLLM_VENV)/.installed
	rm -rf $(VLLM_VENV)/lib/python*/site-packages/*quantern*
	cp -r $(VENV)/lib/python*/site-packages/*quantern* $(VLLM_VENV)/lib/python*/site-packages
	$(VLLM_VENV)/bin/pytest tests/vllm

# After `make test`, whose build tells clang-tidy how each file is compiled.
lint:
	$(VENV)/bin/pip install --quiet import-linter mypy ruff
	$(VENV)/bin/python .ci/includes.py
	$(VENV)/bin/lint-imports --no-cache
	git ls-files '*.h' '*.cpp' '*.cuh' '*.cu' | xargs clang-format-22 --dry-run --Werror
	git ls-files '*.cpp' | xargs -P 2 -n 1 clang-tidy-22 --quiet -p build
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy

# `make demo` and `make test` set up everything that they need. EXTRA=cuda12, cuda13 or tpu installs JAX for that hardware.
PYTHON ?= python3
VENV ?= .venv
EXTRA ?=
BIN = $(VENV)/bin
INSTALLED = $(VENV)/.installed$(if $(EXTRA),-$(EXTRA))
PYTEST = -m pytest -n 2 --durations 10

.PHONY: install demo test test-slow test-reference test-accelerator lint packaging bench gpu-report

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=python3.12 ...")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --editable ".[dev$(EXTRA:%=,%)]"
	touch $@

SPEECH = codec/data/sample/speech
HELD_OUT = $(SPEECH)/en_librivox_0920.flac

demo: install
	$(BIN)/codec train speech_quick --data $(SPEECH) --valid $(HELD_OUT)
	$(BIN)/codec eval $(HELD_OUT) -m runs/speech_quick --out runs/speech_quick-evaluation

test: install
	$(BIN)/python $(PYTEST) --dist loadfile

# TESTS="..." names some files or tests.
test-slow: install
	$(BIN)/python $(PYTEST) --dist worksteal -m slow $(TESTS)

# The PyTorch packages get an environment of their own. Several of them pin old versions of things that the
# comparisons never use, and the compiled part of torchaudio does not load beside this torch.
REFERENCE ?= .venv-reference
$(REFERENCE)/.ready: pyproject.toml tests/reference/requirements.txt
	$(MAKE) install VENV=$(REFERENCE) EXTRA=
	$(REFERENCE)/bin/pip install --quiet --requirement tests/reference/requirements.txt
	$(REFERENCE)/bin/pip install --quiet --no-deps encodec audiocraft flashy torchaudio descript-audio-codec descript-audiotools moshi
	rm -f $(REFERENCE)/lib/python*/site-packages/torchaudio/lib/*.so
	touch $@

# With XLA's flags as users have them, where the other suites compile for less time. FULL=1 adds the largest models.
test-reference: $(REFERENCE)/.ready
	XLA_FLAGS= $(REFERENCE)/bin/python $(PYTEST) -m "reference$(if $(FULL),, and not full_size)" -rs tests/reference $(TESTS)

# With READY=1 these three install nothing, and run in the environment of $(PYTHON) as it is.
OURS = $(if $(READY),$(PYTHON),$(BIN)/python)
THEIRS = $(if $(READY),$(PYTHON),$(REFERENCE)/bin/python)

test-accelerator: $(if $(READY),,install)
	$(OURS) -m pytest -o addopts= --confcutdir tests/accelerator --durations 10 tests/accelerator

bench: $(if $(READY),,install $(REFERENCE)/.ready)
	$(OURS) -m benchmarks.versus $(THEIRS) $(CASES)

gpu-report: $(if $(READY),,install $(REFERENCE)/.ready)
	$(OURS) -m benchmarks.gpu_report $(THEIRS)

packaging: install
	.ci/packaging $(BIN)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

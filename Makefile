PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --constraint constraints.txt
IN_PARALLEL := --numprocesses auto --maxprocesses 4 --dist worksteal
H5PY := $(shell grep -o '"h5py>[^"]*"' pyproject.toml)
DEMO_DATA := pipelines/cosmoflow/data

.PHONY: demo test test-slow lint test-newest-h5py test-oldest fuzz bench gpu clean
.DELETE_ON_ERROR:

demo: .venv/has-torch $(DEMO_DATA)/finished
	$(BIN)/python pipelines/cosmoflow/train_torch.py

test: lint
	$(BIN)/pytest $(IN_PARALLEL) -m 'not slow'

test-slow: .venv/has-everything
	$(BIN)/pytest $(IN_PARALLEL) -m slow

lint: .venv/has-everything
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# TensorFlow holds h5py back in .venv, so the newest release goes beside it.
test-newest-h5py: .venv/has-everything
	$(BIN)/pip install --upgrade --no-deps --target .venv/newest-h5py $(H5PY)
	PYTHONPATH=$(CURDIR)/.venv/newest-h5py $(BIN)/pytest tests/formats/hdf5 tests/storage/test_disk_cache.py tests/catalog/test_saved_scans.py tests/read/test_codecs.py

# Each core dependency at the lowest version that pyproject.toml allows.
test-oldest: .venv/has-everything
	$(BIN)/python tests/programs/lower_bounds.py > .venv/oldest.txt
	$(BIN)/pip install --quiet --upgrade --no-warn-conflicts --target .venv/oldest -r .venv/oldest.txt
	PYTHONPATH=$(CURDIR)/.venv/oldest $(BIN)/pytest $(IN_PARALLEL) -m 'not gpu' -k 'not tensorflow and not jax' \
		tests/cli/test_cli.py tests/cli/test_*_command.py \
		tests/spec/test_spec.py tests/spec/test_yaml.py tests/catalog/test_catalog.py tests/loader/test_loaders.py \
		tests/read/test_codecs.py tests/jit

fuzz: .venv/has-everything
	DALI_COSMO_CHECK_KERNELS=1 $(BIN)/python tests/fuzz/specs.py
	$(BIN)/python tests/fuzz/chunks.py
	$(BIN)/python tests/fuzz/fused.py

bench: .venv/has-everything
	$(BIN)/python -m benchmarks $(ARGS)

gpu: .venv/has-torch
	$(INSTALL) --quiet pytest pytest-timeout pytest-xdist hypothesis
	$(SIMULATOR) $(BIN)/python -m benchmarks.gpu $(if $(SIMULATOR),--simulated) $(ARGS)

clean:
	rm -rf data results build dist pipelines/*/data

# Programs that some slow tests run, and skip without.
.venv/seaweedfs .venv/mpich .venv/mvapich: | .venv/has-torch
	micromamba create --yes --quiet --prefix $(CURDIR)/$@ --channel conda-forge $(@F)

$(DEMO_DATA)/finished: | .venv/has-torch
	$(BIN)/python pipelines/cosmoflow/make_data.py
	touch $@

.venv/has-torch: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --upgrade pip setuptools wheel
	$(INSTALL) --editable '.[torch]'
	touch $@

# The plugin compiles against the TensorFlow that is installed. The tests compare with the-well's
# loader, which needs few of that package's dependencies.
.venv/has-everything: .venv/has-torch
	$(INSTALL) --editable '.[torch,tensorflow,jax,hdf5plugin,astropy,matplotlib,zarr,obstore,dev]'
	$(INSTALL) --no-build-isolation --no-cache-dir nvidia-dali-tf-plugin-cuda120
	$(INSTALL) --no-deps the-well einops
	touch $@

PYTHON ?= python3
BIN := .venv/bin
NOTEBOOKS ?= notebooks/*.ipynb
# What is installed: enough for every notebook, and everything for the checks.
LAB := .venv/.onnx,ctranslate2,constraints,server
READY := .venv/.dev

.PHONY: lab lesson quick test lint bench constraints notebooks screenshots
.PHONY: install-check wheel wheel-check git-check colab-check floor-check firefox-check

# JupyterLab shows no widget in a notebook that it does not trust. Only the project's own are signed.
lab: $(LAB)
	git ls-files 'notebooks/*.ipynb' | xargs -r $(BIN)/jupyter trust
	$(BIN)/jupyter lab --notebook-dir=notebooks --LabApp.default_url=/lab/tree/01-explore.ipynb $(ARGS)

lesson: $(LAB)
	$(BIN)/python examples/lesson.py lesson.html

# The model cache is empty, so that a test that lacks its `download` marker fails on every machine.
# The tiny ONNX exports are kept until the exporter or its libraries change; `test` makes its own.
quick: $(READY)
	empty=$$(mktemp -d) && trap 'rm -rf "$$empty"' EXIT && \
	HF_HUB_OFFLINE=1 HF_HUB_CACHE="$$empty" OMP_NUM_THREADS=1 \
	DECODEKIT_TEST_EXPORTS=.pytest_cache/exports \
	$(BIN)/pytest -n 2 -m "not (download or browser or slow)" --dist=worksteal \
		-o faulthandler_timeout=330 $(ARGS)

test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 $(ARGS)

lint: $(READY) node_modules
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	npm run --silent check

bench: $(READY)
	$(BIN)/python -m benchmarks $(ARGS)

# Install into new environments outside the checkout, and use the result from a new notebook.
install-check: wheel-check git-check colab-check floor-check

wheel: $(READY)
	rm -rf dist
	$(BIN)/python -m build --wheel

wheel-check: wheel
	$(BIN)/python tests/browser/check_install.py dist/*.whl

git-check: $(READY)
	$(BIN)/python tests/browser/check_install.py git+file://$(CURDIR)

colab-check: wheel
	$(BIN)/python tests/browser/check_colab.py dist/*.whl

floor-check: wheel
	$(BIN)/python tests/browser/check_floors.py dist/*.whl -n 2 --dist=worksteal $(ARGS)

# Later versions of Playwright send a command that Firefox ESR does not know.
firefox-check: $(READY)
	$(BIN)/pip install -q --upgrade --target .venv/firefox 'playwright==1.60.*'
	PYTHONPATH=.venv/firefox:tests:tests/widgets $(BIN)/python tests/browser/check_firefox.py $(ARGS)

notebooks: $(READY)
	$(BIN)/jupyter nbconvert --to notebook --execute --inplace \
		--ExecutePreprocessor.record_timing=False --ExecutePreprocessor.store_widget_state=False \
		$(NOTEBOOKS)
	$(BIN)/jupyter nbconvert --to notebook --inplace --coalesce-streams $(NOTEBOOKS)

screenshots: $(READY)
	$(BIN)/python examples/lesson.py lesson.html
	$(BIN)/python tests/browser/screenshots.py docs/images

# Pin what is installed now, but for what differs between torch's CPU and CUDA builds.
constraints:
	$(BIN)/pip freeze --exclude-editable | grep -Eiv '^(nvidia|cuda|triton)' | sed 's/+.*//' > constraints.txt

.venv/.%: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "decodekit needs Python 3.11 or newer. Try: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -c constraints.txt -e '.[$*]'
	touch $@

node_modules: package-lock.json
	npm ci
	touch $@

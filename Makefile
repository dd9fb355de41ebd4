PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup study docs test test-models lint gpu gpu-check gpu-long

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[amem,hub,lm-eval,peft,sae,slurm,docs,dev]"
	touch $@

study: setup
	$(BIN)/recontext study

# Fails on a broken link or anchor.
docs: setup
	$(BIN)/python -m tools.build_manual

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tiny models gain little from threads, so two processes have one each.
test: lint docs
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

test-models: setup
	$(BIN)/pytest -m large

# On an 80 GB card, with no network. Each part is meant to take under ten minutes, and can be run alone.
# They use the environment that `make setup` made, or else $(PYTHON) as it is.
RUN := $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
GPU_OUT ?= runs/gpu
SHAPES := Qwen3-4B Qwen3-8B Llama-3.1-8B
gpu gpu-%: export HF_HUB_OFFLINE = 1

gpu: gpu-check $(SHAPES:%=gpu-bench-%) gpu-long

gpu-check:
	$(RUN) -m experiments selfcheck --device cuda --out $(GPU_OUT)/selfcheck.json
	$(RUN) -m pytest -m gpu tests/recontext/test_gpu.py

gpu-bench-%:
	$(RUN) -m experiments bench --device cuda --shape $* --tokens 126000 --questions 100 --out $(GPU_OUT)/bench-$*.json

gpu-long:
	$(RUN) -m experiments bench --device cuda --shape Qwen3-4B --yarn-factor 8.25 --tokens 264000 --hooked \
		--out $(GPU_OUT)/hooked-Qwen3-4B.json

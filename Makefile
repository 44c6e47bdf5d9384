# A target does its own set-up, in the active virtual environment or else in .venv. Those for a GPU install nothing.
PYTHON ?= python3

# Paths are taken as typed: `value` keeps make from expanding a $ in one, and the shell gets them quoted.
quoted = '$(subst ','\'',$(1))'
override VENV := $(or $(value VENV),$(value VIRTUAL_ENV),.venv)
override DATA := $(value DATA)
override OUT := $(value OUT)
override RECIPE := $(value RECIPE)
export DATA OUT RECIPE

# No target is named for these files, because make would split such a name at a space.
BIN := $(call quoted,$(VENV))/bin
INSTALLED := $(call quoted,$(VENV))/.tinyds-installed
HAS_VENV := $(shell test -e $(BIN)/python && echo yes)
IS_CURRENT := $(shell test -e $(INSTALLED) && test -z "$$(find pyproject.toml constraints.txt -newer $(INSTALLED))" && echo yes)
# pip writes the path of Python into DeepSpeed's launcher unquoted, so with a space in it that cannot start itself.
DEEPSPEED := $(if $(word 2,$(CURDIR)$(BIN)),$(BIN)/python )$(BIN)/deepspeed
# A rented machine often has torch in its own Python, and no network.
INSTALLED_PYTHON := $(if $(HAS_VENV),$(BIN)/python,$(PYTHON))

.PHONY: help setup environment torch-build dependencies demo prep tensorboard test test-gpu test-slow lint reference bench check-gpu wheels

help:  ## list these targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 14

setup: $(if $(CUDA),torch-build) $(if $(IS_CURRENT),,dependencies)  ## install tinyds and its dependencies; CUDA=cu126 picks torch's build

# CUDA is the name of one of PyTorch's builds, such as cu126, cu130 or cpu.
torch-build: environment
	$(BIN)/python -m pip install --quiet --index-url "https://download.pytorch.org/whl/$(CUDA)" "$$(grep '^torch==' constraints.txt)+$(CUDA)"

environment:
	$(if $(HAS_VENV),,$(PYTHON) -m venv $(call quoted,$(VENV)))

dependencies: environment
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	@touch $(INSTALLED)

demo: setup  ## pack the built-in corpus, train under ZeRO-2, and print a sample
	$(BIN)/tinyds prep --out data/demo
	$(DEEPSPEED) launch/train.py --ds_config ds_configs/z2.json --config fast data.path=data/demo training.output_dir=runs/demo
	$(BIN)/tinyds generate runs/demo --prompt "def main():" --max-new-tokens 80 --seed 0

prep: setup  ## pack the built-in corpus, or DATA=files or RECIPE=name; also OUT=folder and OVERWRITE=1
	$(BIN)/tinyds prep $(SOURCES) $(if $(RECIPE),--recipe "$$RECIPE") $(if $(OUT),--out "$$OUT") $(if $(filter-out 0,$(OVERWRITE)),--overwrite)

# DATA is one path if that exists, spaces and all, and otherwise a list. It reaches the shell only as a variable.
SOURCES = $(if $(DATA),$(if $(shell test -e $(call quoted,$(DATA)) && echo exists),"$$DATA",$$DATA))

tensorboard: setup  ## review all runs at http://localhost:6006
	$(BIN)/tensorboard --logdir runs

test: setup  ## the tests; they need no network and no GPU
	$(BIN)/python -m pytest --numprocesses 2 $(ARGS)

check-gpu:  ## check and measure this machine's GPU in ten minutes; it installs nothing (ARGS=--help)
	$(INSTALLED_PYTHON) -m benchmarks card $(ARGS)

wheels:  ## gather in wheels/ what check-gpu and test-gpu need on a machine with no network
	$(INSTALLED_PYTHON) -m benchmarks.wheels $(ARGS)

test-gpu:  ## the tests that need a GPU; it installs nothing
	$(INSTALLED_PYTHON) -m pytest -m gpu $(ARGS)

test-slow: setup  ## the soak, and the tests that need the network or take minutes
	$(BIN)/python -m pytest -m slow $(ARGS)

lint: setup  ## ruff, mypy and the import rules
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: setup  ## write the manual's lists of commands, functions and settings from the code
	$(BIN)/python docs/write_reference.py

bench: setup  ## the benchmarks; ARGS chooses among them (ARGS=--help)
	$(BIN)/python -m benchmarks $(ARGS)

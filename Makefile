# make demo [DATA=path] [OUT=directory]   play a drive through the live nodes
# make test                               lint, types, layers and tests
# make setup                              install the dependencies of both into .venv
# make test-gpu                           compare the GPU runtimes with the CPU; installs nothing
#
# PYTHON=path overrides the choice of interpreter.

VENV := .venv
PIP := $(VENV)/bin/python -m pip install --quiet
BUILD_INPUTS := CMakeLists.txt package.xml pyproject.toml setup.py requirements.txt \
	$(shell find cmake config launch msg scripts -type f -not -name '*.pyc')

.PHONY: demo test test-gpu setup
.DELETE_ON_ERROR:

# $(call find_python,CANDIDATES,CODE): the path of the first interpreter in which CODE succeeds.
# Each is also tried from /, because here a pyenv shim fails unless .python-version is installed.
find_python = $(shell for python in $(1); do for directory in . /; do \
	(cd $$directory && "$$python" -c 'import sys; $(2); print(sys.executable)') 2>/dev/null && exit; \
	done; done)

ifeq ($(ROS_DISTRO),)
# Without ROS: pip installs rclpy where it has wheels. The install is editable.
ROUTE := pip
PYTHON ?= $(call find_python,python3.14 python3 /usr/bin/python3,import ensurepip; \
	assert sys.version_info >= (3, 10))
NO_PYTHON_MESSAGE := Install Python 3.14, or any Python from 3.10, with venv (apt install python3-venv)
RUN := . $(VENV)/bin/activate &&
VENV_OPTIONS :=
INSTALL = $(PIP) --editable '.[ros]'
INSTALL_TEST = $(PIP) -r requirements-test.txt -r requirements-test-pip.txt
else
# With a sourced ROS: colcon builds against it, and pip must not replace system packages.
ROUTE := $(ROS_DISTRO)
# rclpy loads only in the Python version that ROS was built for. `ros2` names it in its shebang.
ROS_PYTHON = "$$(sed -n '1s/^..//p' "$$(command -v ros2)" 2>/dev/null)"
PYTHON ?= $(call find_python,$(ROS_PYTHON) /usr/bin/python3 python3,import ensurepip; import rclpy)
NO_PYTHON_MESSAGE := No Python has both venv and the rclpy of ROS $(ROS_DISTRO): apt install python3-venv
RUN := . $(VENV)/bin/activate && . $(VENV)/colcon/install/local_setup.sh &&
VENV_OPTIONS := --system-site-packages
CONSTRAINTS := $(VENV)/keep.txt
# The venv is active, or CMake would generate the messages for whichever Python pyenv selects.
INSTALL = . $(VENV)/bin/activate; \
	python -m pip list --format=freeze | grep -iE '^(numpy|tensorrt|torch)==' > $(CONSTRAINTS); \
	$(PIP) -c $(CONSTRAINTS) -r requirements.txt jinja2 matplotlib scipy \
	&& colcon --log-base $(VENV)/colcon/log build --symlink-install --paths . \
		--build-base $(VENV)/colcon/build --install-base $(VENV)/colcon/install
INSTALL_TEST = $(PIP) -c $(CONSTRAINTS) -r requirements-test.txt
# colcon links files individually, so a new file needs another build.
BUILD_INPUTS += $(shell find calib_perception -type f -not -name '*.pyc')
endif

# Through the environment, so that the shell does not interpret the paths.
demo: export DEMO_DATA := $(patsubst ~/%,$(HOME)/%,$(value DATA))
demo: export DEMO_OUT := $(patsubst ~/%,$(HOME)/%,$(value OUT))
demo: $(VENV)/installed
	@$(RUN) python -m calib_perception demo $${DEMO_DATA:+"$$DEMO_DATA"} $${DEMO_OUT:+-o "$$DEMO_OUT"}

test: setup
	$(RUN) python -m ruff check . && python -m ruff format --check .
ifeq ($(ROUTE),pip) # a system's older NumPy has other type stubs
	$(RUN) python -m mypy
endif
	$(RUN) lint-imports --no-logo
	$(RUN) PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 python -m pytest -p xdist -n 2 --dist loadfile

# One process, so that the latencies are of an idle GPU.
test-gpu: GPU_PYTHON = $(call find_python,$(if $(filter command% environment%,$(origin PYTHON)), \
	$(PYTHON),$(VENV)/bin/python python3),import pytest; import rosbags; import torch)
test-gpu:
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 "$(or $(GPU_PYTHON),$(error Run make setup, or activate an \
		environment with requirements.txt, pytest and torch))" -m pytest test/gpu --require-gpu -s

setup: $(VENV)/installed $(VENV)/installed-test

# The two routes must never share an environment: it would hold two builds of rclpy.
$(VENV)/route-$(ROUTE):
	@if [ -e $(VENV)/installed ]; then \
		echo "$(VENV) was made with another ROS setup: remove it and try again" >&2; exit 2; fi
	"$(or $(PYTHON),$(error $(NO_PYTHON_MESSAGE)))" -m venv $(VENV_OPTIONS) $(VENV)
	@touch $@

$(VENV)/installed: $(VENV)/route-$(ROUTE) $(BUILD_INPUTS)
	@echo "Installing into $(VENV). This takes a few minutes."
	$(INSTALL)
	@touch $@

$(VENV)/installed-test: $(VENV)/route-$(ROUTE) $(wildcard requirements-test*.txt) | $(VENV)/installed
	$(INSTALL_TEST)
	@touch $@

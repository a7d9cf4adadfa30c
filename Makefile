PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PIP = $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST = $(BIN)/python -m pytest
# Two ranks cannot share one GPU, so with only one the demos run on the CPU.
HIDE_GPU = $(if $(filter 1,$(shell nvidia-smi -L 2>/dev/null | wc -l)),CUDA_VISIBLE_DEVICES=)
TORCHRUN = $(HIDE_GPU) $(BIN)/python -m torch.distributed.run --nproc-per-node 2 \
	--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1

# The folders below are installed without bytecode. Each new process would otherwise compile them and rlcore anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo demo-score test test-slow test-mpi test-te test-bridge test-verl test-verl-bridge test-gpu \
	test-vllm gpu-report lint bench

install: $(VENV)/.installed

# SETUP_VENV lets another tool make the environment.
SETUP_VENV ?= $(PYTHON) -m venv $(VENV)
$(BIN)/python:
	$(SETUP_VENV)

$(VENV)/.installed: pyproject.toml setup.py constraints.txt $(wildcard rlcore/ops/_kernels/csrc/*) | $(BIN)/python
	$(PIP) --editable '.[dev]'
	touch $@

# A checkpoint takes gigabytes, so the demo writes none. ARGS="--save-every 4" does.
demo: install
	$(TORCHRUN) examples/grpo.py --save-every 0 --output runs/demo-$$(date +%Y%m%d-%H%M%S) $(ARGS)

demo-score: install
	$(TORCHRUN) examples/score.py --pp 2 $(ARGS)

# Idle threads must not spin while another worker's ranks wait for a core.
test test-slow test-verl test-vllm: export OMP_WAIT_POLICY = PASSIVE

# Two workers, whatever the cores: most tests start ranks of their own.
test: install
	$(PYTEST) -n 2 --dist loadfile $(ARGS)

# The losses are compared with three files of verl, so it stays off the path and its many dependencies stay out.
VERL = $(VENV)/verl
$(VERL)/.installed: constraints.txt | $(VENV)/.installed
	rm -rf $(VERL)
	$(PIP) --target $(VERL) --no-deps --no-compile verl
	touch $@

# On the path, fla-core would replace the plain torch in transformers' reference.
FLA = $(VENV)/fla
$(FLA)/.installed: constraints.txt | $(VENV)/.installed
	rm -rf $(FLA)
	$(PIP) --target $(FLA) --no-deps --no-compile fla-core einops
	touch $@

test-slow: install $(VERL)/.installed $(FLA)/.installed
	RLCORE_TEST_VERL=$(abspath $(VERL)) RLCORE_TEST_FLA=$(abspath $(FLA)) $(PYTEST) -m slow $(ARGS)

# Transformer Engine's Python stays off the path: without its kernels, it would break `import megatron.core`.
TE = $(VENV)/transformer-engine
$(TE)/.installed: constraints.txt | $(VENV)/.installed
	rm -rf $(TE)
	$(PIP) --target $(TE) --no-compile transformer-engine einops pydantic
	$(PIP) --target $(TE) --no-deps --no-compile onnxscript onnx onnx_ir ml_dtypes protobuf
	touch $@

test-te test-bridge test-verl-bridge test-gpu: export CUDA_DEVICE_MAX_CONNECTIONS = 1

test-te: install $(TE)/.installed
	CUDA_VISIBLE_DEVICES= RLCORE_TEST_TE=$(abspath $(TE)) $(PYTEST) -m te -o testpaths=tests/gpu $(ARGS)

# Megatron-Bridge needs Python 3.12. Of its many dependencies, only those for importing and saving are installed.
# It wants an older transformers and PEFT than the other suites, so its folder goes first on the path.
BRIDGE = $(VENV)/bridge
$(BRIDGE)/.installed: constraints.txt | $(VENV)/.installed
	rm -rf $(BRIDGE)
	$(PIP) --target $(BRIDGE) --no-deps --no-compile megatron-bridge diffusers omegaconf nvidia-modelopt pulp scipy \
		datasets dill multiprocess pandas pyarrow xxhash requests certifi charset-normalizer urllib3
	$(BIN)/python -m pip install --quiet --target $(BRIDGE) --no-deps --no-compile transformers==5.23.0 peft==0.21.0
	touch $@

test-bridge: install $(TE)/.installed $(BRIDGE)/.installed
	CUDA_VISIBLE_DEVICES= RLCORE_TEST_TE=$(abspath $(TE)) RLCORE_TEST_BRIDGE=1 PYTHONPATH=$(abspath $(BRIDGE)) \
		$(PYTEST) -m bridge tests/functional/train/test_bridge.py $(ARGS)

# All of verl that its engines and its SFT trainer import. It wants an older transformers, so its folder goes first
# on the path, and pytest must not load the plug-in of a package that the folder replaces.
VERL_ENGINE = $(VENV)/verl-engine
$(VERL_ENGINE)/.installed: tests/verl/requirements.txt | $(VENV)/.installed
	rm -rf $(VERL_ENGINE)
	$(BIN)/python -m pip install --quiet --target $(VERL_ENGINE) --no-deps --no-compile --requirement $<
	touch $@

WITH_VERL = CUDA_VISIBLE_DEVICES= VERL_ENGINE_VENDOR=rlcore RLCORE_TEST_VERL_ENGINE=1
# verl's entropy compiles one product, for which Inductor would first build its probes and headers.
test-verl: export TORCH_COMPILE_DISABLE = 1
test-verl: install $(VERL_ENGINE)/.installed
	$(WITH_VERL) PYTHONPATH=$(abspath $(VERL_ENGINE)) $(PYTEST) -p no:huggingface_hub -o testpaths=tests/verl \
		-n 2 --dist loadfile $(ARGS)

# verl imports neither the newest Megatron nor the newest Bridge, so this folder has those of its time.
VERL_BRIDGE = $(VENV)/verl-bridge
$(VERL_BRIDGE)/.installed: | $(VENV)/.installed
	rm -rf $(VERL_BRIDGE)
	$(BIN)/python -m pip install --quiet --target $(VERL_BRIDGE) --no-deps --no-compile megatron-core==0.18.2 \
		megatron-bridge==0.5.1 nvidia-modelopt==0.44.0 peft==0.18.1 diffusers==0.43.0 pulp==3.3.2 scipy==1.18.1
	touch $@

test-verl-bridge: install $(TE)/.installed $(VERL_ENGINE)/.installed $(VERL_BRIDGE)/.installed
	$(WITH_VERL) RLCORE_TEST_TE=$(abspath $(TE)) RLCORE_TEST_BRIDGE=1 \
		PYTHONPATH=$(abspath $(VERL_ENGINE)):$(abspath $(VERL_BRIDGE)) \
		$(PYTEST) -p no:huggingface_hub -m bridge tests/verl/test_bridge_models.py $(ARGS)

# The wheels of vLLM and SGLang are for CUDA, so only their Python runs. They want an older transformers.
VLLM = $(VENV)/vllm
$(VLLM)/.installed: tests/vllm/requirements.txt | $(VENV)/.installed
	rm -rf $(VLLM)
	$(BIN)/python -m pip install --quiet --target $(VLLM) --no-deps --no-compile --requirement $<
	touch $@

test-vllm: install $(VLLM)/.installed
	CUDA_VISIBLE_DEVICES= VLLM_CACHE_ROOT=$(abspath $(VLLM))/cache SGLANG_CACHE_DIR=$(abspath $(VLLM))/cache \
		PYTHONPATH=$(abspath $(VLLM)) $(PYTEST) -o testpaths=tests/vllm $(ARGS)

# Transformer Engine's float32 products, such as a router's, would otherwise round their inputs to TF32.
test-gpu: install
	NVIDIA_TF32_OVERRIDE=0 $(PYTEST) -m gpu -o norecursedirs="verl vllm" $(ARGS)

# With $(PYTHON) as it is: this installs and downloads nothing.
gpu-report:
	$(PYTHON) -m benchmarks.report $(ARGS)

test-mpi: install
	$(PIP) mpi4py mpich
	$(BIN)/mpiexec -hosts 127.0.0.1 -iface lo -n 4 $(PYTEST) -q -p no:cacheprovider --with-mpi -m mpi \
		tests/functional/models/test_mpi.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# TRL and what it adds stay off the path of the other suites.
TRL = $(VENV)/trl
$(TRL)/.installed: constraints.txt | $(VENV)/.installed
	rm -rf $(TRL)
	$(PIP) --target $(TRL) --no-deps trl accelerate datasets dill multiprocess \
		pandas psutil pyarrow python-dateutil tzdata xxhash
	touch $@

# Updates benchmarks/results.json. The head's suites read one file of verl, in the ordinary environment.
bench: install $(TRL)/.installed $(VERL_ENGINE)/.installed
	$(PIP) liger-kernel
	$(PIP) --no-deps verl
	RLCORE_BENCH_TRL=$(abspath $(TRL)) RLCORE_BENCH_VERL=$(abspath $(VERL_ENGINE)) \
		$(BIN)/python -m benchmarks $(ARGS)

"""The kernels as compilers see them."""

import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from rlcore.ops._kernels import _native
from tests.kl_cases import check_kl_case
from tests.op_cases import check_native_products, check_token_case

AVX2 = ["-mavx2", "-mfma", "-mf16c"]
# name: the level that `cpu_level` must reach, and flags. 16 lanes is AVX-512's code in narrower instructions.
VARIANTS = {
    "portable": (0, []),
    "avx2": (1, AVX2),
    "16-lanes": (1, [*AVX2, "-DLANES=16", "-Wno-psabi"]),
    "avx512": (2, [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]),
}


def skip_unless_runnable(variant):
    if _native._open("portable").cpu_level() < VARIANTS[variant][0]:
        pytest.skip(f"this processor cannot run {variant}")


@pytest.mark.parametrize("variant", ["portable", "avx2", "avx512"])
def test_each_built_variant(monkeypatch, variant):
    skip_unless_runnable(variant)
    monkeypatch.setattr(_native, "_library", _native._open(variant))
    for seed in range(200, 260):
        check_token_case(seed, "native")
    for seed in range(200, 215):
        check_kl_case(seed, "native")
    check_native_products()


def test_the_number_of_threads_changes_no_bit():
    import rlcore

    logits, results, threads = torch.randn(64, 5000), [], torch.get_num_threads()
    for count in (1, 3, threads):
        torch.set_num_threads(count)
        results.append(rlcore.token_logprobs(logits, torch.arange(64), entropy=True).entropy)
    assert torch.equal(*results[:2])


@pytest.mark.slow
@pytest.mark.skipif(platform.system() != "Linux", reason="preloads the sanitizer")
@pytest.mark.parametrize("variant", VARIANTS)
def test_under_address_sanitizer(tmp_path, variant):
    skip_unless_runnable(variant)
    source, library = Path(_native.__file__).parent / "csrc/kernels.cpp", tmp_path / "kernels.so"
    flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-pthread", "-fsanitize=address", *VARIANTS[variant][1]]
    subprocess.run(["g++", *flags, source, "-o", library], check=True)
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    code = f"""
import ctypes
from rlcore.ops._kernels import _native
from tests.kl_cases import check_kl_case
from tests.op_cases import check_linear_case, check_native_products, check_token_case
_native._library = ctypes.CDLL({str(library)!r})
check_native_products()
for seed in range(300):
    (check_token_case if seed % 4 else check_linear_case)(seed, "native")
for seed in range(40):
    check_kl_case(seed, "native")
"""
    environment = os.environ | {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90, 100])
def test_triton_compiles_once_and_without_spills(capability):
    command = [sys.executable, "-m", "tests.unit.compile_triton", str(capability)]
    output = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}, text=True)
    kernels = [json.loads(line) for line in output.splitlines()]
    streaming = {f"_{name}_kernel" for name in ("scan", "gradient", "histogram", "draw", "decode", "step")}
    streaming |= {"_sampled_product_kernel", "_sparse_product_kernel"}
    streaming |= {"_divergence_kernel", "_divergence_gradient_kernel"}
    per_row = {"_truncate_kernel", "_finish_kernel", "_coefficients_kernel"}
    assert {kernel["kernel"] for kernel in kernels} == streaming | per_row
    for kernel in kernels:
        assert kernel["tokens"] == 32, f"a later token count recompiled {kernel}"
        assert kernel["stack"] == kernel["local"] == 0, f"registers spill in {kernel}"
        assert kernel["wide_loads"] or kernel["kernel"] in per_row, kernel

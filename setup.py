"""Builds the native kernel once per instruction set. The package installs without it if that fails."""

import os
import platform

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError

SOURCE = "rlcore/ops/_kernels/csrc"
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
FLAGS: dict[str, list[str]] = {"portable": []}
if platform.machine() == "x86_64":
    FLAGS |= {"avx2": AVX2, "avx512": [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]}
# Tried in turn. GCC's scheduler interleaves the exp chains; without OpenMP the kernel starts its own threads.
OPTIONAL_FLAGS = [["-fopenmp", "-fschedule-insns", "-fsched-pressure"], ["-fopenmp"], []]


class BuildKernels(build_ext):
    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = None  # the variants compile one source file to one object path

    def build_extension(self, ext: Extension) -> None:
        required = ext.extra_compile_args
        for optional in OPTIONAL_FLAGS:
            ext.extra_compile_args, ext.extra_link_args = required + optional, ["-pthread", *optional]
            try:
                return super().build_extension(ext)
            except (CompileError, LinkError):
                if not optional:
                    raise


setup(
    cmdclass={"build_ext": BuildKernels},
    ext_modules=[
        Extension(
            f"rlcore.ops._kernels._lib_{name}",
            [f"{SOURCE}/kernels.cpp"],
            depends=[f"{SOURCE}/{file}" for file in os.listdir(SOURCE)],
            extra_compile_args=["-std=c++17", "-O3", "-g0", "-ffp-contract=fast", "-pthread", *flags],
            language="c++",
            optional=True,
        )
        for name, flags in FLAGS.items()
    ],
)

"""The build's check of a CUDA toolkit, with scripts that answer as nvcc does."""

import re
import subprocess
from pathlib import Path

import program
import pytest

MODULE = Path(__file__).parents[2] / "cmake/cuda_toolkit.cmake"
TOO_NEW = "host_config.h:143:2: error: #error -- unsupported GNU version! gcc versions later than 14 are not supported!"
NO_LIBRARY = "check.cu:1:10: fatal error: cublasLt.h: No such file or directory"


@pytest.mark.parametrize(
    ("release", "compiling", "host", "problem"),
    [
        ("13.0", "", "gcc15", ""),
        ("12.9", f'[ "$2" = gcc14 ] || {{ echo "In file included:\n{TOO_NEW}"; exit 1; }}', "gcc14", ""),
        ("12.8", f'echo "{NO_LIBRARY}" >&2; exit 1', "", f"CUDA 12.8 cannot build a program with gcc14: {NO_LIBRARY}"),
        ("11.8", "", "", "is of CUDA 11.8, and Ferrule needs 12.8 or newer"),
        ("", "", "", "does not run"),
    ],
)
def test_a_toolkit_gives_a_host_compiler_or_a_reason(tmp_path, release, compiling, host, problem):
    cache = program.BUILD / "CMakeCache.txt"
    if not cache.exists():
        pytest.skip("a bundle has no CMake")
    cmake = re.search(r"^CMAKE_COMMAND:INTERNAL=(.*)$", cache.read_text(), re.MULTILINE)[1]
    nvcc = tmp_path / "nvcc"
    nvcc.write_text(f'#!/bin/sh\nif [ "$1" = --version ]; then echo "release {release}, V"; exit; fi\n{compiling}\n')
    nvcc.chmod(0o755)
    (tmp_path / "check.cmake").write_text(
        f'include("{MODULE}")\nferrule_check_cuda("{nvcc}" "{tmp_path}" host problem gcc15 gcc14)\n'
        'message("${host}|${problem}")\n'
    )
    answer = subprocess.run([cmake, "-P", tmp_path / "check.cmake"], check=True, capture_output=True, text=True).stderr
    assert answer.replace(f"{nvcc} ", "") == f"{host}|{problem}\n"

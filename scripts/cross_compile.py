"""Compiles the sources for macOS 14 on Arm, on Linux. `./run cross [PATH...]` calls this.

Nothing is linked, so it needs only headers: Darwin's, libc++'s, and those of the libraries that the Linux build has.
A pass is remembered under a hash of all that decides it, as in lint.py.
"""

import argparse
import functools
import hashlib
import itertools
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lint import ROOT, project_files, with_includes

LINUX_ONLY = ["src/backend/cuda", "tests/cuda", "src/backend/mpi/listen_address.cpp"]
# Clang checks intrinsics against the processor only when it generates code. The rest needs no more than its front end.
KERNELS = ROOT / "src/backend/cpu"
LIBRARY_INCLUDE = re.compile(r"^#include <(\w+|(?:fmt|nlohmann|gtest|gmock)/[\w.]+|rapidcheck\.h)>", re.MULTILINE)
# Sources that agree in these share a precompiled header.
COSTLY_HEADERS = {"nlohmann/json.hpp", "gtest/gtest.h", "gmock/gmock.h", "rapidcheck.h", "filesystem", "fmt/format.h"}
BATCH_SIZE = 32
LEAST_TO_PRECOMPILE = 3


@functools.cache
def library_headers(source: Path) -> frozenset[str]:
    return frozenset(name for file in with_includes(source) for name in LIBRARY_INCLUDE.findall(file.read_text()))


def own_flags(command: str) -> list[str]:
    """The macros and include folders of a Linux compile command, less oneDNN, which is for x86-64."""
    words = shlex.split(command.replace("-isystem ", "-isystem"))
    kept = ("-D", "-I", "-isystem", "-fopenmp")
    return [word for word in words if word.startswith(kept) and word != "-DFERRULE_HAS_ONEDNN"]


class CrossCompiler:
    def __init__(self, build: Path, cache: Path) -> None:
        self.build = build
        self.passes = cache / "macos/passes"
        self.passes.mkdir(exist_ok=True)
        entries = json.loads((build / "compile_commands.json").read_text())
        self.flags = {Path(entry["file"]).resolve(): own_flags(entry["command"]) for entry in entries}
        headers = cache / "macos/include"
        self.compiler = [
            str(cache / "env/bin/clang-22"),
            *["--no-default-config", "--driver-mode=g++", "--target=arm64-apple-macos14", "-std=c++20", "-nostdlibinc"],
            *[f"-isystem{headers}/c++/v1", f"-isystem{headers}", f"-isystem{cache}/env/include"],
            f"-idirafter{cache}/macos/darwin",
            "-fno-cxx-modules",  # as in CMakeLists.txt
            "-Werror=unguarded-availability",
        ]
        packages = [*(cache / "env/conda-meta").glob("*.json"), *(cache / "macos/conda-meta").glob("*.json")]
        stamps = [cache / "macos/ferrule-darwin", *sorted((cache / "env").glob("ferrule-*")), Path(__file__)]
        self.setup = " ".join(sorted(package.name for package in packages)).encode()
        self.setup += b"".join(stamp.read_bytes() for stamp in stamps)

    def record_of(self, source: Path) -> Path:
        flags = " ".join(self.flags[source]).replace(str(self.build), "BUILD").replace(str(ROOT), "ROOT")
        digest = hashlib.sha256(self.setup + flags.encode())
        for file in with_includes(source):
            digest.update(hashlib.sha256(file.read_bytes()).digest())
        return self.passes / digest.hexdigest()

    def succeeds(self, *arguments: str | Path) -> bool:
        result = subprocess.run([*self.compiler, *arguments], capture_output=True, text=True)
        print(result.stderr, end="", flush=True)
        return result.returncode == 0

    def kind_of(self, source: Path) -> tuple[list[str], list[str]]:
        """What a precompiled header must have in common with the source: language options, and costly headers."""
        options = [flag for flag in self.flags[source] if flag.startswith("-fopenmp")]
        return options, sorted(library_headers(source) & COSTLY_HEADERS)

    def precompile(self, sources: list[Path], folder: Path) -> list[str | Path]:
        """Only headers that each of the sources includes anyway, so that a missing include still shows."""
        shared = sorted(frozenset.intersection(*map(library_headers, sources)))
        header, compiled = folder / "shared.h", folder / "shared.pch"
        header.write_text("".join(f"#include <{name}>\n" for name in shared))
        options = [*self.kind_of(sources[0])[0], "-DNDEBUG", "-fpch-instantiate-templates"]
        return ["-include-pch", compiled] if self.succeeds(*options, "-xc++-header", header, "-o", compiled) else []

    def count_failures(self, sources: list[Path]) -> int:
        failures = 0
        with tempfile.TemporaryDirectory() as folder:
            header = self.precompile(sources, Path(folder)) if len(sources) >= LEAST_TO_PRECOMPILE else []
            for source in sources:
                record = self.record_of(source)
                output = ["-c", "-o", f"{folder}/object.o"] if source.is_relative_to(KERNELS) else ["-fsyntax-only"]
                if self.succeeds(*header, *self.flags[source], *output, source):
                    record.touch()
                else:
                    failures += 1
        return failures

    def compile_all(self, files: list[Path]) -> int:
        sources = [file for file in files if file in self.flags]
        sources = [file for file in sources if not any(file.is_relative_to(ROOT / part) for part in LINUX_ONLY)]
        changed = sorted((source for source in sources if not self.record_of(source).exists()), key=self.kind_of)
        print(f"macOS: {len(changed)} of {len(sources)} files changed since they last compiled", flush=True)
        kinds = [list(alike) for _, alike in itertools.groupby(changed, self.kind_of)]
        batches = [list(batch) for alike in kinds for batch in itertools.batched(alike, BATCH_SIZE, strict=False)]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            return sum(pool.map(self.count_failures, sorted(batches, key=len, reverse=True)))


def main() -> int:
    parser = argparse.ArgumentParser(prog="./run cross", description=__doc__)
    parser.add_argument("--build", type=Path, required=True)
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("paths", type=Path, nargs="*", help="files or folders")
    options = parser.parse_args()
    for path in options.paths:
        if not project_files([path]):
            parser.error(f"{path} holds no file of the project")
    failures = CrossCompiler(options.build, options.cache).compile_all(project_files(options.paths))
    print(f"macOS: {failures} files do not compile" if failures else "macOS: all files compile")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())

"""Runs clang over many sources. Most of its time goes to the libraries' headers, so alike sources precompile those."""

import functools
import itertools
import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from sources import with_includes

LIBRARY_INCLUDE = re.compile(r"^#include <(\w+|(?:fmt|nlohmann|gtest|gmock|mlx)/[\w.]+|rapidcheck\.h)>", re.MULTILINE)
# Sources that agree in these share a precompiled header.
COSTLY_HEADERS = {"filesystem", "fmt/format.h", "nlohmann/json.hpp", "mlx/ops.h"}
COSTLY_HEADERS |= {"gtest/gtest.h", "gmock/gmock.h", "rapidcheck.h"}
# These replace each source's own, since a precompiled header must agree in them too.
CODE_OPTIONS = ["-O0", "-fPIC"]
BATCH_SIZE = 32
LEAST_TO_PRECOMPILE = 3


@functools.cache
def library_headers(source: Path) -> frozenset[str]:
    return frozenset(name for file in with_includes(source) for name in LIBRARY_INCLUDE.findall(file.read_text()))


@dataclass
class Unit:
    """One of CMake's compile commands."""

    source: Path
    output: Path
    compiler: str
    language: list[str]  # the options that a precompiled header must share
    paths: list[str]  # macros, include folders and warnings

    @classmethod
    def read(cls, entry: dict[str, str]) -> "Unit":
        line = re.sub(r" -(isystem|isysroot) ", r" -\1", entry["command"].rpartition(" -o ")[0])
        compiler, *words = [word for word in shlex.split(line) if not re.match("-O|-fPI[CE]", word)]
        paths = [word for word in words if word.startswith(("-D", "-I", "-isystem", "-W"))]
        language = [*(word for word in words if word not in paths), *CODE_OPTIONS]
        return cls(Path(entry["file"]).resolve(), Path(entry["directory"], entry["output"]), compiler, language, paths)

    def flags(self) -> list[str]:
        return [*self.language, *self.paths]

    def kind(self) -> tuple[list[str], list[str]]:
        return self.language, sorted(library_headers(self.source) & COSTLY_HEADERS)


def succeeds(*command: str | Path) -> bool:
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode != 0:
        print(result.stdout, end="", flush=True)
    return result.returncode == 0


def precompile(units: list[Unit], clang: list[str], folder: Path) -> list[str]:
    """Only headers that each of the sources includes anyway, so that a missing include still shows."""
    shared = sorted(frozenset.intersection(*(library_headers(unit.source) for unit in units)))
    header, compiled = folder / "shared.h", folder / "shared.pch"
    header.write_text("".join(f"#include <{name}>\n" for name in shared))
    folders = dict.fromkeys(path for unit in units for path in unit.paths if path.startswith("-isystem"))
    options = [*units[0].language, *folders, "-DNDEBUG", "-fpch-instantiate-templates"]
    return ["-include-pch", str(compiled)] if succeeds(*clang, *options, "-xc++-header", header, "-o", compiled) else []


def count_failures(units: list[Unit], clang: list[str], work: Callable[[Unit, list[str]], bool]) -> int:
    """Calls `work` on all cores, with each unit and the flags that give it a header, which `clang` has precompiled."""

    def in_batch(batch: tuple[Unit, ...]) -> int:
        with tempfile.TemporaryDirectory() as folder:
            header = precompile(list(batch), clang, Path(folder)) if len(batch) >= LEAST_TO_PRECOMPILE else []
            return sum(not work(unit, header) for unit in batch)

    kinds = [list(alike) for _, alike in itertools.groupby(sorted(units, key=Unit.kind), Unit.kind)]
    batches = [batch for alike in kinds for batch in itertools.batched(alike, BATCH_SIZE, strict=False)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return sum(pool.map(in_batch, sorted(batches, key=len, reverse=True)))

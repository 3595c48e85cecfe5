"""Builds Ferrule for macOS 14 on Arm, on Linux. `./run cross [PATH...]` calls this.

CMake configures the project as on a Mac. This runs its compile commands without optimization and with precompiled
headers, keeps the objects for all clones, and links them. The tests are only checked, which takes half the time.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from macos_link import link_all
from precompiled import Unit, count_failures, succeeds
from sources import ROOT, Records, project_files

TOOLCHAIN = ROOT / "cmake/macos"
UNUSED_SECONDS = 14 * 24 * 3600


def configure(build: Path, cache: Path) -> list[Unit]:
    options = {"CMAKE_BUILD_TYPE": "Release", "FERRULE_MLX_ROOT": cache / "macos-mlx/mlx"}
    options |= {"FERRULE_CUDA_ARCHITECTURES": "", "FERRULE_ONEDNN": "OFF", "Python_EXECUTABLE": sys.executable}
    defines = [f"-D{name}={value}" for name, value in options.items()]
    command = ["cmake", "--log-level=NOTICE", "-Wno-unused-cli", "-GNinja", f"-S{ROOT}", f"-B{build}", *defines]
    subprocess.run([*command, f"--toolchain={TOOLCHAIN}/toolchain.cmake"], check=True)
    entries: list[dict[str, str]] = json.loads((build / "compile_commands.json").read_text())
    generated = [entry["file"] for entry in entries if Path(entry["file"]).is_relative_to(build)]
    subprocess.run(["ninja", "--quiet", "-C", build, *generated], check=True, stdout=subprocess.DEVNULL)
    return [Unit.read(entry) for entry in entries]


def is_test(unit: Unit) -> bool:
    return unit.source.is_relative_to(ROOT / "tests")


class Objects:
    """The cache of compiled sources. A test's object is empty."""

    def __init__(self, build: Path, cache: Path) -> None:
        stamps = [*cache.glob("macos/sdk/ferrule-*"), *cache.glob("macos-mlx/ferrule-*"), *cache.glob("env/ferrule-*")]
        settings = [*sorted(stamps), *sorted(TOOLCHAIN.rglob("*.h"))]
        environments = [cache / name for name in ("env", "macos", "macos-libraries")]
        self.records = Records(cache / "macos/objects", build, environments, settings)

    def of(self, unit: Unit) -> Path:
        return self.records.of(unit.source, self.options(unit))

    def options(self, unit: Unit) -> list[str]:
        return [*unit.flags(), "-Werror=unguarded-availability", "-fsyntax-only" if is_test(unit) else "-c"]

    def compile(self, unit: Unit, header: list[str]) -> bool:
        kept = self.of(unit)
        partial = kept.with_suffix(f".{os.getpid()}")
        partial.touch()
        compiled = succeeds(unit.compiler, *header, *self.options(unit), "-o", partial, unit.source)
        if compiled:
            partial.replace(kept)
        partial.unlink(missing_ok=True)
        return compiled

    def compile_all(self, units: list[Unit]) -> int:
        changed = [unit for unit in units if not self.of(unit).exists()]
        print(f"macOS: {len(changed)} of {len(units)} files changed since they last compiled", flush=True)
        return count_failures(changed, [changed[0].compiler], self.compile) if changed else 0

    def place(self, units: list[Unit]) -> None:
        """Puts them where CMake's link commands look, and drops from the cache what no clone has used for long."""
        for unit in units:
            kept = self.of(unit)
            kept.touch()
            unit.output.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(kept, unit.output)
        for kept in self.records.folder.iterdir():
            if time.time() - kept.stat().st_mtime > UNUSED_SECONDS:
                kept.unlink()


def main() -> int:
    parser = argparse.ArgumentParser(prog="./run cross", description=__doc__)
    parser.add_argument("--build", type=Path, required=True)
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("paths", type=Path, nargs="*", help="compile these files or folders, and link nothing")
    options = parser.parse_args()
    build: Path = options.build
    cache: Path = options.cache
    for path in options.paths:
        if not project_files([path]):
            parser.error(f"{path} holds no file of the project")

    units = configure(build, cache)
    objects = Objects(build, cache)
    if options.paths:
        named = set(project_files(options.paths))
        units = [unit for unit in units if unit.source in named]
    if failures := objects.compile_all(units):
        print(f"macOS: {failures} files do not compile")
        return 1
    if options.paths:
        print("macOS: those files compile")
        return 0
    objects.place(units)
    linked = link_all(build, cache, [unit.output for unit in units if not is_test(unit)])
    print("macOS: all files compile and link" if linked else "macOS: the link failed")
    return 0 if linked else 1


if __name__ == "__main__":
    sys.exit(main())

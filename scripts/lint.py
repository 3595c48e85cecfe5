"""Runs clang-format, clang-tidy, ruff and mypy. `./run lint [PATH...]` calls this.

clang-tidy takes seconds a file, so a pass is remembered under a hash of all that decides it: the source, the project's
headers that it reaches, its flags, the checks and the installed packages.
"""

import argparse
import functools
import json
import os
import subprocess
import sys
from pathlib import Path

from precompiled import CODE_OPTIONS, Unit, count_failures, succeeds
from sources import ROOT, Records, project_files

CXX_SUFFIXES = {".cpp", ".h", ".cu", ".cuh"}


@functools.cache
def library_flags(compiler: str) -> list[str]:
    """Shows clang the standard library of the compiler that builds the project."""
    probe = subprocess.run([compiler, "-xc++", "-E", "-v", os.devnull], check=True, capture_output=True, text=True)
    listing = probe.stderr.split("<...> search starts here:")[1].split("End of search list")[0]
    folders = [Path(line.strip()) for line in listing.splitlines() if line.strip() and "(framework" not in line]
    # GCC's intrinsics are not for clang. The C++ library goes before clang's own headers, and the C library after.
    folders = [folder for folder in folders if not (folder / "stddef.h").exists() and folder.name != "include-fixed"]
    flags = [f"{'-isystem' if 'c++' in folder.parts else '-idirafter'}{folder}" for folder in folders]
    return ["-nostdlibinc", "-Wno-unknown-warning-option", *flags]


class Tidy:
    def __init__(self, build: Path, cache: Path) -> None:
        self.build = build
        self.program = cache / "env/bin/clang-tidy"
        self.passes = Records(cache / "tidy", build, [cache / "env"], [ROOT / ".clang-tidy", Path(__file__)])
        self.openmp = cache / "tidy-openmp"
        entries = json.loads((build / "compile_commands.json").read_text())
        self.units = {unit.source: unit for unit in map(Unit.read, entries)}

    def offer_openmp(self, compiler: str) -> None:
        """clang's headers come without omp.h, so it gets that one file of the compiler's."""
        ask = [compiler, "-print-file-name=include/omp.h"]
        header = Path(subprocess.run(ask, check=True, capture_output=True, text=True).stdout.strip())
        self.openmp.mkdir(exist_ok=True)
        if header.is_file():
            (self.openmp / "omp.h").write_bytes(header.read_bytes())

    def header_flags(self, unit: Unit) -> list[str]:
        return [*library_flags(unit.compiler), f"-idirafter{self.openmp}"]

    def check(self, unit: Unit, precompiled: list[str]) -> bool:
        record = self.passes.of(unit.source, unit.flags())
        extra = [f"--extra-arg={flag}" for flag in [*self.header_flags(unit), *CODE_OPTIONS, *precompiled]]
        passed = succeeds(self.program, "--quiet", "-p", self.build, *extra, unit.source)
        if passed:
            record.touch()
        return passed

    def check_all(self, sources: list[Path]) -> bool:
        for source in sources:
            if source not in self.units:
                print(f"clang-tidy: skipped {source.relative_to(ROOT)}, which this build does not compile")
        built = [self.units[source] for source in sources if source in self.units]
        changed = [unit for unit in built if not self.passes.of(unit.source, unit.flags()).exists()]
        print(f"clang-tidy: {len(changed)} of {len(sources)} files changed since they last passed", flush=True)
        if not changed:
            return True
        self.offer_openmp(changed[0].compiler)
        clang = [str(self.program.with_name("clang++-22")), "--no-default-config", *self.header_flags(changed[0])]
        return count_failures(changed, clang, self.check) == 0


def passes(command: list[str | Path], files: list[Path]) -> bool:
    return not files or subprocess.run([*command, *files], cwd=ROOT).returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="./run lint", description=__doc__)
    parser.add_argument("--build", type=Path, required=True)
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("paths", type=Path, nargs="*", help="files or folders; a header is checked with its includers")
    options = parser.parse_args()
    cache: Path = options.cache
    for path in options.paths:
        if not project_files([path]):
            parser.error(f"{path} holds no file of the project")

    files = project_files(options.paths)
    cxx = [file for file in files if file.suffix in CXX_SUFFIXES]
    python = [file for file in files if file.suffix in (".py", ".pyi")]
    typed = [file for file in python if not file.is_relative_to(ROOT / "tests")]
    ruff = cache / "oracles/bin/ruff"
    results = {
        "clang-format": passes([cache / "env/bin/clang-format", "--dry-run", "--Werror"], cxx),
        "ruff check": passes([ruff, "check", "--quiet"], python),
        "ruff format": passes([ruff, "format", "--check", "--quiet"], python),
        "mypy": passes([cache / "oracles/bin/mypy", "--no-error-summary", "--cache-dir", cache / "mypy"], typed),
        "clang-tidy": Tidy(options.build, cache).check_all([file for file in cxx if file.suffix == ".cpp"]),
    }
    failed = [name for name, passed in results.items() if not passed]
    print(f"lint failed: {', '.join(failed)}" if failed else f"lint passed: {', '.join(results)}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())

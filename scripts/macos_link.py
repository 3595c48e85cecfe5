"""Runs the link commands of the cross build for macOS.

MLX, libc++, OpenMP and the other libraries in the folder macos-libraries are the ones that a Mac loads. For each of the
rest CMake has found the Linux build, and a stub with the names that this defines takes its place.
"""

import re
import subprocess
from pathlib import Path

TARGETS = ["ferrule", "ferrule_mlx", "ferrule_mpi", "ferrule_library", "ferrule_python"]
TARGETS += ["example_stream", "example_fine_tune", "example_custom_loss"]
STUB = """--- !tapi-tbd
tbd-version: 4
targets: [arm64-macos]
install-name: "@rpath/{name}.dylib"
exports:
  - targets: [arm64-macos]
    symbols: {symbols}
...
"""


def lines_of(*command: str | Path, given: str = "") -> list[str]:
    return subprocess.run(command, check=True, input=given, stdout=subprocess.PIPE, text=True).stdout.splitlines()


def plain_names(symbols: list[str], tools: Path) -> list[str]:
    """Without their parameters, whose types differ from system to system."""
    names = lines_of(tools / "llvm-cxxfilt", "--no-strip-underscore", given="\n".join(symbols))
    return [re.sub(r"\[abi:\w+\]|[(@].*", "", name) for name in names]


class Stubs:
    def __init__(self, folder: Path, tools: Path, objects: list[Path]) -> None:
        folder.mkdir(exist_ok=True)
        self.folder = folder
        self.tools = tools
        symbols = sorted({line for line in self.symbols_of("--undefined-only", *objects) if line.startswith("_")})
        self.wanted = dict(zip(symbols, plain_names([symbol[1:] for symbol in symbols], tools), strict=True))

    def symbols_of(self, *arguments: str | Path) -> list[str]:
        return lines_of(self.tools / "llvm-nm", "--format=just-symbols", "--extern-only", "--quiet", *arguments)

    def write(self, library: Path) -> Path:
        table = [] if library.suffix == ".a" else ["--dynamic"]
        defined = set(plain_names(self.symbols_of("--defined-only", *table, library), self.tools))
        # A library also holds copies of the standard library's templates.
        symbols = [symbol for symbol, name in self.wanted.items() if name in defined and "std::" not in name]
        name = library.name.partition(".")[0]
        stub = self.folder / f"{name}.tbd"
        stub.write_text(STUB.format(name=name, symbols=symbols))
        return stub


def link_all(build: Path, cache: Path, objects: list[Path]) -> bool:
    commands = [line for line in lines_of("ninja", "-C", build, "-t", "commands", *TARGETS) if " -c " not in line]
    linux_library = re.compile(re.escape(f"{cache}/env/lib/") + r"lib[\w+-]+\.(?:a|so[\d.]*)")
    stubs = Stubs(build / "stubs", cache / "macos/bin", objects)
    written = {library: stubs.write(Path(library)) for library in set(linux_library.findall("\n".join(commands)))}
    print(f"macOS: stubs stand in for {', '.join(sorted(stub.stem for stub in written.values()))}", flush=True)
    commands = [linux_library.sub(lambda found: str(written[found[0]]), command) for command in commands]
    return all(subprocess.run(command, shell=True, cwd=build).returncode == 0 for command in commands)

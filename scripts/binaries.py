"""Finds the libraries that our programs need, and copies both so that they run in any folder of any machine."""

import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from sources import ROOT

NVIDIA_LIBRARY = re.compile(r"lib(cuda|cublas|cudnn|cupti|nccl|nv)")  # these must match the other machine's driver
MLX_MODULE = "libferrule_mlx.so"  # of use only on a Mac; on Linux it is built for the tests


@dataclass(frozen=True)
class Binary:
    name: str  # such as bin/ferrule or lib/libfmt.so.12
    source: Path
    ours: bool  # conda-forge's libraries have relative run paths already


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, cwd=ROOT).stdout


def is_elf(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"\x7fELF"


@dataclass
class Elf:
    """Linux's binaries, of a build that was made with that environment."""

    build: Path
    environment: Path
    suffix = ".so"

    def needed_by(self, path: Path) -> list[str]:
        return output_of("patchelf", "--print-needed", path).split()

    def make_portable(self, copy: Path, ours: bool, libraries: str) -> None:
        strip = next(self.environment.glob("bin/*-conda-linux-gnu-strip"))
        # Our symbols stay, for stack traces.
        output_of(strip, "--strip-debug" if ours else "--strip-unneeded", copy)
        if ours:
            folders = output_of("patchelf", "--print-rpath", copy).strip().split(":")
            # What remains is the CUDA toolkit's folder, which other machines tend to have too.
            kept = [f for f in folders if f and not any(map(Path(f).is_relative_to, (self.build, self.environment)))]
            output_of("patchelf", "--force-rpath", "--set-rpath", ":".join([f"$ORIGIN/{libraries}", *kept]), copy)

    def private_name(self, name: str) -> str:
        return f"ferrule-{name}"

    def rename(self, path: Path, renamed: dict[str, str]) -> None:
        """In the binary, which may be one of those libraries and may need some."""
        needed = [name for name in self.needed_by(path) if name in renamed]
        if needed:
            output_of("patchelf", *(w for name in needed for w in ("--replace-needed", name, renamed[name])), path)
        if path.name in renamed:
            output_of("patchelf", "--set-soname", renamed[path.name], path)


class MachO:
    """macOS's binaries. Apple silicon runs only signed code, so LLVM's tool signs each that it changes, ad hoc."""

    suffix = ".dylib"

    def commands_of(self, path: Path, pattern: str) -> list[str]:
        return re.findall(pattern, output_of("llvm-objdump", "--macho", "--private-headers", path))

    def needed_by(self, path: Path) -> list[str]:
        """Not those of the system, which have absolute paths."""
        return self.commands_of(path, r"cmd LC_(?:LOAD|LOAD_WEAK|REEXPORT)_DYLIB\n.*\n *name @rpath/(.+) \(offset")

    def oldest_system(self, path: Path) -> int:
        return max(map(int, self.commands_of(path, r"\n *minos (\d+)")), default=0)

    def make_portable(self, copy: Path, ours: bool, libraries: str) -> None:
        if ours:
            output_of("llvm-install-name-tool", "-delete_all_rpaths", copy)
            output_of("llvm-install-name-tool", "-add_rpath", f"@loader_path/{libraries}", copy)
        else:
            # This also signs again a library in which conda has replaced a path.
            output_of("llvm-install-name-tool", "-id", f"@rpath/{copy.name}", copy)

    def private_name(self, name: str) -> str:
        """No longer than the old one, since a header need not have room to grow."""
        return "fer" + name.removeprefix("lib")

    def rename(self, path: Path, renamed: dict[str, str]) -> None:
        needed = [name for name in self.needed_by(path) if name in renamed]
        changes = [word for name in needed for word in ("-change", f"@rpath/{name}", f"@rpath/{renamed[name]}")]
        if path.name in renamed:
            changes += ["-id", f"@rpath/{renamed[path.name]}"]
        if changes:
            output_of("llvm-install-name-tool", *changes, path)


def with_libraries(binaries: list[Binary], folders: list[Path], system: Elf | MachO) -> list[Binary]:
    found = list(binaries)
    for binary in found:  # the list grows until it is closed
        for needed in system.needed_by(binary.source):
            source = next((folder / needed for folder in folders if (folder / needed).exists()), None)
            if source and not NVIDIA_LIBRARY.match(needed):
                library = Binary(f"lib/{needed}", source, ours=False)
                found += [] if library in found else [library]
    return found


def copy_portable(binary: Binary, copy: Path, system: Elf | MachO, libraries: str = "../lib") -> None:
    copy.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(binary.source, copy)
    copy.chmod(0o755)
    system.make_portable(copy, binary.ours, libraries)

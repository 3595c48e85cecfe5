"""Packs the built programs, the libraries they need and the tests into bundle.tar.xz. `./run bundle` calls this.

An xz file may be a series of streams, and a tar file is a series of members. So each binary is compressed by itself and
kept, and a new bundle compresses only those that changed.
"""

import argparse
import hashlib
import lzma
import os
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from binaries import MLX_MODULE, Binary, Elf, copy_portable, is_elf, output_of, with_libraries
from sources import ROOT

FOLDER = "ferrule-bundle"
KEPT_SOURCES = ("tests", "examples", "pyproject.toml")
CXX_SUFFIXES = {".cpp", ".h", ".cu", ".cuh"}


def find_binaries(build: Path, environment: Path) -> list[Binary]:
    built = sorted([*build.glob("bin/*"), *build.glob("lib/libferrule_*.so")])
    wanted = [path for path in built if is_elf(path) and not path.name.startswith(("example_", MLX_MODULE))]
    own = [Binary(str(path.relative_to(build)), path, ours=True) for path in wanted]
    return with_libraries(own, [environment / "lib"], Elf(build, environment))


def tar_member(name: str, content: bytes, executable: bool) -> bytes:
    header = tarfile.TarInfo(f"{FOLDER}/{name}")
    header.size = len(content)
    header.mode = 0o755 if executable else 0o644
    header.mtime = 946_684_800  # fixed, so that equal inputs give equal bundles; tar warns about 0
    return header.tobuf() + content + bytes(-len(content) % tarfile.BLOCKSIZE)


def portable_content(binary: Binary, build: Path, environment: Path) -> bytes:
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch) / "binary"
        copy_portable(binary, copy, Elf(build, environment))
        return copy.read_bytes()


def compressed_part(binary: Binary, build: Path, environment: Path) -> Path:
    status = binary.source.stat()
    scripts = Path(__file__).read_bytes() + (ROOT / "scripts/binaries.py").read_bytes()
    identity = f"{binary} {status.st_size} {status.st_mtime_ns}".encode() + scripts
    part = build / "bundle-parts" / f"{hashlib.sha256(identity).hexdigest()}.xz"
    if not part.exists():
        member = tar_member(binary.name, portable_content(binary, build, environment), executable=True)
        partial = part.with_suffix(".partial")
        partial.write_bytes(lzma.compress(member, preset=2))
        partial.replace(part)
    return part


def closing_part() -> bytes:
    """The check script, the tests' scripts and data, and the end of the archive."""
    listed = output_of("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", *KEPT_SOURCES)
    names = [name for name in listed.split("\0") if (ROOT / name).is_file() and Path(name).suffix not in CXX_SUFFIXES]
    members = [tar_member(name, (ROOT / name).read_bytes(), os.access(ROOT / name, os.X_OK)) for name in names]
    members.append(tar_member("check", (ROOT / "scripts/check").read_bytes(), executable=True))
    return lzma.compress(b"".join(members) + bytes(2 * tarfile.BLOCKSIZE))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True)
    parser.add_argument("--environment", type=Path, required=True)
    options = parser.parse_args()
    build: Path = options.build.absolute()
    environment: Path = options.environment.absolute()

    binaries = find_binaries(build, environment)
    (build / "bundle-parts").mkdir(exist_ok=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        parts = list(pool.map(lambda binary: compressed_part(binary, build, environment), binaries))
    for stale in set((build / "bundle-parts").iterdir()) - set(parts):
        stale.unlink()

    partial = build / "bundle.partial"
    partial.write_bytes(b"".join(part.read_bytes() for part in parts) + closing_part())
    bundle = partial.replace(build / "bundle.tar.xz")
    programs = " ".join(binary.source.name for binary in binaries if binary.ours)
    print(f"{bundle} ({bundle.stat().st_size / 2**20:.1f} MiB) holds {programs}")
    print(f"On the other machine: tar xf bundle.tar.xz && {FOLDER}/check")


if __name__ == "__main__":
    main()

"""The project's files, what they include, and a cache of what has been done with each source."""

import functools
import hashlib
import re
import subprocess
from collections.abc import Iterable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
OWN_INCLUDE = re.compile(rb'^\s*#\s*include\s+(?:"|<(?=ferrule/))([^">]+)', re.MULTILINE)


def project_files(paths: list[Path]) -> list[Path]:
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, cwd=ROOT).stdout.split("\0")
    files = sorted({ROOT / name for name in names if (ROOT / name).is_file()})
    return [file for file in files if not paths or any(file.is_relative_to(path.resolve()) for path in paths)]


@functools.cache
def direct_includes(file: Path) -> frozenset[Path]:
    names = [name.decode() for name in OWN_INCLUDE.findall(file.read_bytes())]
    folders = (file.parent, ROOT / "src", ROOT / "include", ROOT / "tests")
    return frozenset((folder / name).resolve() for name in names for folder in folders if (folder / name).is_file())


def with_includes(source: Path) -> list[Path]:
    files = [source]
    for file in files:  # the list grows until it is closed
        files += sorted(direct_includes(file) - set(files))
    return files


class Records:
    """Names a file in `folder` after all that decides a tool's result on a source, so that all clones share it."""

    def __init__(self, folder: Path, build: Path, environments: Iterable[Path], settings: Iterable[Path]) -> None:
        folder.mkdir(exist_ok=True)
        self.folder = folder
        self.build = build
        packages = sorted(package.name for each in environments for package in each.glob("conda-meta/*.json"))
        self.setup = " ".join(packages).encode() + b"".join(file.read_bytes() for file in settings)

    def of(self, source: Path, flags: Iterable[str]) -> Path:
        line = " ".join(flags).replace(str(self.build), "BUILD").replace(str(ROOT), "ROOT")
        digest = hashlib.sha256(self.setup + line.encode())
        for file in with_includes(source):
            digest.update(hashlib.sha256(file.read_bytes()).digest())
        return self.folder / digest.hexdigest()

"""Installs Ferrule, or packs it as an archive and a wheel. `./run install` and `./run package` call this."""

import argparse
import base64
import hashlib
import json
import os
import platform
import re
import shutil
import tarfile
import tempfile
import tomllib
import zipfile
from pathlib import Path

from binaries import MLX_MODULE, Binary, Elf, MachO, copy_portable, is_elf, with_libraries
from sources import ROOT

VERSION = re.findall(r"project\(ferrule VERSION ([\d.]+)", (ROOT / "CMakeLists.txt").read_text())[0]
BUILT = ("bin/ferrule", "bin/mpiexec.hydra", "bin/hydra_pmi_proxy", "lib/libferrule*.so", "lib/libferrule.dylib")
# DuckDB is loaded by its name, and LLVM's OpenMP ends a process that has two copies of it.
KEEP_THEIR_NAMES = ("libduckdb.", "libomp.")
COMPILED_IN = {"cli11", "cpp-httplib", "nanobind", "nlohmann_json", "ca-certificates"}


class Packager:
    def __init__(self, build: Path, environment: Path) -> None:
        self.build = build
        self.environment = environment
        self.system = Elf(build, environment) if is_elf(build / "bin/ferrule") else MachO()
        built = [path for pattern in BUILT for path in sorted(build.glob(pattern))]
        self.mlx: Path | None = None
        if isinstance(self.system, MachO) and build / "lib" / MLX_MODULE in built:
            self.mlx = Path(re.findall(r"\nFERRULE_MLX_ROOT:\w+=(.+)", (build / "CMakeCache.txt").read_text())[0])
        wanted = [path for path in built if self.mlx or path.name != MLX_MODULE]
        own = [Binary(str(path.relative_to(build)), path, ours=True) for path in wanted]
        duckdb = f"lib/libduckdb{self.system.suffix}"
        folders = [folder / "lib" for folder in (self.mlx, environment) if folder]
        self.binaries = with_libraries([*own, Binary(duckdb, environment / duckdb, ours=False)], folders, self.system)

    def write_engine(self, folder: Path) -> None:
        """bin/ and lib/, which find each other wherever the folder is."""
        for binary in self.binaries:
            copy_portable(binary, folder / binary.name, self.system)
        if self.mlx:
            # MLX looks for its compiled kernels beside its library.
            shutil.copyfile(self.mlx / "lib/mlx.metallib", folder / "lib/mlx.metallib")
        shutil.copyfile(self.environment / "ssl/cacert.pem", folder / "lib/cacert.pem")

    def write_licences(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(ROOT / "LICENSE", folder / "LICENSE")
        sources = [binary.source.resolve() for binary in self.binaries]
        carried = {str(path.relative_to(self.environment)) for path in sources if path.is_relative_to(self.environment)}
        lines = ["Ferrule carries these packages of conda-forge, which has their sources:"]
        for record in sorted((self.environment / "conda-meta").glob("*.json")):
            package = json.loads(record.read_text())
            if package["name"] not in COMPILED_IN and carried.isdisjoint(package["files"]):
                continue
            lines.append(f"{package['name']} {package['version']}: {package['license']}")
            texts = Path(package["extracted_package_dir"]) / "info/licenses"
            if texts.is_dir():
                shutil.copytree(texts, folder / "third-party" / package["name"])
        lines += [
            "XGrammar, from PyPI, is compiled in: Apache-2.0, with picojson (BSD-2-Clause) and DLPack (Apache-2.0)",
            "nanoarrow, from PyPI, is compiled in: Apache-2.0, with flatcc (Apache-2.0)",
        ]
        if self.mlx:
            lines.append("MLX, from PyPI, is carried too: MIT")
            shutil.copytree(next(self.mlx.parent.glob("mlx_metal-*/licenses")), folder / "third-party/mlx")
        (folder / "THIRD-PARTY").write_text("\n".join(lines) + "\n")

    def write_prefix(self, prefix: Path) -> None:
        """The libraries and MPI's launcher stay out of the prefix's own lib and bin, where they would hide others'."""
        self.write_engine(prefix / "lib/ferrule")
        (prefix / "bin").mkdir()
        (prefix / "bin/ferrule").symlink_to("../lib/ferrule/bin/ferrule")
        shutil.copytree(ROOT / "include", prefix / "include")
        shutil.copytree(self.build / "cmake-package", prefix / "lib/cmake/ferrule")
        shutil.copytree(ROOT / "docs", prefix / "share/doc/ferrule/docs")
        shutil.copyfile(ROOT / "README.md", prefix / "share/doc/ferrule/README.md")
        self.write_licences(prefix / "share/doc/ferrule")

    def install(self, prefix: Path) -> None:
        prefix.mkdir(parents=True, exist_ok=True)
        # Made beside its place and renamed, so that a failure or a running server keeps the old files.
        with tempfile.TemporaryDirectory(dir=prefix, prefix=".ferrule-") as scratch:
            self.write_prefix(Path(scratch, "new"))
            for number, folder in enumerate(("lib", "bin", "include", "lib/cmake", "share/doc")):
                target = prefix / folder / "ferrule"
                target.parent.mkdir(parents=True, exist_ok=True)
                if os.path.lexists(target):
                    shutil.move(target, Path(scratch, f"old-{number}"))
                shutil.move(Path(scratch, "new", folder, "ferrule"), target)
        print(f"Installed {prefix / 'bin/ferrule'}")

    def write_archive(self, scratch: Path) -> Path:
        name = f"ferrule-{VERSION}-{'linux' if isinstance(self.system, Elf) else 'macos'}-{platform.machine()}"
        self.write_prefix(scratch / name)
        with tarfile.open(scratch / f"{name}.tar.gz", "w:gz", compresslevel=6) as archive:
            archive.add(
                scratch / name, name, filter=lambda own: own.replace(uid=0, gid=0, uname="", gname="", deep=False)
            )
        return scratch / f"{name}.tar.gz"

    def rename_libraries(self, package: Path) -> None:
        """A Python process may have loaded others of the same names, which would then be taken for ours."""
        carried = [Path(binary.name).name for binary in self.binaries if not binary.ours]
        renamed = {name: self.system.private_name(name) for name in carried if not name.startswith(KEEP_THEIR_NAMES)}
        for path in [*package.glob("*.so"), *(package / binary.name for binary in self.binaries)]:
            self.system.rename(path, renamed)
            if path.name in renamed:
                path.rename(path.with_name(renamed[path.name]))

    def oldest_system(self) -> str:
        if isinstance(self.system, Elf):
            return "manylinux_2_28"
        # pip installs MLX's build for the newest macOS that this machine runs.
        return f"macosx_{max(self.system.oldest_system(binary.source) for binary in self.binaries)}_0"

    def write_wheel(self, scratch: Path) -> Path:
        contents = scratch / "wheel"
        package = contents / "ferrule"
        shutil.copytree(ROOT / "python/ferrule", package, ignore=shutil.ignore_patterns("__pycache__"))
        self.write_engine(package)
        module = Binary("_native.abi3.so", self.build / "python/ferrule/_native.abi3.so", ours=True)
        copy_portable(module, package / module.name, self.system, "lib")
        self.rename_libraries(package)

        tag = f"cp312-abi3-{self.oldest_system()}_{platform.machine()}"
        info = contents / f"ferrule-{VERSION}.dist-info"
        self.write_licences(info / "licenses")
        write_metadata(info, tag)
        wheel = scratch / f"ferrule-{VERSION}-{tag}.whl"
        with zipfile.ZipFile(wheel, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
            record = ""
            for path in sorted(path for path in contents.rglob("*") if path.is_file()):
                archive.write(path, path.relative_to(contents))
                digest = base64.urlsafe_b64encode(hashlib.sha256(path.read_bytes()).digest()).rstrip(b"=").decode()
                record += f"{path.relative_to(contents)},sha256={digest},{path.stat().st_size}\n"
            archive.writestr(f"{info.name}/RECORD", f"{record}{info.name}/RECORD,,\n")
        return wheel


def write_metadata(info: Path, tag: str) -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (info / "METADATA").write_text(
        f"Metadata-Version: 2.4\nName: ferrule\nVersion: {VERSION}\nSummary: {project['description']}\n"
        f"License-Expression: {project['license']}\nRequires-Python: {project['requires-python']}\n"
    )
    (info / "WHEEL").write_text(f"Wheel-Version: 1.0\nGenerator: ferrule\nRoot-Is-Purelib: false\nTag: {tag}\n")
    (info / "entry_points.txt").write_text(f"[console_scripts]\nferrule = {project['scripts']['ferrule']}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True)
    parser.add_argument("--environment", type=Path, required=True)
    parser.add_argument("--prefix", type=Path, help="install here, and pack nothing")
    parser.add_argument("--only", choices=("archive", "wheel"))
    parser.add_argument("--output", type=Path, help="dist in the build folder")
    options = parser.parse_args()
    packager = Packager(options.build.absolute(), options.environment.resolve())
    try:
        if options.prefix:
            packager.install(options.prefix.absolute())
            return
        output: Path = (options.output or options.build / "dist").absolute()
        output.mkdir(parents=True, exist_ok=True)
        for kind, write in (("archive", packager.write_archive), ("wheel", packager.write_wheel)):
            if options.only in (kind, None):
                with tempfile.TemporaryDirectory(dir=output) as scratch:
                    made = write(Path(scratch))
                    print(made.replace(output / made.name))
    except OSError as error:
        parser.exit(1, f"run: {error}\n")


if __name__ == "__main__":
    main()

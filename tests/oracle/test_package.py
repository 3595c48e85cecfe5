"""An installation, the archive and the wheel, each used away from the checkout and without our environment."""

import hashlib
import json
import os
import re
import shutil
import struct
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import program
import pytest
from serving import Server

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.skipif(not (ROOT / "run").exists(), reason="it needs a checkout")
CACHE = Path(sys.prefix).parent
long = pytest.mark.skipif(not os.environ.get("FERRULE_LONG"), reason="packing takes minutes; ./run test --long")

MAPPED_FILES = "cat /proc/{}/maps" if sys.platform == "linux" else "/usr/sbin/lsof -a -d txt -p {}"
FACT = {"prompt": "Where is the spare key?", "completion": "Under the blue flowerpot."}
SETTINGS = {"max_steps": 12, "learning_rate": 1e-3}


def run(*line, **options):
    done = subprocess.run([*map(str, line)], capture_output=True, text=True, timeout=7200, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def serve_the_fact(ferrule, model, folder):
    server = Server(folder / "server", "--model", model, "--lora", f"tuned={folder / 'run'}", "--device", "cpu")
    server.line[0] = ferrule
    with server:
        question = [{"role": "user", "content": FACT["prompt"]}]
        reply = server.post(
            "/v1/chat/completions", {"model": "tuned", "messages": question, "temperature": 0, "max_tokens": 16}
        )
        assert reply.json["choices"][0]["message"]["content"] == FACT["completion"]
        for pid in (server.pid, server.get("/api/status").json["workers"][0]["pid"]):
            assert_self_contained(run(*MAPPED_FILES.format(pid).split()))


def assert_self_contained(paths):
    assert str(program.BUILD) not in paths
    assert str(CACHE / "env") not in paths
    assert str(CACHE / "mlx") not in paths


def binaries_in(engine):
    return [path for path in [*engine.glob("bin/*"), *engine.glob("lib/*")] if path.suffix not in (".pem", ".metallib")]


def check_prefix(prefix, model, folder):
    import pyarrow as pa
    import pyarrow.parquet as pq

    pq.write_table(pa.Table.from_pylist([FACT]), folder / "fact.parquet")
    flags = program.command("train", model=model, dataset="fact.parquet", output="run", device="cpu", **SETTINGS)[1:]
    run(prefix / "bin/ferrule", *flags, cwd=folder, env={"HOME": str(folder)})
    serve_the_fact(prefix / "bin/ferrule", model, folder)
    if sys.platform == "darwin":
        run("codesign", "--verify", *binaries_in(prefix / "lib/ferrule"))
        return
    assert not list(prefix.glob("lib/ferrule/lib/*mlx*"))
    for path in binaries_in(prefix / "lib/ferrule"):
        assert_self_contained(run("ldd", path))


def check_wheel(source, model, folder):
    run(sys.executable, "-m", "venv", folder / "venv")
    run(folder / "venv/bin/pip", "install", "--no-index", source)
    # As after NumPy's import, the system's own C++ library is loaded first.
    code = """if True:
        import ctypes, glob, json, os, sys
        for system in glob.glob("/usr/lib/*-linux-gnu/libstdc++.so.6"):
            ctypes.CDLL(system, ctypes.RTLD_GLOBAL)
        import ferrule
        ferrule.train(sys.argv[1], [json.loads(sys.argv[2])], output="run", device_map="cpu", **json.loads(sys.argv[3]))
        os.system(sys.argv[4].format(os.getpid()))"""
    arguments = [model, json.dumps(FACT), json.dumps(SETTINGS), MAPPED_FILES]
    assert_self_contained(
        run(folder / "venv/bin/python", "-c", code, *arguments, cwd=folder, env={"HOME": str(folder)})
    )
    serve_the_fact(folder / "venv/bin/ferrule", model, folder)


def test_an_installation_can_be_moved_and_built_against(real_model, tiny, tmp_path):
    run(ROOT / "run", "install", tmp_path / "first")
    prefix = (tmp_path / "first").rename(tmp_path / "my tools")
    assert run(prefix / "bin/ferrule", "--version").startswith("ferrule 0.")
    check_prefix(prefix, real_model, tmp_path)
    job = ["infer", "--model", tiny("qwen3"), "--prompt=a", "--max-tokens=4", "--temperature=0", "--device=cpu"]
    assert run(prefix / "bin/ferrule", *job, "--ranks=2") == run(prefix / "bin/ferrule", *job)

    # With the system's compiler, where there is one.
    tools = CACHE / "env/bin"
    compiler = shutil.which("g++", path=f"/usr/bin:{tools}")
    defines = [
        f"-DCMAKE_PREFIX_PATH={prefix}",
        f"-DCMAKE_CXX_COMPILER={compiler}",
        f"-DCMAKE_MAKE_PROGRAM={tools}/ninja",
    ]
    run(tools / "cmake", "-GNinja", "-S", ROOT / "examples/library", "-B", tmp_path / "examples", *defines)
    run(tools / "cmake", "--build", tmp_path / "examples")
    assert "Paris" in run(tmp_path / "examples/example_stream", real_model, "2GiB", "What is the capital of France?")


def assert_signed(path, headers):
    """The signature's code directory has the SHA-256 of each page before it."""
    content = path.read_bytes()
    start = int(re.search(r"LC_CODE_SIGNATURE\n.*\n *dataoff (\d+)", headers)[1])
    directory = content.index(b"\xfa\xde\x0c\x02", start)
    hashes, pages, end, page_bits = struct.unpack_from(">16xI8xII3xB", content, directory)
    size = 1 << page_bits
    assert (end, pages) == (start, -(-start // size)), path
    digests = b"".join(hashlib.sha256(content[at : min(at + size, end)]).digest() for at in range(0, end, size))
    assert content.startswith(digests, directory + hashes), path


@pytest.mark.parametrize("kind", ["prefix", pytest.param("wheel", marks=long)])
def test_the_cross_build_is_packed_as_on_a_mac(kind, tmp_path):
    cross, libraries = program.BUILD / "macos", CACHE / "macos-libraries"
    if not (cross / "bin/ferrule").exists():
        pytest.skip("./run cross has not run")
    # A Mac's build also has MPI's launcher, and its environment DuckDB and the libraries that are stubs here.
    build, environment = tmp_path / "build", tmp_path / "env"
    for name in ("bin/ferrule", "lib", "python", "cmake-package", "CMakeCache.txt"):
        (build / name).parent.mkdir(parents=True, exist_ok=True)
        (build / name).symlink_to(cross / name)
    (environment / "lib").mkdir(parents=True)
    for source in [libraries / "ssl", libraries / "conda-meta", *libraries.glob("lib/*.dylib")]:
        (environment / source.relative_to(libraries)).symlink_to(source)
    for name in ["libduckdb", *(stub.stem for stub in cross.glob("stubs/*"))]:
        (environment / f"lib/{name}.dylib").symlink_to(libraries / "lib/libz.dylib")

    tools = os.environ | {"PATH": f"{CACHE}/macos/bin:{os.environ['PATH']}"}
    packager = [sys.executable, ROOT / "scripts/package.py", "--build", build, "--environment", environment]
    if kind == "prefix":
        run(*packager, "--prefix", tmp_path / "prefix", env=tools)
        engine = tmp_path / "prefix/lib/ferrule"
        assert (tmp_path / "prefix/share/doc/ferrule/third-party/mlx/LICENSE").exists()
    else:
        wheel = run(*packager, "--only=wheel", env=tools).strip()
        assert "-macosx_14_0_" in wheel
        zipfile.ZipFile(wheel).extractall(tmp_path / "wheel")
        engine = tmp_path / "wheel/ferrule"

    assert (engine / "lib/mlx.metallib").exists()
    assert (engine / "lib/libferrule_mlx.so").exists()
    for path in [*binaries_in(engine), *engine.glob("*.so")]:
        headers = run(CACHE / "macos/bin/llvm-objdump", "--macho", "--private-headers", path)
        assert_signed(path, headers)
        for folder in re.findall(r"LC_RPATH\n.*\n *path (\S+)", headers):
            assert Path(folder.replace("@loader_path", str(path.parent))).resolve() == engine / "lib", path
        for needed in re.findall(r"LC_LOAD\w*_DYLIB\n.*\n *name (\S+)", headers):
            is_carried = needed.startswith("@rpath/") and (engine / "lib" / Path(needed).name).exists()
            assert is_carried or needed.startswith(("/usr/lib/", "/System/")), (path, needed)


@long
def test_the_archive(real_model, tmp_path):
    archive = Path(run(ROOT / "run", "package", "--only=archive", "--output", tmp_path).strip())
    with tarfile.open(archive) as packed:
        packed.extractall(tmp_path, filter="data")
    check_prefix(tmp_path / archive.name.removesuffix(".tar.gz"), real_model, tmp_path)


@long
def test_the_wheel(real_model, tmp_path):
    check_wheel(run(ROOT / "run", "package", "--only=wheel", "--output", tmp_path).strip(), real_model, tmp_path)


@long
def test_pip_installs_the_last_commit(real_model, tmp_path, monkeypatch):
    monkeypatch.delenv("FERRULE_BUILD", raising=False)
    check_wheel(f"git+{ROOT.as_uri()}", real_model, tmp_path)

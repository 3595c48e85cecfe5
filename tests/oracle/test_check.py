"""`ferrule info --check`, and the short form that runs before a new build first uses a Mac's GPU."""

import os
import subprocess

import program
import pytest

NOTICE = "Checking the kernels of mlx:0"


@pytest.fixture
def like_a_mac(tiny, tmp_path, monkeypatch):
    """The flags of a job on MLX, which is then checked first as it is on Metal."""
    if reason := program.result("info").get("mlx_unavailable"):
        pytest.skip(reason)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("FERRULE_MLX_CHECK_FIRST", "1")
    return {"model": tiny("llama"), "device": "mlx", "prompt": "1 plus 1?", "max_tokens": 2}


def test_the_report_has_each_family_and_speed(device, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    report = program.result("info", check=True, device=device)
    assert report["agrees"]
    [own] = report["devices"]
    errors = {family["family"]: family["errors"] for family in own["check"] if family["agrees"]}
    assert {"GEMM", "activations", "attention sinks", "wide heads", "selective scan"} <= errors.keys()
    assert max(error["float32"] for name, error in errors.items() if name != "paged attention") < 1e-4
    assert len(own["speeds"]) > 8
    assert all(speed["value"] > 0 for speed in own["speeds"])


def test_one_of_several_processes_checks_and_a_disagreement_bars_the_device(like_a_mac, tmp_path):
    line = program.command("infer", **like_a_mac)
    jobs = [subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) for _ in range(2)]
    logs = "".join(job.communicate(timeout=600)[1] for job in jobs)
    assert [job.returncode for job in jobs] == [0, 0], logs
    assert logs.count(NOTICE) == 1
    assert NOTICE not in program.run("infer", **like_a_mac, threads=1).stderr

    [verdict] = (tmp_path / "ferrule/checks").glob("[!.]*")
    verdict.write_text(verdict.read_text().splitlines()[0] + "\nattention\n")
    assert "disagrees with the CPU in its kernels for attention" in program.refusal("infer", **like_a_mac)["message"]


@pytest.mark.skipif(not os.environ.get("FERRULE_LONG"), reason="MLX is slow on a CPU; ./run test --long")
def test_the_long_form_lifts_the_bar(like_a_mac, tmp_path):
    program.result("infer", **like_a_mac)
    [verdict] = (tmp_path / "ferrule/checks").glob("[!.]*")
    verdict.write_text(verdict.read_text().splitlines()[0] + "\nattention\n")
    assert "All kernels agree" in program.run("info", check=True, device="mlx").stdout
    assert NOTICE not in program.run("infer", **like_a_mac).stderr
    program.result("infer", **like_a_mac)

"""The hub as it is for large repositories and busy users: pages, rate limits, ranges, and others' caches."""

import contextlib
import email.utils
import json
import time
from pathlib import Path

import huggingface_hub
import program
import pytest
from mock_hub import REPO, MockHub
from test_hub import NEEDED, WEIGHTS, User

SHARDS = {f"data/train-{n:05}-of-00010.jsonl": json.dumps({"text": str(n)}).encode() for n in range(10)}


@pytest.fixture
def hub():
    with contextlib.closing(MockHub(dict(NEEDED))) as started:
        yield started


@pytest.fixture
def data_hub(tmp_path, monkeypatch):
    with contextlib.closing(MockHub(dict(SHARDS), kind="datasets")) as started:
        monkeypatch.setenv("HF_ENDPOINT", started.url)
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        yield started


def test_a_cut_listing_loses_no_shard(data_hub):
    data_hub.most_siblings = 5
    assert program.result("dataset", "validate", dataset=REPO)["records"] == 10


def test_a_mirror_without_the_tree(data_hub):
    data_hub.page_size = 0
    assert program.result("dataset", "validate", dataset=REPO)["records"] == 10


@pytest.mark.parametrize("whole", [True, False])
def test_a_data_set_that_huggingface_hub_cached(data_hub, tmp_path, monkeypatch, whole):
    where = {"repo_type": "dataset", "cache_dir": tmp_path, "endpoint": data_hub.url}
    if whole:
        huggingface_hub.snapshot_download(REPO, **where)
    else:
        for name in SHARDS:
            huggingface_hub.hf_hub_download(REPO, name, **where)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert program.result("dataset", "validate", dataset=REPO)["records"] == 10
    next(tmp_path.rglob("train-00003*")).unlink()
    assert "nor complete in the cache" in program.refusal("dataset", "validate", dataset=REPO)["message"]


@pytest.mark.parametrize("form", ["seconds", "date", "RateLimit"])
def test_a_rate_limit_is_waited_out(hub, tmp_path, form):
    hub.limited_until = time.time() + 1
    hub.limit_headers = {
        "seconds": {"Retry-After": 1},
        "date": {"Retry-After": email.utils.formatdate(hub.limited_until + 1, usegmt=True)},
        "RateLimit": {"RateLimit": '"api";r=0;t=1'},
    }[form]
    User(hub, tmp_path).resolve(HF_HUB_DOWNLOAD_TIMEOUT="2")
    assert sum("/revision/" in request.path for request in hub.requests) <= 2


def test_a_pause_of_hours_is_reported(hub, tmp_path):
    hub.limited_until, hub.limit_headers = time.time() + 7200, {"Retry-After": 7200}
    assert "try again in 7200 s" in User(hub, tmp_path).error(1)


def test_the_hubs_reason_is_passed_on(hub, tmp_path):
    hub.refusal = (403, "")
    assert "HTTP status 403: Ask your admin" in User(hub, tmp_path).error(2)


def test_a_file_that_is_served_only_by_range(hub, tmp_path):
    hub.most_bytes = 50_000
    assert (Path(User(hub, tmp_path).resolve()) / WEIGHTS).read_bytes() == NEEDED[WEIGHTS]

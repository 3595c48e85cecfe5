"""Runs `ferrule serve` and talks to it, with the standard library alone."""

import contextlib
import http.client
import json
import os
import resource
import select
import signal
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import program

PATIENCE = 300


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


@dataclass
class Event:
    name: str | None
    data: str

    @property
    def json(self):
        return json.loads(self.data)


class Stream:
    """The events of a reply, as they arrive."""

    def __init__(self, response):
        self.response = response
        self.status = response.status
        self.headers = response.headers

    def __iter__(self):
        return self

    def __next__(self):
        name, data = None, []
        while line := self.response.readline():
            field, _, value = line.decode().rstrip("\r\n").partition(":")
            if field == "event":
                name = value.strip()
            elif field == "data":
                data.append(value.removeprefix(" "))
            elif data and not line.strip():
                return Event(name, "\n".join(data))
        raise StopIteration


class Server:
    """Another one on the same folder has the same settings and cache."""

    def __init__(self, folder, *flags, env=None, stderr=None, limits=None):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        flags = [str(flag) for flag in flags]
        own = ["--port", "0", "--json", "--base-path", self.folder / "base", "--threads", "1"]
        own += [] if "--hf-cache" in flags else ["--no-hf-cache"]
        self.line = program.command("serve", *own, *flags)
        self.env = os.environ | {name: str(value) for name, value in (env or {}).items()}
        self.api_key = None
        self.stderr, self.limits = stderr, limits or {}

    def set_limits(self):
        for kind, most in self.limits.items():
            resource.setrlimit(kind, (most, most))

    def __enter__(self):
        with (self.folder / "server.log").open("w") as log:
            self.process = subprocess.Popen(
                self.line,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=self.stderr or log,
                env=self.env,
                text=True,
                preexec_fn=self.set_limits if self.limits else None,
            )
        self.pid = self.process.pid
        try:
            assert select.select([self.process.stdout], [], [], PATIENCE)[0], self.log()
            ready = json.loads(self.process.stdout.readline() or "{}")
            assert "url" in ready, self.log()
        except BaseException:
            self.__exit__()
            raise
        self.url = ready["url"]
        self.port = urlsplit(self.url).port
        return self

    def __exit__(self, *_):
        try:
            self.stop()
        finally:
            self.process.kill()  # its workers end with it
            self.process.wait()
            self.process.stdout.close()
            print(self.log()[-4000:])  # pytest shows it after a failure

    def stop(self, sign=signal.SIGTERM):
        self.process.send_signal(sign)
        return self.process.wait(60)

    def log(self):
        return (self.folder / "server.log").read_text(errors="replace")

    @contextlib.contextmanager
    def open(self, method, path, body=None, headers=None):
        given = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        if body is not None:
            given["Content-Type"] = "application/json"
            body = body if isinstance(body, bytes) else json.dumps(body).encode()
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)) as connection:
            connection.request(method, path, body, given | (headers or {}))
            with connection.getresponse() as response:
                yield response

    def request(self, method, path, body=None, headers=None):
        with self.open(method, path, body, headers) as response:
            return Reply(response.status, response.headers, response.read())

    def get(self, path, headers=None):
        return self.request("GET", path, None, headers)

    def post(self, path, body=None, headers=None):
        return self.request("POST", path, {} if body is None else body, headers)

    @contextlib.contextmanager
    def stream(self, path, body, headers=None):
        """Leaving early disconnects."""
        with self.open("POST", path, body, headers) as response:
            yield Stream(response)

    def status(self):
        return self.get("/api/status").json

    def worker_pids(self):
        return [worker["pid"] for worker in self.status()["workers"]]

    def wait_for(self, condition, seconds=60):
        """The first status that meets the condition."""
        deadline = time.monotonic() + seconds
        while not condition(status := self.status()):
            assert time.monotonic() < deadline, status
            time.sleep(0.02)
        return status

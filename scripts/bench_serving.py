"""Measures a server from outside, over HTTP. `./run bench serve` calls this; flags that it does not know go to Ferrule.

cache: the time to the first token after a long prefix, computed and then from each tier of the prefix cache.
batch: the output tokens/s of many streams at once, beside `ferrule bench` on the same lengths.
long: the time and memory of one long prompt.
"""

import argparse
import asyncio
import json
import os
import random
import statistics
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

QUESTION_TOKENS = 24
WORDS = "the a of and to in is that it for on with as was by each more than how many does have much total".split()


class Client:
    def __init__(self, url: str) -> None:
        self.url = url
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        self.random = random.Random()

    def call(self, path: str, body: dict[str, Any] | None = None) -> Any:
        with self.opener.open(self.url + path, json.dumps(body).encode() if body else None) as reply:
            return json.load(reply)

    def ids(self, count: int) -> list[int]:
        words = " ".join(self.random.choices(WORDS, k=count))
        return list(self.call("/tokenize", {"prompt": " " + words, "add_special_tokens": False})["tokens"][:count])

    def text(self, tokens: int) -> str:
        return str(self.call("/detokenize", {"tokens": self.ids(tokens)})["prompt"])

    def first_token(self, prefix: str) -> dict[str, float]:
        prompt = prefix + self.text(QUESTION_TOKENS)
        start = time.perf_counter()
        usage = self.call("/v1/completions", {"prompt": prompt, "max_tokens": 1, "temperature": 0})["usage"]
        seconds = time.perf_counter() - start
        return {
            "seconds": seconds,
            "tokens": usage["prompt_tokens"],
            "cached": usage["prompt_tokens_details"]["cached_tokens"],
        }

    async def stream(self, prompt: list[int], tokens: int) -> int:
        """The tokens that came."""
        request = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "stream": True}
        body = json.dumps(request | {"stream_options": {"include_usage": True}}).encode()
        address = urlsplit(self.url)
        reader, writer = await asyncio.open_connection(address.hostname, address.port)
        head = f"POST /v1/completions HTTP/1.1\r\nHost: {address.netloc}\r\nConnection: close\r\n"
        writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        events = [line for line in (await reader.read()).splitlines() if line.startswith(b"data: {")]
        writer.close()
        return int(json.loads(events[-1].removeprefix(b"data: "))["usage"]["completion_tokens"])

    async def streams(self, prompts: list[list[int]], tokens: int) -> int:
        return sum(await asyncio.gather(*(self.stream(prompt, tokens) for prompt in prompts)))


class Bench:
    def __init__(self, options: argparse.Namespace, flags: list[str], folder: Path) -> None:
        self.options = options
        self.flags = flags
        self.folder = folder

    @contextmanager
    def server(self, *flags: object) -> Iterator[Client]:
        command = [self.options.ferrule, "serve", "--port=0", "--json", f"--base-path={self.folder}"]
        with subprocess.Popen([*command, *map(str, flags), *self.flags], stdout=subprocess.PIPE) as process:
            try:
                assert process.stdout is not None
                ready = json.loads(process.stdout.readline())
                if "error" in ready:
                    raise SystemExit(ready["error"]["message"])
                client = Client(ready["url"])
                client.first_token("")
                yield client
            finally:
                process.terminate()

    def drop_page_cache(self) -> None:
        os.sync()
        for path in self.folder.glob("cache/*"):
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def cache(self) -> dict[str, Any]:
        length = self.options.prefix_tokens
        flags = ["--kv-cache-tokens", length + 512, "--hot-cache-max-size", self.options.ram_tier]
        with self.server(*flags) as client:
            prefix = client.text(length)
            figures = {"computed": client.first_token(prefix)}
            time.sleep(3)  # as an agent's next turn would come
            figures["device"] = sorted((client.first_token(prefix) for _ in range(3)), key=lambda f: f["seconds"])[1]
            if self.options.ram_tier != "0":
                figures["another"] = client.first_token(client.text(length))
                time.sleep(3)
                figures["ram"] = client.first_token(prefix)
        self.drop_page_cache()
        with self.server(*flags) as client:
            figures["disk"] = client.first_token(prefix)
        computed = min(figures[name]["seconds"] for name in ("computed", "another") if name in figures)
        return {name: figure | {"speedup": computed / figure["seconds"]} for name, figure in figures.items()}

    def batch(self) -> dict[str, Any]:
        clients, length, tokens = self.options.clients, self.options.prompt_tokens, self.options.decode_tokens
        speeds = []
        room = [f"--max-concurrent-requests={clients}", f"--max-queued-requests={2 * clients}"]
        with self.server(*room, "--kv-cache-tokens", 2 * clients * (length + tokens)) as client:
            for _ in range(self.options.rounds):
                prompts = [client.ids(length) for _ in range(clients)]
                start = time.perf_counter()
                speeds.append(asyncio.run(client.streams(prompts, tokens)) / (time.perf_counter() - start))
        if self.options.skip_engine:
            return {"http": speeds}
        command = [self.options.ferrule, "bench", "--json", "--skip-training", f"--sequences={clients}"]
        command += [f"--prompt-tokens={length}", f"--decode-tokens={tokens}", *self.flags]
        engine = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)["output_tokens_per_s"]
        return {"http": speeds, "engine": engine, "share": statistics.median(speeds) / engine}

    def long(self) -> dict[str, Any]:
        length = self.options.long_tokens
        context = length + 2 * QUESTION_TOKENS
        with self.server("--max-context", context, "--kv-cache-tokens", context) as client:
            return client.first_token(client.text(length)) | {"memory": client.call("/api/status")["memory"]}


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench serve", description=__doc__, allow_abbrev=False)
    parser.add_argument("--ferrule", required=True)
    parser.add_argument("--measure", action="append", choices=["cache", "batch", "long"], help="cache and batch")
    parser.add_argument("--folder", type=Path, default=Path.cwd(), help="on the disk that the cache is to use")
    parser.add_argument("--prefix-tokens", type=int, default=8192)
    parser.add_argument("--ram-tier", default="0", help="such as 4GiB, to measure that tier beside a GPU")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--decode-tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--skip-engine", action="store_true", help="measure a batch over HTTP alone")
    parser.add_argument("--long-tokens", type=int, default=131072)
    options, flags = parser.parse_known_args()
    for name in options.measure or ["cache", "batch"]:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            print(json.dumps({name: getattr(Bench(options, flags, Path(folder)), name)()}), flush=True)


if __name__ == "__main__":
    main()

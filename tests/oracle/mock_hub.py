"""A Hugging Face hub on loopback: one repository, a second port for its large files, and faults on demand."""

import hashlib
import json
import threading
import time
from collections import defaultdict
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

REPO = "org/model"


@dataclass
class Request:
    host: str  # "hub" or "storage"
    method: str
    path: str
    authorization: str | None
    range: str | None


def is_large(name):
    return name.endswith((".safetensors", ".bin", ".parquet"))


def tag_of(name, content):
    if is_large(name):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", headers=None, sent=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[:sent])

    def do_GET(self):
        hub = self.server.hub
        path = unquote(urlsplit(self.path).path)
        host = "hub" if self.server is hub.servers[0] else "storage"
        hub.requests.append(Request(host, self.command, path, self.headers["Authorization"], self.headers["Range"]))
        if host == "storage":
            self.send_file(path[1:], {"ETag": '"not-a-checksum"'})
        elif hub.refusal:
            self.reply(hub.refusal[0], b"no", {"X-Error-Code": hub.refusal[1], "X-Error-Message": "Ask your admin"})
        elif time.time() < hub.limited_until:
            self.reply(429, b"later", hub.limit_headers)
        elif path.startswith(f"/api/{hub.kind}/{REPO}/tree/") and hub.page_size:
            self.send_tree(path, int(parse_qs(urlsplit(self.path).query).get("cursor", [0])[0]))
        elif path.startswith(f"/api/{hub.kind}/{REPO}/revision/"):
            self.send_listing(path.split("/revision/")[1])
        elif path.startswith(f"{'' if hub.kind == 'models' else '/datasets'}/{REPO}/resolve/"):
            self.resolve(path.split("/resolve/")[1].split("/", 1)[1])
        elif path.startswith("/small/") and urlsplit(self.path).query == "kept=1":
            self.send_file(path[7:], {"ETag": f'W/"{hub.tag(path[7:])}"', "X-Repo-Commit": hub.commit})
        else:
            self.reply(401, b"no", {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET

    def send_listing(self, revision):
        hub = self.server.hub
        if revision not in ("main", "refs/pr/1", hub.commit):
            self.reply(404, b"no", {"X-Error-Code": "RevisionNotFound"})
            return
        listing = {"id": REPO, "sha": hub.commit, "siblings": [{"rfilename": name} for name in hub.files]}
        listing["siblings"] = listing["siblings"][: hub.most_siblings]
        self.reply(200, json.dumps(listing).encode())

    def send_tree(self, path, first):
        hub = self.server.hub
        entries = [{"type": "directory", "path": "folder", "oid": "0" * 40}]
        for name, content in hub.files.items():
            entries.append({"type": "file", "path": name, "size": len(content), "oid": tag_of("", content)})
        end = first + hub.page_size
        link = {"Link": f'<{hub.url}{path}?recursive=true&cursor={end}>; rel="next"'} if end < len(entries) else {}
        self.reply(200, json.dumps(entries[first:end]).encode(), link)

    def resolve(self, name):
        hub = self.server.hub
        headers = {"X-Repo-Commit": hub.commit}
        if name not in hub.files:
            self.reply(404, b"no", headers | {"X-Error-Code": "EntryNotFound"})
            return
        headers["X-Linked-Etag"] = f'"{hub.tag(name)}"'
        if is_large(name):
            headers |= {"Location": f"{hub.storage_url}/{name}", "X-Linked-Size": len(hub.files[name])}
            self.reply(302, b"moved", headers)
        else:
            self.reply(307, b"moved", headers | {"Location": f"/small/{name}?kept=1"})

    def send_file(self, name, headers):
        hub = self.server.hub
        content = hub.files[name]
        fault = hub.faults[name].pop(0) if self.command == "GET" and hub.faults[name] else None
        if fault == "busy":
            self.reply(503, b"later")
            return
        if fault == "loop":
            self.reply(302, b"", {"Location": self.path})
            return
        if fault == "corrupt":
            content = bytes([content[0] ^ 1]) + content[1:]
        if fault == "long":
            content += b"more"
        status = 200
        if self.headers["Range"] and fault != "no range":
            first, last = self.headers["Range"].removeprefix("bytes=").split("-")
            first, last = int(first), int(last or len(content) - 1)
            headers["Content-Range"] = f"bytes {first}-{last}/{len(content)}"
            status, content = 206, content[first : last + 1]
        if self.command == "GET" and len(content) > hub.most_bytes:
            self.reply(400, b"too large")
            return
        half = len(content) // 2
        self.reply(status, content, headers, sent=half if fault in ("cut", "stall") else None)
        if fault == "stall":
            hub.released.wait(60)
            self.wfile.write(content[half:])
        self.close_connection = fault == "cut"


class Server(ThreadingHTTPServer):
    def handle_error(self, request, client_address):
        pass  # clients are killed on purpose


class MockHub:
    def __init__(self, files, tls=None, kind="models"):
        """With `tls`, an ssl.SSLContext, the hub speaks HTTPS, though its storage does not."""
        self.files = files
        self.kind = kind
        self.commit = "a" * 40
        self.tags = {}  # in place of the true ones
        self.refusal = None  # status and error code, for every request
        self.faults = defaultdict(list)  # for each file, what goes wrong in its next downloads
        self.released = threading.Event()  # ends a "stall"
        self.most_siblings = None  # where the files of a revision are cut
        self.page_size = 3  # of the tree; 0 for a mirror without that route
        self.most_bytes = 50 * 10**9  # of one answer
        self.limited_until, self.limit_headers = 0, {}  # of a rate limit
        self.requests = []
        self.servers = [Server(("127.0.0.1", 0), Handler) for _ in range(2)]
        self.url, self.storage_url = (f"http://127.0.0.1:{server.server_port}" for server in self.servers)
        if tls:
            self.servers[0].socket = tls.wrap_socket(self.servers[0].socket, server_side=True)
            self.url = self.url.replace("http:", "https:")
        for server in self.servers:
            server.hub = self
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def tag(self, name):
        return self.tags.get(name) or tag_of(name, self.files[name])

    def downloads(self):
        """The Range header of each download of a large file."""
        return [request.range for request in self.requests if (request.host, request.method) == ("storage", "GET")]

    def close(self):
        self.released.set()
        for server in self.servers:
            server.shutdown()
            server.server_close()

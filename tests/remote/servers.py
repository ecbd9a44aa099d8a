"""A folder served on loopback as a web server, as buckets and as the hub, with faults and delays.

    /files/PATH                       a file
    /api/datasets/..., /datasets/...  the hub: `ORG/NAME` is a folder, with links to `storage`
    /BUCKET/KEY, /BUCKET?...          S3, Google or Azure, with no check of signatures

As a program it serves a folder behind the benchmark's proxy.
"""

import contextlib
import functools
import hashlib
import json
import os
import re
import socket
import struct
import sys
import threading
from collections import namedtuple
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

COMMIT = "c0ffee" * 6 + "abcd"

Request = namedtuple("Request", "method path query headers")


class Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, folder, page_size=1000, has_bucket_in_host=False):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.has_bucket_in_host = Path(folder), has_bucket_in_host
        self.url, self.page_size = f"http://127.0.0.1:{self.server_port}", page_size
        self.requests, self.has_ranges, self.is_closed = [], True, threading.Event()
        # intercept(request) gives None, "reset", "stall", "cut", or (status, headers[, body]).
        self.intercept = lambda request: None
        # The hub's branches, the token that its files need, and what its links are signed with.
        self.branches, self.token, self.signature = {"main": COMMIT}, None, "first-signature"
        self.storage = self
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self.is_closed.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        """A client may hang up on a request that it no longer needs."""
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, address)

    def count(self, text):
        return sum(text in request.path for request in self.requests)


def etag(file):
    status = file.stat()
    return hashlib.sha1(f"{file} {status.st_size} {status.st_mtime_ns}".encode()).hexdigest()


def entries(root, folder, is_recursive):
    """The names below `folder`, from `root`, in order. A folder's ends with a slash."""
    paths = (root / folder).rglob("*") if is_recursive else (root / folder).glob("*")
    return sorted(f"{path.relative_to(root)}{'/' * path.is_dir()}" for path in paths)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        url, server = urlsplit(self.path), self.server
        self.body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        path, self.query = unquote(url.path), dict(parse_qsl(url.query))
        server.requests.append(request := Request(self.command, path, self.query, self.headers))
        self.mishap = server.intercept(request)
        if self.mishap == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True
            return self.connection.close()
        if isinstance(self.mishap, tuple):
            return self.answer(*self.mishap)
        first, _, rest = path[1:].partition("/")
        if server.has_bucket_in_host:
            first, rest = self.headers["Host"].rpartition(".")[0], path[1:]
            if not first:
                return self.answer(400, {})
        if first == "signed" and self.query.get("signature") != server.signature:
            return self.answer(403, {})
        if first in ("files", "signed"):
            return self.send_file(server.folder / rest)
        if first in ("api", "datasets"):
            return self.as_hub(url.path)
        if not (server.folder / first).is_dir():
            return self.answer(404, {})
        return self.send_file(server.folder / first / rest) if rest else self.list_bucket(first)

    do_HEAD = do_PUT = do_POST = do_GET

    def send_file(self, file, headers=()):
        if not file.is_file():
            return self.answer(404, {})
        size, status = file.stat().st_size, 200
        start, end = 0, size
        headers = dict(headers) | {"ETag": f'"{etag(file)}"'}
        headers["Last-Modified"] = formatdate(file.stat().st_mtime, usegmt=True)
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        if wanted and self.server.has_ranges:
            status, start, end = 206, int(wanted[1]), min(size, int(wanted[2] or size) + 1)
            if start >= size:
                return self.answer(416, {"Content-Range": f"bytes */{size}"})
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
        with file.open("rb") as opened:
            if count := self.begin(status, headers, end - start):
                self.connection.sendfile(opened, start, count)
        self.stall_if_asked()

    def answer(self, status, headers, body=b""):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        if "Transfer-Encoding" in headers:
            self.begin(status, headers, None)
            return self.wfile.write(b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body))
        self.wfile.write(body[: self.begin(status, headers, len(body))])
        self.stall_if_asked()

    def begin(self, status, headers, length):
        """Sends the head, and returns how much of the body to send."""
        self.send_response(status)
        for name, value in (headers | {"Content-Length": length}).items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        self.close_connection |= self.mishap in ("cut", "stall")
        has_body = length and self.command != "HEAD"
        return length // (1 + (self.mishap in ("cut", "stall"))) if has_body else 0

    def stall_if_asked(self):
        if self.mishap == "stall":
            self.server.is_closed.wait()

    def page_of(self, names, cursor, size):
        start, size = int(self.query.get(cursor, 0)), min(size, self.server.page_size)
        return names[start : start + size], start + size if start + size < len(names) else ""

    def list_bucket(self, bucket):
        root, is_tree = self.server.folder / bucket, "delimiter" not in self.query
        names = entries(root, self.query.get("prefix", ""), is_tree)
        names = [name for name in names if not (is_tree and name.endswith("/"))]
        is_azure = self.query.get("comp") == "list"
        size = int(self.query.get("maxresults" if is_azure else "max-keys", 1000))
        names, following = self.page_of(names, "marker" if is_azure else "continuation-token", size)

        def element(name):
            if name.endswith("/"):
                tag, inner = ("BlobPrefix", "Name") if is_azure else ("CommonPrefixes", "Prefix")
                return f"<{tag}><{inner}>{name}</{inner}></{tag}>"
            size, tag = (root / name).stat().st_size, etag(root / name)
            if is_azure:
                return (
                    f"<Blob><Name>{name}</Name><Properties><Content-Length>{size}</Content-Length>"
                    f"<Last-Modified>{formatdate(0, usegmt=True)}</Last-Modified><Etag>{tag}</Etag>"
                    "<Content-Type>text/plain</Content-Type></Properties></Blob>"
                )
            return (
                f'<Contents><Key>{name}</Key><Size>{size}</Size><ETag>"{tag}"</ETag>'
                "<LastModified>2020-01-01T00:00:00.000Z</LastModified></Contents>"
            )

        listed = "".join(map(element, names))
        tag = "NextMarker" if is_azure else "NextContinuationToken"
        more = f"<{tag}>{following}</{tag}>" if following else ""
        body = f"<Blobs>{listed}</Blobs>{more}" if is_azure else listed + more
        return self.answer(200, {}, f"<Result>{body}</Result>".encode())

    def as_hub(self, path):
        """Other commits than `COMMIT` have their files in `ORG/NAME@commit`, if that exists."""
        server = self.server
        parts = re.fullmatch(r"(?:/api)?/datasets/([^/]+/[^/]+)/?([^/]*)/?([^/]*)/?(.*)", path)
        name, verb, revision, key = map(unquote, parts.groups()) if parts else [""] * 4
        commit = server.branches.get(revision or "main", revision)
        root = server.folder / name
        if not parts or not root.is_dir():
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        if not re.fullmatch("[0-9a-f]{40}", commit):
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        root = other if (other := server.folder / f"{name}@{commit}").exists() else root
        headers = {"X-Repo-Commit": commit}
        if verb in ("", "revision"):
            return self.answer(200, {}, {"id": name, "sha": commit})
        if not (root / key).exists():
            return self.answer(404, headers | {"X-Error-Code": "EntryNotFound"})
        if verb == "paths-info":
            paths = [value for field, value in parse_qsl(self.body.decode()) if field == "paths"]
            found = [describe(root, path) for path in paths if (root / path).exists()]
            return self.answer(200, {}, found)
        if verb == "tree":
            # The hub's listings are not in order.
            names = entries(root, key, self.query.get("recursive", "").lower() == "true")[::-1]
            names, following = self.page_of(names, "cursor", 1000)
            link = f"{server.url}{path}?{urlencode(self.query | {'cursor': following})}"
            headers = {"Link": f'<{link}>; rel="next"'} if following else {}
            return self.answer(200, headers, [describe(root, name) for name in names])
        if server.token and self.headers["Authorization"] != f"Bearer {server.token}":
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        file = root / key
        if file.suffix == ".md":
            return self.send_file(file, headers)
        link = f"{server.storage.url}/signed/{quote(str(file.relative_to(server.folder)))}"
        headers["Location"] = f"{link}?signature={server.storage.signature}"
        linked = {"X-Linked-Etag": f'"{etag(file)}"', "X-Linked-Size": file.stat().st_size}
        return self.answer(302, headers | linked)

    def log_message(self, *_):
        pass


def describe(root, name):
    kind = "directory" if (root / name).is_dir() else "file"
    size = (root / name).stat().st_size
    return {"type": kind, "path": name.rstrip("/"), "size": size, "oid": etag(root / name)}


def environment(url, home):
    """Variables that lead every library to `url`, and none to a cloud or a metadata address."""
    host = urlsplit(url).netloc
    ours = re.compile(r"(AWS|AZURE|GOOGLE|GCE|HF|HUGGING|IDENTITY)_?.*|.*_proxy", re.IGNORECASE)
    return dict.fromkeys(filter(ours.fullmatch, os.environ), "") | {
        # Whatever still sought a cloud would come no further than here.
        "HTTPS_PROXY": url,
        "HOME": str(home),
        "HF_HOME": f"{home}/hub",
        "HF_ENDPOINT": url,
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "AWS_ENDPOINT_URL": url,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_EC2_METADATA_SERVICE_ENDPOINT": url,
        "GOOGLE_BASE_URL": url,
        "GCE_METADATA_HOST": host,
        "GCE_METADATA_IP": host,
        "AZURE_STORAGE_ACCOUNT_NAME": "account",
        "AZURE_STORAGE_ENDPOINT": url,
        "IDENTITY_ENDPOINT": f"{url}/identity",
    }


if __name__ == "__main__":
    folder, proxy_url = sys.argv[1:]
    # The proxy answers for ranges by itself, and gives a file's inode as its ETag.
    entries, etag = functools.cache(entries), lambda file: str(file.stat().st_ino)
    server = Server(folder)
    server.url = proxy_url
    print(json.dumps([server.server_port, environment(proxy_url, f"{folder}/home")]), flush=True)
    with contextlib.suppress(KeyboardInterrupt):
        sys.stdin.read()

"""As much of S3's and GCS's XML API as a run uses, on loopback, with their limits scaled down."""

import hashlib
import json
import math
import re
import threading
import time
from collections import defaultdict
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit


class Stored(NamedTuple):
    content: bytes
    tag: str
    generation: str


class Server(ThreadingHTTPServer):
    """One bucket, under any name.

    Attributes:
        answer: Given a method, a key and the query, a status and a code with which to fail.
        seen: The method, key, query and Authorization header of each request.
    """

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.objects = {}
        self.parts = defaultdict(dict)
        self.written_at = defaultdict(lambda: -math.inf)
        self.seen = []
        self.lock = threading.Lock()
        self.link = threading.Lock()
        self.answer = lambda method, key, query: None
        self.bytes_a_second = math.inf
        self.largest_copy = math.inf
        self.most_parts = math.inf
        self.write_interval = 0

    def transfer(self, size):
        """All requests share one link."""
        with self.link:
            time.sleep(size / self.bytes_a_second)

    def handle_error(self, request, client_address):
        """A client that has timed out hangs up."""


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        server = self.server
        address = urlsplit(self.path)
        key = unquote(address.path)[1:].partition("/")[2]
        query = dict(parse_qsl(address.query, keep_blank_values=True))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        for start in range(0, len(body), 2**12):
            server.transfer(min(len(body) - start, 2**12))
        server.seen.append((self.command, key, query, self.headers.get("Authorization")))
        if failure := server.answer(self.command, key, query):
            status, content, headers = error(*failure)
        else:
            with server.lock:
                status, content, headers = getattr(self, self.command.lower())(key, query, body)
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            for start in range(0, len(content), 2**12):
                server.transfer(len(piece := content[start : start + 2**12]))
                self.wfile.write(piece)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def log_message(self, *arguments):
        pass

    def get(self, key, query, body):
        if not key:
            return self.listing(query.get("prefix", ""), "delimiter" in query)
        if not (stored := self.server.objects.get(key)):
            return error(404, "NoSuchKey")
        if wanted := re.match(r"bytes=(\d+)-", self.headers.get("Range", "")):
            size = len(stored.content)
            extent = {"Content-Range": f"bytes {wanted[1]}-{size - 1}/{size}"}
            return 206, stored.content[int(wanted[1]) :], described(stored) | extent
        return 200, stored.content, described(stored)

    head = get

    def listing(self, prefix, is_shallow):
        entries = set()
        for key, stored in self.server.objects.items():
            if not key.startswith(prefix):
                continue
            first, slash, _ = key.removeprefix(prefix).partition("/")
            if is_shallow and slash:
                entries.add(xml("CommonPrefixes", Prefix=f"{prefix}{first}/"))
            else:
                facts = {"Size": len(stored.content), "LastModified": "2020-01-01T00:00:00Z"}
                entries.add(xml("Contents", Key=key, ETag=stored.tag, **facts))
        return 200, b"<ListBucketResult>%b</ListBucketResult>" % b"".join(sorted(entries)), {}

    def put(self, key, query, body):
        server = self.server
        if "partNumber" in query:
            if int(query["partNumber"]) > server.most_parts:
                return error(400, "InvalidArgument")
            server.parts[query["uploadId"]][int(query["partNumber"])] = body
            return 200, b"", {"ETag": '"part"'}
        if source := self.headers.get("x-amz-copy-source"):
            if not (stored := server.objects.get(unquote(source).partition("/")[2])):
                return error(404, "NoSuchKey")
            if len(body := stored.content) > server.largest_copy:
                return error(400, "InvalidRequest")
        return self.store(key, body)

    def store(self, key, content):
        server = self.server
        if time.monotonic() - server.written_at[key] < server.write_interval:
            return error(429, "SlowDown")
        server.written_at[key] = time.monotonic()  # Even a write that its condition fails counts.
        old = server.objects.get(key, Stored(b"", "", "0"))
        is_met = (
            self.headers.get("If-Match", old.tag) == old.tag
            and self.headers.get("x-goog-if-generation-match", old.generation) == old.generation
            and not ("If-None-Match" in self.headers and old.tag)
        )
        if not is_met:
            return error(412, "PreconditionFailed")
        tag = f'"{hashlib.sha256(content).hexdigest()[:32]}"'
        server.objects[key] = Stored(content, tag, str(time.time_ns()))
        return 200, xml("Result", ETag=tag), described(server.objects[key])

    def post(self, key, query, body):
        if key == "token":  # Google's exchange of another provider's token for its own.
            token = f"for-{dict(parse_qsl(body.decode()))['subject_token']}"
            return 200, json.dumps({"access_token": token, "expires_in": 60}).encode(), {}
        if "uploads" in query:
            return 200, xml("Result", UploadId=time.time_ns()), {}
        if "delete" in query:
            (key,) = re.findall("<Key>(.*?)</Key>", body.decode())
            self.delete(key, {}, b"")
            return 200, b"<DeleteResult>%b</DeleteResult>" % xml("Deleted", Key=key), {}
        parts = self.server.parts.pop(query["uploadId"])
        return self.store(key, b"".join(parts[number] for number in sorted(parts)))

    def delete(self, key, query, body):
        if "uploadId" not in query:
            self.server.objects.pop(key, None)
        return 204, b"", {}


def described(stored):
    modified = formatdate(int(stored.generation) / 1e9, usegmt=True)
    return {"ETag": stored.tag, "x-goog-generation": stored.generation, "Last-Modified": modified}


def error(status, code):
    return status, xml("Error", Code=code), {}


def xml(tag, **fields):
    inner = "".join(f"<{name}>{value}</{name}>" for name, value in fields.items())
    return f"<{tag}>{inner}</{tag}>".encode()

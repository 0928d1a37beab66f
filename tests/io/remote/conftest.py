"""A real web server on loopback that can be made to misbehave, also in front of S3."""

import hashlib
import http.client
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *details):
        pass

    def answer(self):
        server = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with server.lock:
            server.log.append((self.command, self.path, self.headers.get("Range")))
            number = len(server.log)
        fault = server.fault(number, self)
        if fault == "drop":
            self.close_connection = True
            return
        if isinstance(fault, int):
            status, headers, data = fault, {}, b""
        else:
            status, headers, data = self.forwarded(body) if server.upstream else self.own(fault)
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.close_connection = fault == "short"
            with server.lock:
                server.sent_bytes += len(data)
            self.wfile.write(data[: len(data) // 2] if fault == "short" else data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer

    def own(self, fault):
        path = self.server.folder / unquote(urlsplit(self.path).path).lstrip("/")
        if path.is_dir():
            links = (f'<a href="{p.name}{"/" * p.is_dir()}">.</a>' for p in path.iterdir())
            return 200, {"Content-Type": "text/html"}, f"<html>{''.join(links)}".encode()
        if not path.is_file():
            return 404, {}, b""
        data = path.read_bytes()
        headers = {"ETag": f'"{hashlib.md5(data).hexdigest()}"'}
        asked = re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))
        if not asked or fault == "no ranges":
            return 200, headers, data
        first, last = asked.groups()
        part = (
            slice(int(first), int(last) + 1 if last else None) if first else slice(-int(last), None)
        )
        span = range(len(data))[part]
        return (
            206,
            {**headers, "Content-Range": f"bytes {span[0]}-{span[-1]}/{len(data)}"},
            data[part],
        )

    def forwarded(self, body):
        connection = http.client.HTTPConnection(self.server.upstream)
        try:
            headers = {k: v for k, v in self.headers.items() if k != "Expect"}
            connection.request(self.command, self.path, body, headers)
            reply = connection.getresponse()
            skipped = ("Server", "Date", "Connection", "Transfer-Encoding")
            headers = {k.title(): v for k, v in reply.getheaders() if k not in skipped}
            return reply.status, headers, reply.read()
        finally:
            connection.close()


class Server(ThreadingHTTPServer):
    """``fault`` gets a request's number and handler, and may give a status or a word."""

    request_queue_size = 256

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.upstream, self.lock = folder, None, threading.Lock()
        self.log, self.sent_bytes, self.fault = [], 0, lambda number, request: None
        self.url = f"http://127.0.0.1:{self.server_port}"

    def handle_error(self, request, address):
        """A client may hang up on an answer that it no longer needs."""

    def fail_every_seventh(self):
        faults = 503, "drop", "short", 500, 429
        self.fault = lambda number, _: None if number % 7 else faults[number // 7 % len(faults)]


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Server(tmp_path) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def through(server, options):
    """Storage options that reach S3 by way of ``server``."""
    server.upstream = options["endpoint_url"].removeprefix("http://")
    return {**options, "endpoint_url": server.url}

"""A web server on loopback that answers range requests late, and fails some of them.

It runs in a process of its own, and counts what it sends. A path's first part is ignored, so that
each run can use URLs that no cache has seen. A real server would not take the client's processors,
so this one does as little as it can: it knows only as much of HTTP as the benchmarks use.
"""

import multiprocessing
import os
import re
import socket
import threading
import time
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from urllib.parse import unquote

_REQUEST = re.compile(r"(GET|HEAD) /[^/ ]*/?(\S*)")
_RANGE = re.compile(r"^range: bytes=(\d*)-(\d*)", re.IGNORECASE | re.MULTILINE)


def _add(counter, amount):
    with counter.get_lock():
        counter.value += amount
        return counter.value


def _date(seconds=None):
    return time.strftime("%a, %d %b %Y %H:%M:%S GMT", time.gmtime(seconds))


def _head(status, length, more=""):
    lines = f"HTTP/1.1 {status}\r\nDate: {_date()}\r\nContent-Length: {length}\r\n{more}\r\n"
    return lines.encode()


def _answer(connection, request, folder, shared):
    method, name = _REQUEST.match(request).groups()
    path, number = os.path.join(folder, unquote(name)), _add(shared.requests, 1)
    if (every := shared.fail_every.value) and number % every == 0:
        connection.sendall(_head("503 Service Unavailable", 0))
    elif os.path.isfile(path):
        _send_file(connection, method, path, _RANGE.search(request), shared)
    elif os.path.isdir(path):
        links = (f'<a href="{each.name}{"/" * each.is_dir()}">.</a>' for each in os.scandir(path))
        page = "\n".join(links).encode()
        head = _head("200 OK", len(page), "Content-Type: text/html\r\n")
        connection.sendall(head + page if method == "GET" else head)
    else:
        connection.sendall(_head("404 Not Found", 0))


def _send_file(connection, method, path, asked, shared):
    facts = os.stat(path)
    status, span = "200 OK", range(facts.st_size)
    more = f'ETag: "{facts.st_mtime_ns:x}-{facts.st_size:x}"\r\n'
    more += f"Last-Modified: {_date(facts.st_mtime)}\r\n"
    if asked:
        first, last = asked.groups()
        span = span[int(first) : int(last) + 1 if last else None] if first else span[-int(last) :]
        status = "206 Partial Content" if span else "416 Range Not Satisfiable"
        sent = f"{span[0]}-{span[-1]}" if span else "*"
        more += f"Content-Range: bytes {sent}/{facts.st_size}\r\n"
    connection.sendall(_head(status, len(span), more))
    if method == "GET":
        _add(shared.sent_bytes, len(span))
        with open(path, "rb", buffering=0) as file:
            while span:
                span = span[os.sendfile(connection.fileno(), file.fileno(), span[0], len(span)) :]


def _converse(connection, folder, delay_seconds, shared):
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with connection, suppress(ConnectionError):
        request = b""
        while part := connection.recv(4096):
            if (request := request + part).endswith(b"\r\n\r\n"):
                time.sleep(delay_seconds)
                _answer(connection, request.decode(), folder, shared)
                request = b""


def _serve(folder, delay_seconds, shared):
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        shared.port.value = listener.getsockname()[1]
        shared.ready.set()
        while True:
            arguments = listener.accept()[0], folder, delay_seconds, shared
            threading.Thread(target=_converse, args=arguments, daemon=True).start()


@contextmanager
def serving(folder, delay_seconds):
    """Gives the server's ``port``, ``requests``, ``sent_bytes`` and ``fail_every``, as Values."""
    context = multiprocessing.get_context("spawn")
    names = "port", "requests", "sent_bytes", "fail_every"
    shared = SimpleNamespace(ready=context.Event(), **{name: context.Value("q") for name in names})
    process = context.Process(target=_serve, args=(folder, delay_seconds, shared), daemon=True)
    process.start()
    try:
        assert shared.ready.wait(60), "the server did not start"
        yield shared
    finally:
        process.kill()
        process.join()

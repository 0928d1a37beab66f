"""A web server on loopback that answers range requests late, and fails some of them.

It runs in a process of its own, and counts what it sends. A path's first part is ignored, so that
each run can use URLs that no cache has seen.
"""

import asyncio
import multiprocessing
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

from aiohttp import web


def _serve(folder, delay_seconds, shared):
    async def answer(request):
        await asyncio.sleep(delay_seconds)
        shared.requests.value += 1
        if shared.fail_every.value and shared.requests.value % shared.fail_every.value == 0:
            raise web.HTTPServiceUnavailable
        path = Path(folder, request.match_info["path"])
        if path.is_dir():
            links = (f'<a href="{each.name}{"/" * each.is_dir()}">.</a>' for each in path.iterdir())
            return web.Response(text="\n".join(links), content_type="text/html")
        if not path.is_file():
            raise web.HTTPNotFound
        if request.method == "GET":
            shared.sent_bytes.value += len(range(path.stat().st_size)[request.http_range])
        return web.FileResponse(path)

    async def main():
        application = web.Application()
        application.router.add_get("/{run}/{path:.*}", answer)
        await (runner := web.AppRunner(application, access_log=None)).setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        shared.port.value = runner.addresses[0][1]
        shared.ready.set()
        await asyncio.Event().wait()

    asyncio.run(main())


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

"""The page's web handlers. Anyone may see progress, and all else needs the job's token.

Paths are relative and any prefix is accepted, so the page works behind a proxy.
"""

import hmac
import json
from collections.abc import Callable, Mapping
from importlib.resources import files
from urllib.parse import urlsplit

from tornado import template, web

from dask_sidr.cluster.scheduler.commands import on_prioritize, on_steer
from dask_sidr.cluster.scheduler.plane import Plane, unpickled
from dask_sidr.cluster.scheduler.previews import fetch_previews
from dask_sidr.cluster.scheduler.record import JobRecord

_TYPES = {"html": "text/html", "js": "text/javascript", "css": "text/css"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'self'; base-uri 'none'",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
# How long one round of previews may take, while its job runs and afterwards.
_PREVIEW_SECONDS = {True: 0.025, False: 0.5}
# Where each shorter address leads, by what follows "/sidr" in it.
_REDIRECTS = {"": "sidr/jobs/", "/": "jobs/", "/jobs": "jobs/"}
# What may follow "/sidr". The named groups are the arguments of ``_Page.get`` and ``_Page.post``.
_PATHS = (
    r"(?P<short>|/|/jobs)",
    r"/jobs/(?P<file>\w+\.(?:js|css)|list\.json)",
    r"/jobs/[0-9a-f]*",
    r"/jobs/(?P<id>[0-9a-f]+)/(?P<action>\w+)",
)


def live_page(
    jobs: Mapping[str, JobRecord], wake: Callable[[], None], dashboard: bool
) -> web.Application:
    """Return the web application that serves the list of jobs and each job's page, under /sidr.

    ``wake`` makes the scheduler plugin act after a command. ``dashboard`` says that Dask's own
    dashboard is running too.
    """
    return web.Application(
        [(rf"(?:/.*)?/sidr{path}", _Page) for path in _PATHS],
        jobs=jobs,
        wake=wake,
        dashboard=dashboard,
        log_function=lambda handler: None,  # A page's address has its job's token in it.
    )


class _Page(web.RequestHandler):
    """Answers the HTTP requests of the web pages that list jobs and show each one live."""

    def set_default_headers(self) -> None:
        """Add the security and caching headers to every response."""
        for name, value in _HEADERS.items():
            self.set_header(name, value)

    def get(
        self, short: str | None = None, file: str = "page.html", id: str = "", action: str = ""
    ) -> None:
        """Answer a GET with a redirect, a job's progress, the list of jobs or a static file.

        The arguments are parts of the URL. None of these answers needs the job's secret token.
        """
        if short is not None:
            self.redirect(_REDIRECTS[short])
        elif action == "progress":
            self.write(self._job(id).progress())
        elif action:
            raise web.HTTPError(405)
        elif file == "list.json":
            jobs = self.settings["jobs"].values()
            rows = [{"id": job.id, "started": job.started, **job.progress()} for job in jobs]
            self.write({"jobs": rows[::-1]})
        else:
            self._send_file(file)

    def _send_file(self, name: str) -> None:
        """Send the static file of this name, filled in if it is the HTML template."""
        file, ending = files("dask_sidr.cluster.page") / "static" / name, name.rpartition(".")[2]
        if not file.is_file():
            raise web.HTTPError(404)
        self.set_header("Content-Type", f"{_TYPES[ending]}; charset=utf-8")
        text, dashboard = file.read_bytes(), self.settings["dashboard"]
        self.write(
            template.Template(text).generate(dashboard=dashboard) if ending == "html" else text
        )

    async def post(self, id: str = "", action: str = "", **_: str) -> None:
        """Answer a POST from a job's web page: carry out ``action`` on the job ``id``.

        The reply is JSON. A wrong origin or token gets 403, and a malformed body 400.
        """
        job, token = self._job(id), self.request.headers.get("X-Sidr-Token", "")
        if not self._is_same_origin() or not hmac.compare_digest(
            token.encode(), job.token.encode()
        ):
            raise web.HTTPError(403)
        try:
            self.write(await _act(job, action, json.loads(self.request.body or b"{}")))
        except (ValueError, KeyError, IndexError, TypeError, OverflowError):
            raise web.HTTPError(400) from None
        self.settings["wake"]()

    def _job(self, id: str) -> JobRecord:
        """Return the record of the job with this id, or answer 404."""
        if (job := self.settings["jobs"].get(id)) is None:
            raise web.HTTPError(404)
        return job

    def _is_same_origin(self) -> bool:
        """Return whether the request comes from the page itself or from no browser, and not from
        another site.
        """
        headers = self.request.headers
        if site := headers.get("Sec-Fetch-Site"):  # Unlike the host, no proxy changes this.
            return site == "same-origin"
        origin = headers.get("Origin")
        hosts = self.request.host, headers.get("X-Forwarded-Host")
        return origin is None or urlsplit(origin).netloc in hosts


async def _act(job: JobRecord, action: str, body: dict) -> dict:
    """Carry out a request from a job's live web page, and return the reply.

    ``action`` steers the job (pause, resume, cancel, prioritize), or asks for something to show
    (about, plane, states, previews). ``body`` is the request's JSON.
    """
    if action == "about":
        return unpickled(job.captions).about
    if action in ("pause", "resume", "cancel"):
        await on_steer(job, action)
        return {}
    plane = Plane(job, **body["plane"])
    if action == "plane":
        return plane.description()
    if action == "states":
        return {"states": plane.states(), "progress": job.progress(), "reason": job.reason}
    if action == "prioritize":
        return await on_prioritize(job, plane.unfinished_in(body["box"]))
    if action != "previews":
        raise web.HTTPError(404)
    if not (request := plane.request(body["seen"])):
        return {"rows": [], "seen": len(job.final), "seconds": 0}
    request["seconds"] = _PREVIEW_SECONDS[not job.is_over]
    return await fetch_previews(job, request) or {"rows": None}

"""The page's web handlers. Anyone may see progress, and all else needs the job's token.

Paths are relative and any prefix is accepted, so the page works behind a proxy.
"""

import hmac
import json
from collections.abc import Callable
from importlib.resources import files
from urllib.parse import urlsplit

from tornado import template, web

from dask_sidr.cluster.scheduler.commands import Commands
from dask_sidr.cluster.scheduler.plane import Plane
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


def live_page(commands: Commands, wake: Callable[[], None], dashboard: bool) -> web.Application:
    """Return the web application that serves the list of jobs and each job's page, under /sidr.

    ``wake`` makes the plugin act after a command. ``dashboard`` says that Dask's own is there.
    """
    root = r"(?:/.*)?/sidr"
    routes: list = [
        (root, _Redirect, {"url": "sidr/jobs/", "permanent": False}),
        (rf"{root}/(?:jobs)?", _Redirect, {"url": "jobs/", "permanent": False}),
        (rf"{root}/jobs/(\w+\.(?:js|css))", _File),
        (rf"{root}/jobs/list\.json", _List),
        (rf"{root}/jobs/[0-9a-f]*()", _File),
        (rf"{root}/jobs/([0-9a-f]+)/(\w+)", _Job),
    ]
    return web.Application(
        routes,
        commands=commands,
        wake=wake,
        dashboard=dashboard,
        log_function=lambda handler: None,  # A page's address has its job's token in it.
    )


class _Handler(web.RequestHandler):
    """The base of the page's request handlers."""

    @property
    def commands(self) -> Commands:
        """Return the plugin's jobs and commands, which the application was given."""
        return self.settings["commands"]

    def set_default_headers(self) -> None:
        """Add the security and caching headers to every response."""
        for name, value in _HEADERS.items():
            self.set_header(name, value)


class _Redirect(_Handler, web.RedirectHandler):
    """Sends a shorter address to the list of jobs, with the same headers as any other reply."""


class _File(_Handler):
    def get(self, name: str) -> None:
        """Send the static file of this name, or the page's HTML if there is no name."""
        file = files("dask_sidr.cluster.page") / "static" / (name or "page.html")
        if not file.is_file():
            raise web.HTTPError(404)
        self.set_header("Content-Type", f"{_TYPES[file.name.rpartition('.')[2]]}; charset=utf-8")
        text, dashboard = file.read_bytes(), self.settings["dashboard"]
        self.write(text if name else template.Template(text).generate(dashboard=dashboard))


class _List(_Handler):
    def get(self) -> None:
        """Send the id, start and progress of every known job, unfinished and newest first."""
        jobs = reversed(self.commands.known_jobs())
        rows = [{"id": j.id, "started": j.started, **self.commands.progress_of(j)} for j in jobs]
        self.write({"jobs": rows})


class _Job(_Handler):
    """Serves the requests about one job."""

    def _job(self, id: str) -> JobRecord:
        """Return the record of the job with this id, or answer 404."""
        if (job := self.commands.find(id)) is None:
            raise web.HTTPError(404)
        return job

    def get(self, id: str, action: str) -> None:
        """Send a job's progress as JSON. This is the only action that needs no token."""
        if action != "progress":
            raise web.HTTPError(405)
        self.write(self.commands.progress_of(self._job(id)))

    async def post(self, id: str, action: str) -> None:
        """Check the request's origin and token, carry out its action, and send the reply as
        JSON.
        """
        job, token = self._job(id), self.request.headers.get("X-Sidr-Token", "")
        if not self._is_same_origin() or not hmac.compare_digest(
            token.encode(), job.token.encode()
        ):
            raise web.HTTPError(403)
        try:
            self.write(await self._act(job, action, json.loads(self.request.body or b"{}")))
        except (ValueError, KeyError, IndexError, TypeError, OverflowError):
            raise web.HTTPError(400) from None
        self.settings["wake"]()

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

    async def _act(self, job: JobRecord, action: str, body: dict) -> dict:
        """Carry out one of the page's actions on a job, and return the reply."""
        commands, running = self.commands, job.id in self.commands.jobs
        if action == "about":
            return job.unpacked_captions.about
        if action in ("pause", "resume", "cancel"):
            commands.on_steer(job, action)
            return {}
        plane = Plane(job, **body["plane"])
        if action == "plane":
            return plane.description()
        if action == "states":
            states = plane.states(commands.running_blocks(job))
            return {"states": states, "progress": commands.progress_of(job), "reason": job.reason}
        if action == "prioritize":
            if numbers := plane.unfinished_in(body["box"]) if running and not job.is_over else []:
                commands.on_prioritize(job, numbers)
            return {"blocks": len(numbers)}
        if action == "previews":
            if not (request := plane.request(body["seen"])):
                return {"rows": [], "seen": len(job.final), "seconds": 0}
            request["seconds"] = _PREVIEW_SECONDS[running]
            return await fetch_previews(commands.dispatcher, job, request) or {"rows": None}
        raise web.HTTPError(404)

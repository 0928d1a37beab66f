"""Without the token, or from another site, the page gives progress and nothing else."""

import json
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest

import dask_sidr as sidr

PLANE = {"plane": {"variable": 0, "shown": [0, 1], "at": [0, 0]}, "seen": 0}
ACTIONS = ["about", "plane", "states", "previews", "prioritize", "pause", "resume", "cancel"]


@pytest.fixture
def job(client, trial):
    job = sidr.submit(trial.lazy, client, paused=True)
    yield job
    job.cancel()


def ask(job, action, body=None, **headers):
    address = f"{job.url.partition('?')[0]}/{action}"
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    try:
        with urlopen(Request(address, body and json.dumps(body).encode(), headers)) as reply:
            return reply.status, reply.read().decode()
    except HTTPError as error:
        with error:
            return error.code, ""


def test_values_and_commands_need_the_token_and_the_same_origin(job):
    token = job.url.partition("token=")[2]
    refused = [
        {},
        {"X_Sidr_Token": token[:-1]},
        {"X_Sidr_Token": token, "Origin": "http://127.0.0.1:1"},
        {"X_Sidr_Token": token, "Sec_Fetch_Site": "cross-site"},
    ]
    for action in ACTIONS:
        assert {ask(job, action, PLANE, **headers)[0] for headers in refused} == {403}
        assert ask(job, f"{action}?token={token}", X_Sidr_Token=token)[0] == 405
    status, progress = ask(job, "progress")
    assert (status, json.loads(progress)["status"]) == (200, "paused")
    assert token not in progress
    with urlopen(f"{job.url.rpartition('/')[0]}/list.json") as reply:
        assert set(json.load(reply)["jobs"][0]) == {"id", "started", *json.loads(progress)}
    assert ask(job, "plane", PLANE, X_Sidr_Token=token)[0] == 200


@pytest.mark.parametrize(
    "change", [{"variable": 9}, {"shown": [0, 0]}, {"at": [0]}, {"at": "x"}, {"shown": [5]}]
)
def test_a_malformed_request_is_refused(job, change):
    token = job.url.partition("token=")[2]
    assert ask(job, "states", {"plane": PLANE["plane"] | change}, X_Sidr_Token=token)[0] == 400


def test_the_notebook_view_links_to_it(job):
    assert f'href="{job.url}"' in job._repr_html_()

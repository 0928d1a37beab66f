"""The figures of the page's pixels agree with NumPy, for any axes, blocks and plane."""

import json
from urllib.request import Request, urlopen

import dask.array as da
import numpy as np
import pytest
import xarray as xr

import dask_sidr as sidr
from dask_sidr.cluster.scheduler import plane as planes
from dask_sidr.cluster.scheduler.pixels import Pixels
from tests.cluster.trial import PATIENCE


def post(job, action, **body):
    address, token = job.url.split("?token=")
    request = Request(f"{address}/{action}", json.dumps(body).encode(), {"X-Sidr-Token": token})
    with urlopen(request) as reply:
        return json.load(reply, parse_constant=pytest.fail)


@pytest.mark.parametrize("seed", range(8))
def test_each_pixel_has_the_figures_of_its_cells(client, monkeypatch, seed):
    monkeypatch.setattr(planes, "MAP_PIXELS", 4)
    monkeypatch.setattr(planes, "LINE_PIXELS", 3)
    random = np.random.default_rng(seed)
    shape, sparse = random.integers(1, 12, seed % 4), seed > 4
    values = np.array(random.choice([np.nan, np.inf, *range(20)], shape))
    coords = {f"d{a}": np.cumsum(random.exponential(size=n) ** 3) for a, n in enumerate(shape)}
    cells = xr.DataArray(da.from_array(values, random.integers(3, 7, len(shape)).tolist()), coords)
    job = sidr.submit(sidr.query(cells, keyblocks=4).filter(above=9) if sparse else cells, client)
    job.result(PATIENCE)
    shown, at = random.permutation(len(shape))[:2].tolist(), random.integers(shape).tolist()
    plane = {"variable": 0, "shown": shown, "at": at}
    sizes = [side["sizes"] for side in post(job, "plane", plane=plane)["sides"]]
    assert set(post(job, "states", plane=plane)["states"]) == {"2"}
    reply, rows = {"seen": 0}, []
    while (reply := post(job, "previews", plane=plane, seen=reply["seen"]))["rows"]:
        rows += reply["rows"]
    rows = np.array(rows, float)
    for number, pixel in enumerate(np.ndindex(*map(len, sizes))):
        box = list(at)
        for a, along, i in zip(shown, sizes, pixel, strict=True):
            box[a] = slice(sum(along[:i]), sum(along[: i + 1]))
        part, own = values[tuple(box)].ravel(), rows[rows[:, 0] == number]
        known = part[part > (9 if sparse else -1)]
        assert own[:, 1:4].sum(0).tolist() == [part.size, known.size, known.sum()]
        assert own[:, 4].min() == known.min(initial=np.inf)
        assert own[:, 5].max() == known.max(initial=-np.inf)
    assert rows[:, 1].sum() == np.prod(shape[shown])


@pytest.mark.parametrize("calendar", ["standard", "360_day"])
def test_no_pixel_spans_a_jump_in_time(calendar):
    days = xr.date_range("2000-01-01", periods=7200, calendar=calendar)
    summers = days[np.isin(days.month, [6, 7, 8])]
    first, last = Pixels.along(summers, 200).texts
    assert len(first) < 300 and [day[:4] for day in first] == [day[:4] for day in last]
